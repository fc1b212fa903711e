import json
import logging
import re
import subprocess
import sys
from unittest import mock

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.modeling import build_model
from timm.layers import Conv2dSame

from tests.cli.errors import get_error_message
from tests.golden import cases
from tests.parity.official import get_fixture_path, import_predictor
from tests.support import ROOT, TOY_CLASSES, build_tiny_config
from udaplugins import Predictor
from udaplugins.checkpoint.model_file import write_model_file
from udaplugins.cli import main
from udaplugins.config.values import update_config
from udaplugins.engine import load_config
from udaplugins.modeling.heads.deeplab_head import AtrousPredictor
from udaplugins.modeling.image_sizes import patch_same_padding

FP32 = ["MODEL.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]
ORIGINAL_SIZE = ["INPUT.SCALE_BY", "magnification"]
DEEPLAB_SETTINGS = {
    "MODEL.BACKBONE.NAME": "DilatedResNet",
    "MODEL.DILATED_RESNET.DEPTH": 18,
    "MODEL.SEM_SEG_HEAD.NAME": "DeepLabV2Head",
    "MODEL.INSTANCE_HEAD.NAME": "",
}
DOCS_SCALE = ["INPUT.MIN_SIZE_TEST", "150"]


def export_model(model_file, directory, *overrides):
    settings = [*FP32, *overrides]
    # pytest's log capture would enable PyTorch's structured tracing, which slows the export.
    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        main(["export", str(model_file), str(directory / "model.onnx"), "--set", *settings])
    return onnxruntime.InferenceSession(directory / "model.onnx"), Predictor(model_file, settings)


def write_random_model(cfg, directory):
    update_config(cfg, TOY_CLASSES.to_settings())
    torch.manual_seed(0)
    write_model_file(directory / "model.pth", cfg, build_model(cfg))
    return directory / "model.pth"


def assert_agree(session, predictor, image, min_things=0, output_size=None):
    height, width = output_size or image.shape[:2]
    inputs = {"image": image, "size": np.array([height, width])}
    panoptic, classes, scores, semantic = session.run(None, inputs)
    if output_size is None:
        output = predictor(image)
    else:
        sample = {"image": torch.tensor(image).permute(2, 0, 1), "height": height, "width": width}
        with torch.no_grad():
            [output] = predictor.model([sample])
    ids, segments = output["panoptic_seg"]
    assert sum(segment["isthing"] for segment in segments) >= min_things
    assert (panoptic == ids.numpy()).mean() >= 0.999
    assert (semantic == output["sem_seg"].argmax(0).numpy()).mean() >= 0.999
    assert classes.tolist() == [predictor.classes.class_id_of(segment) for segment in segments]
    assert scores == pytest.approx([segment.get("score", 1) for segment in segments], abs=1e-3)


@pytest.fixture
def scene(scene_data):
    return scene_data["DATASETS.TEST"] / "images/0000.png"


@pytest.fixture(scope="module")
def demo_export(demo_run, tmp_path_factory):
    """The demo model's ONNX path, and all that the command printed in a process of its own."""
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    command = [sys.executable, "-c", "from udaplugins.cli import main; main()", "export"]
    arguments = [demo_run / "model_final.pth", path, "--set", *DOCS_SCALE]
    process = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    return path, process.stdout + process.stderr


def test_export_matches_trained_model_at_several_sizes(demo_run, demo_export, scene):
    session = onnxruntime.InferenceSession(demo_export[0])
    predictor = Predictor(demo_run / "model_final.pth", [*FP32, *ORIGINAL_SIZE])
    image = predictor.read(scene)
    assert_agree(session, predictor, image, min_things=2)
    assert_agree(session, predictor, cv2.resize(image, (331, 157)), min_things=2)
    assert_agree(session, predictor, image, min_things=2, output_size=(301, 433))
    assert_agree(session, predictor, image, output_size=(1, 7))
    assert_agree(session, predictor, np.zeros((9, 40, 3), np.uint8))
    assert_agree(session, predictor, np.zeros((1, 1, 3), np.uint8))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes[-1] == {"name": "car", "isthing": True, "color": [0, 0, 142]}


def test_export_matches_mask_transformer_at_several_sizes(tmp_path):
    model_file = cases.write_model_file("mask_transformer", tmp_path)
    session, predictor = export_model(model_file, tmp_path, *ORIGINAL_SIZE)
    image = predictor.read(cases.FIXTURES / "source/images/0000.png")
    assert_agree(session, predictor, image, min_things=2)
    assert_agree(session, predictor, image[:123, :251], min_things=2, output_size=(101, 190))
    assert_agree(session, predictor, image[:9, :20])


def test_export_prints_no_diagnostics(demo_export, capfd):
    path, printed = demo_export
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    limit = metadata["max_objects"]
    assert printed == f"Wrote {path}. It finds up to {limit} objects in an image.\n"
    assert capfd.readouterr().err == ""


def test_export_writes_one_valid_file_without_local_paths(demo_export):
    path, _ = demo_export
    assert list(path.parent.iterdir()) == [path]
    assert b"onnx_conversion.py" not in path.read_bytes()
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]


def test_export_declares_documented_inputs_and_outputs(demo_export):
    session = onnxruntime.InferenceSession(demo_export[0])
    assert [(v.name, v.type, v.shape) for v in session.get_inputs() + session.get_outputs()] == [
        ("image", "tensor(uint8)", ["height", "width", 3]),
        ("size", "tensor(int64)", [2]),
        ("panoptic", "tensor(int32)", ["output_height", "output_width"]),
        ("classes", "tensor(int32)", ["segments"]),
        ("scores", "tensor(float)", ["segments"]),
        ("semantic", "tensor(int32)", ["output_height", "output_width"]),
    ]


def test_export_casts_uint8_image_before_any_other_operator(demo_export):
    nodes = onnx.load(demo_export[0]).graph.node
    assert {node.op_type for node in nodes if "image" in node.input} - {"Shape"} == {"Cast"}


def test_export_docs_example_matches_predictor(demo_run, demo_export, scene, tmp_path, monkeypatch):
    predictor = Predictor(demo_run / "model_final.pth", [*FP32, *DOCS_SCALE])
    (tmp_path / "model.onnx").symlink_to(demo_export[0])
    (tmp_path / "photo.jpg").write_bytes(scene.read_bytes())
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/inference.md").read_text(), re.S)
    exec(next(block for block in blocks[::-1] if "onnxruntime" in block), variables := {})
    assert (variables["panoptic"] == predictor(scene)["panoptic_seg"][0].numpy()).mean() >= 0.999


def test_export_matches_agreement_fusion(demo_run, scene, tmp_path):
    settings = "MODEL.FUSION.NAME", "AgreementFusion", "MODEL.FUSION.SCORE_THRESHOLD", "0.8"
    settings += tuple(ORIGINAL_SIZE)
    session, predictor = export_model(demo_run / "model_final.pth", tmp_path, *settings)
    image = predictor.read(scene)
    assert_agree(session, predictor, image, min_things=2)
    assert_agree(session, predictor, cv2.resize(image, (331, 157))[::-1].copy())
    assert_agree(session, predictor, np.zeros((9, 40, 3), np.uint8))


def test_export_matches_dinov2_with_any_window_count(scene, tmp_path):
    cfg = load_config(
        "small/best.yaml", ["MODEL.FUSION.SCORE_THRESHOLD", 0.2, "MODEL.INSTANCE_HEAD.NAME", ""]
    )
    session, predictor = export_model(write_random_model(cfg, tmp_path), tmp_path)
    for size in [(256, 128), (101, 75), (40, 9), (650, 330)]:  # The last has 3 x 2 windows.
        assert_agree(session, predictor, cv2.resize(predictor.read(scene), size))


@pytest.mark.parametrize("network", ["edaps", "mdecbu"])
def test_export_matches_official_network(network, tmp_path):
    original = import_predictor(network, "b0", tmp_path)
    write_model_file(tmp_path / "model.pth", original.cfg, original.model)
    session, predictor = export_model(tmp_path / "model.pth", tmp_path)
    for size in ("203x333", "256x512"):
        assert_agree(
            session, predictor, predictor.read(get_fixture_path(f"image_{size}.png")), min_things=1
        )
    image = predictor.read(get_fixture_path("image_203x333.png"))
    # MiT needs no padding, so the logits are resized to `output_size` in one step.
    assert_agree(session, predictor, cv2.resize(image, (75, 101)), output_size=(150, 99))
    assert_agree(session, predictor, cv2.resize(image, (40, 9)))


def test_export_matches_semantic_only_model_with_edge_head(scene, tmp_path):
    settings = {"MODEL.SEM_SEG_HEAD.ALIGN_CORNERS": True, "MODEL.EDGE_HEAD.ENABLED": True}
    model_file = write_random_model(build_tiny_config(DEEPLAB_SETTINGS | settings), tmp_path)
    session, predictor = export_model(model_file, tmp_path)
    for size in [(256, 128), (101, 75)]:
        assert_agree(session, predictor, cv2.resize(predictor.read(scene), size))


@pytest.mark.parametrize("kernel_size", [1, 3, 4])
def test_patch_same_padding_keeps_values_and_avoids_ceil(kernel_size):
    conv, dynamic = Conv2dSame(3, 2, kernel_size, stride=2), torch.export.Dim.AUTO
    with patch_same_padding():
        program = torch.export.export(
            conv, (torch.rand(1, 3, 20, 30),), dynamic_shapes=[{2: dynamic, 3: dynamic}]
        )
        images = torch.rand(1, 3, 9, 12)
        actual = conv(images)
    assert torch.equal(actual, conv(images))
    assert "ceil" not in program.graph_module.code


def test_export_reports_data_dependent_branch_in_one_line(tmp_path, monkeypatch, capfd):
    model_file = write_random_model(build_tiny_config(DEEPLAB_SETTINGS), tmp_path)
    monkeypatch.setattr(AtrousPredictor, "forward", lambda self, x: x if x.sum() > 0 else -x)
    with pytest.raises(SystemExit):
        main(["export", str(model_file), str(tmp_path / "model.onnx")])
    output, errors = capfd.readouterr()
    assert output == "" and re.fullmatch(r".*Cannot export to .*data-dependent.*\n", errors)
    assert list(tmp_path.iterdir()) == [model_file]
    assert logging.getLogger().isEnabledFor(logging.ERROR)


@pytest.mark.parametrize("name", ["model.onnx", "model.pth"])
def test_export_keeps_file_that_it_did_not_write(finished_run, tmp_path, name):
    (tmp_path / name).write_bytes(b"the user's")
    assert "exists" in get_error_message(
        "export", finished_run / "model_final.pth", tmp_path / name
    )
    assert (tmp_path / name).read_bytes() == b"the user's"


def test_export_limit_holds_densest_training_image_four_times(demo_run, scene, tmp_path):
    settings = "TEST.DENSEST_OBJECT_COUNT", "60", *ORIGINAL_SIZE
    session, predictor = export_model(demo_run / "model_final.pth", tmp_path, *settings)
    metadata = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["max_objects"], metadata["scale"]) == (240, 1)
    assert metadata["input"]["channels"] == "RGB"
    image = np.tile(predictor.read(scene), (6, 5, 1))
    classes = session.run(["classes"], {"image": image, "size": np.array(image.shape[:2])})[0]
    assert np.isin(classes, predictor.classes.things).sum() > 100
