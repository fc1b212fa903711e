"""Generated street scenes in two styles, for the demo: daylight, and dusk with noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from udaplugins.data.builtin import cityscapes
from udaplugins.data.dataset import Record
from udaplugins.data.formats.coco.coco_panoptic import CocoPanopticFormat, CocoPanopticWriter
from udaplugins.data.images import write_image
from udaplugins.structures import ClassTable, Label, Segment
from udaplugins.utils import create_rng, get_cached_path

_NAMES = ("road", "sidewalk", "building", "vegetation", "sky", "person", "car")
CLASSES = ClassTable(tuple(c for c in cityscapes.CLASSES if c.name in _NAMES))
HEIGHT, WIDTH = 128, 256
_VERSION = 1  # Names the cache directory. Increment it when the rendering changes.

type _Color = Sequence[float]


@dataclass(frozen=True)
class Style:
    colors: dict[str, tuple[int, int, int]]
    thing_color_gain: tuple[float, float, float]  # Factors on the colors of cars and clothes
    coarse_noise_std: float  # Relative to the pixel values
    pixel_noise_std: float
    blur_sigma: float


DAY = Style(
    colors={
        "sky": (140, 195, 245),
        "road": (100, 100, 108),
        "sidewalk": (190, 185, 175),
        "building": (185, 140, 115),
        "vegetation": (65, 150, 65),
        "window": (60, 85, 120),
        "marking": (245, 245, 245),
    },
    thing_color_gain=(1.0, 1.0, 1.0),
    coarse_noise_std=0.0,
    pixel_noise_std=1.0,
    blur_sigma=0.3,
)
DUSK = Style(
    colors={
        "sky": (170, 135, 185),
        "road": (62, 56, 70),
        "sidewalk": (140, 120, 118),
        "building": (125, 85, 85),
        "vegetation": (48, 88, 52),
        "window": (225, 190, 110),
        "marking": (185, 165, 120),
    },
    thing_color_gain=(0.85, 0.7, 0.75),
    coarse_noise_std=0.1,
    pixel_noise_std=7.0,
    blur_sigma=0.7,
)
SPLITS = {"scenes_day": (DAY, 200), "scenes_dusk": (DUSK, 200), "scenes_dusk_val": (DUSK, 40)}


def list_records(split: str) -> list[Record]:
    """Return a split's records. The first call renders it into the cache."""
    write_split = partial(write_scenes, split, *SPLITS[split])
    directory = get_cached_path(f"scenes-{_VERSION}/{split}", write_split)
    return list(CocoPanopticFormat().read(directory).records)


def write_scenes(split: str, style: Style, count: int, directory: Path) -> None:
    """Write a COCO panoptic directory of scenes. The name of the split is their seed."""
    labels = {}
    for index in range(count):
        image, label = _SceneRenderer(style, create_rng(0, split, index)).render_scene()
        write_image(directory / "images" / f"{index:04d}.png", image)
        labels[f"{index:04d}.png"] = label
    CocoPanopticWriter(directory, CLASSES).write_dataset(labels.items())


class _SceneRenderer:
    """A street seen from the side, drawn from back to front."""

    def __init__(self, style: Style, rng: np.random.Generator) -> None:
        self.style = style
        self.rng = rng
        self.image = np.zeros((HEIGHT, WIDTH, 3), dtype=np.float32)
        self.ids = np.zeros((HEIGHT, WIDTH), dtype=np.int32)
        self.segments: list[Segment] = []

    def render_scene(self) -> tuple[np.ndarray, Label]:
        rng = self.rng
        horizon = rng.uniform(0.45, 0.6) * HEIGHT
        curb = horizon + rng.uniform(12, 20)
        self._draw_band("sky", 0, horizon)
        self._draw_buildings(horizon)
        self._draw_band("sidewalk", horizon, curb)
        road = self._draw_band("road", curb, HEIGHT)
        middle = (curb + HEIGHT) / 2
        for x in range(-rng.integers(40), WIDTH, 40):
            self._draw_box(road, self.style.colors["marking"], x, middle, x + 18, middle + 1)
        for x in rng.uniform(0, WIDTH, rng.integers(1, 4)):
            self._draw_tree(x, horizon)
        for x in rng.uniform(5, WIDTH - 5, rng.integers(1, 4)):
            self._draw_person(x, rng.uniform(horizon + 6, curb))
        for ground in np.sort(rng.uniform(curb + 12, HEIGHT - 2, rng.integers(1, 4))):
            self._draw_car(rng.uniform(-10, WIDTH - 40), ground)
        return self._apply_noise_and_blur(), Label(self.ids, self.segments)

    def _add_segment(self, name: str) -> int:
        """Return the segment id of a new thing, or of the one segment of a stuff class."""
        segment = Segment(CLASSES.names.index(name))
        if not CLASSES[segment.class_id].is_thing and segment in self.segments:
            return self.segments.index(segment) + 1
        self.segments.append(segment)
        return len(self.segments)

    def _sample_stuff_color(self, name: str) -> list[float]:
        color = np.multiply(self.style.colors[name], self.rng.uniform(0.85, 1.1))
        return (color + self.rng.uniform(-10, 10, 3)).tolist()

    def _sample_thing_color(self) -> list[float]:
        color = self.rng.permutation([230, self.rng.uniform(30, 200), 35])
        return (color * self.style.thing_color_gain).tolist()

    def _draw_box(self, segment: int, color: _Color, *corners: float) -> None:
        x0, y0, x1, y1 = map(round, corners)
        cv2.rectangle(self.image, (x0, y0), (x1, y1), color, cv2.FILLED)
        cv2.rectangle(self.ids, (x0, y0), (x1, y1), (segment,), cv2.FILLED)

    def _draw_circle(self, segment: int, color: _Color, x: float, y: float, r: float) -> None:
        cv2.circle(self.image, (round(x), round(y)), round(r), color, cv2.FILLED)
        cv2.circle(self.ids, (round(x), round(y)), round(r), (segment,), cv2.FILLED)

    def _draw_band(self, name: str, top: float, bottom: float) -> int:
        segment = self._add_segment(name)
        self._draw_box(segment, self._sample_stuff_color(name), 0, top, WIDTH, bottom)
        return segment

    def _draw_buildings(self, horizon: float) -> None:
        segment, left = self._add_segment("building"), self.rng.uniform(-30, 0)
        while left < WIDTH:
            right, top = left + self.rng.uniform(30, 60), self.rng.uniform(0.15, 0.7) * horizon
            self._draw_box(segment, self._sample_stuff_color("building"), left, top, right, horizon)
            for x in np.arange(left + 5, right - 7, 11):
                for y in np.arange(top + 5, horizon - 9, 12):
                    self._draw_box(segment, self.style.colors["window"], x, y, x + 4, y + 5)
            left = right + self.rng.uniform(0, 20)

    def _draw_tree(self, x: float, ground: float) -> None:
        segment, size = self._add_segment("vegetation"), self.rng.uniform(10, 16)
        for dx, dy in self.rng.uniform(-0.7, 0.7, (5, 2)) * size:
            color = self._sample_stuff_color("vegetation")
            self._draw_circle(segment, color, x + dx, ground - size + dy, 0.8 * size)

    def _draw_person(self, x: float, ground: float) -> None:
        segment, unit = self._add_segment("person"), self.rng.uniform(3.2, 4.4)
        skin = np.multiply((235, 190, 160), self.style.thing_color_gain).tolist()
        self._draw_box(segment, (35, 35, 70), x - unit, ground - 3 * unit, x + unit, ground)
        shirt = x - 1.4 * unit, ground - 6.2 * unit, x + 1.4 * unit, ground - 3 * unit
        self._draw_box(segment, self._sample_thing_color(), *shirt)
        self._draw_circle(segment, skin, x, ground - 7.1 * unit, unit)

    def _draw_car(self, x: float, ground: float) -> None:
        segment, color = self._add_segment("car"), self._sample_thing_color()
        unit = self.rng.uniform(4.2, 6.2)
        glass = np.multiply((175, 215, 235), self.style.thing_color_gain).tolist()
        parts = (color, 0, 3, 10, 0.9), (color, 2, 4.8, 7.6, 3), (glass, 2.6, 4.3, 7, 3.1)
        for part_color, x0, top, x1, bottom in parts:
            corners = x + x0 * unit, ground - top * unit, x + x1 * unit, ground - bottom * unit
            self._draw_box(segment, part_color, *corners)
        for axle in (2.2, 7.8):
            self._draw_circle(segment, (20, 20, 20), x + axle * unit, ground - unit, unit)

    def _apply_noise_and_blur(self) -> np.ndarray:
        coarse_noise = cv2.resize(self.rng.normal(size=(HEIGHT // 8, WIDTH // 8)), (WIDTH, HEIGHT))
        image = self.image * (1 + self.style.coarse_noise_std * coarse_noise[..., None])
        image = cv2.GaussianBlur(image, (5, 5), self.style.blur_sigma)
        image += self.rng.normal(0, self.style.pixel_noise_std, image.shape)
        return image.clip(0, 255).astype(np.uint8)
