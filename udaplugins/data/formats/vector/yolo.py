"""YOLO segmentation: a text file for each image, with a class id and a polygon in each row."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from udaplugins.data.dataset import LabeledDataset, Record, make_record
from udaplugins.data.formats import text_files
from udaplugins.data.formats.coco.coco_json import open_json
from udaplugins.data.formats.file_resolution import fold_name
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.label_writer import ImageName, LabelWriter
from udaplugins.data.formats.text_files import StuffAwareBuilder, translate_content_errors
from udaplugins.data.formats.vector import yolo_layout
from udaplugins.data.formats.vector.file_lookup import to_absolute_path
from udaplugins.data.formats.vector.polygon_tracing import join_polygons, trace_polygons
from udaplugins.data.formats.vector.shapes import crop_drawn_masks, parse_score
from udaplugins.data.formats.vector.yolo_layout import CONFIG_SUFFIXES, NAME_FILES, has_label_rows
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import InputError, check_class_limit, format_truncated_list

logger = logging.getLogger(__name__)

# CVAT lets shapes extend past the image. Pixels and keypoint visibilities are farther out.
_MIN_COORDINATE, _MAX_COORDINATE = -1.0, 1.99


@LABEL_FORMAT_REGISTRY.register()
class YoloFormat(LabelFormat):
    name = "yolo"

    def matches(self, path: Path) -> bool:
        path = to_absolute_path(path)
        if not path.is_dir():
            is_voc_split = path.parent.parent.name.lower() == "imagesets"
            return path.suffix.lower() in (*CONFIG_SUFFIXES, ".txt") and not is_voc_split
        if yolo_layout.find_config([path]) and not (path / "masks").is_dir():
            return True  # Ultralytics' semantic datasets have the same YAML, and masks/.
        is_image_directory = "images" in (path.name.lower(), path.parent.name.lower())
        labels = yolo_layout.replace_images_directory(path) if is_image_directory else path
        return (
            has_label_rows(path, "labels/**/*.txt")
            or has_label_rows(path, "train*/labels/*.txt")
            or (
                (is_image_directory or (path / NAME_FILES[0]).is_file())
                and has_label_rows(labels, "**/*.txt")
            )
        )

    def read(self, path: Path) -> LabeledDataset:
        """`path` is the YAML file, its directory, or a split's directory or list of images."""
        name, path = str(path), to_absolute_path(path)
        directories = text_files.list_search_directories(path if path.is_dir() else path.parent)
        index = path if path.suffix.lower() in CONFIG_SUFFIXES else _find_index(path, directories)
        is_config = index.suffix.lower() in CONFIG_SUFFIXES
        config = yolo_layout.read_config(index) if is_config else {}
        stuff_names = text_files.read_stuff_names([index.parent])
        builder = StuffAwareBuilder(stuff_names, is_normalized=True)
        with translate_content_errors(index, "a list of class names"):
            names = _parse_names(config) if is_config else _read_names(index)
            class_ids = {i: builder.add_named_class(x) for i, x in sorted(names.items())}
        if is_config and path in (index, index.parent):
            root, images = yolo_layout.list_declared_images(index, config)
        elif path.is_dir():
            root, images = yolo_layout.list_undeclared_images(path)
        else:
            root, images = yolo_layout.list_entry_images(path, index.parent)
        if not images:
            raise InputError(f"{path} has no images. Put them in images/, or correct their list.")
        root = root or Path(os.path.commonpath({image.parent for image in images}))
        for image, label_file in _pair_label_files(path, images).items():
            record = builder.add_image(make_record(image, root, label_file or image))
            if label_file is not None:
                _add_rows(builder, record, label_file, class_ids)
        return builder.build(name, path, is_complete=stuff_names is not None)

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return YoloWriter(directory, classes)


def _find_index(path: Path, directories: Sequence[Path]) -> Path:
    """Return the nearest file that names the classes."""
    for directory in directories:
        if len(configs := yolo_layout.find_config([directory])) > 1:
            names = format_truncated_list(configs)
            raise InputError(f"{directory} has several YAML files. Give the path of one: {names}.")
        nearby = [directory, directory / "labels"]
        if index := next(iter(configs), None) or text_files.find_file(nearby, *NAME_FILES):
            return index
        if '"categories"' in text_files.read_head(directory / "notes.json"):
            return directory / "notes.json"
    raise InputError(
        f"{path} has YOLO labels, but no data.yaml or classes.txt names their classes. Add a "
        "classes.txt with one name in each line, in the order of the class ids."
    )


def _parse_names(config: Mapping[str, Any]) -> dict[int, str]:
    if "kpt_shape" in config:
        raise InputError("it has `kpt_shape`, so the rows are keypoints. Export polygons instead.")
    if "names" not in config:
        check_class_limit(count := int(config.get("nc") or config["names"]))
        return {i: f"class_{i}" for i in range(count)}  # As Ultralytics names them
    if isinstance(names := config["names"], str):
        raise InputError("`names` is not a list. Write it as in `names: [car, person]`.")
    return {int(i): x for i, x in (enumerate(names) if isinstance(names, list) else names.items())}


def _read_names(index: Path) -> dict[int, str]:
    if index.suffix != ".json":
        return dict(enumerate(name for name in text_files.read_lines(index) if name))
    with open_json(index, "Label Studio's notes.json") as notes:
        return {int(entry["id"]): str(entry["name"]) for entry in notes["categories"]}


def _pair_label_files(origin: Path, images: Sequence[Path]) -> dict[Path, Path | None]:
    """An image without a label file has no objects, as in Ultralytics."""
    groups: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        groups[image.parent][fold_name(image.stem)].append(image)
    pairs: dict[Path, Path | None] = {}
    orphans: list[Path] = []
    for directory, images_by_stem in groups.items():
        label_files = yolo_layout.list_label_files(directory)
        for stem, namesakes in images_by_stem.items():
            if len(namesakes) > 1 and stem in label_files:
                raise InputError(
                    f"{label_files[stem]} may belong to {namesakes[0].name} or "
                    f"{namesakes[1].name}. Rename or remove one of those images."
                )
            pairs.update(dict.fromkeys(namesakes, label_files.get(stem)))
        if unused := label_files.keys() - images_by_stem.keys():  # Other splits may use them.
            others = (x for x in directory.glob("*") if x.suffix.lower() != ".txt")
            orphans += [label_files[x] for x in unused - {fold_name(x.stem) for x in others}]
    if orphans := [x for x in orphans if not yolo_layout.is_auxiliary_file(x.name)]:
        names = format_truncated_list(sorted(orphans), 3)
        logger.warning("%s: %d label files have no image: %s.", origin, len(orphans), names)
    return pairs


def _add_rows(
    builder: StuffAwareBuilder, record: Record, path: Path, class_ids: Mapping[int, int | None]
) -> None:
    with translate_content_errors(path, "a YOLO label file"):
        for number, line in enumerate(text_files.read_lines(path), 1):
            if not line:
                continue
            try:
                row_class, *values = map(float, line.split())
            except ValueError:
                values = []
            if len(values) < 4:
                raise InputError(f"line {number} is not `class x1 y1 x2 y2 ...`. Correct it.")
            if row_class not in class_ids:
                raise InputError(
                    f"line {number} has the class id {row_class:g}, which has no name. Correct "
                    "it, or add the class to the list of names."
                )
            # Ultralytics appends a confidence or a track id.
            score = parse_score(values.pop()) if len(values) % 2 else 1.0
            if min(values) < _MIN_COORDINATE or max(values) > _MAX_COORDINATE:
                raise InputError(
                    f"line {number} has the value {max(values, key=abs):g}, but coordinates are "
                    "from 0 to 1. Export normalized polygons, without keypoints or track ids."
                )
            if len(values) == 4:
                x, y, width, height = values
                builder.add_box(
                    record, x - width / 2, y - height / 2, x + width / 2, y + height / 2
                )
            else:
                builder.add_object(record, [values], class_ids[int(row_class)], score=score)


class YoloWriter(LabelWriter):
    """Rows have no score, since Ultralytics would refuse to train on them."""

    index_files = ("data.yaml", text_files.STUFF_FILE)

    def __init__(self, directory: Path, classes: ClassTable) -> None:
        super().__init__(directory, classes)
        text_files.check_printable_names(classes, YoloFormat.name)
        background_id = text_files.find_background_id(classes)
        class_ids = (i for i in range(len(classes)) if i != background_id)
        self._row_classes = {class_id: i for i, class_id in enumerate(class_ids)}

    def get_image_file(self, image: ImageName) -> str:
        return f"images/{image.unique_name}"

    def list_label_files(self, image: ImageName) -> list[str]:
        path = PurePosixPath(f"images/{image.stem}.txt")
        return [str(yolo_layout.replace_images_directory(path.parent) / path.name)]

    def write_label(self, image: ImageName, label: Label) -> None:
        size, rows = label.segment_map.shape[::-1], []
        digits = max(6, len(str(max(size))) + 2)
        for _, segment, left, top, mask in crop_drawn_masks(label, self.classes):
            if segment is None:
                self.changed_pixels["void becomes background"] += int(mask.sum())
                continue
            polygons = trace_polygons(mask, (left, top), self.changed_pixels)
            if self.classes[segment.class_id].is_thing:
                polygons = [join_polygons(sorted(polygons, key=len, reverse=True))]
            if segment.is_crowd:
                self.changed_pixels["crowds become single objects"] += int(mask.sum())
            for polygon in polygons:
                values = (f"{value:.{digits}f}" for value in (polygon / size).ravel().tolist())
                rows.append(f"{self._row_classes[segment.class_id]} {' '.join(values)}")
        text_files.write_lines(self.directory / self.list_label_files(image)[0], rows)

    def write_index(self, entries: Sequence[Any]) -> None:
        names = {i: self.classes[class_id].name for class_id, i in self._row_classes.items()}
        # Quoted, a name is text in every YAML version.
        quoted = {
            i: yaml.safe_dump(x, default_style='"', allow_unicode=True, width=2**31)
            for i, x in names.items()
        }
        lines = ["train: images", "val: images  # Ultralytics needs it. Use held-out images."]
        lines += [
            "names:" if names else "names: {}",
            *(f"  {i}: {x.strip()}" for i, x in quoted.items()),
        ]
        text_files.write_lines(self.directory / self.index_files[0], lines)
        text_files.write_stuff_names(self.directory, self.classes)
