"""Running a model file on images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import Metadata
from detectron2.modeling import build_model
from PIL import Image
from torch import Tensor

from udaplugins.checkpoint import ModelFile
from udaplugins.config import KEYS, parse_model_overrides, parse_overrides, update_config
from udaplugins.data import read_image, to_8_bits, write_image
from udaplugins.inference.image_arguments import convert_to_pixels, is_batch
from udaplugins.inference.pipeline import InferenceOptions, InferencePipeline
from udaplugins.modeling import Segmenter, check_model_config, enable_cuda_graphs
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import check_choice, configure_allocator
from udaplugins.viz import downscale_for_overlay, draw_overlay

type ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image | Tensor


class PredictionResult(dict[str, Any]):
    """Detectron2's `sem_seg`, `instances` and `panoptic_seg`, at the image's own size.

    Attributes:
        label: the panoptic map, as `Predictor.label` returns it.
    """

    def __init__(
        self, outputs: dict[str, Any], label: Label, classes: ClassTable, image: np.ndarray
    ) -> None:
        super().__init__(outputs)
        self.label, self._classes, self._image = label, classes, image

    def draw(self) -> np.ndarray:
        """Return the image with its segments drawn over it, as (H, W, 3) uint8 RGB."""
        return draw_overlay(downscale_for_overlay(self._image), self.label, self._classes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `draw` returns as PNG or JPEG."""
        path = Path(path).expanduser()
        check_choice(f"The suffix of {path}", path.suffix.lower(), [".png", ".jpg", ".jpeg"])
        write_image(path, self.draw())


class Predictor:
    """Runs a model file. It needs no config file, dataset or network access.

    An image is a file's path, a PIL image, an (H, W, 3) RGB array or a (3, H, W) tensor. Several
    are a list, another iterable, or one array or tensor of four dimensions, and give a list.

    Args:
        model_file: a model file or checkpoint.
        overrides: `[KEY, VALUE, ...]` to apply to its config. Plugin files are imported only if
            `PLUGINS` is among these, never because the model file lists them.

    Attributes:
        cfg: the file's config, after `overrides`.
        classes: the class table.
        metadata: class names and colors, for Detectron2's `Visualizer`.
    """

    def __init__(self, model_file: str | Path, overrides: Sequence[Any] = ()) -> None:
        typed_values = parse_overrides(overrides)
        stored = ModelFile.read(model_file, typed_values.get("PLUGINS", ()))
        self.cfg, self.model_file, stored_settings = stored.cfg, stored.path, stored.settings
        settings = parse_model_overrides(stored_settings, typed_values)
        self.changed_settings = {
            key: value
            for key, value in settings.items()
            if value != stored_settings[key] and not (key in KEYS and KEYS[key].is_incidental)
        }
        update_config(self.cfg, settings)
        check_model_config(self.cfg)
        self.cfg.freeze()
        model_cfg = self.cfg.clone()
        model_cfg.DATASETS.update(TRAIN=(), TEST=())  # Leaves the global MetadataCatalog unchanged
        self.model: Segmenter = build_model(model_cfg).eval()
        stored.load_into(self.model)
        if self.model.device.type == "cpu":
            configure_allocator()
        if self.cfg.MODEL.CUDA_GRAPHS:
            enable_cuda_graphs(self.model)
        self.pipeline = InferencePipeline(self.model, InferenceOptions.from_config(self.cfg))
        self.classes = self.model.classes
        self.metadata = Metadata(**self.classes.to_metadata())

    def read(self, path: str | os.PathLike[str]) -> np.ndarray:
        """Return an image file as upright (H, W, 3) uint8 RGB, scaled by the white level."""
        return read_image(Path(path), self.cfg.INPUT.WHITE_LEVEL, self.cfg.INPUT.CHANNELS)

    def __call__(self, image: ImageLike | Iterable[ImageLike]) -> Any:
        """Return a `PredictionResult` for one image, or a list of them for several."""
        results = []
        for batch in self._read_batches(image):
            predictions = self.pipeline.predict_images(
                batch,
                with_logits=True,
                with_all_detections=True,
            )
            for pixels, prediction in zip(batch, predictions, strict=True):
                outputs = prediction.to_detectron2(self.classes, self.model.device)
                results.append(PredictionResult(outputs, prediction.label, self.classes, pixels))
        return results if is_batch(image) else results[0]

    def label(self, image: ImageLike | Iterable[ImageLike]) -> Any:
        """Return only the panoptic map as a `Label`, in bounded memory, or a list for several."""
        batches = map(self.pipeline.defer_labels, self._read_batches(image))
        labels = [build_label() for build_label in chain.from_iterable(batches)]
        return labels if is_batch(image) else labels[0]

    def _read_batches(self, images: Any) -> Iterator[list[np.ndarray]]:
        """Read each batch while the one before it is processed."""
        if not is_batch(images):
            return iter([[self._to_array(images)]])
        return self._prefetch_batches(images)

    def _prefetch_batches(self, images: Iterable[ImageLike]) -> Iterator[list[np.ndarray]]:
        with ThreadPoolExecutor() as pool:
            groups = batched(images, self.pipeline.max_batch_size, strict=False)
            reads = (pool.map(self._to_array, group) for group in chain(groups, [()]))
            yield from (list(current) for current, _ in pairwise(reads))

    def _to_array(self, image: ImageLike) -> np.ndarray:
        if isinstance(image, str | os.PathLike):
            pixels = self.read(image)
            self.pipeline.options.check_scale(pixels.shape, str(image))
            return pixels
        pixels = convert_to_pixels(image, self.cfg.INPUT.CHANNELS)
        return to_8_bits(pixels, self.cfg.INPUT.WHITE_LEVEL, "an image array")
