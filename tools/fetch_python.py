"""Install conda-forge's CPython into a directory. create_env.py runs this with py-rattler."""

import argparse
import asyncio
import sys
from pathlib import Path

import rattler


async def install_python(version: str, prefix: Path) -> None:
    # The build string excludes the free-threaded variant.
    spec = f"python {version}.* *_cp{version.replace('.', '')}"
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=virtual_packages)
    await rattler.install(records, prefix, show_progress=sys.stderr.isatty())


def main() -> None:
    parser = argparse.ArgumentParser(description="Install CPython from conda-forge.")
    parser.add_argument("version", help="major and minor version, such as 3.14")
    parser.add_argument("prefix", type=Path)
    args = parser.parse_args()
    asyncio.run(install_python(args.version, args.prefix.resolve()))


if __name__ == "__main__":
    main()
