"""The text files of YOLO, LabelMe and CVAT datasets: lists of names, and `stuff.txt`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from udaplugins.data.formats.class_table_builder import is_background_name
from udaplugins.data.formats.object_labels import ObjectDatasetBuilder
from udaplugins.structures import ClassTable, normalize_name
from udaplugins.utils import InputError, write_atomically

STUFF_FILE = "stuff.txt"  # Names the stuff classes, which these formats cannot mark.
_MAX_PARENT_DEPTH = 3


@contextmanager
def translate_content_errors(path: str | Path, expected: str) -> Iterator[None]:
    """Raise errors from reading and parsing `path` as an `InputError` that names it."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except KeyError as error:
        raise InputError(f"{path}: an entry lacks the field {error}. Add it.") from error
    except (
        *(ValueError, TypeError, AttributeError, LookupError),
        *(OverflowError, RecursionError, SyntaxError),
    ) as error:
        raise InputError(f"{path} is not {expected} ({error}). Export it again.") from error


def read_head(path: Path, size: int = 4096) -> str:
    """Return the text of the first `size` bytes, to detect a format, or "" if it is unreadable."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                encoded = file.read(size)
            return encoded.decode(json.detect_encoding(encoded), errors="replace")
    return ""


def read_lines(path: Path) -> list[str]:
    """Return all lines, stripped."""
    with translate_content_errors(path, "UTF-8 text"):
        encoded = path.read_bytes()
        return [x.strip() for x in encoded.decode(json.detect_encoding(encoded)).splitlines()]


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with write_atomically(path, sync=False) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def list_search_directories(directory: Path) -> list[Path]:
    """Return where a split in the absolute `directory` may have its class list, nearest first."""
    return [directory, *directory.parents[:_MAX_PARENT_DEPTH]]


def find_file(directories: Iterable[Path], *names: str) -> Path | None:
    paths = (directory / name for directory in directories for name in names)
    return next((path for path in paths if path.is_file()), None)


def find_background_id(classes: ClassTable) -> int | None:
    """Return the class that needs no shapes, since readers give it all uncovered pixels."""
    ids = (i for i, x in enumerate(classes) if is_background_name(x.name) and not x.is_thing)
    return next(ids, None)


def check_printable_names(classes: ClassTable, format_name: str) -> None:
    for name in classes.names:
        if name.splitlines() != [name] or any(x < " " or "\ud800" <= x <= "\udfff" for x in name):
            raise InputError(
                f"The class name {name!r} is empty or has a control character, which the format "
                f"{format_name} cannot hold. Rename the class, or choose another --format."
            )


def write_stuff_names(directory: Path, classes: ClassTable) -> None:
    write_lines(directory / STUFF_FILE, (x.name for x in classes if not x.is_thing))


def read_stuff_names(directories: Iterable[Path]) -> list[str] | None:
    path = find_file(directories, STUFF_FILE)
    return None if path is None else [name for name in read_lines(path) if name]


class StuffAwareBuilder(ObjectDatasetBuilder):
    """With `stuff_names`, uncovered pixels are void unless `background` is among them."""

    def __init__(self, stuff_names: list[str] | None, *, is_normalized: bool = False) -> None:
        has_background = stuff_names is None or any(map(is_background_name, stuff_names))
        super().__init__(is_normalized=is_normalized, has_background=has_background)
        self._stuff_names = {normalize_name(name) for name in stuff_names or ()}

    def add_named_class(self, name: str, color: object = None) -> int | None:
        if not name.strip():
            raise InputError("a class has no name. Give it one.")
        return self.add_class(name, color, normalize_name(name) not in self._stuff_names)
