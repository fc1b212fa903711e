"""Model files: weights with their config and class table, and compatibility checks.

A checkpoint is a model file that also holds the trainer's state.
"""

import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode
from torch import Tensor, nn

from udaplugins.config import (
    KEYS,
    Settings,
    build_default_config,
    get_class_table,
    get_default_device,
    get_legacy_settings,
    is_architecture_key,
    to_settings,
    update_config,
)
from udaplugins.modeling import load_state_dict_strict, read_tensor_file
from udaplugins.structures import ClassTable
from udaplugins.utils import (
    MAX_UINT16,
    InputError,
    RetryableError,
    format_truncated_list,
    is_disk_full_error,
    write_atomically,
)

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelFile:
    path: Path
    cfg: CfgNode  # With the class table, and this machine's default device
    weights: dict[str, Tensor]
    trainer_state: dict[str, Any] | None

    @classmethod
    def read(cls, path: str | Path, plugin_paths: Sequence[str] = ()) -> ModelFile:
        """Import only `plugin_paths`. A model file's own `PLUGINS` must not make code run."""
        path = Path(path).expanduser()
        content = read_tensor_file(path)
        if not content.keys() >= {"format_version", "config", "model"}:
            raise InputError(
                f"{path} is not a udaplugins model file. Convert an official EDAPS checkpoint "
                "with `udaplugins import-edaps`. Encoder weights go in MODEL.BACKBONE.WEIGHTS."
            )
        if content["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{path} has format {content['format_version']}, but this release reads format "
                f"{FORMAT_VERSION}. Upgrade udaplugins."
            )
        if not all(isinstance(content.get(k, {}), dict) for k in ("config", "model", "trainer")):
            raise InputError(f"{path} is damaged. Copy or download it again.")
        # Later keys get their legacy values. Unknown keys stay: they may be a plugin's.
        cfg = build_default_config(plugin_paths)
        stored_settings = to_settings(content["config"])
        update_config(cfg, get_legacy_settings(stored_settings) | stored_settings)
        # Training stored this level by itself before that key existed. It admits 12-bit images.
        if "INPUT.CHANNELS" not in stored_settings and cfg.INPUT.WHITE_LEVEL == MAX_UINT16:
            cfg.INPUT.WHITE_LEVEL = 0
        cfg.MODEL.DEVICE = get_default_device()
        return cls(path, cfg, content["model"], content.get("trainer"))

    @property
    def settings(self) -> Settings:
        return to_settings(self.cfg)

    @property
    def classes(self) -> ClassTable:
        return get_class_table(self.cfg)

    def load_into(self, model: nn.Module) -> None:
        hint = "Use the config that the file was made with."
        load_state_dict_strict(model, self.weights, str(self.path), hint)


def write_model_file(
    path: Path, cfg: CfgNode, model: nn.Module, trainer_state: dict[str, Any] | None = None
) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "config": yaml.safe_load(cfg.dump()),
        "model": model.state_dict(),
    }
    if trainer_state is not None:
        content["trainer"] = trainer_state
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):  # PyTorch wraps the OSError in a RuntimeError.
            raise
        raise (RetryableError if is_disk_full_error(cause) else InputError)(
            f"Cannot write {path}: {cause.strerror}. Existing checkpoints are unchanged. "
            "Free disk space, or choose another output path."
        ) from error


def check_same_classes(stored: ModelFile, classes: ClassTable) -> None:
    stored_classes = stored.classes
    exclusive_names = {
        "only it has": [name for name in stored_classes.names if classes.find(name) is None],
        "only the data has": [name for name in classes.names if stored_classes.find(name) is None],
    }
    if any(exclusive_names.values()):
        parts = (f"{k} {format_truncated_list(x)}" for k, x in exclusive_names.items() if x)
        difference = "; ".join(parts)
    elif moved := [x for i, x in enumerate(classes.names) if stored_classes.find(x) != i]:
        difference = f"{format_truncated_list(moved)} are in another order"
    elif changed := sorted(set(stored_classes.things) ^ set(classes.things)):
        names = format_truncated_list([classes.names[class_id] for class_id in changed])
        difference = f"only one of them has instances of {names}"
    else:
        return
    raise InputError(
        f"{stored.path} has other classes than DATASETS.TRAIN: {difference}. "
        "Use the same data, or start a new run."
    )


def get_trainer_state(checkpoint: ModelFile, settings: Settings) -> dict[str, Any]:
    """Return the state to resume from. Refuse another architecture, and log other changes."""
    if checkpoint.trainer_state is None:
        raise InputError(
            f"{checkpoint.path} holds no training state to resume. To train from its weights, "
            "give it as MODEL.WEIGHTS, with another OUTPUT_DIR."
        )
    hint = "Resume with the run's own config.yaml, or start a new run."
    check_same_architecture(checkpoint, settings, hint, other_keys=["SOLVER.OPTIMIZER"])
    if changes := describe_changes(checkpoint, settings):
        logger.warning("The checkpoint had %s", format_truncated_list(changes.values(), 20))
    return checkpoint.trainer_state


def check_same_architecture(
    stored: ModelFile, settings: Settings, hint: str, other_keys: Container[str] = ()
) -> None:
    """Weights also load into a network with other anchors or dilations, and then score wrongly."""
    changes = describe_changes(stored, settings).items()
    if refused := [text for key, text in changes if is_architecture_key(key) or key in other_keys]:
        raise InputError(f"{stored.path} was trained with {format_truncated_list(refused)}. {hint}")


def describe_changes(stored: ModelFile, settings: Settings) -> dict[str, str]:
    """Describe each key that has another value in `stored`, unless results do not depend on it."""
    stored_settings = stored.settings
    return {
        key: f"{key} {stored_settings[key]!r}, not {value!r}"
        for key, value in settings.items()
        if stored_settings.get(key, value) != value
        and not (key in KEYS and KEYS[key].is_incidental)
    }
