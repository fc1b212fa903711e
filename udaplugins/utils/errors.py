"""The errors that commands report without a traceback, and helpers for their messages."""

import difflib
import errno
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_tb

# From the allocators of PyTorch, CUDA, C++, OpenCV and NumPy, and from the OS. PyTorch raises the
# last two when a loader worker is killed for its memory, or runs out of shared memory.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|not enough memory|out of memory|_ALLOC_FAILED|std::bad_alloc|"
    "Insufficient memory|Cannot allocate memory|Unable to allocate|can't start new thread|"
    "DataLoader worker .* killed by signal: (Killed|Bus error)|unable to allocate shared memory"
)


class ReportedError(Exception):
    """Its message names the cause and the fix. A command prints it and exits with `exit_code`."""

    exit_code = 1


class InputError(ReportedError, ValueError):
    """A bad file, setting or argument. The same command would fail again."""


class DivergenceError(ReportedError):
    """A loss or gradient became infinite or NaN."""

    exit_code = 3


class RetryableError(ReportedError):
    """A failure of the environment, such as a lost process, a full disk or a failed download."""

    exit_code = 75  # EX_TEMPFAIL


def is_disk_full_error(error: Exception) -> bool:
    """Return whether a write failed for lack of space, or at a quota or file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_out_of_memory_error(error: BaseException) -> bool:
    """Return whether an allocation failed, in Python, NumPy, OpenCV or PyTorch."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    is_native = isinstance(error, RuntimeError) or type(error).__module__ == "cv2"
    return is_native and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


@contextmanager
def translate_memory_errors(activity: str, hint: str) -> Iterator[None]:
    """Report a failed allocation as an `InputError`. `hint` names the settings that help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory_error(error):
            raise
        raise InputError(f"{activity} ran out of memory. {hint}") from error


def suggest_name(name: str, valid: Iterable[str]) -> str:
    """Return a sentence with the valid name nearest to `name`, or else with the choices."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {format_truncated_list(choices, 20)}."


def format_truncated_list(names: Collection[object], limit: int = 5) -> str:
    """Join the first `limit` names, and count the rest."""
    shown = ", ".join(str(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def check_choice(key: str, value: str, valid: Collection[str], hint: str = "") -> None:
    if value not in valid:
        raise InputError(f"{key} cannot be {value!r}. {suggest_name(value, valid)} {hint}".strip())


class Detectron2ImportError(ImportError):
    """Detectron2 is missing, or raised an exception on import."""


@contextmanager
def translate_detectron2_import_errors() -> Iterator[None]:
    """Add the install hint to an exception that importing Detectron2 or fvcore raised."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "detectron2":
            problem = "Detectron2 is not installed"
        elif _is_detectron2_import_failure(error):
            cause = " ".join(str(error).split())
            problem = f"Detectron2 does not import ({type(error).__name__}: {cause})"
        else:
            raise
        raise Detectron2ImportError(f"{problem}. Run `udaplugins install-detectron2`.") from error


def _is_detectron2_import_failure(error: Exception) -> bool:
    frames = (x for x, _ in walk_tb(error.__traceback__) if x.f_code.co_name == "<module>")
    module_names = [frame.f_globals.get("__name__", "") for frame in frames]
    module_names += [error.name or ""] if isinstance(error, ImportError) else []
    return any(name.partition(".")[0] in ("detectron2", "fvcore") for name in module_names)
