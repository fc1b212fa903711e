"""Rules about the package as a whole. `lint-imports` checks the order of the packages."""

import ast
import subprocess
import sys

from tests.support import ROOT


def test_packages_import_only_exports_of_other_packages():
    violations = []
    for path in (ROOT / "udaplugins").rglob("*.py"):
        package = path.relative_to(ROOT / "udaplugins").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if not isinstance(node, ast.ImportFrom) or not node.module.startswith("udaplugins."):
                continue
            _, other, *submodules = node.module.split(".")
            directory = ROOT / "udaplugins" / other
            has_module = any((directory / f"{alias.name}.py").exists() for alias in node.names)
            if other != package and (submodules or has_module):
                violations.append(f"{path}: {ast.unparse(node)}")
    assert violations == []


def test_cli_import_does_not_import_pytorch():
    code = "import sys, udaplugins.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
