"""Generated files with the formats, sizes and about the entropy of the papers' datasets."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from udaplugins.data.images import write_image
from udaplugins.utils import get_cached_path

NUM_FRAMES = 8
SYNTHIA_INSTANCES = 150
_SYNTHIA_STUFF, _SYNTHIA_THINGS = (1, 2, 6, 4, 3), (8, 10, 11, 12, 17, 19)
_CITYSCAPES_STUFF, _CITYSCAPES_THINGS = (23, 11, 21, 8, 7), (24, 25, 26, 28, 32, 33)


def get_datasets_root() -> Path:
    """Return a directory to use as `DETECTRON2_DATASETS`, writing it on first use."""
    return get_cached_path("benchmark-data-1", _write_datasets)


def draw_street(size: tuple[int, int], instances: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a grainy RGB image, and its regions: five wavy bands from 0, then the instances."""
    rng, (height, width) = np.random.default_rng(seed), size
    waves = cv2.resize(rng.normal(0, 0.3, (6, 12)), (width, height), interpolation=cv2.INTER_CUBIC)
    regions = (np.linspace(0, 5, height)[:, None] + waves).clip(0, 4).astype(np.int32)
    radii = np.sort(rng.lognormal(np.log(height / 35), 0.7, instances))[::-1]
    for number, radius in enumerate(radii, 5):
        center = int(rng.uniform(0, width)), int(rng.uniform(0.25, 0.95) * height)
        axes = int(radius * rng.uniform(0.4, 1.2)) + 1, int(radius) + 1
        cv2.ellipse(regions, center, axes, 0, 0, 360, (number,), cv2.FILLED)
    grain = cv2.GaussianBlur(rng.standard_normal((*size, 3), np.float32) * 8, (3, 3), 0.8)
    image = rng.uniform(30, 220, (instances + 5, 3))[regions] + 20 * waves[..., None] + grain
    return image.clip(0, 255).astype(np.uint8), regions


def _assign_classes(
    regions: np.ndarray, stuff: tuple[int, ...], things: tuple[int, ...]
) -> np.ndarray:
    return np.array([*stuff, *np.resize(things, regions.max())], dtype=np.uint16)[regions]


def _save_image(path: Path, image: Image.Image) -> None:
    """Pillow chooses each row's PNG filter as libpng does by default, and OpenCV does not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=90)


def _write_datasets(root: Path) -> None:
    cityscapes_ids = partial(_assign_classes, stuff=_CITYSCAPES_STUFF, things=_CITYSCAPES_THINGS)
    for i in range(NUM_FRAMES):
        image, regions = draw_street((760, 1280), SYNTHIA_INSTANCES, i)
        _save_image(root / f"synthia/RGB/{i:07d}.png", Image.fromarray(image))
        classes = _assign_classes(regions, _SYNTHIA_STUFF, _SYNTHIA_THINGS)
        label = np.stack([classes, regions * (regions >= 5), 0 * regions], axis=-1)
        write_image(root / f"synthia/GT/LABELS/{i:07d}.png", label.astype(np.uint16))

        image, regions = draw_street((1052, 1914), 30, 100 + i)
        _save_image(root / f"gta5/images/{i:05d}.png", Image.fromarray(image))
        indices = Image.fromarray(cityscapes_ids(regions).astype(np.uint8))
        _save_image(root / f"gta5/labels/{i:05d}.png", indices.convert("P"))

        image, regions = draw_street((1024, 2048), 30, 200 + i)
        ids = np.where(
            regions >= 5, 1000 * cityscapes_ids(regions) + regions, cityscapes_ids(regions)
        )
        for split in ("train", "val"):
            frame = f"{split}/town/town_{i:06d}_000019"
            _save_image(
                root / f"cityscapes/leftImg8bit/{frame}_leftImg8bit.png", Image.fromarray(image)
            )
            label_file = root / f"cityscapes/gtFine/{frame}_gtFine_instanceIds.png"
            _save_image(label_file, Image.fromarray(ids.astype(np.uint16)))
    for height in (512, 1024):
        image, _ = draw_street((height, 2 * height), 30, height)
        _save_image(root / f"frames/{2 * height}x{height}.png", Image.fromarray(image))
    _save_image(
        root / "mapillary/training/images/a.jpg",
        Image.fromarray(draw_street((2448, 3264), 30, 0)[0]),
    )
