"""Regenerate the marked sections of docs/reference.md from the code.

python tools/generate_reference.py
"""

import argparse
import ast
import inspect
import json
import re
import runpy
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from detectron2.config import get_cfg

from udaplugins.checkpoint.model_file import FORMAT_VERSION
from udaplugins.cli import COMMANDS
from udaplugins.config import KEYS, Key, get_shipped_path, keys, to_settings
from udaplugins.config.declarations import INHERITED
from udaplugins.utils import DivergenceError, InputError, RetryableError, limits

REFERENCE_PATH = Path(__file__).resolve().parents[1] / "docs/reference.md"
PUBLIC_NAMES = {
    "udaplugins": "Predictor UDAHook add_uda_config",
    "udaplugins.inference": "PredictionResult",
    "udaplugins.engine": "load_config train evaluate fit_to_data build_optimizer "
    "build_lr_scheduler",
    "udaplugins.uda": "Objective Step SelfTraining LabeledImages InstanceSampler ClassMix "
    "InstanceMixer PhotometricAugmentation BlockMasking",
    "udaplugins.modeling": "Segmenter Features PredictionOptions Encoder PyramidBackbone "
    "load_pretrained_backbone BaseSemanticHead SemanticHead SemanticCriterion InstanceHead Fusion "
    "InstanceCandidates FusedSegments",
    "udaplugins.data": "register_dataset make_record resolve_classes build_train_loader "
    "LabeledDataset LabelFormat LabelWriter",
    "udaplugins.config": "Key register_keys Constraint require_range",
    "udaplugins.structures": "ClassTable Category Label Segment Targets InstanceTargets Prediction "
    "Detection",
    "udaplugins.distributed": "average",
    "udaplugins.utils": "ReportedError InputError DivergenceError RetryableError",
}
_SPECIAL_METHODS = ("__init__", "__call__")
_SECTION_PATTERN = re.compile(r"(<!-- begin (\S+) -->).*?(<!-- end \2 -->)", re.DOTALL)


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns are not padded, so that changing one cell changes one line."""
    escaped_rows = ([str(cell).replace("|", r"\|") for cell in row] for row in rows)
    lines = [headers, ["---"] * len(headers), *escaped_rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def get_summary(docstring: str | None) -> str:
    """Return the first paragraph, on one line."""
    return " ".join((docstring or "").split("\n\n")[0].split())


def format_commands() -> str:
    sections = []
    for name in COMMANDS:
        module = import_module(f"udaplugins.cli.{name.replace('-', '_')}")
        formatter_class = partial(argparse.HelpFormatter, width=100)  # Not the terminal's width
        parser = argparse.ArgumentParser(
            f"udaplugins {name}", formatter_class=formatter_class, add_help=False, color=False
        )
        module.add_arguments(parser)
        usage = parser.format_usage().replace("usage: ", " " * len("usage: "), 1)
        sections += [f"### `{name}`", get_summary(module.__doc__)]
        sections.append(f"```text\n{textwrap.dedent(usage)}```")
        rows = [
            (f"`{', '.join(action.option_strings) or action.metavar}`", action.help % vars(action))
            for action in parser._actions
            if action.help
        ]
        if rows:
            sections.append(format_table(["Argument", "Description"], rows))
    return "\n\n".join(sections)


def get_builtin_keys() -> list[Key]:
    """Run the declarations again, because `KEYS` also holds the keys of imported plugins."""
    with patch.dict(KEYS, clear=True):
        runpy.run_path(keys.__file__)
        return list(KEYS.values())


def format_key_row(key: Key, inherited_defaults: dict[str, Any]) -> list[str]:
    default = inherited_defaults[key.name] if key.default is INHERITED else key.default
    type_name = "list" if isinstance(default, tuple) else type(default).__name__
    default_text = f"`{default if isinstance(default, bool) else json.dumps(default)}`"
    if key.name == "MODEL.DEVICE":  # `add_uda_config` replaces Detectron2's default.
        default_text = "automatic"
    if isinstance(key.allowed, list):
        allowed = ", ".join(f"`{choice}`" for choice in key.allowed)
    else:
        allowed = key.allowed.description if key.allowed else ""
    flags = ["architecture"] * key.is_architecture + ["fitted"] * bool(key.fitted_to)
    return [f"`{key.name}`", type_name, default_text, allowed, key.description, ", ".join(flags)]


def format_keys() -> str:
    def get_group(key: Key) -> str:
        return key.name.partition(".")[0] if "." in key.name else ""

    common = yaml.safe_load(get_shipped_path("configs/base/common.yaml").read_bytes())
    inherited_defaults = to_settings(get_cfg()) | to_settings(common)
    described_keys = sorted((key for key in get_builtin_keys() if key.description), key=get_group)
    headers = ["Key", "Type", "Default", "Allowed", "Description", "Flags"]
    sections = []
    for group, group_keys in groupby(described_keys, get_group):
        rows = [format_key_row(key, inherited_defaults) for key in group_keys]
        sections += [f"### `{group}`" if group else "### Top level", format_table(headers, rows)]
    return "\n\n".join(sections)


def format_signature(node: ast.FunctionDef) -> str:
    """Use the source's annotations, which do not depend on the versions of libraries."""
    decorators = set(map(ast.unparse, node.decorator_list))
    return_type = ast.unparse(node.returns) if node.returns else "Any"
    if decorators & {"property", "cached_property"}:
        return f"`{node.name}: {return_type}`"
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    parameters = parameters.replace("=", " = ")  # As PEP 8 has it for annotated parameters
    suffix = "".join(f" ({x})" for x in ("abstractmethod", "classmethod") if x in decorators)
    return f"`{node.name}({parameters}) -> {return_type}`{suffix}"


def format_item(signature: str, description: str = "") -> str:
    return f"- {signature}: {description}" if description else f"- {signature}"


def format_members(node: ast.ClassDef, source_lines: list[str]) -> Iterator[str]:
    """Yield the public attributes, with their inline comments, and the public methods."""
    for member in node.body:
        match member:
            case ast.FunctionDef(name=name) if name in _SPECIAL_METHODS or name[0] != "_":
                yield format_item(format_signature(member), get_summary(ast.get_docstring(member)))
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)])
            ) if name[0] != "_":
                comment = source_lines[member.lineno - 1].partition("  # ")[2]
                yield format_item(f"`{ast.unparse(member)}`", comment)


def format_definition(definition: Any) -> str:
    source = inspect.getsource(definition)
    node = ast.parse(source).body[0]
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    paragraphs = [f"#### `{node.name}`"]
    if isinstance(node, ast.FunctionDef):
        paragraphs += [format_signature(node), get_summary(ast.get_docstring(node))]
    else:
        bases = ", ".join(map(ast.unparse, node.bases))
        paragraphs.append(f"`class {node.name}({bases})`" if bases else f"`class {node.name}`")
        paragraphs.append(get_summary(ast.get_docstring(node)))
        paragraphs.append("\n".join(format_members(node, source.splitlines())))
    return "\n\n".join(filter(None, paragraphs))


def format_api() -> str:
    sections = []
    for module_name, names in PUBLIC_NAMES.items():
        module = import_module(module_name)
        sections.append(f"### `{module_name}`")
        sections += [format_definition(getattr(module, name)) for name in names.split()]
    return "\n\n".join(sections)


def format_exit_codes() -> str:
    rows = [(0, "", "Success."), (2, "", "Invalid command-line syntax.")]
    for error_class in (InputError, DivergenceError, RetryableError):
        name, summary = f"`{error_class.__name__}`", get_summary(error_class.__doc__)
        rows.append((error_class.exit_code, name, summary))
    signal_row = "128 + N", "", "Stopped by signal N. Training saves a checkpoint first."
    return format_table(["Code", "Exception", "Meaning"], [*sorted(rows), signal_row])


def format_limits() -> str:
    rows = [
        (f"{limits.MAX_PIXELS:,} pixels", "An image or a label", "The file's header"),
        (f"{limits.MAX_SAMPLES:,} values", "All bands of a TIFF", "The file's header"),
        (f"{limits.MAX_PNG_SIDE:,} pixels", "A side of a PNG", "The file's header"),
        (f"{limits.MAX_SEGMENTS:,} segments", "A label", "The JSON"),
        (f"{limits.MAX_CLASSES:,} classes", "All labeled datasets together", "The JSON"),
    ]
    return format_table(["Maximum", "Applies to", "Checked before decoding, in"], rows)


def generate_reference(page: str) -> str:
    """Replace the text between each pair of `begin` and `end` markers in `page`."""
    sections = {
        "commands": format_commands(),
        "exit-codes": format_exit_codes(),
        "config-keys": format_keys(),
        "limits": format_limits(),
        "format-version": f"This release writes format version {FORMAT_VERSION}.",
        "python-api": format_api(),
    }
    page = _SECTION_PATTERN.sub(lambda x: f"{x[1]}\n\n{sections.pop(x[2])}\n\n{x[3]}", page)
    if sections:
        raise ValueError(f"{REFERENCE_PATH} lacks the markers of the sections {list(sections)}.")
    return page


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(REFERENCE_PATH.read_text("utf-8")), "utf-8")
