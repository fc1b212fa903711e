"""Files that users have stored must open in every release. Never regenerate these two.

`format1.pth` is a checkpoint that version 0.2.0 wrote after 150 steps of a shrunken demo.
`format1.npz` is a generated scene, and that version's outputs for it.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from udaplugins import Predictor
from udaplugins.checkpoint.model_file import ModelFile
from udaplugins.engine import train
from udaplugins.utils import InputError

CHECKPOINT = Path(__file__).with_name("format1.pth")


def test_predictor_reproduces_format1_outputs():
    expected = np.load(CHECKPOINT.with_suffix(".npz"))
    output = Predictor(CHECKPOINT, ["MODEL.DEVICE", "cpu"])(expected["image"])
    actual = {
        "logits": output["sem_seg"][:, ::8, ::8],
        "boxes": output["instances"].pred_boxes.tensor,
        "scores": output["instances"].scores,
    }
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-4)
    assert (output["panoptic_seg"][0].numpy() == expected["panoptic"]).mean() > 0.999


def test_train_resumes_format1_checkpoint_with_full_state(tmp_path):
    shutil.copy(CHECKPOINT, tmp_path / "model_final.pth")
    cfg = ModelFile.read(CHECKPOINT).cfg
    cfg.merge_from_list(["OUTPUT_DIR", str(tmp_path), "SOLVER.MAX_ITER", 151])
    cfg.MODEL.DEVICE = "cpu"
    train(cfg, resume=True)

    old, new = (torch.load(path) for path in (CHECKPOINT, tmp_path / "model_final.pth"))
    assert {float(state["step"]) for state in new["trainer"]["optimizer"].values()} == {151}
    before, after = (file["trainer"]["hooks"]["UDAHook"] for file in (old, new))
    torch.testing.assert_close(after["FeatureDistance"], before["FeatureDistance"], atol=0, rtol=0)
    key = "sem_seg_head.predictor.weight"
    average = before["teacher"][f"model.{key}"].lerp(old["model"][key], 0.01)
    torch.testing.assert_close(after["teacher"][f"model.{key}"], average, atol=1e-7, rtol=0)


def test_predictor_checks_range_despite_level_that_release_stored(tmp_path):
    content = torch.load(Path(__file__).with_name("format1.pth"))
    content["config"]["INPUT"]["WHITE_LEVEL"] = 65535
    torch.save(content, model_file := tmp_path / "model.pth")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(path := tmp_path / "a.png")
    with pytest.raises(InputError, match=r"INPUT\.WHITE_LEVEL"):
        Predictor(model_file).read(path)
    assert Predictor(model_file, ["INPUT.WHITE_LEVEL", 65535]).read(path).max() == 16
