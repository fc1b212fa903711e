"""Labels as COCO, labeling tools and Detectron2's catalog hold them."""

import json
import shutil

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_panoptic
from PIL import Image
from pycocotools import mask as rle

from tests.support import get_shared_path, rewrite_json, save_png, write_coco_directory
from udaplugins.data import get_label_formats, open_dataset
from udaplugins.data.catalog import open_images
from udaplugins.utils import InputError

SIZE = 20, 30
CAR = np.zeros(SIZE, np.uint8)
CAR[4:16, 5:25] = 1
DOG = np.zeros(SIZE, np.uint8)
DOG[8:12, 10:14] = 1  # In front of the car
CAR_POLYGON = [[5, 4, 25, 4, 25, 16, 5, 16]]
DOG_RLE = {"size": list(SIZE), "counts": [208, 4, 16, 4, 16, 4, 16, 4, 328]}
EXPECTED = np.array(["background", "car", "dog"])[CAR + DOG]


def write_instances_dataset(
    root, index, directory, name="a b.jpg", listed_name=None, dog=None, categories=None
):
    for file in (name, "empty.jpg"):
        save_png(root / directory / file, np.zeros((*SIZE, 3), np.uint8))
    content = {
        "images": [
            {"id": 0, "file_name": listed_name or name, "height": 20, "width": 30},
            {"id": "x1", "file_name": "empty.jpg"},
        ],
        "categories": categories or [{"id": 7, "name": "dog"}, {"id": 1, "name": "car"}],
        "annotations": [
            {"image_id": "0", "category_id": 7, "segmentation": DOG_RLE, **(dog or {})},
            {"image_id": 0, "category_id": 1, "segmentation": CAR_POLYGON, "area": 1},
        ],
    }
    (root / index).parent.mkdir(parents=True, exist_ok=True)
    (root / index).write_text(json.dumps(content), encoding="utf-8-sig")
    return root


def read_class_name_map(dataset, index=0):
    label = dataset.read(dataset.records[index])[1]
    semantic = label.to_semantic_map(len(dataset.classes), ignore_crowds=True)
    return np.array([*dataset.classes.names, "void"])[semantic]


COMPRESSED = {**DOG_RLE, "counts": rle.encode(np.asfortranarray(DOG))["counts"].decode()}
CVAT_MASK = {"iscrowd": 1, "attributes": {"occluded": False}}
ROBOFLOW = [
    {"id": 0, "name": "car", "supercategory": "none"},
    {"id": 1, "name": "car", "supercategory": "car"},
    {"id": 7, "name": "dog", "supercategory": "car"},
]
EXPORTS = {
    "CVAT": ("annotations/instances_default.json", "images/default", {"dog": CVAT_MASK}),
    "older CVAT": ("annotations/instances_default.json", "images", {"name": "x/a.jpg"}),
    "Label Studio": ("result.json", "images", {"listed_name": "..\\..\\media\\upload\\1\\a b.jpg"}),
    "Roboflow": ("_annotations.coco.json", "", {"categories": ROBOFLOW}),
    "COCO": (
        "annotations/instances_val2017.json",
        "val2017",
        {"dog": {"segmentation": COMPRESSED}},
    ),
    "macOS accents": ("a.json", "images", {"name": "e\u0301.jpg", "listed_name": "\u00e9.jpg"}),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_coco_instances_reads_tool_layouts(tmp_path, tool):
    index, directory, options = EXPORTS[tool]
    write_instances_dataset(tmp_path, index, directory, **options)
    for path in (tmp_path, tmp_path / index):
        dataset = open_dataset(str(path))
        assert (dataset.classes.names, dataset.classes.things) == (
            ["background", "car", "dog"],
            [1, 2],
        )
        assert np.array_equal(read_class_name_map(dataset), EXPECTED)
        assert (read_class_name_map(dataset, 1) == "background").all()
        assert len(open_images(str(path)).records) == 2


def test_coco_instances_keeps_crowds_and_voids_box_only_objects(tmp_path):
    crowd = open_dataset(
        str(write_instances_dataset(tmp_path / "a", "a.json", "", dog={"iscrowd": 1}))
    )
    assert np.array_equal(read_class_name_map(crowd) == "void", DOG)
    box = {"segmentation": [], "bbox": [0, 0, 3, 2]}
    boxed = open_dataset(str(write_instances_dataset(tmp_path / "b", "a.json", "", dog=box)))
    assert np.argwhere(read_class_name_map(boxed) == "void").max(axis=0).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("dog", "message"),
    [
        ({"category_id": 3}, "category id 3"),
        ({"image_id": 9}, "image id 9"),
        ({"segmentation": {"size": [20, 30], "counts": [5, 10**9]}}, "not run-length code"),
    ],
)
def test_coco_instances_reports_invalid_annotation(tmp_path, dog, message):
    with pytest.raises(InputError, match=rf"a\.json: .*{message}"):
        read_class_name_map(
            open_dataset(str(write_instances_dataset(tmp_path, "a.json", "", dog=dog)))
        )


def test_open_dataset_lists_json_files_of_several_splits(tmp_path):
    for split in ("train", "valid"):
        write_instances_dataset(tmp_path / split, "_annotations.coco.json", "")
    with pytest.raises(InputError, match=r"2 JSON files.*valid"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize("tool_applies_exif", [True, False])
def test_dataset_read_aligns_exif_rotated_image_with_label(tmp_path, tool_applies_exif):
    write_instances_dataset(tmp_path, "a.json", "", name="a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(CAR, int(tool_applies_exif))).save(tmp_path / "a.png", exif=exif)
    dataset = open_dataset(str(tmp_path))
    assert np.array_equal(dataset.read(dataset.records[0])[0][..., 0], CAR)


def test_coco_panoptic_accepts_mixed_id_types(tmp_path):
    categories = [
        {"id": 90, "name": "Car", "isthing": True},
        {"id": 0, "name": "road", "isthing": 0},
    ]
    segments = [{"id": 1, "category_id": 0}, {"id": 2, "category_id": "90"}]
    write_coco_directory(tmp_path, categories, [("x/a.png", CAR + 1, segments)])

    def add_json_quirks(content):
        (image,), (annotation,) = content["images"], content["annotations"]
        image.update(id="frame-1", file_name="x\\a.png")
        annotation.update(image_id="frame-1", file_name="x\\a.png")
        annotation["segments_info"][1].update(area=1, iscrowd=None, id=2.0)

    rewrite_json(tmp_path, add_json_quirks)
    dataset = open_dataset(str(tmp_path))
    assert np.array_equal(read_class_name_map(dataset), np.array(["road", "Car"])[CAR])
    assert dataset.read(dataset.records[0])[1].compute_areas().tolist() == [360, 240]


@pytest.fixture
def coco_download(tmp_path):
    source, root = get_shared_path("formats/coco_panoptic"), tmp_path / "download"
    shutil.copytree(source / "input_images", root / "val2017")
    shutil.copytree(source / "panoptic_examples", root / "annotations/panoptic_val2017")
    shutil.copyfile(source / "panoptic_examples.json", root / "annotations/panoptic_val2017.json")
    return root


def test_coco_panoptic_reads_official_layout(coco_download, coco_examples):
    expected = read_class_name_map(open_dataset(str(coco_examples)))
    for path in (coco_download, coco_download / "annotations/panoptic_val2017.json"):
        assert np.array_equal(read_class_name_map(open_dataset(str(path))), expected)
    assert len(open_images(str(coco_download)).records) == 2


def test_open_dataset_reads_detectron2_panoptic_registration(coco_download, request):
    request.addfinalizer(lambda: (DatasetCatalog.remove("mine"), MetadataCatalog.remove("mine")))
    standard = MetadataCatalog.get("coco_2017_val_panoptic").as_dict()
    metadata = {k: v for k, v in standard.items() if k.startswith(("thing_", "stuff_"))}
    labels = coco_download / "annotations/panoptic_val2017"
    register_coco_panoptic(
        "mine", metadata, str(coco_download / "val2017"), str(labels), f"{labels}.json"
    )
    registered, from_files = open_dataset("mine"), open_dataset(str(coco_download))
    assert registered.classes.names == from_files.classes.names
    assert registered.classes.things == from_files.classes.things
    assert np.array_equal(read_class_name_map(registered), read_class_name_map(from_files))


def test_open_dataset_accepts_separate_thing_and_stuff_ids(tmp_path, request):
    request.addfinalizer(lambda: (DatasetCatalog.remove("mine"), MetadataCatalog.remove("mine")))
    write_coco_directory(tmp_path, [], [("a.png", CAR + 1, [])])
    record = {
        "file_name": str(tmp_path / "images/a.png"),
        "pan_seg_file_name": str(tmp_path / "panoptic/a.png"),
        "segments_info": [{"id": i + 1, "category_id": 0, "isthing": bool(i)} for i in range(2)],
    }
    DatasetCatalog.register("mine", lambda: [record])
    MetadataCatalog.get("mine").set(thing_classes=["car"], stuff_classes=["road"])
    assert np.array_equal(read_class_name_map(open_dataset("mine")), np.array(["road", "car"])[CAR])


@pytest.mark.parametrize(
    ("name", "message"),
    [(None, "`file_name` is null"), ("", '`file_name` is ""'), ("a\xa0b.png", r"a\\xa0b\.png")],
)
def test_open_dataset_reports_invalid_file_name(tmp_path, name, message):
    write_coco_directory(tmp_path, [], [("a b.png", 0 * CAR, [])])
    rewrite_json(tmp_path, lambda content: content["images"][0].update(file_name=name))
    with pytest.raises(InputError, match=message):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize("seed", range(8))
def test_coco_instances_decodes_pycocotools_rle(tmp_path, seed):
    rng = np.random.default_rng(seed)
    mask = (rng.random(SIZE) < rng.choice([0.01, 0.5, 0.98])).astype(np.uint8)
    counts = rle.encode(np.asfortranarray(mask))["counts"].decode()
    write_instances_dataset(
        tmp_path, "a.json", "images", dog={"segmentation": {**DOG_RLE, "counts": counts}}
    )
    is_dog = read_class_name_map(open_dataset(str(tmp_path))) == "dog"
    assert np.array_equal(is_dog, mask * (1 - CAR * (mask.sum() > CAR.sum())))


def get_matching_formats(path):
    return [
        name for name, label_format in get_label_formats().items() if label_format.matches(path)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_coco_formats_are_distinguished_in_every_encoding(tmp_path, encoding):
    categories = [{"id": 1, "name": "caf\u00e9", "isthing": 0}]
    frame = "a.png", 0 * CAR + 1, [{"id": 1, "category_id": 1}]
    directories = {
        "coco-panoptic": write_coco_directory(tmp_path / "a", categories, [frame]),
        "coco-instances": write_instances_dataset(tmp_path / "b", "a.json", "images"),
    }
    for name, directory in directories.items():
        expected = read_class_name_map(open_dataset(str(directory)))
        (index,) = directory.glob("*.json")
        text = json.dumps(json.loads(index.read_bytes()), indent=2, ensure_ascii=False)
        index.write_text(text, encoding=encoding)
        assert get_matching_formats(directory) == get_matching_formats(index) == [name]
        assert np.array_equal(read_class_name_map(open_dataset(str(directory))), expected)


def test_coco_instances_matches_despite_segments_info_field(tmp_path):
    write_instances_dataset(tmp_path, "a.json", "images", dog={"segments_info": []})
    assert np.array_equal(read_class_name_map(open_dataset(str(tmp_path))), EXPECTED)


@pytest.mark.parametrize(
    "content", [b"", b"\xff\xfe\x00", b"\x80", b"[]", b'{"annotations": [{"category_id": 1, ']
)
def test_open_dataset_names_unparsable_json(tmp_path, content):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.json is not COCO JSON"):
        open_dataset(str(tmp_path))


def test_open_dataset_names_unreadable_json(tmp_path):
    (tmp_path / "a.json").symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match=r"Cannot read .*a\.json: No such file"):
        open_dataset(str(tmp_path))
