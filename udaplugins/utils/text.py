"""Presenting progress, and users' text."""

import re
import sys
from collections.abc import Iterable
from typing import Any

_LOG_INTERVAL_SECONDS = 30


def escape_cell(text: str) -> str:
    """Prefix CSV text that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=[=+\-@\t\r])", "'", text)


def create_progress_bar(total: int, items: Iterable[Any] | None = None) -> Any:
    """Show the rate and the remaining time on stderr. A log file gets an update twice a minute."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(items, total=total, unit="image", mininterval=interval, maxinterval=interval)
