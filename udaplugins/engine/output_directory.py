"""`OUTPUT_DIR`: its lock, its last checkpoint, and its config and metrics files."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.comm import is_main_process
from filelock import FileLock, Timeout

from udaplugins.engine.output_files import claim_directory, write_output
from udaplugins.utils import InputError, RetryableError, remove_temporary_files, write_text

logger = logging.getLogger(__name__)

FINAL_NAME = "model_final.pth"
BASELINE_NAME = "before_adaptation.pth"
REPORT_NAME = "report.html"
EXTRA_MODEL_KEY = "model"  # In `metrics.json`, marks scores that are not part of the training run
_POINTER_NAME = "last_checkpoint"
_METRICS_NAME = "metrics.json"


def get_checkpoint_name(step_count: int) -> str:
    return f"model_{step_count - 1:07d}.pth"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints in the order of their steps."""
    return sorted([*directory.glob(f"model_{'[0-9]' * 7}.pth"), *directory.glob(FINAL_NAME)])


def find_last_checkpoint(directory: Path) -> Path | None:
    pointer = directory / _POINTER_NAME
    if not pointer.is_file():  # A kill can precede it, and a copied directory may lack it.
        return max(list_checkpoints(directory), default=None)
    path = directory / pointer.read_text(encoding="utf-8", errors="replace").strip()
    if not path.is_file():
        raise InputError(
            f"{pointer} does not name an existing file. Write a checkpoint's name into it, "
            "or remove it to resume from the latest checkpoint."
        )
    return path


def mark_last_checkpoint(path: Path) -> None:
    write_text(path.parent / _POINTER_NAME, path.name)


def has_run(directory: Path) -> bool:
    """Return whether there are checkpoints or metrics. A run that failed on startup has neither."""
    has_checkpoint = (directory / _POINTER_NAME).exists() or list_checkpoints(directory)
    return bool(has_checkpoint or read_metrics(directory))


def check_output_unused(directory: Path) -> None:
    if has_run(directory):
        raise InputError(f"{directory} already holds a run. Add --resume, or change OUTPUT_DIR.")


def check_metrics_file(directory: Path) -> None:
    """Refuse a `metrics.json` that no run wrote, since runs append to it and truncate it."""
    path = directory / _METRICS_NAME
    if path.exists() and path.stat().st_size and not read_metrics(directory):
        raise InputError(f"{path} is not a run's metrics file. Move it, or change OUTPUT_DIR.")


def preserve_results(cfg: CfgNode, checkpoint: Path | None, start_iter: int) -> None:
    """Move what training from `start_iter` would replace into `superseded/<N>/`.

    A finished model that training continues from gets the name of its step instead.
    """
    directory = Path(cfg.OUTPUT_DIR)
    first_name = get_checkpoint_name(
        start_iter if checkpoint == directory / FINAL_NAME else start_iter + 1
    )
    paths = [x for x in list_checkpoints(directory) if x.name >= first_name and x != checkpoint]
    report, inference = directory / REPORT_NAME, directory / "inference"
    if report.is_file() and "· udaplugins</title>".encode() in report.read_bytes():
        paths.append(report)
    if not checkpoint and (directory / BASELINE_NAME).exists():
        paths.append(directory / BASELINE_NAME)
    if paths or (not checkpoint and read_metrics(directory)):
        names = (x for names in cfg.DATASETS.values() if isinstance(names, tuple) for x in names)
        is_input = any(Path(x).resolve().is_relative_to(inference.resolve()) for x in names)
        paths += [inference] if inference.exists() and not is_input else []
        archive = claim_directory(directory / "superseded" / str(index) for index in count(1))
        for name in ("config.yaml", _METRICS_NAME):
            with suppress(FileNotFoundError):
                shutil.copyfile(directory / name, archive / name)
        for path in paths:
            path.rename(archive / path.name)
        logger.info("Kept the earlier results in %s", archive)
    if checkpoint == directory / FINAL_NAME:
        (directory / _POINTER_NAME).unlink(missing_ok=True)  # A kill must not leave it dangling.
        mark_last_checkpoint(checkpoint.rename(directory / first_name))
        logger.info("Kept the finished model as %s", directory / first_name)


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` from rank 0, and remove the temporary files of killed runs."""
    with ExitStack() as stack:
        if is_main_process():
            try:
                # filelock closes it in forked loader workers, which can outlive a killed run.
                stack.enter_context(FileLock(directory / ".lock", blocking=False))
            except Timeout as error:
                message = f"Another run holds {error.lock_file}. Stop it, or change OUTPUT_DIR."
                raise RetryableError(message) from error
            remove_temporary_files(directory)
        yield


def write_config(cfg: CfgNode) -> None:
    write_output(Path(cfg.OUTPUT_DIR, "config.yaml"), cfg.dump())


def read_metrics(directory: Path) -> list[dict[str, Any]]:
    path, lines = directory / _METRICS_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # A kill may have truncated the last line.
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and "iteration" in line]


def read_training_metrics(directory: Path) -> list[dict[str, Any]]:
    return [line for line in read_metrics(directory) if EXTRA_MODEL_KEY not in line]


def append_metrics(directory: Path, line: dict[str, Any]) -> None:
    with (directory / _METRICS_NAME).open("a", encoding="utf-8") as file:
        file.write(_format_json_line(line))


def truncate_metrics(directory: Path, start_iter: int) -> None:
    """Drop the lines from step `start_iter` on, since a resumed run repeats those steps."""
    kept = [
        x for x in read_metrics(directory) if x["iteration"] < start_iter or EXTRA_MODEL_KEY in x
    ]
    write_text(directory / _METRICS_NAME, "".join(map(_format_json_line, kept)))


def _format_json_line(line: dict[str, Any]) -> str:
    return json.dumps(line, sort_keys=True) + "\n"
