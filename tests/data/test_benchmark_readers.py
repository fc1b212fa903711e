"""GTA5 and Mapillary Vistas, and damaged labels of all benchmarks."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support import (
    ROOT,
    save_palette_png,
    save_png,
    write_cityscapes,
    write_gta5,
    write_mapillary,
    write_synthia,
)
from udaplugins.data import open_dataset, resolve_classes
from udaplugins.data.catalog import register_builtin_datasets
from udaplugins.data.loaders import build_target_loader
from udaplugins.engine import load_config
from udaplugins.utils import InputError

register_builtin_datasets()


def describe_segments(dataset, label):
    return [(dataset.classes.names[x.class_id], x.is_crowd) for x in label.segments]


@pytest.mark.parametrize("index", [0, 1], ids=["smaller label", "same size"])
def test_gta5_reads_palette_indices(datasets_root, index):
    write_gta5(datasets_root)
    dataset = open_dataset("gta5")
    assert (len(dataset.classes), dataset.classes.things) == (19, [])
    image, label = dataset.read(dataset.records[index])
    semantic = label.to_semantic_map(255, ignore_crowds=True)
    assert image.shape[:2] == semantic.shape == (105, 191)
    assert semantic[[0, 100, 70, 70, 70], [0, 0, 20, 80, 140]].tolist() == [10, 0, 13, 16, 255]


def test_gta5_rejects_gray_label(datasets_root):
    path = write_gta5(datasets_root) / "labels/00001.png"
    Image.open(path).convert("L").save(path)
    dataset = open_dataset("gta5")
    with pytest.raises(InputError, match=r"00001\.png is not a palette PNG"):
        dataset.read(dataset.records[0])


@pytest.mark.parametrize("version", ["", "v1.2"])
def test_mapillary_maps_classes_merges_stuff_resizes_and_pads(datasets_root, version):
    write_mapillary(datasets_root, "validation", version, [(1000, 2100), (1600, 1200)])
    dataset = open_dataset("mapillary_val")
    for record, (height, width) in zip(dataset.records, [(487, 1024), (768, 576)], strict=True):
        image, label = dataset.read(record)
        assert image.shape == (768, 1024, 3)
        assert describe_segments(dataset, label) == [
            *[(name, False) for name in ("sky", "road", "pole", "rider", "rider")],
            ("car", True),
        ]
        bands = label.compute_areas() / (height * width / 10)
        assert bands == pytest.approx([1, 2, 2, 1, 1, 1], abs=0.03)
        assert np.argwhere(image.any(axis=2)).max(axis=0).tolist() == [height - 1, width - 1]
        assert not label.segment_map[:, width:].any()


def test_mapillary_target_needs_no_labels_and_has_no_padding(datasets_root):
    directory = write_mapillary(datasets_root, "training", sizes=[(300, 1200)])
    shutil.rmtree(directory / "panoptic")
    cfg = load_config(ROOT / "projects/EDAPS/mapillary.yaml", ["DATALOADER.NUM_WORKERS", 0])
    assert next(iter(build_target_loader(cfg)))[0]["image"].shape == (3, 256, 512)


def test_mapillary_ignores_exif_orientation(datasets_root):
    path = next((write_mapillary(datasets_root, "training") / "images").glob("*0x.jpg"))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).save(path, exif=exif)
    dataset = open_dataset("mapillary_train")
    assert dataset.read(dataset.records[0])[0].shape == (512, 1024, 3)


@pytest.mark.parametrize(("name", "title"), [("gta5", "GTA5"), ("mapillary_val", "Vistas")])
def test_open_dataset_names_missing_download(datasets_root, name, title):
    with pytest.raises(InputError, match=f"{title} is missing"):
        open_dataset(name)


def test_resolve_classes_joins_thing_and_stuff_sources_only_without_instance_head(datasets_root):
    write_gta5(datasets_root)
    write_mapillary(datasets_root, "training")
    sources = ["DATASETS.TRAIN", ["gta5", "mapillary_train"]]
    assert resolve_classes(load_config(ROOT / "configs/elda.yaml", sources)).things == []
    with pytest.raises(InputError, match=r"MODEL\.INSTANCE_HEAD\.NAME"):
        resolve_classes(load_config(ROOT / "configs/edaps.yaml", sources))


def assert_label_is_rejected(name, message):
    dataset = open_dataset(name)
    with pytest.raises(InputError, match=message):
        dataset.read_label(dataset.records[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda bgr: bgr[..., [0, 2, 1]], "class ids 700, but SYNTHIA's end at 22"),
        (lambda bgr: bgr[..., ::-1], "no class in its red channel"),
        (lambda bgr: bgr * 257, "class ids 257, "),
    ],
    ids=["class and instance swapped", "BGR", "scaled"],
)
def test_synthia_rejects_impossible_ids(datasets_root, change, message):
    path = write_synthia(datasets_root, 1) / "GT/LABELS/0000000.png"
    save_png(path, change(cv2.imread(str(path), cv2.IMREAD_UNCHANGED)))
    assert_label_is_rejected("synthia", rf"0000000\.png has .*{message}")


@pytest.mark.parametrize("value", [255, 13_001, 26 * 256 + 1, 40_000])
def test_cityscapes_rejects_impossible_ids(datasets_root, value):
    path = next(write_cityscapes(datasets_root, "val", 1).glob("gtFine/val/*/*.png"))
    save_png(path, np.uint16([[7, value]]))
    assert_label_is_rejected("cityscapes_val", rf"instanceIds\.png has the label ids {value}")


def test_gta5_rejects_train_ids_and_renumbered_palette(datasets_root):
    path = write_gta5(datasets_root, 1) / "labels/00001.png"
    save_palette_png(path, np.array([[0, 255]]))
    assert_label_is_rejected("gta5", "has the label ids 255")
    save_palette_png(path, np.array([[0, 1]]), [(128, 64, 128), (70, 130, 180)])
    assert_label_is_rejected("gta5", r"\(128, 64, 128\) at the palette index 0, not 7")
    palette = np.zeros((35, 3), int)
    palette[[26, 34]] = 0, 0, 142  # A car and its license plate
    save_palette_png(path, np.array([[26, 34]]), palette)
    dataset = open_dataset("gta5")
    assert describe_segments(dataset, dataset.read_label(dataset.records[0])) == [("car", False)]


def test_mapillary_rejects_swapped_channels(datasets_root):
    path = write_mapillary(datasets_root, "training") / "panoptic/-aB_0x.png"
    save_png(path, cv2.imread(str(path))[..., ::-1])
    assert_label_is_rejected("mapillary_train", r"0x\.png has the segment ids .* does not list")


def test_mapillary_rejects_category_of_other_version(datasets_root):
    index = write_mapillary(datasets_root, "training") / "panoptic/panoptic_2018.json"
    index.write_text(index.read_text().replace('"category_id": 66', '"category_id": 109'))
    assert_label_is_rejected("mapillary_train", "no category id 109")
