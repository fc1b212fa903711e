"""Transforms of one sample. All randomness comes from a generator that is passed in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image

from udaplugins.config import ResizeRule
from udaplugins.utils import InputError, check_choice, check_pixel_limit

Window = tuple[slice, slice]
_FLIP_AXES = {"none": None, "horizontal": 1, "vertical": 0}


def compute_resized_size(size: Sequence[int], factor: float) -> tuple[int, int]:
    return max(int(size[0] * factor + 0.5), 1), max(int(size[1] * factor + 0.5), 1)


def resize_image(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize bilinearly without antialiasing, as EDAPS does."""
    height, width = compute_resized_size(image.shape, factor)
    if (height, width) == image.shape[:2]:
        return image
    check_pixel_limit(width, height, f"At the model's scale, {factor:.3g} times its size, an image")
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)


def resize_bicubic(image: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize to (height, width) with antialiasing, as ELDA and Mapillary's protocol do."""
    return np.asarray(Image.fromarray(image).resize((shape[1], shape[0]), Image.Resampling.BICUBIC))


def resize_ids(id_map: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if id_map.shape == tuple(shape):
        return id_map
    return cv2.resize(id_map, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def to_image_tensor(image: np.ndarray) -> torch.Tensor:
    """(H, W, 3) -> (3, H, W), in the same dtype."""
    return torch.from_numpy(image.transpose(2, 0, 1).copy())


@dataclass(frozen=True)
class Scale:
    """How a dataset's images are resized for training."""

    short_sides: Sequence[int] = (0,)  # To sample from. 0 keeps the size.
    rule: ResizeRule = field(default=ResizeRule())  # It gets the sampled `short_side`.
    stretch_to: Sequence[int] = ()  # (height, width), applied first
    max_zoom: float = 1.0

    @classmethod
    def from_config(cls, cfg: CfgNode, is_source: bool) -> Scale:
        node, role = cfg.INPUT, "TRAIN" if is_source else "TARGET"
        short_sides, sampling = node[f"MIN_SIZE_{role}"], node.MIN_SIZE_TRAIN_SAMPLING
        check_choice("INPUT.MIN_SIZE_TRAIN_SAMPLING", sampling, ["choice", "range"])
        if sampling == "range":
            short_sides = range(min(short_sides), max(short_sides) + 1)
        reference_side = node.TRAIN_REFERENCE_SIDES[0 if is_source else 1]
        is_field_of_view = node.SCALE_BY == "field_of_view"
        rule = ResizeRule(0, node[f"MAX_SIZE_{role}"], reference_side, is_field_of_view)
        return cls(short_sides, rule, node.STRETCH_TRAIN_TO if is_source else (), node.MAX_ZOOM)

    def resize_randomly(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.stretch_to:
            image = resize_bicubic(image, self.stretch_to)
        rule = replace(self.rule, short_side=int(rng.choice(self.short_sides)))
        factor = rule.compute_factor(image.shape[:2])
        if self.max_zoom > 1:  # Each side is rounded, and the lower ratio counts.
            zoom = factor * self.max_zoom ** rng.random()
            short_side, long_side = sorted(image.shape[:2])
            factor = round(zoom * short_side) / short_side
            if not rule.short_side:
                factor = min(factor, round(zoom * long_side) / long_side)
        return resize_image(image, factor)


@dataclass(frozen=True)
class CropGeometry:
    """How a training crop was cut from its image."""

    size: Sequence[int]  # Of the resized image
    window: Window
    flip_axis: int | None

    def crop_and_flip(self, resized: np.ndarray) -> np.ndarray:
        if self.flip_axis is None:
            return np.ascontiguousarray(resized[self.window])
        return cv2.flip(resized[self.window], self.flip_axis)

    def apply_to_ids(self, id_map: np.ndarray) -> np.ndarray:
        """Return the crop's part of a map that covers the whole image, at any scale."""
        return self.crop_and_flip(resize_ids(id_map, self.size))


@dataclass(frozen=True)
class Augmentation:
    """The random crop and flip of training samples."""

    crop_size: Sequence[int] | None = None  # (height, width). A smaller image is kept whole.
    flip_axis: int | None = 1

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Augmentation:
        crop = cfg.INPUT.CROP
        if crop.ENABLED:
            check_choice("INPUT.CROP.TYPE", crop.TYPE, ["absolute"])
            if len(crop.SIZE) != 2 or not all(isinstance(n, int) and n > 0 for n in crop.SIZE):
                raise InputError(f"INPUT.CROP.SIZE must be [height, width], not {crop.SIZE}.")
        return cls(crop.SIZE if crop.ENABLED else None, _FLIP_AXES[cfg.INPUT.RANDOM_FLIP])

    def sample_window(self, shape: Sequence[int], rng: np.random.Generator) -> Window:
        height, width = self.crop_size or shape[:2]
        top = rng.integers(max(shape[0] - height, 0) + 1)
        left = rng.integers(max(shape[1] - width, 0) + 1)
        return slice(top, top + height), slice(left, left + width)

    def sample_geometry(
        self, size: Sequence[int], window: Window, rng: np.random.Generator
    ) -> CropGeometry:
        is_flipped = self.flip_axis is not None and rng.random() < 0.5
        return CropGeometry(size, window, self.flip_axis if is_flipped else None)


def apply_color_distortion(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply SSD's distortion (Liu et al., 2016) to uint8 RGB. Each change has probability 1/2."""

    def sample_parameter(identity: float, max_delta: float) -> float:
        return identity + rng.uniform(-max_delta, max_delta) * rng.integers(2)

    contrast, contrast_is_first = sample_parameter(1, 0.5), rng.integers(2)
    image = _scale_and_shift(image, 1, sample_parameter(0, 32))
    image = _scale_and_shift(image, contrast if contrast_is_first else 1)
    saturation, hue = sample_parameter(1, 0.5), round(sample_parameter(0, 18))
    if saturation != 1 or hue:
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)  # Hue runs from 0 to 179.
        hsv[..., 0] = (hsv[..., 0].astype(np.int16) + hue) % 180
        hsv[..., 1] = _scale_and_shift(hsv[..., 1], saturation)
        image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return _scale_and_shift(image, 1 if contrast_is_first else contrast)


def _scale_and_shift(pixels: np.ndarray, factor: float, shift: float = 0) -> np.ndarray:
    return cv2.LUT(pixels, (np.arange(256) * factor + shift).round().clip(0, 255).astype(np.uint8))


def compute_edge_targets(image: np.ndarray, sigma: float) -> torch.Tensor:
    """Return the (H, W) bool Canny edges of an RGB image, at scikit-image's default thresholds."""
    from skimage.feature import canny  # Slow to import, and most runs do not need it.

    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32) / 255
    return torch.from_numpy(canny(gray, sigma))
