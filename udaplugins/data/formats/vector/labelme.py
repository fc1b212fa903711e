"""LabelMe and X-AnyLabeling: a JSON file of shapes for each image."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats import text_files
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.label_writer import LabelWriter
from udaplugins.data.formats.vector import shapes
from udaplugins.data.formats.vector.file_lookup import (
    ImageIndex,
    is_split_name,
    select_training_files,
    to_absolute_path,
)
from udaplugins.data.formats.vector.labelme_file import REGION_TYPES, ParsedImage, read_label_file
from udaplugins.data.formats.vector.labelme_writer import NAMES_FILE, LabelMeWriter
from udaplugins.data.images import find_photos
from udaplugins.structures import ClassTable
from udaplugins.utils import (
    JOURNAL_NAME,
    InputError,
    format_truncated_list,
)

logger = logging.getLogger(__name__)

_LABELME_KEY = re.compile(r'"(shapes"\s*:\s*\[|imageData"\s*:)')
_MAX_SAMPLED_FILES = 20  # In each directory


@LABEL_FORMAT_REGISTRY.register()
class LabelMeFormat(LabelFormat):
    name = "labelme"

    def matches(self, path: Path) -> bool:
        return _find_label_root(to_absolute_path(path)) is not None

    def read(self, path: Path) -> LabeledDataset:
        """`path` is one JSON file, or a directory with the JSON files or their images."""
        name, path = str(path), to_absolute_path(path)
        root, type_counts = _find_label_root(path) or path, Counter[str]()
        directory = root if root.is_dir() else root.parent
        index = ImageIndex(directory)
        files = list(_list_label_files(root, index))
        files = select_training_files(directory, files) if root == path else files
        images = [read_label_file(file, index, directory, type_counts) for file in files]
        images = _select_images(path, images, is_label_root=root == path)
        if not images:
            raise InputError(f"{path} has no LabelMe JSON files. Check the path.")
        if count := type_counts["rectangle"]:
            logger.warning("%s: %d rectangles are read as filled masks.", path, count)
        shapes.report_ignored_shapes(path, type_counts, REGION_TYPES)
        _check_images(path, [record for record, _ in images])

        parents = text_files.list_search_directories(directory)
        names_file = text_files.find_file(parents, NAMES_FILE)
        stuff_names = text_files.read_stuff_names([names_file.parent] if names_file else parents)
        builder = text_files.StuffAwareBuilder(stuff_names)
        names = [x for x in text_files.read_lines(names_file) if x] if names_file else []
        names += sorted({shape.class_name for _, drawn in images for shape in drawn})
        class_ids = {x: builder.add_named_class(x) for x in names}
        for record, drawn in images:
            builder.add_image(record)
            with text_files.translate_content_errors(record["label_file_name"], "LabelMe JSON"):
                for parts in shapes.group_shapes(drawn):
                    shapes.add_shape_group(builder, record, parts, class_ids[parts[0].class_name])
        return builder.build(name, path, is_complete=stuff_names is not None)

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return LabelMeWriter(directory, classes)


def _walk_json_files(path: Path, max_depth: float = math.inf) -> Iterator[list[Path]]:
    """Yield each directory's JSON files. `max_depth` does not apply within `images/`."""
    if path.suffix.lower() == ".json" and path.is_file():
        yield [path]
    visited = set()  # Links can form a cycle.
    for parent, directories, files in path.walk(follow_symlinks=True):
        parts = parent.relative_to(path).parts
        is_too_deep = len(parts) > max_depth and "images" not in parts
        if is_too_deep or (parts and JOURNAL_NAME in files) or parent.resolve() in visited:
            directories.clear()
            continue
        visited.add(parent.resolve())
        directories[:] = sorted(x for x in directories if not x.startswith("."))
        yield [parent / x for x in sorted(files) if x.lower().endswith(".json") and x[0] != "."]


def _find_label_root(path: Path) -> Path | None:
    """For `images/` or `images/val/`, the JSON files may be in a sibling of `images/`."""
    roots = [path, *(x.parent for x in (path, path.parent) if x.name == "images" and path.is_dir())]
    for root in roots:
        groups = _walk_json_files(root, max_depth=2)
        if any(_is_labelme(x) for group in groups for x in islice(group, _MAX_SAMPLED_FILES)):
            return root
    return None


def _select_images(
    path: Path, images: list[ParsedImage], *, is_label_root: bool
) -> list[ParsedImage]:
    """Keep the images that `path` selects, if they are split but their JSON files are not."""
    files = [Path(record["file_name"]) for record, _ in images]
    inside = [file for file in files if file.is_relative_to(path)]
    omitted = set(files).difference(inside) if not is_label_root else set()
    omitted |= set(inside).difference(select_training_files(path, inside))
    return [image for image, file in zip(images, files, strict=True) if file not in omitted]


def _is_labelme(file: Path) -> bool:
    head = text_files.read_head(file, 2**14)
    # CVAT's task backups also have `shapes`, in a list of jobs.
    return head.lstrip().startswith("{") and bool(_LABELME_KEY.search(head))


def _list_label_files(path: Path, index: ImageIndex) -> Iterator[Path]:
    """Among LabelMe files, one with an image's name counts even if it is empty or damaged."""
    for group in _walk_json_files(path):
        if valid := set(filter(_is_labelme, group)):
            yield from (x for x in group if x in valid or index.find_image(x.stem))


def _check_images(path: Path, records: Sequence[Record]) -> None:
    """Refuse two label files for one image, and count the images without any."""
    label_files: dict[str, str] = {}
    for record in records:
        image, file = record["file_name"], record["label_file_name"]
        if label_files.setdefault(image, file) != file:
            raise InputError(f"{label_files[image]} and {file} both label {image}. Remove one.")
    names = find_photos(path, is_labeled=True)[0] if path.is_dir() else []
    parents = {str(Path(image).parent) for image in label_files}
    # A held-out split is reported as a whole.
    names = [
        name
        for name in names
        if f"{path}/{name}".rpartition("/")[0] in parents
        or not any(map(is_split_name, name.split("/")[:-1]))
    ]
    if unlabeled := [name for name in names if f"{path}/{name}" not in label_files]:
        listed = format_truncated_list(unlabeled)
        logger.warning(
            "%s: %d images have no JSON and are omitted: %s.", path, len(unlabeled), listed
        )
