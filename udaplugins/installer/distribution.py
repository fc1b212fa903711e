"""Writing Detectron2 to site-packages as a distribution that pip and uv can list and remove."""

import base64
import hashlib
import shutil
from pathlib import Path

from filelock import FileLock

from udaplugins.installer.archive import LICENSE_PATH
from udaplugins.installer.patches import PATCH_REVISION

# Git main is also 0.6, and pip skips a git URL whose version equals the installed one.
_VERSION_PREFIX = "0.6+udaplugins."
VERSION = f"{_VERSION_PREFIX}{PATCH_REVISION}"

# The archive's own metadata lists unused packages, and pins that have no build for Python 3.14.
REQUIREMENTS = (
    "cloudpickle",
    "fvcore",
    "hydra-core",
    "iopath",
    "matplotlib",
    "numpy",
    "omegaconf",
    "pillow",
    "pycocotools",
    "pyyaml",
    "tabulate",
    "tensorboard",
    "termcolor",
    "torch",
    "torchvision",
    "tqdm",
    "yacs",
)

_DIST_INFO = f"detectron2-{VERSION}.dist-info"
_MANAGED_DIST_INFO_PATTERN = f"detectron2-{_VERSION_PREFIX}*.dist-info"
_STAGING_NAME = ".udaplugins-staging"


def is_managed_installation(site_packages: Path) -> bool:
    """Return whether `site_packages` has our Detectron2, with no other installed over it."""
    paths = list(site_packages.glob("detectron2-*-info"))
    return bool(paths) and all(path.match(_MANAGED_DIST_INFO_PATTERN) for path in paths)


def is_distribution_intact(site_packages: Path) -> bool:
    """Return whether the current `VERSION` is installed, and every file matches its RECORD."""
    try:
        record = (site_packages / _DIST_INFO / "RECORD").read_bytes()
        paths = [line.partition(",")[0] for line in record.decode().splitlines()[:-1]]
        installed_files = {path: (site_packages / path).read_bytes() for path in paths}
    except OSError, ValueError:
        return False
    return record == _format_record(installed_files)


def write_distribution(sources: dict[str, bytes], site_packages: Path) -> None:
    """Install `sources`, replacing a managed installation. An interrupted call can be repeated."""
    staging_directory = site_packages / _STAGING_NAME
    # The jobs of a cluster share one environment, and may all run the command at once.
    with FileLock(site_packages / ".udaplugins.lock"):
        if is_distribution_intact(site_packages):
            return
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            for path, content in _add_metadata(sources).items():
                (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
                (staging_directory / path).write_bytes(content)
            # The package is removed first and added last: without our metadata beside it, the
            # next run would treat it as the user's own installation.
            package_directory = site_packages / "detectron2"
            for old_path in [package_directory, *site_packages.glob(_MANAGED_DIST_INFO_PATTERN)]:
                if old_path.exists():
                    old_path.rename(staging_directory / f"old-{old_path.name}")
            for name in (_DIST_INFO, package_directory.name):
                (staging_directory / name).rename(site_packages / name)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def _add_metadata(sources: dict[str, bytes]) -> dict[str, bytes]:
    metadata_lines = [
        "Metadata-Version: 2.4",
        "Name: detectron2",
        f"Version: {VERSION}",
        "Summary: Detectron2 without its compiled extension, installed by udaplugins",
        "License-Expression: Apache-2.0",
        "License-File: LICENSE",
        *(f"Requires-Dist: {name}" for name in REQUIREMENTS),
    ]
    files = dict(sources)
    files[f"{_DIST_INFO}/licenses/LICENSE"] = files.pop(LICENSE_PATH)
    files[f"{_DIST_INFO}/METADATA"] = "\n".join([*metadata_lines, ""]).encode()
    files[f"{_DIST_INFO}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{_DIST_INFO}/INSTALLER"] = b"udaplugins\n"
    return {**files, f"{_DIST_INFO}/RECORD": _format_record(files)}


def _format_record(files: dict[str, bytes]) -> bytes:
    lines = []
    for path, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines.append(f"{path},sha256={digest},{len(content)}\n")
    return "".join([*lines, f"{_DIST_INFO}/RECORD,,\n"]).encode()
