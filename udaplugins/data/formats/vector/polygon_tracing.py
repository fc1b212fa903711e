"""Tracing masks to polygons that a person can edit.

A polygon is an (N, 2) array of x and y, where (0, 0) is the image's top left corner.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as rle

_MIN_IOU = 0.97  # Of each mask with its polygons


def trace_polygons(
    mask: np.ndarray, origin: tuple[int, int], changed_pixels: Counter[str]
) -> list[np.ndarray]:
    """Return a polygon for each connected part of `mask`, whose top left is at `origin` (x, y).

    Holes are joined to their outline by bridges. The error is added to `changed_pixels`.
    """
    # At twice the resolution, vertices lie a quarter pixel inside the outline. Then rasterizers
    # that test pixel centers (COCO) agree with those that truncate and include the outline.
    doubled = mask.view(np.uint8).repeat(2, axis=1).repeat(2, axis=0)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3].tolist()
    expected = rle.encode(np.asfortranarray(mask.view(np.uint8)))
    area = int(rle.area(expected))
    max_tolerance = min(max(0.015 * area**0.5, 0.9), 2.0)  # In pixels
    for tolerance in (*(max_tolerance * x for x in (1, 0.8, 0.65, 0.5, 0.3)), 0):  # 0 is exact.
        if not (polygons := _simplify_contours(contours, parents, tolerance)):
            continue
        actual = rle.merge(rle.frPyObjects([x.ravel() for x in polygons], *mask.shape))
        intersection = int(rle.area(rle.merge([actual, expected], intersect=True)))
        union = area + int(rle.area(actual)) - intersection
        if intersection >= _MIN_IOU * union:
            break
    if union > intersection:
        changed_pixels["outline simplification"] += union - intersection
    return [polygon + origin for polygon in polygons]


def _simplify_contours(
    contours: Sequence[np.ndarray], parents: Sequence[int], tolerance: float
) -> list[np.ndarray]:
    """`parents` has each hole's outline index, and -1 for outlines. Collapsed rings are dropped."""
    outlines, holes = {}, defaultdict(list)
    for index, (contour, parent) in enumerate(zip(contours, parents, strict=True)):
        vertices = cv2.approxPolyDP(contour, 2 * tolerance, closed=True) if tolerance else contour
        if len(vertices) >= 3:
            ring = vertices[:, 0] / 2 + 0.25
            if len(ring) == 4 and np.ptp(ring, axis=0).max() < 1:
                ring = ring.round()  # Readers take a polygon smaller than a pixel for an error.
            if parent < 0:
                outlines[index] = ring
            else:
                holes[parent].append(ring)
    return [join_polygons([outline, *holes[index]]) for index, outline in outlines.items()]


def join_polygons(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Join polygons to the first by bridges of zero width, between their nearest vertices."""
    first, *others = polygons
    if not others:
        return first
    from scipy.spatial import KDTree

    tree, bridges = KDTree(first), []
    for polygon in others:
        distances, indices = tree.query(polygon)
        start = distances.argmin()
        index = indices[start]
        bridges.append((index, np.vstack([polygon[start:], polygon[: start + 1], first[index]])))
    positions = np.concatenate([np.full(len(vertices), index + 1) for index, vertices in bridges])
    return np.insert(first, positions, np.vstack([vertices for _, vertices in bridges]), axis=0)
