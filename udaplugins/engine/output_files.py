"""Choosing names for outputs, so that they replace nothing that a user wrote or edited."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from udaplugins.utils import compute_file_digest, write_atomically

logger = logging.getLogger(__name__)

_DIGESTS_NAME = ".written"  # One line for each file that `write_output` wrote to the directory
INTERMEDIATE_MARKER = ".intermediate"  # In a directory that a run's next evaluation may rewrite


def iterate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `a.txt`, `a.1.txt`, `a.2.txt` and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}.{index}") for index in count(1))


def find_free_path(path: Path, is_reusable: Callable[[Path], bool]) -> Path:
    """Return the first numbered path that is unused, or a file that `is_reusable` accepts."""
    return next(
        candidate
        for candidate in iterate_numbered_paths(path)
        if not candidate.exists(follow_symlinks=False)
        or (candidate.is_file() and is_reusable(candidate))
    )


def write_output(path: Path, content: str | bytes, *, replace_own: bool = True) -> Path:
    """Write to `path`, or to a numbered name if another file is there. Return the path used.

    With `replace_own`, it replaces a file that this function wrote and nobody has edited.
    """
    data = content.encode(errors="replace") if isinstance(content, str) else content
    digests_path, digest = path.with_name(_DIGESTS_NAME), hashlib.sha256(data).hexdigest()
    known = digests_path.read_text("ascii", "replace").split() if digests_path.exists() else []
    reusable = {digest, *(known if replace_own else ())}
    free_path = find_free_path(path, lambda x: compute_file_digest(x).hex() in reusable)
    with write_atomically(free_path) as temporary_path:
        temporary_path.write_bytes(data)
        if digest not in known:
            with digests_path.open("a", encoding="ascii") as file:
                file.write(f"{digest}\n")
    if free_path != path and replace_own:
        logger.warning("%s may be your own file, so it is kept. Wrote %s.", path, free_path.name)
    return free_path


def claim_directory(candidates: Iterable[Path], *, is_intermediate: bool = False) -> Path:
    """Create the first candidate that does not exist. Concurrent callers get different ones.

    With `is_intermediate`, mark it, or return one that is marked already.
    """
    for path in candidates:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            if is_intermediate:
                (path / INTERMEDIATE_MARKER).touch()
            break
        if is_intermediate and (path / INTERMEDIATE_MARKER).exists():
            break
    return path
