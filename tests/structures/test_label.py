import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks

from udaplugins.structures import Label, Segment, WindowCounter, count_ids


@pytest.mark.parametrize("seed", range(10))
def test_label_run_length_methods_equal_pixelwise_results(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice(2**24, 7, replace=False)
    raw = rng.choice(values, rng.integers(3, 9, 2)).repeat(3, axis=0).repeat(2, axis=1)
    assert count_ids(raw) == dict(zip(*np.unique(raw, return_counts=True), strict=True))

    listed = [value for value in values[:5] if value in raw]
    label = Label.from_ids(raw, {v: Segment(v % 200) for v in [*values[:5], -1]})
    masks = np.stack([raw == value for value in listed])
    assert label.segments == [Segment(value % 200) for value in listed]
    assert np.array_equal(label.segment_map == np.arange(1, len(masks) + 1)[:, None, None], masks)
    assert np.array_equal(label.segment_map == 0, ~masks.any(axis=0))
    assert np.array_equal(label.compute_areas(), masks.sum(axis=(1, 2)))
    boxes = BitMasks(torch.from_numpy(masks)).get_bounding_boxes().tensor
    assert np.array_equal(label.compute_boxes(), boxes)


def test_with_class_ids_voids_unmapped_classes():
    label = Label(np.array([[1, 2, 3, 0]], np.int32), [Segment(0), Segment(1), Segment(2, True)])
    translated = label.with_class_ids([5, None, 4])
    assert translated.to_semantic_map(255, ignore_crowds=False).tolist() == [[5, 255, 4, 255]]
    assert translated.to_semantic_map(255, ignore_crowds=True).tolist() == [[5, 255, 255, 255]]


def test_window_counter_equals_pixelwise_count():
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 5, (9, 7), dtype=np.int32).repeat(3, axis=0).repeat(4, axis=1)
    label = Label(ids, [Segment(2), Segment(0), Segment(2, is_crowd=True), Segment(2)])
    semantic, count = label.to_semantic_map(255, ignore_crowds=True), WindowCounter(label, 4)
    for top, left, height, width in rng.integers(0, 26, (50, 4)):
        window = slice(top, top + height), slice(left, left + width)
        assert count(window).tolist() == [(semantic[window] == i).sum() for i in range(4)]


def test_compute_class_areas_excludes_void_and_crowds():
    ids = np.array([[1, 2, 2, 3, 4, 0]], np.int32)
    label = Label(ids, [Segment(0), Segment(2), Segment(2, is_crowd=True), Segment(2)])
    assert label.compute_class_areas(4).tolist() == [1, 0, 3, 0]
    assert Label(0 * ids, []).compute_class_areas(2).tolist() == [0, 0]
