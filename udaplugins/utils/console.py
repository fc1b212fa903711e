"""Writing messages to a terminal or a pipe, which may close while a command runs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def write_line(text: str, stream: TextIO) -> None:
    """Write above any progress bar. If the reader is gone, discard all further output."""
    from tqdm import tqdm

    try:
        tqdm.write(text, stream)
        stream.flush()
    except OSError:  # EIO from a closed terminal, or EPIPE
        with Path(os.devnull).open("wb") as null_file:
            os.dup2(null_file.fileno(), stream.fileno())


class ConsoleHandler(logging.Handler):
    """Writes a run's log to stdout. On a terminal, the progress bar replaces the loss lines."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (sys.stdout.isatty() and record.name == "detectron2.utils.events"):
            write_line(self.format(record), sys.stdout)


class _WarningHandler(logging.Handler):
    """Writes each distinct warning to stderr, unless a run's log shows it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message, handlers = record.getMessage(), logging.getLogger("udaplugins").handlers
        if not any(isinstance(handler, ConsoleHandler) for handler in handlers):
            if message not in self._shown_messages:
                write_line(f"udaplugins: warning: {message}", sys.stderr)
            self._shown_messages.add(message)


@contextmanager
def show_warnings() -> Iterator[None]:
    """Within this context, which may be nested, the package's logged warnings are printed."""
    logger, handler = logging.getLogger("udaplugins"), _WarningHandler()
    if not any(isinstance(existing, _WarningHandler) for existing in logger.handlers):
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
