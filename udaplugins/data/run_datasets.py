"""The datasets of a run, by role."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from detectron2.config import CfgNode

from udaplugins.config import get_source_names, has_training_labels, update_config
from udaplugins.data.catalog import open_dataset, open_images
from udaplugins.data.dataset import Dataset, LabeledDataset, Record
from udaplugins.data.formats.class_table_builder import is_background_name
from udaplugins.data.transforms import Scale
from udaplugins.structures import ClassTable, Label
from udaplugins.utils import InputError, suggest_name


@dataclass(frozen=True)
class RunDatasets:
    """Each dataset carries the scale and the white level that the config gives its role."""

    sources: Sequence[LabeledDataset] = ()
    targets: Sequence[Dataset] = ()
    tests: Sequence[LabeledDataset] = ()
    labeled_targets: Sequence[LabeledDataset] = ()

    @classmethod
    def from_config(
        cls, cfg: CfgNode, roles: Container[str] = ("sources", "targets", "tests")
    ) -> RunDatasets:
        """Open the datasets of the given roles. Labeled targets are opened with the sources."""
        can_adapt_model = cfg.MODEL.WEIGHTS and cfg.DATASETS.TARGET and "targets" in roles
        if "sources" in roles and not (has_training_labels(cfg) or can_adapt_model):
            key = "DATASETS.TARGET" if cfg.DATASETS.ORACLE else "DATASETS.TRAIN"
            raise InputError(
                f"{key} is empty. Set it to a labeled directory or dataset name. To adapt a model "
                "without its source, set MODEL.WEIGHTS and DATASETS.TARGET."
            )
        return cls(
            [open_dataset(name) for name in get_source_names(cfg) if "sources" in roles],
            [open_images(name) for name in cfg.DATASETS.TARGET if "targets" in roles],
            [open_dataset(name) for name in cfg.DATASETS.TEST if "tests" in roles],
            [open_dataset(name) for name in cfg.DATASETS.TARGET_LABELED if "sources" in roles],
        ).apply_config(cfg)

    def apply_config(self, cfg: CfgNode) -> RunDatasets:
        """Return the same datasets with `cfg`'s scales and white levels, which fitting changes."""
        node, is_oracle = cfg.INPUT, cfg.DATASETS.ORACLE
        target: dict[str, Any] = {"white_level": node.WHITE_LEVEL, "channels": node.CHANNELS}
        source = {"white_level": node.SOURCE_WHITE_LEVEL, "channels": node.SOURCE_CHANNELS}
        source = target | {key: value for key, value in source.items() if value and not is_oracle}
        source_scale, target_scale = Scale.from_config(cfg, True), Scale.from_config(cfg, False)
        return RunDatasets(
            [replace(x, **source, scale=source_scale) for x in self.sources],
            [replace(x, **target, scale=target_scale) for x in self.targets],
            [replace(x, **target) for x in self.tests],
            [replace(x, **target, scale=target_scale) for x in self.labeled_targets],
        )

    def get_classes(self, cfg: CfgNode, model_classes: ClassTable | None = None) -> ClassTable:
        """Return the sources' classes, or else those of the model that the run starts from."""
        if model_classes is not None and not self.sources:
            return model_classes
        datasets = self.sources or self.labeled_targets
        return reduce(ClassTable.union, (x.classes.as_learned_by(cfg) for x in datasets))


def translate_classes(dataset: LabeledDataset, classes: ClassTable) -> LabeledDataset:
    """Return a labeled target with a model's class table.

    Labeling tools mark no stuff, and call uncovered pixels background. The model's table says
    what is stuff, and a background that it lacks is void.
    """
    class_ids = [classes.find(name) for name in dataset.classes.names]
    for category, class_id in zip(dataset.classes, class_ids, strict=True):
        if class_id is None and not is_background_name(category.name):
            raise InputError(
                f"{dataset.name} has the class {category.name!r}, which the model lacks. "
                f"{suggest_name(category.name, classes.names)} To add a class, list the dataset "
                "in DATASETS.TRAIN instead of DATASETS.TARGET_LABELED."
            )
        if class_id is not None and classes[class_id].is_thing > category.is_thing:
            raise InputError(
                f"{dataset.name} has no instances of {category.name!r}, which is a thing in the "
                "model. Export the labels in a format with instances."
            )
    return replace(dataset, classes=classes, read_label=partial(_read_label, dataset, class_ids))


def _read_label(dataset: LabeledDataset, class_ids: Sequence[int | None], record: Record) -> Label:
    return dataset.read_label(record).with_class_ids(class_ids)


def resolve_classes(cfg: CfgNode) -> ClassTable:
    """Read the class table from `DATASETS.TRAIN`, and store it in `cfg`."""
    classes = RunDatasets.from_config(cfg, ["sources"]).get_classes(cfg)
    update_config(cfg, classes.to_settings())
    return classes
