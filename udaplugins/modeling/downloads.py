"""Finding pretrained weights on the disk or on Hugging Face."""

import re
from collections.abc import Sequence
from pathlib import Path

from udaplugins.utils import InputError, RetryableError

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")


def locate_weights(weights: str, setting: str, file_names: Sequence[str] = _FILE_NAMES) -> Path:
    """Return `weights` if it is a file, and else its directory's first of `file_names`."""
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        for name in file_names:
            if (path / name).is_file():
                return path / name
        raise InputError(f"{setting}: {path} has no {' or '.join(file_names)}.")
    if path.suffix in _FILE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights):
        raise InputError(f"{setting}: {path} does not exist. Check the path.")
    return _download_weights(weights, setting, file_names)


def _download_weights(repository: str, setting: str, file_names: Sequence[str]) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download

    # httpcore2 overflows on a timeout of over 24 days, which some environments set.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
    failures = []
    for name in file_names:
        try:
            return Path(hf_hub_download(repository, name))
        except Exception as error:  # httpx, httpx2 and hf_xet errors have no other common base.
            failures.append(error)
            if not isinstance(error, errors.EntryNotFoundError):
                break
    failure = min(failures, key=_is_permanent_failure)  # A transient failure takes precedence.
    reason = str(failure).strip().partition("\n")[0] or type(failure).__name__
    message = (
        f"{setting}: {repository!r} is no local path, and downloading it from "
        f"Hugging Face failed ({reason})."
    )
    if _is_permanent_failure(failure):
        raise InputError(f"{message} Check the name, and your access to it.") from failure
    hint = "Check the connection and try again, or download the weights and give their path."
    raise RetryableError(f"{message} {hint}") from failure


def _is_permanent_failure(error: BaseException | None) -> bool:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # It wraps the request's error.
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (401, 403, 404)
    return isinstance(error, errors.HFValidationError)
