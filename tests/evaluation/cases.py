"""Random ground truth, and predictions that are partly right."""

import numpy as np

from tests.support import TOY_CLASSES

CATEGORIES = [
    {"id": 10 * i + 3, "name": category.name, "isthing": int(category.is_thing)}
    for i, category in enumerate(TOY_CLASSES)
]


def generate_truth(rng, size=(48, 64)):
    """Return an id map of overlapping boxes, with void, and its segments, some of them crowds."""
    ids = np.zeros(size, int)
    segments = []
    for segment_id in rng.choice(2**24 - 1, 16, replace=False).tolist():
        (top, left), (height, width) = rng.integers(0, size), rng.integers(4, 30, 2)
        ids[top : top + height, left : left + width] = segment_id + 1
        category = CATEGORIES[rng.integers(len(CATEGORIES))]
        is_crowd = int(category["isthing"] and rng.random() < 0.3)
        segments.append({"id": segment_id + 1, "category_id": category["id"], "iscrowd": is_crowd})
    return ids, select_present_segments(ids, segments)


def perturb_truth(rng, ids, segments, categories):
    """Shift the map, mislabel some segments, void one and add a few."""
    ids = np.roll(ids, rng.integers(-3, 4, 2), axis=(0, 1))
    ids[ids == segments[0]["id"]] = 0
    segments = [{"id": s["id"], "category_id": s["category_id"]} for s in segments]
    for segment in segments:
        if rng.random() < 0.2:
            segment["category_id"] = categories[rng.integers(len(categories))]["id"]
    for new_id in range(1, 6):
        top, left = rng.integers(0, ids.shape)
        ids[top : top + ids.shape[0] // 7, left : left + ids.shape[1] // 7] = new_id
        segments.append({**segments[rng.integers(len(segments))], "id": new_id})
    return ids, select_present_segments(ids, segments)


def select_present_segments(ids, segments):
    return [segment for segment in segments if segment["id"] in ids]
