"""The scale at which a model sees images, where their sizes differ.

A short side, such as `INPUT.MIN_SIZE_TEST`, with a reference side defines a scale factor: their
ratio. Without a reference side, every image gets the short side, as in Detectron2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from udaplugins.config.values import Settings
from udaplugins.utils import InputError

_SIZE_TOLERANCE = 1.5  # Within this ratio of sizes, both readings of INPUT.SCALE_BY are close.


class SideRange(NamedTuple):
    """Short sides of a dataset's images, in pixels. The value of `INPUT.REFERENCE_SIDES`."""

    low: int
    median: int
    high: int

    def check_side(self, short_side: int, origin: str) -> None:
        """Raise if `INPUT.SCALE_BY` would matter for an image with this short side."""
        if not self.low / _SIZE_TOLERANCE <= short_side <= self.high * _SIZE_TOLERANCE:
            expected = self.low if self.low == self.high else f"{self.low} to {self.high}"
            raise InputError(
                f"{origin} has a short side of {short_side} pixels, but the training images have "
                f"{expected}, so its scale is ambiguous. Set INPUT.SCALE_BY to magnification if a "
                "pixel covers the same area in all images (microscopy, aerial), or to "
                "field_of_view if all show about as much of a scene (cameras)."
            )


@dataclass(frozen=True)
class ResizeRule:
    """Maps an image's size to the size that the network gets."""

    short_side: int = 0  # 0 keeps the size of an image that has the reference side.
    max_side: int = 4096  # Applies only without a reference side
    reference_side: int = 0
    is_field_of_view: bool = False

    def compute_factor(self, size: Sequence[int]) -> float:
        if not self.reference_side:
            return min(self.short_side / min(size), self.max_side / max(size)) or 1
        short_side = self.short_side or self.reference_side
        return short_side / (min(size) if self.is_field_of_view else self.reference_side)


def get_reference_range(settings: Settings) -> SideRange | None:
    sides = settings["INPUT.REFERENCE_SIDES"]
    return SideRange(*sides) if sides else None


def build_test_resize_rule(settings: Settings) -> ResizeRule:
    short_side, scale_by = settings["INPUT.MIN_SIZE_TEST"], settings["INPUT.SCALE_BY"]
    reference = get_reference_range(settings)
    if reference is None and scale_by and (scale_by == "magnification") == bool(short_side):
        raise InputError(
            f"INPUT.SCALE_BY {scale_by} needs the size of the training images, which this model "
            'does not store. Give their short side, as in INPUT.REFERENCE_SIDES "[512, 512, 512]".'
        )
    median = reference.median if reference else 0
    return ResizeRule(
        short_side, settings["INPUT.MAX_SIZE_TEST"], median, scale_by == "field_of_view"
    )
