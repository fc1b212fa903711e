"""Masks with instances: Cellpose, StarDist, Pascal VOC, KITTI and the `masks` writer."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support import TOY_CLASSES, get_shared_path, save_palette_png, save_png
from udaplugins.data import ImageName, get_label_formats, open_dataset
from udaplugins.structures import Category, ClassTable, Label, Segment
from udaplugins.utils import InputError

CELLS = np.array([[1, 1, 2, 0, 3]]).repeat(3, axis=1)


def describe_segments(dataset, index=0):
    """Return sorted (class name, area) pairs. A crowd's name has an asterisk."""
    dataset = open_dataset(dataset) if isinstance(dataset, str) else dataset
    label = pickle.loads(pickle.dumps(dataset.read_label))(dataset.records[index])
    names = [dataset.classes.names[x.class_id] + "*" * x.is_crowd for x in label.segments]
    return sorted(zip(names, label.compute_areas().tolist(), strict=True))


def write_masks(directory, masks, dtype=np.uint8, name="masks/{}.tif"):
    for index, mask in enumerate(masks):
        save_png(directory / f"images/{index}.png", np.zeros(np.shape(mask), np.uint8))
        (path := directory / name.format(index)).parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, np.array(mask, dtype))
    return str(directory)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        *((dtype, "masks/{}.tif") for dtype in (np.uint16, np.uint32, np.int64, np.float32)),
        (np.uint8, "images/{}_masks.tif"),
        (np.uint8, "instances/{}.tif"),
    ],
)
def test_masks_format_detects_instance_ids(tmp_path, dtype, name):
    dataset = open_dataset(write_masks(tmp_path, [CELLS], dtype, name))
    assert dataset.classes.things == [1]
    assert describe_segments(dataset) == [("background", 3), *(("object", x) for x in (3, 3, 6))]


@pytest.mark.parametrize("counts", [range(1, 6), [50]])
def test_masks_format_detects_8_bit_instance_ids_by_counts(tmp_path, counts):
    path = write_masks(tmp_path, [[range(count + 1)] for count in counts])
    assert describe_segments(path, -1) == [("background", 1), *[("object", 1)] * counts[-1]]


@pytest.mark.parametrize(
    ("masks", "dtype"),
    [
        ([CELLS], np.uint8),
        ([np.tile(CELLS, 2)], np.uint16),
        ([CELLS] * 5, np.uint16),
        ([np.where(CELLS == 3, 255, CELLS)], np.uint16),
        ([CELLS * 1000], np.uint16),
    ],
    ids=["few 8-bit ids", "disconnected", "same ids everywhere", "void", "packed classes"],
)
def test_masks_format_needs_format_name_for_ambiguous_ids(tmp_path, masks, dtype):
    path = write_masks(tmp_path, masks, dtype)
    with pytest.raises(InputError, match=r"classes\.json is missing.*instance-masks:"):
        open_dataset(path)
    assert [name for name, _ in describe_segments(f"instance-masks:{path}")].count("object") == 3


def test_instance_masks_format_names_class_splits_white_and_ignores_negative_ids(tmp_path):
    path = write_masks(tmp_path, [[[255, 0, 255, 255]], [[-1, 0, 7, 7]]], np.int16)
    (tmp_path / "classes.json").write_text('["background", "cell"]')
    dataset = open_dataset(f"instance-masks:{path}")
    assert describe_segments(dataset) == [("background", 1), ("cell", 1), ("cell", 2)]
    assert describe_segments(dataset, 1) == [("background", 1), ("cell", 2)]


def test_masks_format_reads_white_is_zero_tiff_as_stored(tmp_path):
    path = write_masks(tmp_path, [[[0, 0, 255]]])
    tifffile.imwrite(tmp_path / "masks/0.tif", np.uint8([[0, 0, 255]]), photometric="miniswhite")
    assert describe_segments(path) == [("background", 2), ("foreground", 1)]


@pytest.mark.parametrize(
    ("instances", "classes", "message"),
    [
        ([[[5, 1]]], ["background", "a"], r"has the instances 5, where .* has no thing"),
        ([[[0, 1, 1]]], ["background", "a"], "differ in size"),
        ([[[0, 1]]], ["background", "a", "b"], "does not say which classes have the instances"),
    ],
)
def test_masks_format_rejects_instances_that_do_not_fit(tmp_path, instances, classes, message):
    write_masks(tmp_path, instances, name="instances/{}.tif")
    (tmp_path / "classes.json").write_text(json.dumps(classes))
    with pytest.raises(InputError, match=message):
        describe_segments(write_masks(tmp_path, [[[0, 1]]]))


def write_voc(directory, splits):
    """Three images, of which `c` has no mask."""
    for stem in "abc":
        save_png(directory / f"JPEGImages/{stem}.jpg", np.zeros((1, 6), np.uint8))
    for stem in "ab":
        save_palette_png(
            directory / f"SegmentationClass/{stem}.png", np.array([[0, 15, 15, 15, 255, 7]])
        )
        save_palette_png(
            directory / f"SegmentationObject/{stem}.png", np.array([[0, 1, 1, 2, 255, 0]])
        )
    (directory / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in splits.items():
        (directory / f"ImageSets/Segmentation/{name}.txt").write_text(text, encoding="utf-8-sig")
    return str(directory)


@pytest.mark.parametrize(("splits", "names"), [({}, "ab"), ({"default": "b \r\n\r\n"}, "b")])
def test_voc_format_reads_standard_classes_and_instances(tmp_path, splits, names):
    dataset = open_dataset(write_voc(tmp_path, splits))
    assert [record["name"] for record in dataset.records] == [f"{x}.jpg" for x in names]
    assert (len(dataset.classes), len(dataset.classes.things)) == (21, 20)
    assert dataset.classes[15].color == (192, 128, 128)
    assert describe_segments(dataset) == [
        ("background", 1),
        ("car*", 1),
        ("person", 1),
        ("person", 2),
    ]


def test_voc_format_needs_one_split(tmp_path):
    with pytest.raises(InputError, match=r"2 splits.*train\.txt, .*val\.txt"):
        open_dataset(write_voc(tmp_path, {"train": "a", "val": "b"}))
    dataset = open_dataset(str(tmp_path / "ImageSets/Segmentation/val.txt"))
    assert [record["name"] for record in dataset.records] == ["b.jpg"]


@pytest.mark.parametrize(
    ("line", "message"), [("c", r"SegmentationClass/c\.png"), ("d", "'d' names 0")]
)
def test_voc_format_rejects_split_with_missing_file(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_voc(tmp_path, {"train": f"a\n{line}"}))


def test_voc_format_reads_cvat_colors_without_images(tmp_path):
    (tmp_path / "labelmap.txt").write_text("# label\nbolt: M4:1,2,3::\nbackground:0,0,0::\n")
    save_png(tmp_path / "SegmentationClass/x/a.png", np.uint8([[[0, 0, 0], [3, 2, 1], [3, 2, 1]]]))
    save_png(
        tmp_path / "SegmentationObject/x/a.png", np.uint8([[[0, 0, 0], [0, 0, 128], [0, 128, 0]]])
    )
    dataset = open_dataset(str(tmp_path), need_images=False)
    assert describe_segments(dataset) == [("background", 1), ("bolt: M4", 1), ("bolt: M4", 1)]


def test_kitti_format_matches_semantic_files_of_download():
    kitti = get_shared_path("formats/kitti_semantics")
    dataset = open_dataset(str(kitti))
    for record in dataset.records:
        label = dataset.read(record)[1]
        semantic = label.to_semantic_map(255, ignore_crowds=False)
        colors = np.asarray(Image.open(kitti / "training/semantic_rgb" / record["name"]))
        palette = np.array([category.color for category in dataset.classes])
        assert (semantic != 255).mean() > 0.8
        assert np.array_equal(palette[semantic[semantic != 255]], colors[semantic != 255])


@pytest.mark.parametrize(
    ("image", "mask", "ids", "expected"),
    [
        ("image_2/a", "instance/a", [7 * 256, 7 * 256 + 1, 6656, 6657, 6658, 4 * 256],
         [("car", 1), ("car", 1), ("car*", 1), ("road", 2)]),
        ("image_2/a", "semantic/a", [7, 26, 26, 4], [("car", 2), ("road", 1)]),
        ("training/image_02/0000/a", "instances/0000/a", [0, 1000, 1001, 2000, 10_000],
         [("background", 1), ("car", 1), ("car", 1), ("pedestrian", 1)]),
    ],
)  # fmt: skip
def test_kitti_formats_decode_ids_and_reject_others(tmp_path, image, mask, ids, expected):
    save_png(tmp_path / f"{image}.png", np.zeros((1, len(ids)), np.uint8))
    save_png(tmp_path / f"{mask}.png", np.uint16([ids]))
    assert describe_segments(str(tmp_path)) == expected
    for value in (26_001, 100):
        save_png(tmp_path / f"{mask}.png", np.uint16([[value]]))
        with pytest.raises(InputError, match=r"a\.png has .* as downloaded"):
            describe_segments(str(tmp_path))


def write_label(directory, classes, label):
    writer = get_label_formats()["masks"].create_writer(directory, classes)
    writer.write_dataset([("a.png", label)])
    return writer


def test_mask_writer_stores_classes_instances_and_crowds(tmp_path):
    segments = [Segment(2), Segment(1), Segment(1), Segment(3, True), Segment(3, True)]
    label = Label(np.int32([[0, 1, 2, 3, 4, 5, 5]]), segments)
    writer = write_label(tmp_path, TOY_CLASSES, label)
    assert np.asarray(Image.open(tmp_path / "labels/a.png")).tolist() == [[255, 2, 1, 1, 3, 3, 3]]
    instances = np.asarray(Image.open(tmp_path / "instances/a.png"))
    assert (instances.dtype, instances.tolist()) == (np.uint16, [[0, 0, 2, 3, 0, 0, 0]])
    assert writer.changed_pixels == {"crowds of one class merged": 2}
    dataset = open_dataset(str(tmp_path), need_images=False)
    assert dataset.classes == TOY_CLASSES
    assert describe_segments(dataset) == [("cat", 1), ("cat", 1), ("dog*", 3), ("sky", 1)]


def test_mask_writer_keeps_void_beside_only_class_0(tmp_path):
    write_label(tmp_path, TOY_CLASSES.as_stuff(), Label(np.int32([[0, 1]]), [Segment(0)]))
    assert not (tmp_path / "instances").exists()
    assert describe_segments(open_dataset(str(tmp_path), need_images=False)) == [("grass", 1)]


def test_mask_writer_widens_ids_for_many_classes_and_instances(tmp_path):
    classes = ClassTable(tuple(Category(str(i), (1, 2, 3), True) for i in range(300)))
    ids = np.arange(70_000, dtype=np.int32).reshape(70, 1000)
    writer = write_label(tmp_path, classes, Label(ids, [Segment(255)] * 69_999))
    assert writer.list_label_files(ImageName("a.png", "a")) == ["labels/a.png", "instances/a.tif"]
    assert np.array_equal(Image.open(tmp_path / "instances/a.tif"), ids)
    assert np.array_equal(Image.open(tmp_path / "labels/a.png"), np.where(ids, 255, 300))
    dataset = open_dataset(str(tmp_path), need_images=False)
    assert np.array_equal(dataset.read_label(dataset.records[0]).segment_map, ids)


def test_mask_writer_allocates_less_than_one_byte_per_pixel(tmp_path):
    ids = np.broadcast_to(np.arange(6000, dtype=np.int32)[:, None] % 3, (6000, 4000))
    tracemalloc.start()
    write_label(tmp_path, TOY_CLASSES, Label(ids, [Segment(0), Segment(1)]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < ids.size
    assert np.array_equal(Image.open(tmp_path / "instances/a.png"), (ids == 2) * np.uint8(2))
