"""Downloading, verifying and reading conda-forge's Detectron2 archive."""

import asyncio
import hashlib
import tempfile
from pathlib import Path

import rattler
from rattler.package_streaming import download_bytes, extract

from udaplugins.utils import InputError, RetryableError

# Only the Python sources and configs are used, so this build serves every OS and Python version.
ARCHIVE_STEM = "detectron2-0.6-cpu_py312hb2e3543_17"
ARCHIVE_SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
LICENSE_PATH = "detectron2-0.6.dist-info/licenses/LICENSE"

_DOWNLOAD_TIMEOUT_SECONDS = 120


def load_archive(path: Path | None) -> bytes:
    """Return the verified content of `path`, or of the download if that is None."""
    url = f"{rattler.Channel('conda-forge').base_url}linux-64/{ARCHIVE_STEM}.conda"
    try:
        content = path.expanduser().read_bytes() if path else _download_archive(url)
    except OSError as error:
        raise InputError(f"Cannot read --archive {path}: {error.strerror}.") from error
    if (sha256 := hashlib.sha256(content).hexdigest()) != ARCHIVE_SHA256:
        raise (InputError if path else RetryableError)(
            f"{path or url} has SHA-256 {sha256}, expected {ARCHIVE_SHA256}. Nothing was "
            f"installed. Download conda-forge's linux-64/{ARCHIVE_STEM}.conda again."
        )
    return content


def extract_sources(content: bytes) -> dict[str, bytes]:
    """Return the package's sources, configs and license, by path relative to site-packages."""
    with tempfile.TemporaryDirectory() as directory:
        archive_path = Path(directory, f"{ARCHIVE_STEM}.conda")
        archive_path.write_bytes(content)
        # Not tarfile, whose zstd module is optional in builds of Python.
        extract(archive_path, Path(directory, "extracted"))
        root = Path(directory, "extracted/lib/python3.12/site-packages")
        paths = [*root.glob("detectron2/**/*.py"), *root.glob("detectron2/**/*.yaml")]
        return {
            path.relative_to(root).as_posix(): path.read_bytes()
            for path in [*sorted(paths), root / LICENSE_PATH]
        }


def _download_archive(url: str) -> bytes:
    client = rattler.Client.default_client(timeout=_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        return asyncio.run(download_bytes(client, url))
    except (RuntimeError, OSError) as error:
        cause = " ".join(str(error).split())
        raise RetryableError(
            f"Cannot download {url} ({cause}). Check the network connection, or download the "
            "file on another host and pass it with --archive FILE."
        ) from error
