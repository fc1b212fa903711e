"""The declaration of a config key, and the validation that follows from it."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from udaplugins.config.values import Settings, to_settings
from udaplugins.utils import InputError, check_choice

INHERITED: Any = object()  # As a `Key.default`: Detectron2 defines the key and its default.
_SAME_AS_DEFAULT: Any = object()
_GROUP_NORM_WIDTHS = {
    "MODEL.FPN.NORM": "MODEL.FPN.OUT_CHANNELS",
    "MODEL.ROI_MASK_HEAD.NORM": "MODEL.ROI_MASK_HEAD.CONV_DIM",
    "MODEL.SEM_SEG_HEAD.NORM": "MODEL.SEM_SEG_HEAD.CONVS_DIM",
}


class Constraint(NamedTuple):
    is_valid: Callable[[Any], bool]
    description: str  # Completes "KEY must be ..."


def require_range(low: float, high: float = math.inf) -> Constraint:
    description = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    return Constraint(lambda value: low <= value <= high, description)


@dataclass(frozen=True)
class Key:
    """The declaration of one config key. Its type is that of its default.

    Attributes:
        allowed: a constraint, or the valid strings.
        is_architecture: whether another value makes stored weights mean something else.
        fitted_to: which of `DATASETS.TRAIN` and `TARGET` the value is fitted to.
        tied_to: a recipe's value holds only for its own datasets under this `DATASETS` key.
        is_incidental: whether results are independent of the value.
        legacy: the value that a stored config without the key implies, or a function of that
            config. State it for each key that a released model file lacks, so that a new default
            cannot change that model.
    """

    name: str
    default: Any
    description: str
    allowed: Constraint | list[str] | None = None
    _: KW_ONLY
    is_architecture: bool = False
    fitted_to: tuple[str, ...] = ()
    tied_to: str = ""
    is_incidental: bool = False
    legacy: Any = _SAME_AS_DEFAULT

    @property
    def has_legacy_value(self) -> bool:
        return self.legacy is not _SAME_AS_DEFAULT

    def check_value(self, value: Any) -> None:
        if isinstance(self.allowed, list):
            check_choice(self.name, value, self.allowed)
        elif self.allowed is not None and not self.allowed.is_valid(value):
            raise InputError(f"{self.name} must be {self.allowed.description}, not {value!r}.")


KEYS: dict[str, Key] = {}


def register_keys(*keys: Key) -> None:
    """Add `keys` to every config that is built from now on. Plugins call this on import."""
    for key in keys:
        if KEYS.setdefault(key.name, key) is not key:
            raise InputError(f"The config key {key.name} is declared twice. Rename one.")


def is_architecture_key(name: str) -> bool:
    """An undeclared key under `MODEL` counts as architecture, which is the safe assumption."""
    return KEYS[name].is_architecture if name in KEYS else name.startswith("MODEL.")


def get_legacy_settings(stored: Settings) -> Settings:
    values = {name: key.legacy for name, key in KEYS.items() if key.has_legacy_value}
    return {name: x(stored) if callable(x) else x for name, x in values.items()}


def check_settings(settings: Settings) -> None:
    """Check each declared key, and the rules between keys."""
    check_values(settings)
    for name in settings["FIT_TO_DATA"]:
        check_choice("FIT_TO_DATA", name, [key.name for key in KEYS.values() if key.fitted_to])
    for norm, width in _GROUP_NORM_WIDTHS.items():
        if settings[norm] == "GN" and settings[width] % 32:
            raise InputError(f"{width} must be a multiple of 32, since {norm} is GN.")
    check_batch_divisibility(settings, process_count=1)


def check_values(settings: Settings) -> None:
    for name, value in settings.items():
        if name in KEYS:
            KEYS[name].check_value(value)


def check_group(cfg: CfgNode, group: str) -> None:
    """Check our keys under `group`, for a config that did not come from `load_config`."""
    settings = to_settings({group: cfg[group]})
    keys = (KEYS[name] for name in settings if name in KEYS)
    check_values({key.name: settings[key.name] for key in keys if key.default is not INHERITED})


def check_batch_divisibility(settings: Settings, process_count: int) -> None:
    batch_size, step_count = settings["SOLVER.IMS_PER_BATCH"], settings["SOLVER.ACCUMULATION_STEPS"]
    if batch_size % step_count:
        raise InputError(
            f"SOLVER.ACCUMULATION_STEPS ({step_count}) must divide "
            f"SOLVER.IMS_PER_BATCH ({batch_size}), which is the whole step's batch."
        )
    if batch_size % (process_count * step_count):
        raise InputError(
            f"SOLVER.IMS_PER_BATCH ({batch_size}) is the batch of all {process_count} "
            f"processes together. Set it to a multiple of {process_count * step_count}."
        )
    if process_count > 1 and settings["SOLVER.REFERENCE_WORLD_SIZE"]:
        raise InputError(
            "SOLVER.REFERENCE_WORLD_SIZE must be 0. Set SOLVER.IMS_PER_BATCH and BASE_LR yourself."
        )
