"""KITTI's semantic and instance benchmark, and KITTI MOTS."""

from pathlib import Path

from udaplugins.data.builtin import cityscapes
from udaplugins.data.dataset import LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import BACKGROUND
from udaplugins.data.formats.label_format import LABEL_FORMAT_REGISTRY, LabelFormat
from udaplugins.data.formats.masks.mask_layouts import IMAGE_DIRECTORIES
from udaplugins.data.formats.masks.mask_pairing import pair_files
from udaplugins.data.images import read_id_map
from udaplugins.structures import Category, ClassTable, Label, Segment
from udaplugins.utils import InputError

_MOTS_CLASSES = ClassTable(
    (BACKGROUND, Category("car", (0, 0, 142), True), Category("pedestrian", (220, 20, 60), True))
)
_MOTS_VOID = 10_000


def _find_directory(path: Path, *names: str) -> Path | None:
    """Look in `path`, then in its `training/`: the download's `testing/` has no labels."""
    candidates = (parent / name for parent in (path, path / "training") for name in names)
    return next(filter(Path.is_dir, candidates), None)


def _pair_files(path: Path, image_name: str, *mask_names: str) -> list[Record]:
    images = _find_directory(path, image_name, *IMAGE_DIRECTORIES) or path / image_name
    if (masks := _find_directory(path, *mask_names)) is None:
        raise InputError(f"{path / mask_names[0]} is missing. Unpack KITTI's labels there.")
    return pair_files(images, masks)


def is_kitti(path: Path) -> bool:
    return KittiFormat().matches(path) or KittiMotsFormat().matches(path)


@LABEL_FORMAT_REGISTRY.register()
class KittiFormat(LabelFormat):
    """`instance/` holds `256 * label id + instance id`, and `semantic/` Cityscapes' label ids."""

    name = "kitti"

    def matches(self, path: Path) -> bool:
        has_images = _find_directory(path, "image_2") is not None
        return has_images and _find_directory(path, "instance", "semantic") is not None

    def read(self, path: Path) -> LabeledDataset:
        records = _pair_files(path, "image_2", "instance", "semantic")
        if _find_directory(path, "instance"):
            return LabeledDataset(str(path), records, cityscapes.CLASSES, _read_instance_label)
        classes = cityscapes.CLASSES.as_stuff()
        return LabeledDataset(str(path), records, classes, _read_semantic_label)


def _read_semantic_label(record: Record) -> Label:
    return cityscapes.convert_label_ids(read_id_map(path := record["label_file_name"]), path)


def _read_instance_label(record: Record) -> Label:
    ids = read_id_map(path := record["label_file_name"])
    if 0 < ids.max() < 256:
        raise InputError(f"{path} has no value of 256 * class + instance. Use it as downloaded.")

    def create_segments(values: list[int]) -> dict[int, Segment]:
        cityscapes.check_label_ids({value >> 8 for value in values}, path)
        return {
            value: Segment(class_id, cityscapes.CLASSES[class_id].is_thing and not value % 256)
            for value in values
            if (class_id := cityscapes.LABEL_ID_TO_CLASS_ID.get(value >> 8)) is not None
        }

    return Label.from_ids(ids, create_segments).with_merged_stuff(cityscapes.CLASSES)


@LABEL_FORMAT_REGISTRY.register()
class KittiMotsFormat(LabelFormat):
    """`instances/` holds `1000 * class + instance id`."""

    name = "kitti-mots"

    def matches(self, path: Path) -> bool:
        has_marker = _find_directory(path, "image_02", "instances_txt") is not None
        return has_marker and _find_directory(path, "instances") is not None

    def read(self, path: Path) -> LabeledDataset:
        records = _pair_files(path, "image_02", "instances")
        return LabeledDataset(str(path), records, _MOTS_CLASSES, _read_mots_label)


def _read_mots_label(record: Record) -> Label:
    def create_segments(values: list[int]) -> dict[int, Segment]:
        if invalid := [x for x in values if x not in (0, _MOTS_VOID) and x // 1000 not in (1, 2)]:
            raise InputError(
                f"{record['label_file_name']} has the value {invalid[0]}, but KITTI MOTS has only "
                f"0, 1000 to 2999 and {_MOTS_VOID}. Use the file as downloaded."
            )
        return {value: Segment(value // 1000) for value in values if value != _MOTS_VOID}

    return Label.from_ids(read_id_map(record["label_file_name"]), create_segments)
