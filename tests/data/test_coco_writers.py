"""Our COCO files, as pycocotools, panopticapi and Detectron2 read them."""

import json
import tracemalloc

import numpy as np
import pytest
from detectron2.data.datasets import load_coco_json
from panopticapi.utils import rgb2id
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from udaplugins.data import get_label_formats, open_dataset
from udaplugins.data.formats import run_lengths
from udaplugins.data.formats.coco import coco_panoptic
from udaplugins.structures import Category, ClassTable, Label, Segment

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

CLASSES = ClassTable(
    tuple(Category(x, (1, 2, 3), x == "car") for x in ("sky", "background", "car"))
)
SEGMENTS = [Segment(1), Segment(0), Segment(2, True), Segment(2, score=0.25), *[Segment(2)] * 300]


def write_label(directory, name, ids):
    writer = get_label_formats()[name].create_writer(directory, CLASSES)
    writer.write_dataset([("a.png", Label(ids, SEGMENTS))])
    return directory / writer.index_files[0]


@pytest.fixture
def ids(monkeypatch):
    """Random segment ids, which are encoded in several strips."""
    for module in (coco_panoptic, run_lengths):
        monkeypatch.setattr(module, "STRIP_PIXELS", 100)
    ids = np.arange(37 * 41, dtype=np.int32) % (len(SEGMENTS) + 1)
    return np.random.default_rng(0).permutation(ids).reshape(37, 41).repeat(2, axis=0)


def test_coco_instances_writer_agrees_with_pycocotools(tmp_path, ids):
    index = write_label(tmp_path, "coco-instances", ids)
    coco = COCO(index)
    assert {i: x["name"] for i, x in coco.cats.items()} == {1: "sky", 2: "car"}
    assert list(coco.anns) == list(range(1, len(SEGMENTS)))
    for segment_id, annotation in enumerate(coco.anns.values(), 2):
        rows, columns = np.nonzero(ids == segment_id)
        assert np.array_equal(coco.annToMask(annotation), ids == segment_id)
        assert annotation["area"] == rle.area(annotation["segmentation"]) == len(rows)
        assert annotation["bbox"] == [
            min(columns),
            min(rows),
            np.ptp(columns) + 1,
            np.ptp(rows) + 1,
        ]
    fields = [(x["category_id"], x["iscrowd"], x.get("score")) for x in coco.anns.values()]
    assert fields[:4] == [(1, 0, None), (2, 1, 1), (2, 0, 0.25), (2, 0, 1)]
    (entry,) = load_coco_json(str(index), str(tmp_path / "images"))
    assert len(entry["annotations"]) == len(SEGMENTS) - 1


def test_coco_panoptic_writer_agrees_with_panopticapi(tmp_path, ids):
    content = json.loads(write_label(tmp_path, "coco-panoptic", ids).read_text())
    assert np.array_equal(rgb2id(np.array(Image.open(tmp_path / "panoptic/a.png"))), ids)
    infos = content["annotations"][0]["segments_info"]
    assert [info["area"] for info in infos] == np.bincount(ids.ravel())[1:].tolist()
    assert [info.get("score") for info in infos[:5]] == [None, None, 1, 0.25, 1]


def test_coco_instances_reads_own_file_without_objects(tmp_path, caplog):
    write_label(tmp_path, "coco-instances", np.ones((2, 3), np.int32))
    dataset = open_dataset(str(tmp_path), need_images=False)
    assert dataset.read_label(dataset.records[0]).segments == [Segment(0)]
    assert not caplog.text


@pytest.mark.parametrize("name", ["coco-panoptic", "coco-instances"])
def test_coco_writers_need_less_memory_than_segment_map(tmp_path, name, ids):
    large_ids = ids[:4, :4].repeat(100, axis=0).repeat(1000, axis=1)
    tracemalloc.start()
    write_label(tmp_path, name, large_ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large_ids.nbytes / 4


@pytest.mark.parametrize(("left", "top"), [(0, 0), (-2, -1), (3, 2), (9, 0), (0, -9)])
def test_convert_crop_to_rle_clips_mask_to_image(left, top):
    mask, padded = np.random.default_rng(0).random((5, 4)) < 0.7, np.zeros((30, 30), bool)
    padded[10 + top : 15 + top, 10 + left : 14 + left] = mask
    encoded = run_lengths.convert_crop_to_rle(mask, left, top, (5, 6))
    assert np.array_equal(rle.decode(encoded), padded[10:15, 10:16])
