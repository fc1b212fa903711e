import shutil
import subprocess
import sys

import pytest
import torch

from tests.cli.errors import get_error_message
from tests.parity.official import create_checkpoint
from tests.support import ROOT, read_metrics, to_overrides, write_cityscapes, write_synthia
from udaplugins import Predictor

# One interpreter for all three commands saves two imports, and returns their memory on exit.
TRAIN_SCORE_AND_RESUME = """
import os, sys
from udaplugins.cli import main

output, arguments = sys.argv[1], ["--config-file", "configs/edaps.yaml", *sys.argv[2:]]
main(["train", *arguments, "SOLVER.MAX_ITER", "1", "SOLVER.WARMUP_ITERS", "0"])
main(["train", "--eval-only", *arguments, "TEST.PANOPTIC_EVALUATOR", "COCOPanopticEvaluator"])
os.link(f"{output}/model_final.pth", f"{output}/first_step.pth")
main(["train", "--resume", *arguments, "SOLVER.MAX_ITER", "2", "DATASETS.TEST", "[]"])
"""


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_edaps_config_trains_scores_and_resumes_with_mit_b5(datasets_root, tmp_path):
    write_synthia(datasets_root)
    write_cityscapes(datasets_root, "train", labeled=False)
    write_cityscapes(datasets_root, "val")
    output = tmp_path / "output"
    sizes = {
        "INPUT.CROP.SIZE": "[160, 160]",
        "INPUT.MIN_SIZE_TARGET": 160,
        "INPUT.MIN_SIZE_TEST": 0,
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 50,
        "TEST.DETECTIONS_PER_IMAGE": 10,
    }

    settings = ["MODEL.BACKBONE.WEIGHTS", "", "OUTPUT_DIR", output, *to_overrides(sizes)]
    result = run_python("-c", TRAIN_SCORE_AND_RESUME, output, *settings)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stdout + result.stderr
    assert "104,935,187 parameters" in result.stdout and "16-class mean" in result.stdout
    assert "Not scored: terrain, truck, train." in result.stdout

    def read_biases(name):
        content, key = torch.load(output / name, mmap=True), "sem_seg_head.predictor.bias"
        teacher = content["trainer"]["hooks"]["UDAHook"]["teacher"]
        return content["model"][key].clone(), teacher[f"model.{key}"].clone()

    student, teacher = read_biases("first_step.pth")
    assert not torch.allclose(student, teacher)
    resumed_teacher = read_biases("model_final.pth")[1]
    torch.testing.assert_close(resumed_teacher, (student + teacher) / 2, atol=1e-9, rtol=0)

    builtin, panopticapi = (line for line in read_metrics(output) if "sem_seg/mIoU" in line)
    assert panopticapi["sem_seg/mIoU"] == builtin["sem_seg/mIoU"]
    assert panopticapi["panoptic_seg/PQ"] == pytest.approx(builtin["panoptic_seg/PQ"], abs=1e-9)
    shutil.rmtree(output)


def test_train_net_reports_missing_dataset_in_one_line(datasets_root, tmp_path):
    result = run_python(
        "tools/train_net.py", "--config-file", "configs/edaps.yaml", "OUTPUT_DIR", tmp_path
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "SYNTHIA is missing" in line


def test_import_edaps_rejects_unsupported_checkpoint(tmp_path):
    def get_import_error(state, output="model.pth"):
        torch.save(state, tmp_path / "official.pth")
        return get_error_message("import-edaps", tmp_path / "official.pth", tmp_path / output)

    state = create_checkpoint("manifest_edaps_b0.json", "model.")["state_dict"]
    assert "exists already" in get_import_error(state, "official.pth")
    backbone_state = {key: value for key, value in state.items() if "backbone" in key}
    assert "not an official EDAPS checkpoint" in get_import_error(backbone_state)
    state["model.depth_head.weight"] = torch.zeros(1)
    assert "unknown: depth_head" in get_import_error(state)
    assert not (tmp_path / "model.pth").exists()


def test_demo_learns_things_and_stuff_in_target_domain(demo_run):
    scores = read_metrics(demo_run)[-1]
    assert scores["panoptic_seg/PQ_th"] > 30 and scores["panoptic_seg/PQ_st"] > 60
    assert len(list(demo_run.glob("inference/scenes_dusk_val/pictures/*.png"))) == 8


def test_demo_box_head_keeps_its_units_active(demo_run, scene_data):
    predictor, activations = Predictor(demo_run / "model_final.pth"), []
    box_head = predictor.model.instance_head.roi_heads.box_head
    box_head.register_forward_hook(lambda _, __, output: activations.append(output))
    outputs = [predictor(path) for path in scene_data["DATASETS.TEST"].glob("images/*")]
    assert (torch.cat(activations) > 0).any(dim=0).float().mean() > 0.7
    assert max(output["instances"].scores.max() for output in outputs) > 0.9
