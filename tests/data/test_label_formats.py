"""The registry of label formats, and how a run opens its datasets."""

import json
from collections import Counter

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from tests.support import (
    TINY_RESNET_OVERRIDES,
    TOY_CLASSES,
    build_tiny_config,
    save_png,
    write_coco_directory,
)
from udaplugins.data import (
    LABEL_FORMAT_REGISTRY,
    ImageNamer,
    LabeledDataset,
    LabelFormat,
    build_train_loader,
    get_label_formats,
    make_record,
    open_dataset,
    register_dataset,
    resolve_classes,
)
from udaplugins.engine import train
from udaplugins.structures import Category, ClassTable, Label, Segment
from udaplugins.utils import InputError

WRITABLE_FORMATS = [
    name
    for name, label_format in get_label_formats().items()
    if type(label_format).create_writer is not LabelFormat.create_writer
]
POLYGON_FORMATS = ("yolo", "labelme")  # All others must be exact.
SCORED_FORMATS = ("coco-panoptic", "coco-instances", "cvat")
IMAGE_NAMES = (
    "a.png",
    "A.jpg",
    "sub/a.png",
    "sub/\u00e9 b.1.png",
    "-50%20 <&>'#.png",
    "c.d.jpeg",
)
THING_NAMES = ("=1+1", 'caf\u00e9 <a> & "b"', "no", "007")
STUFF_NAMES = ("sky: #1, blue", "null")


def build_classes(has_background):
    names = [*THING_NAMES[:2], *STUFF_NAMES, *["background"] * has_background, *THING_NAMES[2:]]
    categories = (Category(x, (i, 2 * i, 200), x in THING_NAMES) for i, x in enumerate(names))
    return ClassTable(tuple(categories))


def sample_label(rng, classes, speck_count):
    """Return stuff, void, crowds, and things that have holes, several parts or a single pixel."""
    size = rng.integers(60, 100, 2)
    rows, columns = np.indices(size)

    def sample_ring():
        (y, x), radii = rng.random(2) * size, rng.uniform(4, 20, 2)
        distance = np.hypot((rows - y) / radii[0], (columns - x) / radii[1])
        return (distance < 1) & (distance >= rng.choice([0, 0.5]))

    segments = [Segment(i) for i, category in enumerate(classes) if not category.is_thing]
    ids = 1 + (rows + columns) // 25 % len(segments)
    ids[sample_ring()] = 0
    crowds = [Segment(class_id, is_crowd=True) for class_id in classes.things[:2]]
    things = [
        Segment(x, score=rng.integers(1, 9) / 8) for x in rng.choice(classes.things, 6).tolist()
    ]
    for segment in crowds + things:
        segments.append(segment)
        for _ in range(rng.integers(1, 3)):
            ids[sample_ring()] = len(segments)
    ids[-4:].flat[:speck_count] = len(segments) + 1 + np.arange(min(speck_count, ids[-4:].size))
    segments += [Segment(classes.things[0])] * speck_count
    return Label.from_ids(ids, dict(enumerate(segments, 1)))


def to_segment_set(label, classes, has_scores):
    """Return a value that is independent of the order of the segments and of the classes."""
    return {
        (classes[x.class_id].name, x.is_crowd, has_scores and x.score, mask.tobytes())
        for i, x in enumerate(label.segments, 1)
        if (mask := np.packbits(label.segment_map == i)).any()
    }


def compute_object_ious(expected, classes, actual, actual_classes):
    """Return the best IoU within its class of each object that has over 100 pixels."""
    names = [actual_classes[segment.class_id].name for segment in actual.segments]
    for segment_id, segment in enumerate(expected.segments, 1):
        mask, category = expected.segment_map == segment_id, classes[segment.class_id]
        if category.is_thing and mask.sum() > 100:
            overlaps = np.bincount(actual.segment_map[mask], minlength=len(names) + 1)[1:]
            ious = overlaps / (mask.sum() + actual.compute_areas() - overlaps)
            yield max(ious * [name == category.name for name in names])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITABLE_FORMATS)
def test_label_format_round_trips_random_labels(tmp_path, name, seed):
    rng, classes = np.random.default_rng(seed), build_classes(has_background=seed % 2)
    # With 260 specks, segment ids exceed one byte.
    labels = [sample_label(rng, classes, 260 * (i == 0)) for i in range(len(IMAGE_NAMES) - 1)]
    labels.insert(1, Label(np.zeros((3, 5), np.int32), []))
    writer, namer = get_label_formats()[name].create_writer(tmp_path, classes), ImageNamer()
    expected, entries = {}, []
    for image, label in zip(map(namer.assign_name, IMAGE_NAMES), labels, strict=True):
        path = tmp_path / writer.get_image_file(image)
        save_png(path, np.zeros(label.segment_map.shape, np.uint8))
        expected[str(path)] = label
        entries.append(writer.write_label(image, label))
    writer.write_index(json.loads(json.dumps(entries)))

    assert [key for key, x in get_label_formats().items() if x.matches(tmp_path)] == [name]
    dataset = open_dataset(str(tmp_path))
    actual = {record["file_name"]: dataset.read(record)[1] for record in dataset.records}
    assert actual.keys() == expected.keys()
    if name in POLYGON_FORMATS:
        pairs = [(expected[path], classes, actual[path], dataset.classes) for path in expected]
        assert np.mean([iou for pair in pairs for iou in compute_object_ious(*pair)]) >= 0.95
        return
    assert not +writer.changed_pixels
    assert {(x.name, x.is_thing) for x in dataset.classes} == {
        (x.name, x.is_thing) for x in classes
    }
    for path, label in expected.items():
        actual_segments = to_segment_set(actual[path], dataset.classes, name in SCORED_FORMATS)
        assert actual_segments == to_segment_set(label, classes, name in SCORED_FORMATS)


class NumpyFormat(LabelFormat):
    """Each `x.png` has its class ids in `x.npy`."""

    name = "numpy"

    def matches(self, path):
        return any(path.glob("*.npy"))

    def read(self, path):
        def read_label(record):
            segments = {class_id: Segment(class_id) for class_id in range(len(TOY_CLASSES))}
            return Label.from_ids(np.load(record["label_file_name"]), segments)

        records = [make_record(x.with_suffix(".png"), path, x) for x in sorted(path.glob("*.npy"))]
        return LabeledDataset(str(path), records, TOY_CLASSES, read_label)


@pytest.fixture
def numpy_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(LABEL_FORMAT_REGISTRY, "_obj_map", dict(LABEL_FORMAT_REGISTRY))
    LABEL_FORMAT_REGISTRY.register(NumpyFormat)
    class_ids = np.full((64, 96), 2, np.uint8)
    class_ids[:32] = 3
    np.save(tmp_path / "a.npy", class_ids)
    save_png(tmp_path / "a.png", class_ids)
    return tmp_path


def test_plugin_format_works_as_training_dataset(numpy_dataset):
    cfg = build_tiny_config({"DATASETS.TRAIN": numpy_dataset})
    assert resolve_classes(cfg) == TOY_CLASSES
    sample = next(iter(build_train_loader(cfg)))[0]
    assert np.array_equal(sample["sem_seg"], np.load(numpy_dataset / "a.npy"))
    assert sample["instances"].gt_boxes.tensor.tolist() == [[0, 0, 96, 32]]


def test_open_dataset_names_both_matching_formats(numpy_dataset):
    write_coco_directory(numpy_dataset, [], [("a.png", np.zeros((2, 2), int), [])])
    with pytest.raises(InputError, match="matches the formats coco-panoptic and numpy"):
        open_dataset(str(numpy_dataset))


def test_create_writer_rejects_read_only_format(tmp_path):
    with pytest.raises(InputError, match="numpy can be read, but not written"):
        NumpyFormat().create_writer(tmp_path, TOY_CLASSES)


def test_train_lists_each_dataset_once(scene_data, tmp_path, request):
    call_counts = Counter()

    def register_counted_dataset(name, dataset):
        def list_records():
            call_counts[name] += 1
            return dataset.records

        register_dataset(name, list_records, dataset.classes, dataset.read_label)
        request.addfinalizer(lambda: (DatasetCatalog.remove(name), MetadataCatalog.remove(name)))
        return name

    names = {
        key: register_counted_dataset(f"counted_{path.name}", open_dataset(str(path)))
        for key, path in scene_data.items()
    }
    settings = {"UDA.SIGNS.PERIOD": 1, "TEST.EVAL_PERIOD": 1, "TEST.SAVE_PREDICTIONS": True}
    train(build_tiny_config(TINY_RESNET_OVERRIDES | names | settings | {"OUTPUT_DIR": tmp_path}))
    assert call_counts == dict.fromkeys(names.values(), 1)
