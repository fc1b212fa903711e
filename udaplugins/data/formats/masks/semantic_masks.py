"""The formats `masks` and `instance-masks`: an image file of ids or colors for each image."""

import logging
from collections.abc import Sequence
from pathlib import Path

from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import BACKGROUND
from udaplugins.data.formats.coco.coco_detection import find_json_files
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.label_writer import LabelWriter
from udaplugins.data.formats.masks.class_lists import (
    ClassEntry,
    ClassList,
    find_class_list,
    read_class_list,
)
from udaplugins.data.formats.masks.class_masks import open_class_masks
from udaplugins.data.formats.masks.instance_masks import (
    MaskSummary,
    has_instance_ids,
    open_instance_masks,
)
from udaplugins.data.formats.masks.kitti import is_kitti
from udaplugins.data.formats.masks.mask_files import (
    BLACK,
    SAMPLE_SIZE,
    WHITE,
    describe_blur,
    sample_masks,
    unpack_color,
)
from udaplugins.data.formats.masks.mask_layouts import (
    INSTANCE_DIRECTORIES,
    SPLIT_NAMES,
    MaskLayout,
    check_single_split,
    find_directories,
    find_layout,
    get_single_directory,
)
from udaplugins.data.formats.masks.mask_pairing import pair_files
from udaplugins.data.formats.masks.mask_writer import MaskWriter
from udaplugins.structures import ClassTable
from udaplugins.utils import InputError, format_truncated_list

logger = logging.getLogger(__name__)


@LABEL_FORMAT_REGISTRY.register()
class SemanticMasksFormat(LabelFormat):
    name = "masks"

    def matches(self, path: Path) -> bool:
        directories = [path, *find_directories(path, SPLIT_NAMES)]
        if not path.is_dir() or is_kitti(path) or any(map(_is_coco, directories)):
            return False
        return any(map(find_layout, directories))

    def read(self, path: Path) -> LabeledDataset:
        layout, class_list = _open_layout(path)
        records = pair_files(layout.images, get_single_directory(layout.masks))
        if class_list is None:
            return _open_without_class_list(path, layout, records)
        if layout.masks[0].name.lower() in INSTANCE_DIRECTORIES:
            return open_instance_masks(str(path), records, class_list)
        if not layout.instances:
            return open_class_masks(str(path), records, class_list)
        instances = get_single_directory(layout.instances)
        if all(entry.is_thing is None for entry in class_list.entries):
            class_list = class_list.with_foreground_things()
            if len(class_list.classes.things) > 1:
                raise InputError(
                    f"{class_list.origin} does not say which classes have the instances in "
                    f'{instances}. Add "isthing": true to them in a classes.json.'
                )
        has_things = bool(class_list.classes.things)
        return open_class_masks(str(path), records, class_list, instances if has_things else None)

    def create_writer(self, directory: Path, classes: ClassTable) -> LabelWriter:
        return MaskWriter(directory, classes)


@LABEL_FORMAT_REGISTRY.register()
class InstanceMasksFormat(LabelFormat):
    """The layouts of `masks`, for users who state that the values are instance ids."""

    name = "instance-masks"

    def matches(self, path: Path) -> bool:
        return False  # Only pixel values tell it from `masks`, whose `read` examines them.

    def read(self, path: Path) -> LabeledDataset:
        layout, class_list = _open_layout(path)
        records = pair_files(layout.images, get_single_directory(layout.instances or layout.masks))
        return open_instance_masks(str(path), records, class_list)


def _is_coco(directory: Path) -> bool:
    """Masks beside COCO JSON are derived from it, unless they have their own class list."""
    # A panoptic directory that lost its JSON must not silently train without instances.
    if (directory / "panoptic").is_dir() or (directory / "panoptic.json").is_file():
        return True
    return bool(find_json_files(directory)) and not find_class_list(directory)


def _open_layout(path: Path) -> tuple[MaskLayout, ClassList | None]:
    layout = find_layout(path)
    if layout is None or layout.masks == [path]:
        splits = [x for x in find_directories(path, SPLIT_NAMES) if find_layout(x)]
        check_single_split(path, splits)
        layout = find_layout(splits[0]) if splits else layout
    if layout is None:
        raise InputError(
            f"{path} has no masks. Put the mask of images/a.jpg in masks/a.png, or that of a.jpg "
            "in a_mask.png."
        )
    # Splits can have a common class list in their parent.
    index = find_class_list(layout.root, layout.root.absolute().parent, layout.masks[0])
    # In the layout that the writer uses, subdirectories are only a part of the images' names.
    if not (index and index.name == "classes.json" and layout.masks[0].name == "labels"):
        check_single_split(path, find_directories(layout.images, SPLIT_NAMES))
    return layout, read_class_list(index) if index else None


def _open_without_class_list(
    path: Path, layout: MaskLayout, records: Sequence[Record]
) -> LabeledDataset:
    """Open binary masks or instance ids, and refuse what may be class ids."""
    summaries: list[MaskSummary] = []
    foregrounds: set[tuple[bool, int]] = set()  # Whether each is a color, and the color or id
    for mask in sample_masks(records):
        is_two_tone = set(mask.colors.values()) == {BLACK, WHITE}
        for value, color in mask.colors.items():
            is_color = mask.storage == "rgb" or color == WHITE or is_two_tone
            if foreground := color if is_color else value:
                foregrounds.add((is_color, foreground))
        if max(mask.colors) > 0 and len(summaries) < SAMPLE_SIZE:
            summaries.append(MaskSummary.from_mask(example := mask))
        if len(summaries) == SAMPLE_SIZE:
            break
    index = layout.root / "classes.json"
    is_color, foreground = min(foregrounds, default=(True, WHITE))
    is_binary = len(foregrounds) <= 1 and (is_color or foreground == 1)
    if is_binary and not layout.instances:
        rgb = unpack_color(foreground) if is_color else None
        entries = [ClassEntry(0, BACKGROUND.name), ClassEntry(1, "foreground", rgb)]
        logger.info("%s has binary masks. %s can name their two classes.", path, index)
        class_list = ClassList(f"the default for a missing {index}", entries, void=())
        return open_class_masks(str(path), records, class_list)
    if is_binary:
        records = pair_files(layout.images, get_single_directory(layout.instances))
        return open_instance_masks(str(path), records)
    if summaries and not layout.instances and has_instance_ids(summaries):
        logger.info("%s has no class list, and its masks are read as instance ids.", path)
        return open_instance_masks(str(path), records)
    values = [value for value in example.colors if value not in (0, 255)] if summaries else []
    if blur := describe_blur(example, values) if values else "":
        listed = format_truncated_list(example.format_values(values))
        blur = f" {example.path} has the values {listed}. {blur}"
    raise InputError(
        f"{index} is missing, and the values in {layout.masks[0]} may be classes or instances. "
        'Name classes in that file, as in {"classes": [{"id": 0, "name": "road"}, '
        f'{{"id": 1, "name": "car"}}]}}. For instance ids, give the path as instance-masks:{path}.'
        + blur
    )
