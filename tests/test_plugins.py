"""The example plugins and scripts. Each runs in a subprocess, which isolates its registrations."""

import os
import runpy
import shutil
import subprocess
import sys
from unittest.mock import patch

import torch

from tests.support import ROOT, TINY_OVERRIDES, TINY_RESNET_OVERRIDES, read_metrics, to_overrides
from udaplugins import Predictor
from udaplugins.config import KEYS
from udaplugins.uda import OBJECTIVE_REGISTRY

DISCRIMINATOR_DIRECTORY = ROOT / "projects/DomainDiscriminator"


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


def test_installed_package_finds_configs_and_entry_point_plugin(scene_data, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns(".*", "output", "build", "datasets", "tests", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignore)
    pip_arguments = "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site
    run_python(*pip_arguments, source, source / "projects/ExamplePlugin")
    shutil.rmtree(source)

    settings = TINY_OVERRIDES | scene_data | {"OUTPUT_DIR": "out"}
    settings |= {"MODEL.BACKBONE.NAME": "PlainNet", "MODEL.PLAIN_NET.WIDTH": 6}
    program = (
        f"import udaplugins.cli as cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    )
    arguments = "train", "--config-file", "demo.yaml", *to_overrides(settings)
    run_python("-c", program, *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    weights = torch.load(tmp_path / "out/model_final.pth")["model"]
    assert len(weights["backbone.stages.0.0.weight"]) == 6
    assert (tmp_path / "out/report.html").is_file()


def test_domain_discriminator_trains_and_checkpoints_its_parameters(scene_data, tmp_path):
    plugin_directory = shutil.copytree(DISCRIMINATOR_DIRECTORY, tmp_path / "copy")
    settings = TINY_OVERRIDES | TINY_RESNET_OVERRIDES | scene_data
    settings |= {"DATASETS.TEST": [], "SOLVER.CHECKPOINT_PERIOD": 1, "OUTPUT_DIR": tmp_path / "out"}
    arguments = "train", "--config-file", plugin_directory / "demo.yaml", *to_overrides(settings)
    run_python("-m", "udaplugins", *arguments, cwd=ROOT)

    paths = sorted((tmp_path / "out").glob("model_*.pth"))
    first, last = (torch.load(path)["trainer"] for path in paths)
    before, after = (state["hooks"]["UDAHook"]["DomainDiscriminator"] for state in (first, last))
    assert len(after["discriminator.0.weight"]) == 16  # The config's WIDTH, not the default
    for name, parameter in after.items():
        assert not torch.equal(parameter, before[name])
        assert last["optimizer"][f"DomainDiscriminator.{name}"]["step"] == 2
    assert read_metrics(tmp_path / "out")[-1]["loss_domain"] > 0

    shutil.rmtree(plugin_directory)  # Inference needs no objective.
    label = Predictor(paths[-1]).label(scene_data["DATASETS.TEST"] / "images/0000.png")
    assert label.segment_map.ndim == 2


def test_reverse_gradient_keeps_values_and_negates_gradient():
    with patch.dict(KEYS, clear=True), patch.dict(OBJECTIVE_REGISTRY._obj_map, clear=True):
        plugin = runpy.run_path(str(DISCRIMINATOR_DIRECTORY / "domain_discriminator.py"))
    inputs = torch.tensor([0.3, -2.0], requires_grad=True)
    outputs = plugin["reverse_gradient"](inputs, 0.25)
    outputs.backward(torch.tensor([1.0, 4.0]))
    assert torch.equal(outputs, inputs)
    assert inputs.grad.tolist() == [-0.25, -1.0]


def test_default_trainer_script_adapts(scene_data, tmp_path):
    settings = TINY_OVERRIDES | scene_data | {"DATASETS.TEST": [], "OUTPUT_DIR": tmp_path}
    script = ROOT / "tools/train_with_default_trainer.py"
    run_python(script, "--config-file", "small/edaps.yaml", *to_overrides(settings))
    assert read_metrics(tmp_path)[-1]["loss_sem_seg_target"] > 0
