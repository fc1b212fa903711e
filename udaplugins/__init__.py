"""Unsupervised domain adaptation for panoptic segmentation, as Detectron2 plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from udaplugins.utils import translate_detectron2_import_errors

if TYPE_CHECKING:
    from udaplugins.engine import add_uda_config
    from udaplugins.inference import Predictor
    from udaplugins.uda import UDAHook

__version__ = "0.5.0"
__all__ = ["Predictor", "UDAHook", "add_uda_config"]

_PACKAGES = {"add_uda_config": "engine", "Predictor": "inference", "UDAHook": "uda"}


def __getattr__(name: str) -> Any:
    # Lazy, because importing PyTorch takes seconds that `udaplugins --help` should not.
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with translate_detectron2_import_errors():
        return getattr(import_module(f"{__name__}.{_PACKAGES[name]}"), name)
