import json

import pytest
from PIL import Image

from tests.data.shape_datasets import get_refusal_message, read_areas, write_files
from udaplugins.data import open_dataset

ROW = "0 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5"  # 20x5 pixels
CAR = [("car", 100)]
FLAT = {"data.yaml": "train: images\nnames: [car]", "images/a.png": None, "labels/a.txt": ROW}


def write_splits(directory, pattern, config):
    files = {"data.yaml": f"{config}\nnames:\n  0: car\n"}
    for split, stem in ("train", "a"), ("valid", "b"):
        files[f"{pattern.format(split=split, kind='images')}/{stem}.png"] = None
        files[f"{pattern.format(split=split, kind='labels')}/{stem}.txt"] = ROW
    return write_files(directory, files)


@pytest.mark.parametrize(
    ("pattern", "config"),
    [
        ("{kind}/{split}", "path: ../datasets/cars\ntrain: images/train\nval: images/valid\ntest:"),
        ("{kind}/{split}", "train: [images/train]\nval: [images/valid]"),
        ("{kind}/{split}", "nc: 1"),
        ("{split}/{kind}", "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        ("{split}/{kind}", "path: C:\\Users\\me\\cars\ntrain: train\\images\nval: valid\\images"),
        ("{split}/{kind}", "train: /content/cars/train/images\nval: /content/cars/valid/images"),
        ("{split}/{kind}", "nc: 1"),
    ],
)
def test_yolo_root_gives_training_split_and_directory_gives_others(tmp_path, pattern, config):
    write_splits(tmp_path, pattern, config)
    for root in tmp_path, tmp_path / "data.yaml":
        assert [x[-5:] for x in read_areas(root)] == ["a.png"]
    for kind in {"images", "" if pattern.startswith("{split}") else "images"}:
        assert read_areas(tmp_path / pattern.format(split="valid", kind=kind)) == {"b.png": CAR}


def test_yolo_omits_validation_images_below_training_directory(tmp_path, caplog):
    write_splits(tmp_path, "{kind}/{split}", "train: images\nval: images/valid")
    assert read_areas(tmp_path) == {"train/a.png": CAR}
    assert str(tmp_path / "images/valid") in caplog.text


def test_yolo_reads_image_lists_with_cvat_prefix(tmp_path):
    write_splits(tmp_path, "{kind}/{split}", "path: .\nTrain: Train.txt\nTest: Test.txt")
    lists = {"Train.txt": "data/images/train/a.png\r\n\r\n", "Test.txt": "./images/valid/b.png"}
    assert read_areas(write_files(tmp_path, lists)) == {"a.png": CAR}
    assert read_areas(tmp_path / "Test.txt") == {"b.png": CAR}


def test_yolo_never_replaces_missing_split(tmp_path):
    write_files(tmp_path, FLAT | {"data.yaml": "train: train/images\nnames: [car]"})
    assert "train/images, which does not exist" in get_refusal_message(tmp_path)


def test_yolo_refuses_path_with_two_meanings(tmp_path):
    write_splits(tmp_path, "{split}/{kind}", "")
    write_splits(tmp_path / "copy", "{split}/{kind}", "train: ../train/images")
    assert "may mean" in get_refusal_message(tmp_path / "copy")


@pytest.mark.parametrize(
    "names",
    [
        {"classes.txt": "\ufeffcar\r\n\r\n"},
        {"labels/classes.txt": "car"},
        {"notes.json": json.dumps({"categories": [{"id": 0, "name": "car"}]})},
        {"cars.yml": "names: {0: car}".encode("utf-16")},
    ],
)
def test_yolo_finds_class_names(tmp_path, names):
    write_files(tmp_path, {"images/a.png": None, "labels/a.txt": ROW, **names})
    assert read_areas(tmp_path) == {"a.png": CAR}


def test_yolo_keeps_class_names_as_text_and_runs_no_code(tmp_path):
    download = f"download: !!python/object/apply:os.mkdir [{tmp_path / 'marker'}]"
    write_files(tmp_path, FLAT | {"data.yaml": f"names: [no, 007, 1.10, 'a: b']\n{download}"})
    assert open_dataset(str(tmp_path)).classes.names == ["background", "no", "007", "1.10", "a: b"]
    assert not (tmp_path / "marker").exists()


def test_yolo_pairs_images_with_label_files(tmp_path, caplog):
    files = {f"images/{stem}.png": None for stem in ("empty", "none", "train", "E\u0301")}
    files |= {"labels/empty.txt": "", "labels/train.txt": ROW, "labels/é.TXT": ROW}
    files |= {"labels/orphan.txt": ROW, "labels/._a.txt": b"\0\5\x16\7"}
    files |= {"images/out/.udaplugins.jsonl": "", "images/out/overlays/a.png": None}
    expected = {"empty.png": [], "none.png": [], "train.png": CAR, "E\u0301.png": CAR, "a.png": CAR}
    assert read_areas(write_files(tmp_path, FLAT | files)) == expected
    assert "1 label files have no image" in caplog.text


def test_yolo_reads_confidence_and_makes_box_rows_void(tmp_path):
    write_files(tmp_path, FLAT | {"labels/a.txt": f"{ROW} 0.75\n\n0\t0.1 0.1 0.2 0.2\n"})
    assert read_areas(tmp_path) == {"a.png": [("car", 100), ("void", 32)]}
    dataset = open_dataset(str(tmp_path))
    assert dataset.read_label(dataset.records[0]).segments[1].score == 0.75


def test_yolo_scales_by_size_after_exif_rotation(tmp_path):
    write_files(tmp_path, FLAT)
    (exif := Image.Exif())[274] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "images/a.png", exif=exif)
    dataset = open_dataset(str(tmp_path))
    assert dataset.read(dataset.records[0])[1].compute_boxes()[1].tolist() == [5, 10, 15, 20]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"labels/a.txt": "0 0.5 0.5 0.2 0.2"}, "boxes but no masks"),
        ({"labels/a.txt": f"{ROW}\n1{ROW[1:]}"}, "a.txt: line 2 has the class id 1"),
        ({"labels/a.txt": "0 1 1 30 1 30 15"}, "a.txt: line 1 has the value 30"),
        ({"labels/a.txt": "0 .5 .5 .2 .2 .5 .5 2 .4 .4 2"}, "keypoints"),
        ({"labels/a.txt": "0 0,1 0,1 0,5 0,1 0,5 0,5"}, "a.txt: line 1 is not"),
        ({"data.yaml": "names: [car]\nkpt_shape: [17, 3]"}, "kpt_shape"),
        ({"data.yaml": "names: [car"}, "data.yaml is not"),
        ({"data.yaml": "names: [[car]]"}, "data.yaml is not"),
        ({"data.yaml": "nc: 1000000000"}, "the limit is"),
        ({"data.yaml": ""}, "no data.yaml or classes.txt"),
        ({"images/a.jpg": None}, "a.jpg or a.png"),
    ],
)
def test_yolo_refuses_invalid_input(tmp_path, files, expected):
    assert expected in get_refusal_message(write_files(tmp_path, FLAT | files))
