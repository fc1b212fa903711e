"""A run's log, on the terminal and in `log.txt`, and the description of its environment."""

import logging
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import override

import cv2
import detectron2
import numpy as np
import timm
import torch
import torchvision
from detectron2.config import CfgNode
from detectron2.utils.comm import is_main_process

import udaplugins
from udaplugins.engine.output_files import find_free_path
from udaplugins.modeling import compute_dtype, describe_gpu_problem
from udaplugins.utils import (
    ConsoleHandler,
    InputError,
    ReportedError,
    RetryableError,
    is_disk_full_error,
    is_out_of_memory_error,
)

logger = logging.getLogger(__name__)


def _should_log_record(record: logging.LogRecord) -> bool:
    """Drop the traceback that Detectron2's loop logs for errors that the CLI reports itself."""
    error = record.exc_info[1] if record.exc_info else None
    return not (
        error and (isinstance(error, ReportedError | OSError) or is_out_of_memory_error(error))
    )


class _Formatter(logging.Formatter):
    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        return f"[{self.formatTime(record, '%m/%d %H:%M:%S')}] {prefix}{record.message}"


def _is_run_log(path: Path) -> bool:
    with path.open("rb") as file:
        # A shell may redirect the command's output into the same file.
        return bool(
            re.fullmatch(rb"|(\[\d\d/\d\d \d\d:\d\d:\d\d\] |udaplugins: ).*\n?", file.readline(99))
        )


class _FileHandler(logging.FileHandler):
    """Ignores `OSError`, so that a full disk gives one message and no traceback per record."""

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def open_run_log(directory: Path) -> Iterator[None]:
    """Log to stdout and `log.txt`. Ranks other than 0 log only errors."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        error_class = RetryableError if is_disk_full_error(error) else InputError
        raise error_class(f"Cannot create OUTPUT_DIR {directory}: {error.strerror}.") from error
    path = find_free_path(directory / "log.txt", _is_run_log)
    file_handler = _FileHandler(path, encoding="utf-8", delay=True, errors="backslashreplace")
    with ExitStack() as cleanup:
        for handler in (ConsoleHandler(), file_handler):
            handler.setFormatter(_Formatter())
            handler.addFilter(_should_log_record)
            handler.setLevel(logging.INFO if is_main_process() else logging.ERROR)
            cleanup.callback(handler.close)
            for package_logger in map(logging.getLogger, ("udaplugins", "detectron2")):
                package_logger.setLevel(logging.INFO)
                package_logger.addHandler(handler)
                cleanup.callback(package_logger.removeHandler, handler)
        try:
            yield
        except ReportedError as error:
            file_handler.handle(logging.makeLogRecord({"msg": f"Stopped: {error}"}))
            raise
        except OSError as error:
            if not is_disk_full_error(error):
                raise
            raise RetryableError(
                f"Cannot write {error.filename or f'to {directory}'}: {error.strerror}. "
                "Free disk space, and add --resume to continue."
            ) from error


def describe_environment(cfg: CfgNode) -> dict[str, str]:
    device = torch.device(cfg.MODEL.DEVICE)
    threads = f"{torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else threads
    modules = udaplugins, detectron2, torch, torchvision, timm, np, cv2
    return {
        "Python": platform.python_version(),
        **{module.__name__: module.__version__ for module in modules},
        "device": f"{device} ({hardware})",
        "precision": str(compute_dtype(cfg.MODEL.PRECISION, device)).removeprefix("torch."),
    }


def warn_if_gpu_unusable() -> None:
    if gpu_problem := describe_gpu_problem():
        logger.warning("%s", gpu_problem)
