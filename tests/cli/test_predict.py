import csv
import json
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from tests.support import read_metrics, save_png
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.data import open_dataset
from udaplugins.inference import InferencePipeline, find_inputs, predict_files

MAGNIFICATION = ["--set", "INPUT.SCALE_BY", "magnification"]


@pytest.fixture
def predict(finished_run, tmp_path):
    def run_predict(*arguments, output=tmp_path / "out", model=finished_run / "model_final.pth"):
        main(["predict", *map(str, [model, *arguments, "--output", output, *MAGNIFICATION])])

    return run_predict


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", "a.png", "b.png", "c.png")


@pytest.fixture
def forward_hook(monkeypatch):
    """Return the list of predicted images' sizes. Its `callback` runs before each forward pass."""

    class Calls(list):
        callback = None

    calls, defer_labels = Calls(), InferencePipeline.defer_labels

    def record_call(pipeline, images):
        calls.extend(image.shape[:2] for image in images)
        if calls.callback:
            calls.callback()
        return defer_labels(pipeline, images)

    monkeypatch.setattr(InferencePipeline, "defer_labels", record_call)
    return calls


def write_photos(directory, *names, size=(40, 64)):
    for name in names:
        rng = np.random.default_rng([*(directory / name).as_posix().encode()])
        save_png(directory / name, rng.integers(0, 255, (*size, 3), np.uint8))
    return directory


def read_image_names(output):
    return [i["file_name"] for i in json.loads((output / "panoptic.json").read_text())["images"]]


def read_files(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


def test_predict_then_evaluate_matches_training_scores(predict, finished_run, scene_data, tmp_path):
    truth = scene_data["DATASETS.TEST"]
    predict(truth, output=tmp_path)
    assert read_image_names(tmp_path) == ["0000.png", "0001.png"]
    main(["evaluate", str(truth), str(tmp_path), "--json", str(tmp_path / "scores.json")])
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["PQ"] == read_metrics(finished_run)[-1]["panoptic_seg/PQ"]


def test_predict_reports_broken_image_and_continues(predict, tmp_path, capsys):
    photos = tmp_path / "photos"
    sizes = {"a/x.jpg": (40, 90), "a/x.png": (7, 5), "b/x.png": (70, 33)}
    for name, size in sizes.items():
        write_photos(photos, name, size=size)
    (photos / "a/broken.jpg").write_text("no image")
    for _ in range(2):  # The second run must not take the first one's results for images.
        with pytest.raises(SystemExit):
            predict(photos, output=photos / "out")
        assert read_image_names(photos / "out") == list(sizes)
    assert re.search(r"(?s)broken.jpg is .*1 of the images .*a/broken", capsys.readouterr().err)
    saved = open_dataset(str(photos / "out"))
    assert [saved.read(r)[1].segment_map.shape for r in saved.records] == list(sizes.values())
    overlays = [Image.open(p).size[::-1] for p in sorted(photos.glob("out/overlays/*/*.jpg"))]
    assert overlays == list(sizes.values())


def test_predict_continues_after_running_out_of_memory(
    predict, photos, tmp_path, forward_hook, capsys
):
    forward_hook.callback = lambda: len(forward_hook) == 2 and np.empty(2**55)
    with pytest.raises(SystemExit):
        predict(photos)
    assert read_image_names(tmp_path / "out") == ["a.png", "c.png"]
    assert re.search("Out of memory on b.png.*TEST.WINDOW.MAX_PIXELS", capsys.readouterr().err)


def test_predict_writes_image_longer_than_jpeg_allows(predict, tmp_path):
    model = Path(__file__).parents[1] / "formats/format1.pth"
    predict(write_photos(tmp_path / "photos", "strip.png", size=(2, 65_600)), model=model)
    assert Image.open(tmp_path / "out/panoptic/strip.png").size == (65_600, 2)
    assert Image.open(tmp_path / "out/overlays/strip.jpg").width == 65_500


def test_predict_keeps_equal_names_distinct(predict, tmp_path):
    first, second, third = (write_photos(tmp_path / name, "x.png") for name in "abc")
    predict(first, second / "x.png")
    assert read_image_names(tmp_path / "out") == ["a/x.png", "b/x.png"]
    for directory in (first, third, first, third):
        predict(directory, output=tmp_path / "separate")
    assert read_image_names(tmp_path / "separate") == ["x.png", "c/x.png"]
    assert (tmp_path / "separate/images/c/x.png").read_bytes() == (third / "x.png").read_bytes()


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("is_semantic", [False, True])
def test_predict_refuses_labeled_output(
    predict, scene_data, tmp_path, capsys, options, is_semantic
):
    data = shutil.copytree(scene_data["DATASETS.TEST"], tmp_path / "data")
    if is_semantic:
        (data / "panoptic").rename(data / "labels")
        (data / "panoptic.json").rename(data / "classes.json")
    expected = read_files(data)
    with pytest.raises(SystemExit):
        predict(data / "images", *options, output=data)
    assert "did not write" in capsys.readouterr().err and read_files(data) == expected


@pytest.mark.parametrize("name", ["objects.csv", "overlays/a.jpg", "images/a.png"])
def test_predict_keeps_files_that_it_did_not_write(predict, photos, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SystemExit):
        predict(photos, "--overwrite")
    assert path.read_text() == "mine"


def test_predict_resumes_after_sigterm(predict, photos, tmp_path, forward_hook):
    predict(photos / "a.png")
    forward_hook.callback = lambda: len(forward_hook) == 3 and os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        predict(photos)
    assert read_image_names(tmp_path / "out") == ["a.png", "b.png"]
    predict(photos)
    assert len(forward_hook) == 4
    predict(photos, output=tmp_path / "expected")
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


def test_predict_recovers_from_kill_and_deleted_files(predict, photos, tmp_path, forward_hook):
    predict(photos)
    expected, journal = read_files(tmp_path / "out"), tmp_path / "out/.udaplugins.jsonl"
    text = journal.read_text()
    journal.write_text(text[: text.rindex('"entries"')])  # Killed while finishing c.png
    for name in ("panoptic.json", "objects.csv", "panoptic/a.png"):
        (tmp_path / "out" / name).unlink()
    predict(photos)
    assert read_files(tmp_path / "out") == expected and len(forward_hook) == 3 + 2


def test_predict_fails_on_full_disk_and_resumes(predict, photos, tmp_path, monkeypatch):
    open_path = Path.open

    def open_on_full_disk(path, mode="r", *args, **kwargs):
        if path.name == "b.png" and "w" in mode:
            path.touch()
            path = Path("/dev/full")
        return open_path(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="75"):
        patch.setattr(Path, "open", open_on_full_disk)
        predict(photos)
    assert read_image_names(tmp_path / "out") == ["a.png"]
    assert all(read_files(tmp_path / "out").values())
    predict(photos)
    assert read_image_names(tmp_path / "out") == ["a.png", "b.png", "c.png"]


def test_predict_waits_for_concurrent_command(finished_run, photos, tmp_path, forward_hook):
    predictor = Predictor(finished_run / "model_final.pth", MAGNIFICATION[1:])

    def run_predict(name):
        predict_files(predictor, find_inputs([photos / name]), tmp_path / "out")

    def start_second_command():
        forward_hook.callback = None
        second.start()
        second.join(timeout=0.5)

    second = threading.Thread(target=run_predict, args=["b.png"])
    forward_hook.callback = start_second_command
    run_predict("a.png")
    second.join()
    assert read_image_names(tmp_path / "out") == ["a.png", "b.png"]


@pytest.mark.parametrize("change", ["model", "settings", "content", "format", "edited"])
def test_predict_needs_overwrite_to_replace(
    predict, photos, finished_run, tmp_path, capsys, change
):
    predict(photos)
    arguments, options = [photos / "a.png"], {}
    if change == "model":
        options["model"] = finished_run / "model_0000001.pth"
    elif change == "settings":
        arguments += ["--set", "MODEL.FUSION.MIN_STUFF_AREA", 1]
    elif change == "content":
        shutil.copy(photos / "b.png", photos / "a.png")
    elif change == "format":
        arguments += ["--format", "coco-panoptic", "coco-instances"]
    else:
        index = tmp_path / "out/panoptic.json"
        index.write_text(index.read_text().replace("car", "van"))
    (tmp_path / "out/notes.txt").write_text("mine")
    expected = read_files(tmp_path / "out")
    with pytest.raises(SystemExit):
        predict(*arguments, **options)
    assert re.search(f"{change}.*--overwrite", capsys.readouterr().err)
    assert read_files(tmp_path / "out") == expected
    predict(*arguments, "--overwrite", **options)
    assert read_image_names(tmp_path / "out") == ["a.png"]
    assert not list(tmp_path.glob("out/*/b.*")) and (tmp_path / "out/notes.txt").exists()


def test_predict_overwrite_keeps_copies_that_are_its_input(predict, photos, tmp_path):
    predict(photos)
    predict(tmp_path / "out/images", "--overwrite")
    assert read_files(tmp_path / "out/images") == read_files(photos)


def test_predict_output_has_no_directory_names(predict, photos, tmp_path):
    predict(photos)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert files and not any(tmp_path.name.encode() in path.read_bytes() for path in files)


def test_objects_csv_matches_panoptic_map(predict, demo_run, scene_data, tmp_path):
    shutil.copy(scene_data["DATASETS.TEST"] / "images/0000.png", tmp_path / "=1+1.png")
    predict(tmp_path / "=1+1.png", model=demo_run / "model_final.pth")
    with (tmp_path / "out/objects.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    index = json.loads((tmp_path / "out/panoptic.json").read_text())
    classes = {x["id"]: x["name"] for x in index["categories"] if x["isthing"]}
    things = [x for x in index["annotations"][0]["segments_info"] if x["category_id"] in classes]
    ids = np.array(Image.open(tmp_path / "out/panoptic/=1+1.png"), int) @ [1, 256, 65536]
    assert len(things) >= 2
    for row, thing in zip(rows, things, strict=True):
        assert (row.pop("image"), row.pop("class")) == ("'=1+1.png", classes[thing["category_id"]])
        mask = ids == thing["id"]
        centroid = np.add(ndimage.center_of_mass(mask)[::-1], 0.5)
        box = cv2.boundingRect(mask.astype(np.uint8))
        expected = [thing["id"], thing["score"], mask.sum(), *box, *centroid]
        assert [float(x) for x in row.values()] == pytest.approx(expected, abs=0.006)


def write_video(path, frames, rotation=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 10, pix_fmt="rgb24")
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation)
        for frame in [*(av.VideoFrame.from_ndarray(x, format="rgb24") for x in frames), None]:
            container.mux(stream.encode(frame))


def test_predict_resumes_video_and_writes_overlay_video(
    predict, finished_run, scene_data, tmp_path, forward_hook
):
    predictor = Predictor(finished_run / "model_final.pth", MAGNIFICATION[1:])
    scene = predictor.read(scene_data["DATASETS.TEST"] / "images/0000.png")
    frames = [scene[:63, left : left + 95].copy() for left in (0, 40, 80, 120)]
    expected = predictor.label([np.rot90(frame) for frame in frames])
    (tmp_path / "clips").mkdir()
    write_video(tmp_path / "clips/clip.mov", frames, rotation=90)
    forward_hook.clear()
    forward_hook.callback = lambda: len(forward_hook) == 3 and os.kill(os.getpid(), signal.SIGTERM)
    with pytest.raises(SystemExit):
        predict(tmp_path / "clips/clip.mov")
    predict(tmp_path / "clips")
    assert len(forward_hook) == 5
    saved = open_dataset(str(tmp_path / "out"))
    assert [x["name"] for x in saved.records] == [f"clip_mov/00000{i}.jpg" for i in range(4)]
    for record, label in zip(saved.records, expected, strict=True):
        assert np.array_equal(saved.read(record)[1].segment_map, label.segment_map)
    video = cv2.VideoCapture(str(tmp_path / "out/overlays/clip.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (4, 10)
    assert video.read()[1].shape == (96, 64, 3)


def test_predict_refuses_playlist_named_as_video(predict, photos, tmp_path, capsys):
    write_video(tmp_path / "private.mov", [np.zeros((32, 32, 3), np.uint8)])
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile private.mov\n")
    with pytest.raises(SystemExit):
        predict(tmp_path / "clip.mp4", photos / "a.png")
    assert "Cannot read the video" in capsys.readouterr().err
    assert read_image_names(tmp_path / "out") == ["a.png"]
