import itertools
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.feature import canny

from tests.support import (
    ROOT,
    TOY_CLASSES,
    build_tiny_config,
    rewrite_json,
    save_png,
    write_coco_directory,
    write_synthia,
)
from udaplugins.config import ResizeRule
from udaplugins.data import (
    RunDatasets,
    build_train_loader,
    open_dataset,
    read_image,
    resolve_classes,
)
from udaplugins.data.sampling import RareClassSampler, count_class_pixels
from udaplugins.data.streams import SourceStream, TargetStream
from udaplugins.data.transforms import resize_image
from udaplugins.engine import load_config
from udaplugins.utils import InputError

CATEGORIES = [{"id": 1, "name": "grass", "isthing": 0}, {"id": 2, "name": "cat", "isthing": 1}]
SEGMENTS = [{"id": 1, "category_id": 1}, {"id": 2, "category_id": 2}]


@pytest.fixture
def rare_class_dataset(tmp_path):
    """Four wide images of grass. Only the first has a cat."""
    grass = np.ones((64, 400), int)
    with_cat = grass.copy()
    with_cat[5:55, 300:350] = 2
    frames = [(f"{i}.png", grass, SEGMENTS[:1]) for i in range(1, 4)]
    return write_coco_directory(tmp_path, CATEGORIES, [("0.png", with_cat, SEGMENTS), *frames])


def build_source_config(directories, settings=None):
    cfg = build_tiny_config({"DATASETS.TRAIN": directories, **(settings or {})})
    resolve_classes(cfg)
    return cfg


def test_train_loader_depends_on_seed_and_position_only(scene_data):
    def load_images(start, count, settings=None):
        loader = build_train_loader(
            build_source_config(scene_data["DATASETS.TRAIN"], settings), start
        )
        return torch.stack([x["image"] for batch in itertools.islice(loader, count) for x in batch])

    uninterrupted = load_images(0, 5)
    assert torch.equal(load_images(3, 2, {"DATALOADER.NUM_WORKERS": 2}), uninterrupted[6:])
    assert not torch.equal(load_images(0, 5, {"SEED": 2}), uninterrupted)


def test_source_stream_aligns_image_and_targets(rare_class_dataset):
    stream = SourceStream(
        build_source_config(rare_class_dataset, {"INPUT.MIN_SIZE_TRAIN": [0, 128]})
    )
    for position in range(20):
        sample = stream[position]
        is_cat = sample["sem_seg"] == 1
        assert sample["image"].shape == (3, 64, 96)
        assert ((sample["image"][0] > 55) == is_cat).float().mean() > 0.999
        assert torch.equal(sample["instances"].gt_masks.tensor.any(dim=0), is_cat)


@pytest.mark.parametrize(
    ("rare", "max_fraction", "low", "high"),
    [(False, 1, 0, 0.2), (False, 0.75, 0.2, 0.25), (True, 1, 0.9, 1)],
)
def test_source_stream_sampling_keys_set_rare_class_frequency(
    rare_class_dataset, rare, max_fraction, low, high
):
    settings = {
        "DATALOADER.RARE_CLASS_SAMPLING.ENABLED": rare,
        "INPUT.CROP.SINGLE_CATEGORY_MAX_AREA": max_fraction,
    }
    stream = SourceStream(build_source_config(rare_class_dataset, settings))
    assert low < np.mean([len(stream[position]["instances"]) for position in range(200)]) <= high


def test_rare_class_sampler_samples_by_rarity_among_images_with_class():
    counts = np.array([[9000, 0, 0, 10], [8000, 1000, 0, 0], [8500, 50, 0, 0]])
    cfg = build_tiny_config(classes=TOY_CLASSES)
    cfg.DATALOADER.RARE_CLASS_SAMPLING.update(TEMPERATURE=1, MIN_PIXELS=100)
    sampler = RareClassSampler(cfg, counts)
    rng = np.random.default_rng(0)
    samples = Counter(sampler.sample_image_and_class(rng) for _ in range(4000))
    assert samples.keys() == {(0, 0), (1, 0), (2, 0), (1, 1)}
    assert samples[1, 1] / 4000 == pytest.approx(1 / (1 + np.exp(-24450 / 26550)), abs=0.02)
    cfg.DATALOADER.RARE_CLASS_SAMPLING.MIN_PIXELS = 9000
    with pytest.raises(InputError, match="MIN_PIXELS"):
        RareClassSampler(cfg, counts)


def test_count_class_pixels_caches_until_labels_change(rare_class_dataset):
    def count_pixels(**changes):
        return count_class_pixels(replace(open_dataset(str(rare_class_dataset)), **changes))[
            0
        ].tolist()

    assert count_pixels() == [64 * 400 - 2500, 2500]
    assert count_pixels(read_label=None) == count_pixels()
    save_png(rare_class_dataset / "panoptic/0.png", np.full((64, 400, 3), (0, 0, 2), np.uint8))
    assert count_pixels() == [0, 64 * 400]
    rewrite_json(
        rare_class_dataset, lambda c: c["annotations"][0]["segments_info"][1].update(category_id=1)
    )
    assert count_pixels() == [64 * 400, 0]


@pytest.mark.parametrize("wrong_area", [None, "large", 7])
def test_count_class_pixels_of_large_dataset_uses_only_verified_areas(
    rare_class_dataset, monkeypatch, wrong_area
):
    monkeypatch.setattr("udaplugins.data.formats.coco.coco_panoptic.MAX_SCANNED_RECORDS", 3)
    monkeypatch.setattr("udaplugins.data.sampling._VERIFIED_LABEL_COUNT", 2)
    expected = [[23100, 2500], *[[25600, 0]] * 3]

    def set_areas(content):
        for annotation, areas in zip(content["annotations"], expected, strict=True):
            for info, area in zip(annotation["segments_info"], areas, strict=False):
                info["area"] = area

    rewrite_json(rare_class_dataset, set_areas)
    dataset = open_dataset(str(rare_class_dataset))
    reader = Mock(wraps=dataset.read_label)
    assert count_class_pixels(replace(dataset, read_label=reader)).tolist() == expected
    assert reader.call_count == 2
    rewrite_json(
        rare_class_dataset,
        lambda x: x["annotations"][0]["segments_info"][1].update(area=wrong_area),
    )
    assert count_class_pixels(open_dataset(str(rare_class_dataset))).tolist() == expected


def test_source_stream_joins_datasets_by_class_name(rare_class_dataset, tmp_path):
    categories = [{"id": 1, "name": "sky", "isthing": 0}, {"id": 2, "name": "Grass", "isthing": 0}]
    frame = "other.png", np.array([[1, 2]]), SEGMENTS
    other = write_coco_directory(tmp_path / "other", categories, [frame])
    settings = {"DATALOADER.RARE_CLASS_SAMPLING.ENABLED": False, "INPUT.RANDOM_FLIP": "none"}
    cfg = build_source_config(
        [rare_class_dataset, other], {**settings, "DATALOADER.DATASET_SIZE_EXPONENT": 1}
    )
    assert cfg.MODEL.CLASSES.NAMES == ["grass", "cat", "sky"]
    epoch = [SourceStream(cfg)[position] for position in range(5)]
    assert [x["sem_seg"].tolist() for x in epoch if x["file_name"].endswith("other.png")] == [
        [[2, 0]]
    ]


def test_train_loader_raises_worker_error_without_traceback(rare_class_dataset):
    (rare_class_dataset / "images/0.png").write_text("not an image")
    loader = build_train_loader(
        build_source_config(rare_class_dataset, {"DATALOADER.NUM_WORKERS": 1})
    )
    with pytest.raises(InputError, match=r"^\S+0\.png is damaged[^\n]*$"):
        next(iter(loader))


def test_edaps_recipe_halves_cityscapes_and_keeps_synthia_size(datasets_root):
    ramp = np.broadcast_to((np.arange(2048) // 8).astype(np.uint8)[:, None], (1024, 2048, 3))
    save_png(datasets_root / "cityscapes/leftImg8bit/train/a/a_leftImg8bit.png", ramp)
    cfg = load_config(ROOT / "configs/edaps.yaml")
    crop = TargetStream(cfg)[0]["image"]
    assert crop.shape == (3, 512, 512)
    assert crop.max() - crop.min() in (127, 128)
    write_synthia(datasets_root, count=1)
    (source,) = RunDatasets.from_config(cfg, ["sources"]).sources
    resized = source.scale.resize_randomly(
        np.zeros((760, 1280, 3), np.uint8), np.random.default_rng(0)
    )
    assert resized.shape == (760, 1280, 3)


def test_resize_rule_limits_long_side():
    factor = ResizeRule(200, 600).compute_factor((100, 400))
    assert resize_image(np.zeros((100, 400, 3), np.uint8), factor).shape == (150, 600, 3)


@pytest.mark.parametrize("stream", [SourceStream, TargetStream])
def test_stream_edges_match_canny_with_scaled_sigma(scene_data, stream):
    height = read_image(next((scene_data["DATASETS.TRAIN"] / "images").iterdir())).shape[0]
    settings = {
        "DATASETS.TARGET": scene_data["DATASETS.TARGET"],
        "MODEL.EDGE_HEAD.ENABLED": True,
        "INPUT.MIN_SIZE_TRAIN": height // 2,
        "INPUT.MIN_SIZE_TARGET": height // 2,
    }
    sample = stream(build_source_config(scene_data["DATASETS.TRAIN"], settings))[0]
    gray = Image.fromarray(sample["image"].permute(1, 2, 0).numpy()).convert("L")
    expected = canny(np.asarray(gray), sigma=1)
    assert expected.sum() > 100
    assert (sample["edges"].numpy() != expected).sum() < 0.02 * expected.sum()


def test_source_stream_stretches_image_and_label_equally(rare_class_dataset):
    settings = {"INPUT.STRETCH_TRAIN_TO": [128, 200], "INPUT.CROP.ENABLED": False}
    stream = SourceStream(
        build_source_config(rare_class_dataset, {**settings, "INPUT.RANDOM_FLIP": "none"})
    )
    sample = next(s for s in map(stream.__getitem__, range(20)) if len(s["instances"]))
    assert sample["instances"].gt_boxes.tensor.tolist() == [[150, 10, 175, 110]]
    assert torch.equal(sample["image"][0] > 55, sample["sem_seg"] == 1)


def test_color_distortion_changes_images_but_not_labels_or_edges(scene_data):
    plain, distorted = (
        SourceStream(
            build_source_config(
                scene_data["DATASETS.TRAIN"],
                {"INPUT.COLOR_AUG_SSD": enabled, "MODEL.EDGE_HEAD.ENABLED": True},
            )
        )
        for enabled in (False, True)
    )
    samples = [(plain[i], distorted[i]) for i in range(12)]
    assert all(torch.equal(a[key], b[key]) for a, b in samples for key in ("sem_seg", "edges"))
    changes = [(a["image"].float() - b["image"]).abs().mean() for a, b in samples]
    assert 3 < np.mean(changes) < 50


@pytest.mark.parametrize("rare_classes", [False, True])
def test_source_stream_oversamples_small_dataset(tmp_path, rare_classes):
    ids = np.ones((40, 40), int)
    directories = [
        write_coco_directory(
            tmp_path / name, CATEGORIES, [(f"{i}.png", ids, SEGMENTS[:1]) for i in range(n)]
        )
        for name, n in {"many": 81, "few": 1}.items()
    ]
    settings = {"DATALOADER.RARE_CLASS_SAMPLING.ENABLED": rare_classes}
    stream = SourceStream(build_source_config(directories, settings))
    small_count = sum("/few/" in stream[position]["file_name"] for position in range(400))
    assert small_count == pytest.approx(400 / (9 + 1), abs=15)
