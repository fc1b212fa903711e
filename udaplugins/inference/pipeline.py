"""From an image to its prediction: resize, split into windows, run the model, and merge.

Training's scores, `Predictor`, `predict`, the diagnostics and t-SNE all go through this module.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, groupby

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from udaplugins.config import (
    ResizeRule,
    SideRange,
    build_test_resize_rule,
    get_reference_range,
    to_settings,
)
from udaplugins.data import compute_resized_size, resize_ids, resize_image, to_image_tensor
from udaplugins.inference.augmented_views import View, ViewMerger, list_views
from udaplugins.inference.sliding_window import Window, WindowMerger, split_into_windows
from udaplugins.modeling import MIN_INPUT_SIDE, Features, PredictionOptions, Segmenter, resize_maps
from udaplugins.structures import Detection, Label, Prediction, Size
from udaplugins.utils import InputError

_GPU_BATCH_SIZE = 8
_MAX_PROBE_SIDE = 1024
_MIN_CROWDED_SIDE = 96  # A smaller window has too little context, and room for few objects.


@dataclass(frozen=True)
class InferenceOptions:
    resize_rule: ResizeRule = field(default=ResizeRule())
    known_sides: SideRange | None = None  # If given, images far from these sizes are refused.
    batch_size: int = 0
    max_pixels: int = 2600 * 1024  # Of the input of one forward pass
    max_output_bytes: int = 10**9  # Of the logits and masks of one forward pass
    capped_pixels: int = 0  # Larger inputs are split if they reach the limit on instances.
    window_side: int = 1024
    window_margin: int = 96
    crop_side: int = 512  # Of training crops, which sizes the windows on crowded images
    min_stuff_area: int = 2048
    score_threshold: float | None = None  # In place of the model's own
    views: tuple[View, ...] = ()  # Of test-time augmentation

    @classmethod
    def from_config(cls, cfg: CfgNode) -> InferenceOptions:
        window, settings = cfg.TEST.WINDOW, to_settings(cfg)
        if 4 * window.MARGIN > window.SIZE:
            raise InputError(f"TEST.WINDOW.MARGIN must be at most SIZE / 4, not {window.MARGIN}.")
        return cls(
            resize_rule=build_test_resize_rule(settings),
            known_sides=None if cfg.INPUT.SCALE_BY else get_reference_range(settings),
            batch_size=cfg.TEST.BATCH_SIZE,
            max_pixels=window.MAX_PIXELS,
            capped_pixels=window.CAPPED_CROPS * int(max(cfg.INPUT.CROP.SIZE)) ** 2,
            window_side=window.SIZE,
            window_margin=window.MARGIN,
            crop_side=int(max(cfg.INPUT.CROP.SIZE)),
            min_stuff_area=cfg.MODEL.FUSION.MIN_STUFF_AREA,
            views=list_views(cfg.TEST.AUG.SCALES, cfg.TEST.AUG.FLIP)
            if cfg.TEST.AUG.ENABLED
            else (),
        )

    def check_scale(self, size: Sequence[int], origin: str = "An image") -> None:
        if self.known_sides is not None:
            self.known_sides.check_side(min(size[:2]), origin)


@dataclass(frozen=True)
class InferencePipeline:
    """Runs a model in evaluation mode on (H, W, 3) uint8 RGB images, in bounded memory.

    If one forward pass would exceed the memory limits, or reaches the limit on instances, the map
    is made at the model's scale, in windows if necessary, and then resized.
    """

    model: Segmenter
    options: InferenceOptions

    def __call__(
        self, image: np.ndarray, *, with_logits: bool = False, with_all_detections: bool = False
    ) -> Prediction:
        """Return the prediction at the image's size. The flags do not affect its panoptic map."""
        return self.predict_images([image], with_logits, with_all_detections)[0]

    @torch.no_grad()
    def predict_images(
        self, images: Sequence[np.ndarray], with_logits: bool, with_all_detections: bool
    ) -> list[Prediction]:
        options, predictions = PredictionOptions(with_all_detections=with_all_detections), []
        for size, resized, whole in self._run_whole_images(images, options, with_logits):
            if whole is None or self._is_crowded(whole, resized):
                is_crowded = whole is not None
                needs_logits = with_logits and not is_crowded
                merger = self._run_windows(resized, options, needs_logits, is_crowded)
                merged = merger.build_prediction(self._get_min_stuff_area(resized, size))
                merged = _resize_prediction(merged, size)
                if whole is not None:  # The limit on instances does not affect these.
                    merged = replace(merged, semantic_map=whole.semantic_map, logits=whole.logits)
                whole = merged
            predictions.append(whole)
        return predictions

    @torch.no_grad()
    def defer_labels(self, images: Sequence[np.ndarray]) -> list[Callable[[], Label]]:
        """Run the network, and return a function per image that builds its panoptic map.

        The functions refer to no image, so that a huge one can be freed before its map exists.
        """
        options = PredictionOptions(with_all_detections=False)
        builders: list[Callable[[], Label]] = []
        for size, resized, whole in self._run_whole_images(images, options, with_logits=False):
            if whole is None or self._is_crowded(whole, resized):
                merger = self._run_windows(resized, options, False, whole is not None, True)
                min_area = self._get_min_stuff_area(resized, size)
                builders.append(partial(_build_resized_label, merger, min_area, size))
            else:
                builders.append(partial(Label, whole.label.segment_map, whole.segments))
        return builders

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        self.options.check_scale(image.shape)
        return resize_image(image, self.options.resize_rule.compute_factor(image.shape[:2]))

    def crop_probe(self, image: np.ndarray) -> np.ndarray:
        """Return the center of the resized image, for a measurement in bounded time."""
        image = self.resize_image(image)
        top, left = (max(side - _MAX_PROBE_SIDE, 0) // 2 for side in image.shape[:2])
        return image[top : top + _MAX_PROBE_SIDE, left : left + _MAX_PROBE_SIDE].copy()

    @property
    def max_batch_size(self) -> int:
        # On a CPU, a batch would change the rounding, and so the agreement between interfaces.
        default = 1 if self.model.device.type == "cpu" else _GPU_BATCH_SIZE
        return self.options.batch_size or default

    def get_batch_size(self, size: Size) -> int:
        """Return how many images of `size` share a forward pass, or 0 if one needs windows."""
        input_size = compute_resized_size(size, self.options.resize_rule.compute_factor(size))
        return min(self.max_batch_size, self._count_fitting_images(input_size, size))

    def split_image(self, size: Size) -> list[Window]:
        """Return windows of a resized image that each fit one forward pass."""
        if self._count_fitting_images(size, size):
            return split_into_windows(size, max(size), 0)
        side = max_side = self.options.window_side
        while side > max_side // 4 and not self._count_fitting_images((side, side), (side, side)):
            side //= 2
        return split_into_windows(size, side, self.options.window_margin * side // max_side)

    def extract_features(self, window: np.ndarray, semantic_only: bool = False) -> Features:
        images = self.model.stack_images([{"image": to_image_tensor(window)}])
        return self.model.extract_features(images, semantic_only)

    def _count_fitting_images(self, input_size: Size, output_size: Size) -> int:
        bytes_per_pixel = 4 * len(self.model.classes) + self.model.max_instances
        max_scale = max((view.scale for view in self.options.views), default=1)
        return min(
            int(self.options.max_pixels / max(max_scale, 1) ** 2) // math.prod(input_size),
            self.options.max_output_bytes // (math.prod(output_size) * bytes_per_pixel),
        )

    def _get_min_stuff_area(self, resized: np.ndarray, output_size: Size) -> float:
        return self.options.min_stuff_area * math.prod(resized.shape[:2]) / math.prod(output_size)

    def _run_model(
        self, images: Sequence[np.ndarray], options: PredictionOptions, with_logits: bool
    ) -> list[Prediction]:
        predictions = (self._predict_views if self.options.views else self._predict_batch)(
            images, options
        )
        return [x if with_logits else replace(x, logits=None) for x in predictions]

    def _predict_batch(
        self, images: Sequence[np.ndarray], options: PredictionOptions
    ) -> list[Prediction]:
        batch = self.model.stack_images([{"image": to_image_tensor(x)} for x in images])
        options = replace(options, score_threshold=self.options.score_threshold)
        return self.model.predict(self.model.extract_features(batch), options)

    def _predict_views(
        self, images: Sequence[np.ndarray], options: PredictionOptions
    ) -> list[Prediction]:
        area = options.min_stuff_area
        area = self.options.min_stuff_area if area is None else area
        mergers = [ViewMerger(self.model.classes, area) for _ in images]
        options = replace(
            options, output_sizes=options.output_sizes or [x.shape[:2] for x in images]
        )
        for view in self.options.views:
            predictions = self._predict_batch([view.apply_to(x) for x in images], options)
            for merger, prediction in zip(mergers, predictions, strict=True):
                merger.add_view(view, prediction)
            options = replace(options, with_all_detections=False)
        return [merger.build_prediction() for merger in mergers]

    def _run_whole_images(
        self, images: Sequence[np.ndarray], options: PredictionOptions, with_logits: bool
    ) -> Iterator[tuple[Size, np.ndarray, Prediction | None]]:
        """Yield each image's size, its resized pixels, and its prediction if one pass holds it."""
        for size, group in groupby(images, lambda image: image.shape[:2]):
            batch_size = self.get_batch_size(size)
            for batch in batched(map(self.resize_image, group), batch_size or 1, strict=False):
                options = replace(options, output_sizes=[size] * len(batch))
                outputs = self._run_model(batch, options, with_logits) if batch_size else [None]
                yield from ((size, *pair) for pair in zip(batch, outputs, strict=True))

    def _is_crowded(self, prediction: Prediction, image: np.ndarray) -> bool:
        size = image.shape[:2]
        can_split = max(size) > _MIN_CROWDED_SIDE and math.prod(size) > self.options.capped_pixels
        return can_split and prediction.is_saturated

    def _split_crowded_image(self, size: Size) -> list[Window]:
        """Return windows of 2.5 crops on a large image, and otherwise halves of the long side."""
        crop_side = self.options.crop_side
        if crop_side >= MIN_INPUT_SIDE and math.prod(size) > 9 * crop_side**2:
            return split_into_windows(size, 5 * crop_side // 2, crop_side // 3)
        margin = min(max(size) // 8, self.options.window_margin)
        return split_into_windows(size, -(-max(size) // 2) + 2 * margin, margin)

    def _run_windows(
        self,
        image: np.ndarray,
        options: PredictionOptions,
        with_logits: bool,
        is_crowded: bool,
        is_label_only: bool = False,
    ) -> WindowMerger:
        """A window that reaches the limit on instances is split again."""
        size, options = image.shape[:2], replace(options, min_stuff_area=0)
        merger = WindowMerger(size, self.model.classes, is_label_only)
        for window in self._split_crowded_image(size) if is_crowded else self.split_image(size):
            pixels = image[window.region]
            (prediction,) = self._run_model([pixels], options, with_logits)
            if self._is_crowded(prediction, pixels):
                prediction = self._run_windows(
                    pixels, options, with_logits, True
                ).build_prediction()
            merger.add_window(window, prediction)
        return merger


def _build_resized_label(merger: WindowMerger, min_stuff_area: float, size: Size) -> Label:
    label = merger.build_label(min_stuff_area)
    return Label(resize_ids(label.segment_map, size), label.segments)


def _resize_prediction(prediction: Prediction, size: Size) -> Prediction:
    """Resize a merged prediction: logits bilinearly, and maps and masks by nearest neighbor."""
    height, width = prediction.segment_map.shape
    if (height, width) == size:
        return prediction

    def resize_map(ids: Tensor, size: Size) -> Tensor:
        return torch.from_numpy(resize_ids(ids.numpy(), size))

    # The source row of each output row, and the source column of each output column
    rows = resize_map(torch.arange(height).int()[:, None], (size[0], 1))[:, 0]
    columns = resize_map(torch.arange(width).int()[None], (1, size[1]))[0]
    scale = [size[1] / width, size[0] / height] * 2

    def resize_detection(detection: Detection) -> Detection:
        ys, xs = detection.window
        top, bottom = np.searchsorted(rows.numpy(), [ys.start, ys.stop]).tolist()
        left, right = np.searchsorted(columns.numpy(), [xs.start, xs.stop]).tolist()
        mask = detection.mask[rows[top:bottom] - ys.start][:, columns[left:right] - xs.start]
        box = np.multiply(detection.box, scale).tolist()
        return detection._replace(box=box, mask=mask, top=top, left=left)

    return Prediction(
        resize_map(prediction.segment_map, size),
        prediction.segments,
        resize_map(prediction.semantic_map, size),
        None if prediction.logits is None else resize_maps(prediction.logits[None], size)[0],
        [resize_detection(detection) for detection in prediction.detections],
    )
