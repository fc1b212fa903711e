"""Reporting expected errors with a message and an exit code, without a traceback."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from udaplugins.utils import (
    Detectron2ImportError,
    ReportedError,
    RetryableError,
    SignalExit,
    is_disk_full_error,
    is_out_of_memory_error,
    show_warnings,
    translate_detectron2_import_errors,
    write_line,
)

_OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Close other programs, or raise this process's memory limit. For large "
    "images, lower TEST.WINDOW.MAX_PIXELS and TEST.WINDOW.SIZE."
)


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    # Detectron2's anchor generator triggers this warning, which users cannot fix.
    warnings.filterwarnings("ignore", message="torch.meshgrid: in an upcoming release")
    # Decoder warnings about a corrupt file would obscure the error message that names it.
    warnings.filterwarnings("ignore", module="PIL")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    try:
        with translate_detectron2_import_errors(), show_warnings():
            yield
    except Exception as error:
        message = str(error)
        if is_out_of_memory_error(error) and not isinstance(error, ReportedError):
            message = _OUT_OF_MEMORY_MESSAGE
        elif not isinstance(error, ReportedError | OSError | Detectron2ImportError):
            raise
        write_line(f"udaplugins: error: {message}", sys.stderr)
        if is_disk_full_error(error):
            sys.exit(RetryableError.exit_code)
        sys.exit(error.exit_code if isinstance(error, ReportedError) else 1)
    except KeyboardInterrupt:
        raise SignalExit(signal.SIGINT) from None
