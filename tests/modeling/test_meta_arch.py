import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from tests.support import ROOT, TOY_CLASSES, build_tiny_config
from udaplugins.engine import load_config
from udaplugins.modeling import compute_dtype
from udaplugins.structures import Category, ClassTable, Label, Segment, convert_label_to_sample

INSTANCE_LOSSES = {"loss_rpn_cls", "loss_rpn_loc", "loss_cls", "loss_box_reg", "loss_mask"}
RESNET = {"MODEL.BACKBONE.NAME": "TimmBackbone"}


def create_sample(height, width, class_ids=(0, 1), classes=TOY_CLASSES):
    ids = np.ones((height, width), np.int32)
    ids[8:30, 10:40] = len(class_ids)
    label = Label(ids, [Segment(class_id) for class_id in class_ids])
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    return {"image": image, **convert_label_to_sample(label, classes)}


def compute_training_losses(model, batch):
    with EventStorage():
        return model.train()(batch)


def test_build_model_builds_edaps_without_data_or_network(datasets_root, monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    model = build_model(load_config(ROOT / "configs/edaps.yaml"))
    modules = model.backbone, model.sem_seg_head, model.instance_head, model
    counts = [sum(p.numel() for p in module.parameters()) for module in modules]
    assert counts == [81_443_008, 3_712_275, 19_779_904, 104_935_187]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("encoder", [{}, RESNET])
def test_forward_trains_all_parameters_on_mixed_sizes_with_an_empty_image(precision, encoder):
    model = build_model(build_tiny_config({"MODEL.PRECISION": precision, **encoder}, TOY_CLASSES))
    losses = compute_training_losses(model, [create_sample(50, 70), create_sample(67, 45, [0])])
    assert losses.keys() == {"loss_sem_seg", *INSTANCE_LOSSES}
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    assert losses["loss_mask"] > 0
    sum(losses.values()).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize("encoder", [{}, RESNET])
@pytest.mark.parametrize("size", [(50, 70), (5, 9)])
@torch.no_grad()
def test_forward_returns_detectron2_outputs_in_inference(encoder, size):
    settings = {"MODEL.PRECISION": "bf16", "MODEL.FUSION.SCORE_THRESHOLD": 0, **encoder}
    cfg = build_tiny_config(settings, TOY_CLASSES)
    inputs = {"image": torch.rand(3, *size) * 255, "height": 33, "width": 47}
    (output,) = build_model(cfg).eval()([inputs])
    assert (output["sem_seg"].shape, output["sem_seg"].dtype) == ((4, 33, 47), torch.float32)
    instances = output["instances"]
    assert len(instances) > 0
    assert instances.pred_masks.shape == (len(instances), 33, 47)
    assert (instances.pred_masks.dtype, instances.scores.dtype) == (torch.bool, torch.float32)
    id_map, segments = output["panoptic_seg"]
    assert id_map.shape == (33, 47)
    assert set(id_map.unique().tolist()) - {0} == {segment["id"] for segment in segments}


def test_roi_align_gets_fp32_under_bf16():
    model = build_model(build_tiny_config({"MODEL.PRECISION": "bf16"}, TOY_CLASSES))
    dtypes = set()
    pooler = model.instance_head.roi_heads.box_pooler
    pooler.register_forward_pre_hook(lambda _, inputs: dtypes.update(x.dtype for x in inputs[0]))
    compute_training_losses(model, [create_sample(64, 64)])
    assert dtypes == {torch.float32}


def test_forward_supports_more_than_255_stuff_classes():
    classes = ClassTable(tuple(Category(f"c{i}", (0, 0, 0), False) for i in range(300)))
    model = build_model(build_tiny_config(classes=classes))
    batch = [create_sample(64, 64, [255, 299], classes)]
    assert batch[0]["sem_seg"].unique().tolist() == [255, 299]
    losses = compute_training_losses(model, batch)
    assert list(losses) == ["loss_sem_seg"]
    # About ln(300) on every pixel: class id 255 is not treated as the ignore value.
    assert losses["loss_sem_seg"].item() == pytest.approx(np.log(300), abs=0.1)
    assert len(model.eval()(batch)[0]["instances"]) == 0


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_compute_dtype_selects_bf16_only_with_hardware_support(monkeypatch, native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert compute_dtype("auto", torch.device("cpu")) == dtype
    assert compute_dtype("fp32", torch.device("cpu")) == torch.float32


@pytest.mark.parametrize(
    "encoder",
    [{}, {**RESNET, "MODEL.TIMM.FREEZE_BN": False}, {"MODEL.BACKBONE.NAME": "DinoV2"}],
    ids=["MiT", "ResNet", "DINOv2"],
)
def test_activation_checkpointing_saves_memory_with_equal_gradients_and_buffers(encoder):
    def run_step(is_enabled):
        torch.manual_seed(0)
        settings = {**encoder, "MODEL.ACTIVATION_CHECKPOINTING": is_enabled}
        model, byte_counts = build_model(build_tiny_config(settings, TOY_CLASSES)), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: byte_counts.append(x.nbytes) or x.detach(), lambda x: x
        ):
            losses = compute_training_losses(model, [create_sample(64, 96), create_sample(64, 96)])
        sum(losses.values()).backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        return (gradients, model.state_dict()), sum(byte_counts)

    (expected, plain_bytes), (actual, checkpointed_bytes) = run_step(False), run_step(True)
    torch.testing.assert_close(actual, expected)
    assert checkpointed_bytes < 0.6 * plain_bytes
