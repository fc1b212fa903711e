"""Create .venv/ with the Python version in .python-version.

A matching environment is kept. Any other, such as a conda environment, is replaced.
Runs on Python 3.10 or later, with only the standard library.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FETCHED_PYTHON_DIRECTORY = ROOT / ".python"

# Free-threaded builds lack wheels for several dependencies.
_VERSION_CHECK = """
import sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
sys.exit(version != sys.argv[1] or bool(sysconfig.get_config_var("Py_GIL_DISABLED")))
"""


def is_usable_interpreter(interpreter: Path, version: str, modules: str) -> bool:
    """Run `interpreter` to find out: a pyenv shim exists even if its version is not selected."""
    command = [str(interpreter), "-c", f"import {modules}\n{_VERSION_CHECK}", version]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def find_interpreter(version: str, environment_directory: Path) -> Path | None:
    names = (f"python{version}", "python3")
    on_path = [Path(directory, name) for name in names for directory in os.get_exec_path()]
    for candidate in [Path(sys.executable), *on_path]:
        if candidate.parent.resolve().is_relative_to(environment_directory.resolve()):
            continue  # It would be deleted with the environment.
        # Debian packages ensurepip separately.
        if is_usable_interpreter(candidate, version, "ensurepip, ssl"):
            return candidate
    return None


def fetch_interpreter(version: str) -> Path:
    print(f"No Python {version} on PATH. Fetching one into {FETCHED_PYTHON_DIRECTORY}.", flush=True)
    with tempfile.TemporaryDirectory() as bootstrap_directory:
        python = Path(bootstrap_directory, "bin/python")
        subprocess.check_call([sys.executable, "-m", "venv", bootstrap_directory])
        subprocess.check_call([python, "-m", "pip", "install", "--quiet", "py-rattler>=0.30"])
        script = ROOT / "tools/fetch_python.py"
        subprocess.check_call([python, script, version, FETCHED_PYTHON_DIRECTORY])
    return FETCHED_PYTHON_DIRECTORY / f"bin/python{version}"


def create_environment(directory: Path, version: str) -> None:
    is_virtual_environment = (directory / "pyvenv.cfg").exists()
    if is_virtual_environment and is_usable_interpreter(directory / "bin/python", version, "pip"):
        return
    interpreter = find_interpreter(version, directory) or fetch_interpreter(version)
    print(f"Creating {directory} with {interpreter}.", flush=True)
    subprocess.check_call([interpreter, "-m", "venv", "--clear", directory])


def main() -> None:
    directory = ROOT / ".venv"
    version = (ROOT / ".python-version").read_text(encoding="utf-8").strip()
    try:
        create_environment(directory, version)
    except subprocess.CalledProcessError:
        sys.exit(f"Cannot create {directory}. Install Python {version} on PATH and try again.")


if __name__ == "__main__":
    main()
