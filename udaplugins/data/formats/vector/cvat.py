"""The XML of "CVAT for images 1.1".

Expat limits entity expansion, and ElementTree never loads external entities.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, iterparse

import numpy as np

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats import text_files
from udaplugins.data.formats.class_table_builder import VOID_NAME
from udaplugins.data.formats.file_resolution import resolve_files
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.label_writer import LabelWriter
from udaplugins.data.formats.object_labels import BOTTOM_LAYER
from udaplugins.data.formats.text_files import StuffAwareBuilder
from udaplugins.data.formats.vector import shapes
from udaplugins.data.formats.vector.cvat_writer import CvatWriter
from udaplugins.data.formats.vector.file_lookup import (
    ImageIndex,
    select_training_splits,
    to_absolute_path,
)
from udaplugins.data.formats.vector.shapes import Shape
from udaplugins.structures import ClassTable
from udaplugins.utils import InputError, check_pixel_limit, format_truncated_list

_ROOT_TAG = re.compile(r"<annotations[\s>].*<(version|meta|image|track)[\s>]", re.DOTALL)
_MAX_SAMPLED_FILES = 100
_REGION_TYPES = ("polygon", "mask", "box", "ellipse")
_LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


class _RleMask(NamedTuple):
    counts: str  # Along the rows of the box, starting outside the mask
    left: int
    top: int
    width: int
    height: int

    def decode_crop(self) -> tuple[np.ndarray, int, int]:
        runs = np.array(self.counts.split(","), int)
        if sum(runs.tolist()) != self.width * self.height:
            raise ValueError("the runs do not fill the box")
        mask = (np.arange(len(runs)) % 2 == 1).repeat(runs)
        return mask.reshape(self.height, self.width), self.left, self.top


class _Image(NamedTuple):
    name: str
    subset: str
    size: dict[str, int]
    shapes: list[Shape]


@LABEL_FORMAT_REGISTRY.register()
class CvatFormat(LabelFormat):
    name = "cvat"

    def matches(self, path: Path) -> bool:
        return bool(_find_indices(to_absolute_path(path)))

    def read(self, path: Path) -> LabeledDataset:
        """`path` is the XML file, its directory, or a project's `images/SUBSET`."""
        name, path = str(path), to_absolute_path(path)
        indices = [path] if path.is_file() else _find_indices(path)
        if len(indices) != 1:
            listed = format_truncated_list(indices) or path / "annotations.xml"
            raise InputError(
                f"{path} has {len(indices)} CVAT files. Give the path of one: {listed}."
            )
        index = indices[0]
        with text_files.translate_content_errors(index, "CVAT XML"):
            labels, images, type_counts = _parse_index(index)
            shapes.report_ignored_shapes(index, type_counts, _REGION_TYPES)
            stuff_names = _get_stuff_names(labels)
            if stuff_names is None:
                stuff_names = text_files.read_stuff_names([index.parent])
            builder = StuffAwareBuilder(stuff_names)
            for label in labels:
                builder.add_named_class(label.findtext("name", ""), _parse_color(label))
            for image, record in _locate_images(index, images, path):
                builder.add_image(record)
                for parts in shapes.group_shapes(image.shapes):
                    class_id = builder.add_named_class(parts[0].class_name)
                    if masks := [x for x in parts if x.layer != BOTTOM_LAYER]:
                        shapes.add_shape_group(builder, record, masks, class_id)
                    else:
                        for box in parts:
                            corners = np.asarray(box.geometry)
                            builder.add_box(record, *corners.min(axis=0), *corners.max(axis=0))
        return builder.build(name, index, is_complete=stuff_names is not None)

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return CvatWriter(directory, classes)


def _find_indices(path: Path) -> list[Path]:
    def list_indices(directory: Path) -> list[Path]:
        files = islice(directory.glob("[!.]*.xml", case_sensitive=False), _MAX_SAMPLED_FILES)
        return sorted(filter(is_index, files))

    def is_index(file: Path) -> bool:
        return bool(_ROOT_TAG.search(text_files.read_head(file)))

    if not path.is_dir():
        return [path] if path.suffix.lower() == ".xml" else []
    is_subset = path.parent.name == "images"
    return list_indices(path) or (list_indices(path.parent.parent) if is_subset else [])


def _parse_index(index: Path) -> tuple[list[Element], list[_Image], Counter[str]]:
    """Return the labels that can have an area, the images, and the count of each shape type."""
    labels, images, type_counts = [], [], Counter[str]()
    with index.open("rb") as file:
        for _, element in iterparse(file):
            if element.tag == "track":
                raise InputError('it has video tracks. Export it as "CVAT for images 1.1".')
            if element.tag == "label":
                has_area = element.findtext("type") not in _LABEL_TYPES_WITHOUT_AREA
                labels += [element] if has_area and not element.findtext("parent") else []
            elif element.tag == "image":
                images.append(_parse_image(element, type_counts))
                element.clear()
    if not images:
        raise InputError('it lists no images. Export it as "CVAT for images 1.1".')
    return labels, images, type_counts


def _parse_image(element: Element, type_counts: Counter[str]) -> _Image:
    name = element.attrib["name"].replace("\\", "/")
    size = {key: int(element.attrib[key]) for key in ("height", "width")}
    if min(size.values()) < 1:
        raise InputError(f"the size of {name} is not positive. Correct its width and height.")
    check_pixel_limit(size["width"], size["height"], name)
    drawn = []
    for child in element:
        type_counts[child.tag] += 1
        if child.tag not in _REGION_TYPES:
            continue
        attributes = {x.get("name"): (x.text or "").strip() for x in child.iter("attribute")}
        try:
            shape = Shape(
                child.attrib["label"] or VOID_NAME,  # Datumaro writes shapes without a class.
                _parse_geometry(child),
                group_id=int(child.get("group_id") or 0) or None,
                is_crowd=attributes.get("iscrowd", "").lower() in ("true", "1"),
                score=shapes.parse_score(attributes.get("score")),
                layer=BOTTOM_LAYER if child.tag == "box" else int(child.get("z_order") or 0),
            )
        except (KeyError, ValueError) as error:
            problem = f"a {child.tag} of {name} has a missing or invalid value ({error})"
            raise InputError(f"{problem}. Correct it.") from error
        drawn.append(shape)
    return _Image(name, element.get("subset", ""), size, drawn)


def _parse_geometry(element: Element) -> np.ndarray | _RleMask:
    def parse_numbers(*keys: str) -> np.ndarray:
        return np.array([element.attrib[key] for key in keys], float)

    if element.tag == "polygon":
        points = element.attrib["points"].split(";")
        return np.array([x.split(",") for x in points if x.strip()], float).reshape(-1, 2)
    if element.tag == "mask":
        box = parse_numbers("left", "top", "width", "height").tolist()
        mask = _RleMask(element.attrib["rle"], *map(int, box))
        check_pixel_limit(mask.width, mask.height, "its box")
        return mask
    angle = np.radians(float(element.get("rotation") or 0))  # Clockwise, about the center
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    if element.tag == "ellipse":
        radii = parse_numbers("rx", "ry")[:, None]
        return shapes.create_ellipse(parse_numbers("cx", "cy"), *(axes * radii))
    corners = shapes.create_rectangle(*parse_numbers("xtl", "ytl", "xbr", "ybr"))
    return (corners - corners.mean(axis=0)) @ axes + corners.mean(axis=0)


def _get_stuff_names(labels: Sequence[Element]) -> list[str] | None:
    """Return the labels whose attribute `isthing` is false by default, or None if none has it."""
    query = "attributes/attribute[name='isthing']/default_value"
    flags = {x.findtext("name", ""): x.findtext(query, "").strip().lower() for x in labels}
    return [name for name, x in flags.items() if x == "false"] if any(flags.values()) else None


def _parse_color(label: Element) -> list[int] | None:
    match = re.fullmatch(r"#([0-9a-fA-F]{6})", label.findtext("color", "").strip())
    return list(bytes.fromhex(match[1])) if match else None


def _locate_images(
    index: Path, images: Sequence[_Image], path: Path
) -> Iterator[tuple[_Image, Record]]:
    """Yield the images that `path` selects, and their records."""
    subsets = {image.subset: index.parent / "images" / image.subset for image in images}
    selected = [path.name]
    if path in (index, index.parent):
        selected = select_training_splits(index, subsets)
    elif "" in subsets:  # A task has no subsets, but its images may be in directories.
        selected, images = [""], [x for x in images if x.name.startswith(f"{path.name}/")]
    for subset in selected:
        members = [image for image in images if image.subset == subset]
        names = Counter(image.name for image in members)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise InputError(f"it lists {repeated[0]} twice. Export each task by itself.")
        files = _find_images(index.parent, subset, names, is_only_subset=len(subsets) == 1)
        for image in members:
            file = files.get(image.name) or subsets[subset] / image.name
            name = f"{subset}/{image.name}" if len(selected) > 1 else image.name
            name += "" if name.lower().endswith(file.suffix.lower()) else file.suffix
            record = {"name": name, "file_name": str(file), "label_file_name": str(index)}
            yield image, record | image.size


def _find_images(
    root: Path, subset: str, names: Collection[str], *, is_only_subset: bool
) -> Mapping[str, Path | None]:
    """With several subsets, another one may have an image of the same name."""
    directories = [root / "images" / subset, root / subset]
    directories += [root / "images", root] if is_only_subset else []
    if found := resolve_files(names, directories):
        return {name: Path(path) for name, (_, path) in found.items()}
    # The images were moved, or are a video's frames, whose names have no suffix.
    lookup, prefix = ImageIndex(root), "" if is_only_subset else f"{subset}/"
    return {name: lookup.find_image(prefix + name) for name in names}
