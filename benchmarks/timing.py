"""Clocks for the host and the GPU, and medians over repeats."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Seconds = dict[str, float]  # "total", and any parts of it
# The optimizer's state only exists after a step, so the second still grows the heap. On a GPU,
# the third captures the CUDA graphs.
WARM_UP = 4 if torch.cuda.is_available() else 2


@dataclass(frozen=True)
class Options:
    repeats: int
    overrides: list[str]


class Timestamp:
    """On a GPU, the time at which it reaches this point. Waiting for that would slow the step."""

    def __init__(self) -> None:
        self._host_time = time.perf_counter()
        self._event = None
        if torch.cuda.is_initialized():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def __sub__(self, earlier: Timestamp) -> float:
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


class Stopwatch:
    """Splits each repeat into parts. A part's time leaves out that of the parts inside it."""

    def __init__(self) -> None:
        self._repeats: list[list[tuple[str, Timestamp, Timestamp]]] = []
        self._open: list[str] = []
        self._since = Timestamp()

    def time_calls(self, name: str, owner: Any, method: str = "forward") -> None:
        """Count calls of one object's method towards the part `name`."""
        call = getattr(owner, method)

        def run_timed_call(*args: Any, **kwargs: Any) -> Any:
            self.enter_section(name)
            result = call(*args, **kwargs)
            self.exit_section()
            return result

        vars(owner)[method] = run_timed_call

    def enter_section(self, name: str) -> None:
        """Open a part. The outermost one starts a repeat."""
        if self._open:
            self._record_interval()
        else:
            self._repeats.append([])
            self._since = Timestamp()
        self._open.append(name)

    def exit_section(self) -> None:
        self._record_interval()
        self._open.pop()

    def _record_interval(self) -> None:
        start, self._since = self._since, Timestamp()
        self._repeats[-1].append((self._open[-1], start, self._since))

    def compute_medians(self) -> Seconds:
        """Return the medians of the repeats after the warm-up."""
        repeats: list[Seconds] = []
        for intervals in self._repeats[WARM_UP:]:
            repeats.append(defaultdict(float))
            for name, start, end in intervals:
                repeats[-1]["total"] += end - start
                repeats[-1][name] += end - start
        return {
            name: statistics.median(repeat.get(name, 0) for repeat in repeats)
            for name in repeats[0]
        }

    def time_repeats(
        self, call: Callable[[], object], repeats: int, rest: str = "other"
    ) -> Seconds:
        for _ in range(WARM_UP + repeats):
            self.enter_section(rest)
            call()
            self.exit_section()
        return self.compute_medians()


def measure_median_time(call: Callable[[], object], repeats: int) -> Seconds:
    return {"total": Stopwatch().time_repeats(call, repeats)["total"]}
