import os
import shutil
from contextlib import nullcontext

import pytest
import torch

from tests.fake_cuda import enable_fake_cuda
from tests.support import SHARED, build_tiny_config, get_shared_path
from udaplugins.cli import main
from udaplugins.data.builtin import synthetic_scenes as scenes
from udaplugins.engine import train


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cuda_device():
    """The GPU if there is one, and otherwise the fake device."""
    with nullcontext() if torch.cuda.is_available() else enable_fake_cuda():
        yield "cuda"


@pytest.fixture
def datasets_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def coco_examples(tmp_path):
    """Two images of COCO, with their own labels, in our directory layout."""
    source, directory = get_shared_path("formats/coco_panoptic"), tmp_path / "coco"
    directory.mkdir()
    (directory / "images").symlink_to(source / "input_images")
    (directory / "panoptic").symlink_to(source / "panoptic_examples")
    shutil.copyfile(source / "panoptic_examples.json", directory / "panoptic.json")
    return directory


@pytest.fixture(scope="session")
def scene_data(tmp_path_factory):
    """Config settings for three small directories of generated scenes."""
    root = tmp_path_factory.mktemp("scenes")
    splits = {"TRAIN": (scenes.DAY, 6), "TARGET": (scenes.DUSK, 5), "TEST": (scenes.DUSK, 2)}
    for split, (style, count) in splits.items():
        scenes.write_scenes(split, style, count, root / split)
    return {f"DATASETS.{split}": root / split for split in splits}


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, scene_data, private_cache):
    """The output directory of a four-step run. Tests must not change it."""
    output = tmp_path_factory.mktemp("run")
    settings = {"SOLVER.MAX_ITER": 4, "SOLVER.CHECKPOINT_PERIOD": 2, "OUTPUT_DIR": output}
    extras = {"TEST.SAVE_PREDICTIONS": True, "TEST.NUM_PICTURES": 1, "VIS_PERIOD": 2}
    train(build_tiny_config({**scene_data, **settings, **extras}))
    return output


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory, private_cache):
    """The output directory of a shortened demo, whose model finds things. Treat as read-only."""
    output = tmp_path_factory.mktemp("demo")
    settings = ["SOLVER.MAX_ITER", "400", "OUTPUT_DIR", str(output)]
    main(["train", "--config-file", "demo.yaml", *settings])
    return output


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: run by `make gpu-check`")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a slow fixture in one process, and mark those for a GPU."""
    for item in items:
        group = "demo" if "demo_run" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
        if "cuda_device" in item.fixturenames:
            item.add_marker("gpu")
        elif item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With REQUIRE_SHARED set, as in CI, a test that lacks its third-party files fails."""
    report = yield
    if os.environ.get("REQUIRE_SHARED") and report.skipped and SHARED.name in str(report.longrepr):
        report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report
