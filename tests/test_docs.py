"""The reference is current, the Python snippets run, and relative links resolve."""

import logging
import re
import runpy
import shutil
import sys
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY

from tests.support import (
    ROOT,
    TINY_OVERRIDES,
    TINY_RESNET_OVERRIDES,
    read_metrics,
    save_png,
    to_overrides,
)
from tools.generate_reference import REFERENCE_PATH, generate_reference
from udaplugins import engine
from udaplugins.config import KEYS, Key, register_keys
from udaplugins.data import register_builtin_datasets
from udaplugins.uda import OBJECTIVE_REGISTRY

PAGE_PATTERNS = ("*.md", "docs/**/*.md", "datasets/*.md", "projects/**/*.md", "tests/**/*.md")
PAGES = sorted(page for pattern in PAGE_PATTERNS for page in ROOT.glob(pattern))
CODE_BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
REGISTRIES = {
    "UDA.OBJECTIVES": OBJECTIVE_REGISTRY,
    "MODEL.SEM_SEG_HEAD.NAME": SEM_SEG_HEADS_REGISTRY,
}


def find_code_blocks(page, languages):
    """Return the blocks by `path:line`."""
    text, blocks = page.read_text("utf-8"), {}
    for match in CODE_BLOCK.finditer(text):
        if match[2] in languages:
            line_number = text.count("\n", 0, match.start()) + 1
            code = re.sub(rf"(?m)^{match[1]}", "", match[3])
            blocks[f"{page.relative_to(ROOT)}:{line_number}"] = code
    return blocks


SNIPPETS = {
    location: code
    for page in PAGES
    for location, code in find_code_blocks(page, ("python", "python3", "py")).items()
}
# These need an exported model, so tests/inference/test_export.py runs them.
ONNX_SNIPPETS = {location: code for location, code in SNIPPETS.items() if "onnxruntime" in code}


@pytest.fixture
def restored_globals():
    """Undo a snippet's registrations, imports and logging setup."""
    register_builtin_datasets()
    registries = [registry._obj_map for registry in REGISTRIES.values()]
    with ExitStack() as stack:
        for mapping in (KEYS, DatasetCatalog.data, MetadataCatalog.data, *registries):
            stack.enter_context(patch.dict(mapping))
        for logger in map(logging.getLogger, ("detectron2", "fvcore")):
            state = {"level": logger.level, "propagate": logger.propagate}
            stack.enter_context(patch.multiple(logger, handlers=[*logger.handlers], **state))
        yield
    sys.modules.pop("my_plugin", None)


@pytest.fixture
def snippet_directory(finished_run, scene_data, restored_globals, tmp_path, monkeypatch):
    """A working directory with the files that snippets name, and a `load_config` for tiny runs."""
    (tmp_path / "output/demo").mkdir(parents=True)
    shutil.copy(scene_data["DATASETS.TEST"] / "images/0000.png", tmp_path / "street.jpg")
    for name in ("model_final.pth", "config.yaml"):
        (tmp_path / "output/demo" / name).symlink_to(finished_run / name)
    mask = np.zeros((128, 192), np.uint8)
    mask[5:25, 5:25], mask[30:55, 50:75] = 100, 200
    for name in ("images", "masks"):
        save_png(tmp_path / "my_nuclei" / name / "a.png", mask)
    plugin_code = next(code for code in SNIPPETS.values() if "class EntropyMinimization" in code)
    (tmp_path / "my_plugin.py").write_text(plugin_code)

    load_config = engine.load_config
    settings = TINY_OVERRIDES | TINY_RESNET_OVERRIDES | scene_data
    settings |= {"UDA.FEATURE_DISTANCE.CLASSES": [], "OUTPUT_DIR": "output/tiny"}

    def load_tiny_config(config_file, overrides=()):
        return load_config(config_file, [*to_overrides(settings), *overrides])

    monkeypatch.setattr(engine, "load_config", load_tiny_config)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def get_registered_choices():
    """Return a (config key, value) pair for each registered component and dataset."""
    choices = {(key, name) for key, registry in REGISTRIES.items() for name, _ in registry}
    return choices | {("DATASETS.TRAIN", name) for name in DatasetCatalog}


@pytest.mark.parametrize("location", [x for x in SNIPPETS if x not in ONNX_SNIPPETS])
def test_snippet_runs_and_its_components_train(location, snippet_directory):
    initial_choices = get_registered_choices()
    script = snippet_directory / "snippet.py"
    script.write_text(SNIPPETS[location])
    runpy.run_path(str(script), run_name="__main__")

    new_choices = get_registered_choices() - initial_choices
    if re.search(r"\.register\(|register_dataset\(", SNIPPETS[location]):
        assert new_choices, "Add the snippet's registry to REGISTRIES, so that its code runs."
    for index, choice in enumerate(sorted(new_choices)):
        overrides = [*choice, "DATASETS.TEST", [], "OUTPUT_DIR", f"output/{index}"]
        engine.train(engine.load_config("demo.yaml", overrides))
    for metrics_file in snippet_directory.glob("output/*/metrics.json"):
        loss_names = {name for line in read_metrics(metrics_file.parent) for name in line}
        assert loss_names & {"loss_sem_seg_target", "loss_entropy"}


def test_plugin_config_example_imports_its_plugin(snippet_directory):
    (config_text,) = find_code_blocks(ROOT / "docs/extending.md", ["yaml"]).values()
    (snippet_directory / "config.yaml").write_text(config_text)
    cfg = engine.load_config("config.yaml")
    objective = OBJECTIVE_REGISTRY.get(cfg.UDA.OBJECTIVES[-1])(cfg, student=None)
    assert objective.loss_weight == 0.02


def test_onnx_snippet_is_only_snippet_left_to_export_tests():
    assert [location.partition(":")[0] for location in ONNX_SNIPPETS] == ["docs/inference.md"]


def test_reference_is_current():
    page = REFERENCE_PATH.read_text("utf-8")
    is_current = page == generate_reference(page)
    assert is_current, "docs/reference.md is stale. Run: python tools/generate_reference.py"


def test_reference_lists_builtin_keys_but_no_plugin_key(restored_globals):
    register_keys(Key("UDA.DOCS_TEST_KEY", 1, "A plugin's key."))
    page = generate_reference(REFERENCE_PATH.read_text("utf-8"))
    assert "| `UDA.TEACHER.MOMENTUM` | float | `0.999` | from 0 to 1 |" in page
    assert "| `INPUT.CROP.SIZE` | list | `[512, 512]` |" in page
    assert "DOCS_TEST_KEY" not in page and "UDA.DOCS_TEST_KEY" in KEYS


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        path = (page.parent / target).resolve() if target else page
        exists = path.exists() and path.is_relative_to(ROOT)
        if not exists or (anchor and anchor not in find_anchors(path)):
            broken_links.append(f"{target}#{anchor}")
    assert broken_links == []


def test_config_keys_in_prose_exist():
    settings = engine.load_config("demo.yaml")
    group_pattern = "|".join(name for name, x in settings.items() if isinstance(x, dict))
    unknown_keys = []
    # The projects' pages name their own plugins' keys.
    for page in (page for page in PAGES if not page.is_relative_to(ROOT / "projects")):
        for key in re.findall(rf"\b(?:{group_pattern})(?:\.[A-Z][A-Z0-9_]*)+", read_prose(page)):
            node = settings
            for name in key.split("."):
                if name not in node:
                    unknown_keys.append(f"{page.name}: {key}")
                    break
                node = node[name]
    assert unknown_keys == []
