"""Shortening the start of a command."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from udaplugins.utils import pause_garbage_collection


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempt the objects that PyTorch's first import creates from garbage collection.

    They live as long as the process, so scanning them only slows the import.
    """
    is_first_import = "torch" not in sys.modules
    with pause_garbage_collection():
        yield
        if is_first_import:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Else Triton's extension reports them as leaks.
