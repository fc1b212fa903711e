"""The command, in a virtual environment without pip, with a generated archive and a fake torch."""

import errno
import hashlib
import http.server
import io
import re
import subprocess
import sys
import sysconfig
import tarfile
import threading
import venv
import zipfile
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.cli.errors import get_error_message
from tests.support import ROOT
from udaplugins.installer import archive, distribution, install
from udaplugins.installer.patches import REPLACEMENTS
from udaplugins.utils import InputError, RetryableError

FOCAL_LOSS = "import torch\nloss_jit = torch.jit.script(\n    abs\n)\n"
LIBRARIES = {
    "torch/__init__.py": "from torch import jit\n",
    "torch/jit.py": "",
    "fvcore/__init__.py": "",
    "fvcore/nn/focal_loss.py": FOCAL_LOSS,
}
DETECTRON2 = {
    "detectron2/__init__.py": "",
    "detectron2/engine.py": "import fvcore.nn.focal_loss\n",
    "detectron2/evaluation/__init__.py": "",
    "detectron2/modeling/__init__.py": "from . import box_regression\n",
    **dict.fromkeys(REPLACEMENTS, ""),
}
ARCHIVE_FILES = {
    **DETECTRON2,
    "detectron2/modeling/box_regression.py": "import torch\n@torch.jit.script\nclass Box: ...\n",
    "detectron2/model_zoo/configs/base.yaml": "VERSION: 2\n",
    "detectron2/_C.cpython-312-x86_64-linux-gnu.so": "binary",
    "tools/train_net.py": "",
    archive.LICENSE_PATH: "Apache",
}
MAIN_WITH_CHECKSUM = """
import sys
from udaplugins.cli import main
from udaplugins.installer import archive
archive.ARCHIVE_SHA256 = sys.argv[1]
main(["install-detectron2", "--archive", sys.argv[2]])
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_sources(directory):
    return {path: path.read_text() for path in directory.rglob("*.py")}


def write_archive(path):
    with zipfile.ZipFile(path, "w") as container:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:zst") as tar:
            for name, text in ARCHIVE_FILES.items():
                member = tarfile.TarInfo(f"lib/python3.12/site-packages/{name}")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        for component in ("info", "pkg"):  # Both must exist.
            container.writestr(f"{component}-{archive.ARCHIVE_STEM}.tar.zst", buffer.getvalue())
    return hashlib.sha256(path.read_bytes()).hexdigest()


class VirtualEnvironment:
    def __init__(self, directory):
        venv.create(directory, symlinks=True)
        self.directory = directory
        self.python = directory / "bin/python"
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
        self.archive_path = directory / "detectron2.conda"
        self.sha256 = write_archive(self.archive_path)
        write_files(self.site_packages, {**LIBRARIES, "project.pth": str(ROOT)})
        for name in ("filelock", "rattler", "tqdm"):
            (self.site_packages / name).symlink_to(Path(find_spec(name).origin).parent)

    def run_python(self, *arguments):
        command = [self.python, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=self.directory)

    def run_installer(self):
        return self.run_python("-c", MAIN_WITH_CHECKSUM, self.sha256, self.archive_path)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return VirtualEnvironment(tmp_path / "venv")


def get_error_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_install_detectron2_writes_distribution_that_pip_uninstalls(environment):
    result = environment.run_installer()
    assert result.returncode == 0, result.stderr
    (installed,) = metadata.distributions(name="detectron2", path=[str(environment.site_packages)])
    recorded_paths = {str(path) for path in installed.files}
    assert {"detectron2/_C.py", "detectron2/model_zoo/configs/base.yaml"} <= recorded_paths
    assert not any(path.endswith(".so") or path.startswith("tools") for path in recorded_paths)

    pip = [sys.executable, "-m", "pip", "--python", environment.python]
    subprocess.run([*pip, "uninstall", "--yes", "detectron2"], check=True, capture_output=True)
    assert list(environment.site_packages.glob("detectron2*")) == []


def test_install_detectron2_needs_no_archive_when_repeated(environment):
    environment.run_installer()
    environment.archive_path.unlink()
    result = environment.run_installer()
    assert result.returncode == 0 and "Already installed" in result.stdout


@pytest.mark.parametrize("damage", ["modified", "deleted", "older_revision"])
def test_install_detectron2_repairs_own_installation(environment, damage):
    environment.run_installer()
    package = environment.site_packages / "detectron2"
    expected_sources = read_sources(package)
    (dist_info,) = environment.site_packages.glob("detectron2-*")
    match damage:
        case "modified":
            (package / "engine.py").write_text("")
        case "deleted":
            (package / "__init__.py").unlink()
        case "older_revision":
            dist_info.rename(dist_info.with_name("detectron2-0.6+udaplugins.0.dist-info"))
    result = environment.run_installer()
    assert result.returncode == 0 and "Repaired" in result.stdout
    assert read_sources(package) == expected_sources
    assert list(environment.site_packages.glob("detectron2-*")) == [dist_info]


@pytest.mark.parametrize("rename_count", range(4))
def test_install_detectron2_recovers_from_kill_during_repair(environment, rename_count):
    environment.run_installer()
    (environment.site_packages / "detectron2/engine.py").write_text("")
    kill_hook = f"""
import itertools, os, sys
counter = itertools.count()
sys.addaudithook(lambda e, _: e == "os.rename" and next(counter) == {rename_count} and os._exit(9))
"""
    arguments = environment.sha256, environment.archive_path
    killed = environment.run_python("-B", "-c", kill_hook + MAIN_WITH_CHECKSUM, *arguments)
    assert killed.returncode == 9
    assert "udaplugins is ready" in environment.run_installer().stdout
    assert (environment.site_packages / "detectron2/engine.py").read_text() != ""
    assert list(environment.site_packages.glob(".udaplugins-*")) == []


def test_install_detectron2_patches_reinstalled_fvcore_without_changing_hard_link(environment):
    environment.run_installer()
    cached_path = environment.directory / "cached.py"
    cached_path.write_text(FOCAL_LOSS)
    path = environment.site_packages / "fvcore/nn/focal_loss.py"
    path.unlink()
    path.hardlink_to(cached_path)
    assert environment.run_installer().returncode == 0
    assert "jit.script" not in path.read_text()
    assert cached_path.read_text() == FOCAL_LOSS


def test_install_detectron2_keeps_fvcore_if_torch_has_jit_script(environment):
    write_files(environment.site_packages, {"torch/jit.py": "script = lambda function: function"})
    assert environment.run_installer().returncode == 0
    assert (environment.site_packages / "fvcore/nn/focal_loss.py").read_text() == FOCAL_LOSS


@pytest.mark.parametrize("location", ["site_packages", "pythonpath", "over_managed"])
def test_install_detectron2_keeps_working_external_installation(environment, location, monkeypatch):
    directory = environment.site_packages
    if location == "pythonpath":
        directory = environment.directory / "clone"
        monkeypatch.setenv("PYTHONPATH", str(directory))
    elif location == "over_managed":
        environment.run_installer()
    write_files(directory, {**DETECTRON2, "detectron2-0.6.dist-info/METADATA": ""})
    expected_sources = read_sources(directory / "detectron2")
    result = environment.run_installer()
    assert result.returncode == 0 and "left unchanged" in result.stdout
    assert read_sources(directory / "detectron2") == expected_sources


def test_install_detectron2_keeps_broken_external_installation(environment):
    engine = {"detectron2/engine.py": "raise ImportError('undefined symbol: xyz')"}
    write_files(environment.site_packages, DETECTRON2 | engine)
    expected_sources = read_sources(environment.site_packages / "detectron2")
    line = get_error_line(environment.run_installer())
    assert "undefined symbol: xyz" in line and "pip uninstall detectron2" in line
    assert read_sources(environment.site_packages / "detectron2") == expected_sources


def test_install_detectron2_reports_failed_import_check(environment):
    write_files(environment.site_packages, {"fvcore/__init__.py": "import yacs"})
    assert "No module named 'yacs'" in get_error_line(environment.run_installer())


def test_install_detectron2_rejects_archive_with_wrong_checksum(environment):
    environment.sha256 = "0" * 64
    assert f"expected {'0' * 64}" in get_error_line(environment.run_installer())
    assert list(environment.site_packages.glob("detectron2*")) == []


def test_install_detectron2_reports_read_only_site_packages(environment, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    # File modes do not restrict root, as which tests may run.
    monkeypatch.setattr(distribution, "FileLock", raise_permission_error)
    monkeypatch.setattr(archive, "ARCHIVE_SHA256", environment.sha256)
    with pytest.raises(InputError, match=r"Permission denied.*virtual environment"):
        install._install_managed_detectron2(environment.archive_path, environment.site_packages)


@pytest.fixture
def channel_directory(tmp_path, monkeypatch):
    """The linux-64 directory of a channel that is served on the loopback interface."""
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        channel = SimpleNamespace(base_url=f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr("rattler.Channel", lambda _: channel)
        (tmp_path / "linux-64").mkdir()
        yield tmp_path / "linux-64"
        server.shutdown()


def test_load_archive_verifies_download(channel_directory, monkeypatch):
    path = channel_directory / f"{archive.ARCHIVE_STEM}.conda"
    sha256 = write_archive(path)
    with pytest.raises(RetryableError, match=f"has SHA-256 {sha256}, expected"):
        archive.load_archive(None)
    monkeypatch.setattr(archive, "ARCHIVE_SHA256", sha256)
    assert archive.load_archive(None) == path.read_bytes()


@pytest.fixture
def empty_site_packages(tmp_path, monkeypatch):
    """Make the command, when run in this process, find no Detectron2 and install elsewhere."""
    monkeypatch.setattr(install, "sysconfig", SimpleNamespace(get_path=lambda _: tmp_path / "site"))
    monkeypatch.setattr(install, "find_spec", lambda _: None)


def test_install_detectron2_exits_with_75_after_failed_download(
    channel_directory, empty_site_packages
):
    message = get_error_message("install-detectron2", exit_code=75)
    assert re.fullmatch(r"Cannot download .*404.*--archive FILE\.\n", message)


def test_install_detectron2_exits_with_75_on_full_disk(empty_site_packages, tmp_path, monkeypatch):
    error = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(distribution, "FileLock", mock.Mock(side_effect=error))
    monkeypatch.setattr(archive, "ARCHIVE_SHA256", write_archive(path := tmp_path / "a.conda"))
    assert "No space" in get_error_message("install-detectron2", "--archive", path, exit_code=75)
