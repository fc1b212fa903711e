import shutil

import pytest

from tests.support import TINY_RESNET_OVERRIDES, build_tiny_arguments
from udaplugins.cli import main


@pytest.fixture(scope="session")
def semantic_settings(scene_data):
    """Settings for the quickest run: two steps, with no instance head or adaptation."""
    reduced = {"MODEL.INSTANCE_HEAD.NAME": "", "UDA.OBJECTIVES": [], "VIS_PERIOD": 0}
    outputs = {"SOLVER.CHECKPOINT_PERIOD": 1, "TEST.SAVE_PREDICTIONS": True, "TEST.NUM_PICTURES": 1}
    return {**scene_data, **TINY_RESNET_OVERRIDES, **reduced, **outputs}


@pytest.fixture(scope="session")
def semantic_run(semantic_settings, tmp_path_factory):
    """The output directory of a finished run. Tests must not change it."""
    output = tmp_path_factory.mktemp("semantic_run")
    main(["train", *build_tiny_arguments({**semantic_settings, "OUTPUT_DIR": output})])
    return output


@pytest.fixture
def copied_run(semantic_run, tmp_path):
    return shutil.copytree(semantic_run, tmp_path / "run")


@pytest.fixture
def build_train_command(semantic_settings, tmp_path):
    """Return a function from options and settings to a command on `copied_run`'s directory."""

    def build_command(*options, settings=None):
        merged = {**semantic_settings, "OUTPUT_DIR": tmp_path / "run", **(settings or {})}
        return ["train", *options, *build_tiny_arguments(merged)]

    return build_command
