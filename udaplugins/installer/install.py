"""Deciding whether to install, repair or keep Detectron2, and checking the result."""

import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from udaplugins.installer import distribution
from udaplugins.installer.archive import extract_sources, load_archive
from udaplugins.installer.patches import patch_detectron2_sources, patch_focal_loss_source
from udaplugins.utils import InputError, is_disk_full_error, write_atomically

# `import detectron2` alone loads neither the extension nor the code that needs torch.jit.script.
_IMPORT_STATEMENT = "import detectron2.engine, detectron2.evaluation, detectron2.modeling"


def install_detectron2(archive_path: Path | None) -> None:
    """Make Detectron2 importable, from `archive_path` or a download. Prints its progress."""
    site_packages = Path(sysconfig.get_path("purelib"))
    external_directory = _find_external_detectron2(site_packages)
    if external_directory is None:
        print(_install_managed_detectron2(archive_path, site_packages))
    if patched_path := _patch_fvcore():
        print(f"Removed the calls to torch.jit.script, which torch lacks, from {patched_path}.")

    cause = _find_import_error(_IMPORT_STATEMENT)
    if cause and external_directory:
        raise InputError(
            f"Your own Detectron2 in {external_directory} does not import ({cause}), and was left "
            "unchanged. Rebuild it for the installed torch, or remove it (`pip uninstall "
            "detectron2`, or from PYTHONPATH) and run `udaplugins install-detectron2` again."
        )
    if cause:
        raise InputError(
            f"Detectron2 is installed but does not import ({cause}). "
            "Run `pip check`, and reinstall the package that it or this error names."
        )
    if external_directory:
        print(f"Your own Detectron2 in {external_directory} imports, and was left unchanged.")
    else:
        print("Detectron2 imports. udaplugins is ready.")


def _find_package_directory(name: str) -> Path | None:
    spec = find_spec(name)
    # A directory without __init__.py, such as the root of a git clone, has no origin.
    return Path(spec.origin).parent if spec and spec.origin else None


def _find_external_detectron2(site_packages: Path) -> Path | None:
    """Return the directory of a Detectron2 that this command did not install."""
    target_directory = site_packages / "detectron2"
    directory = _find_package_directory("detectron2")
    if directory and directory.resolve() != target_directory.resolve():
        return directory
    if distribution.is_managed_installation(site_packages):
        return None
    # Uninstalling can leave a directory of bytecode, which is safe to replace.
    return target_directory if any(target_directory.rglob("*.py")) else None


def _install_managed_detectron2(archive_path: Path | None, site_packages: Path) -> str:
    description = f"Detectron2 {distribution.VERSION} in {site_packages}"
    if distribution.is_distribution_intact(site_packages):
        return f"Already installed: {description}."
    action = "Repaired" if distribution.is_managed_installation(site_packages) else "Installed"
    sources = patch_detectron2_sources(extract_sources(load_archive(archive_path)))
    with _translate_write_errors(site_packages):
        distribution.write_distribution(sources, site_packages)
    return f"{action} {description}."


def _patch_fvcore() -> Path | None:
    """Patch fvcore if it calls torch.jit.script and torch lacks that. Return the changed file."""
    directory = _find_package_directory("fvcore")
    if directory is None:
        return None  # The import check reports it.
    path = directory / "nn/focal_loss.py"
    source = path.read_bytes()
    patched_source = patch_focal_loss_source(source)
    if patched_source == source or not _find_import_error("from torch.jit import script"):
        return None
    # Replace the file: writing in place would also change uv's cache, to which it is hard-linked.
    with _translate_write_errors(path.parent), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(patched_source)
        shutil.copymode(path, temporary_path)
    return path


def _find_import_error(statement: str) -> str | None:
    """Run `statement` in a new interpreter. Return the last line of its error if it fails."""
    command = [sys.executable, "-P", "-c", statement]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full_error(error):
            raise
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Install udaplugins in a virtual "
            "environment that you can write to, or run this command as the directory's owner."
        ) from error
