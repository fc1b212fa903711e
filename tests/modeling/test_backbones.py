import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import timm
import torch
import transformers
from detectron2.config import CfgNode
from detectron2.modeling import build_backbone
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from projects.ExamplePlugin.example_plugin import PlainNet
from tests.parity.official import create_checkpoint
from tests.support import build_tiny_config
from udaplugins.modeling import MixTransformer, TimmBackbone, load_pretrained_backbone
from udaplugins.modeling.backbones.mit import VARIANTS
from udaplugins.utils import InputError, RetryableError


def build_mit(variant="b0"):
    return MixTransformer(**VARIANTS[variant]._asdict()).eval()


def load_weights(backbone, content, directory):
    torch.save(content, directory / "weights.pth")
    load_pretrained_backbone(backbone, str(directory / "weights.pth"))
    return backbone.state_dict()


@pytest.fixture(scope="module")
def official():
    state = create_checkpoint("manifest_edaps_b0.json", "model.backbone.")["state_dict"]
    return {key.removeprefix("model.backbone."): tensor for key, tensor in state.items()}


def test_mit_variants_have_the_published_parameter_counts():
    with torch.device("meta"):
        counts = [sum(p.numel() for p in build_mit(variant).parameters()) for variant in VARIANTS]
    assert counts == [3_319_392, 13_151_424, 24_196_288, 44_072_128, 60_842_688, 81_443_008]


def test_mit_drop_path_rate_increases_over_all_blocks():
    rates = [block.drop_path.drop_prob for stage in build_mit().stages for block in stage.blocks]
    assert rates == pytest.approx([0.1 * i / 7 for i in range(8)])


@pytest.mark.parametrize(
    "class_name",
    ["SegformerModel", "SegformerForImageClassification", "SegformerForSemanticSegmentation"],
)
@torch.no_grad()
def test_mit_features_equal_transformers(tmp_path, class_name):
    torch.manual_seed(0)
    reference = getattr(transformers, class_name)(transformers.SegformerConfig()).eval()
    for parameter in reference.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    reference.save_pretrained(tmp_path)
    backbone = build_mit()
    load_pretrained_backbone(backbone, str(tmp_path))

    images = torch.randn(2, 3, 75, 101)
    expected = reference.base_model(images, output_hidden_states=True).hidden_states
    for actual, reference_map in zip(backbone(images).values(), expected, strict=True):
        # Transformers' LayerNorms all have an epsilon of 1e-5, and some of MiT's 1e-6.
        torch.testing.assert_close(actual, reference_map, atol=1e-3, rtol=0)

    (tmp_path / "bin").mkdir()
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "bin/pytorch_model.bin")
    from_bin = build_mit()
    load_pretrained_backbone(from_bin, str(tmp_path / "bin"))
    torch.testing.assert_close(from_bin.state_dict(), backbone.state_dict(), atol=0, rtol=0)


def to_mmseg(official):
    state = {}
    for key, tensor in official.items():
        if ".kv." in key:
            continue
        if ".q." in key:
            tensor = torch.cat([tensor, official[key.replace(".q.", ".kv.")]])
        if re.search(r"fc\d\.weight", key):
            tensor = tensor[..., None, None]
        name, stage, rest = re.fullmatch(r"([a-z_]+)(\d)\.(.+)", key).groups()
        for old, new in {
            "attn.q.": "attn.attn.in_proj_",
            "attn.proj.": "attn.attn.out_proj.",
            "mlp.fc1": "ffn.layers.0",
            "mlp.dwconv.dwconv": "ffn.layers.1",
            "mlp.fc2": "ffn.layers.4",
        }.items():
            rest = rest.replace(old, new)
        part = ["patch_embed", "block", "norm"].index(name)
        state[f"layers.{int(stage) - 1}.{part}.{re.sub('^proj', 'projection', rest)}"] = tensor
    return state


@pytest.mark.parametrize(
    "layout",
    [
        to_mmseg,
        lambda state: {"model": {**state, "head.weight": torch.zeros(1000, 256)}},
        lambda state: {"state_dict": {f"backbone.{k}": v for k, v in to_mmseg(state).items()}},
    ],
)
def test_mit_loads_each_layout_to_the_same_weights(tmp_path, official, layout):
    expected = load_weights(build_mit(), official, tmp_path)
    torch.testing.assert_close(
        load_weights(build_mit(), layout(official), tmp_path), expected, atol=0, rtol=0
    )


def test_mit_loads_the_imagenet_b5_file(tmp_path):
    content = create_checkpoint("manifest_imagenet_mit_b5.json")
    state = load_weights(build_mit("b5"), content, tmp_path)
    last = "stages.2.blocks.39.ffn.project.weight"
    assert torch.equal(state[last], content["block3.39.mlp.fc2.weight"])
    (tmp_path / "weights.pth").unlink()


def test_load_pretrained_backbone_rejects_mismatched_keys_and_shapes(tmp_path, official):
    with pytest.raises(InputError, match=r"missing: stages\.3\.norm\.bias"):
        load_weights(
            build_mit(), {k: v for k, v in official.items() if k != "norm4.bias"}, tmp_path
        )
    with pytest.raises(InputError, match="unknown: pos_embed"):
        load_weights(build_mit(), {**official, "pos_embed": torch.zeros(1)}, tmp_path)
    with pytest.raises(InputError, match="of another shape"):
        load_weights(build_mit("b1"), official, tmp_path)


@pytest.mark.parametrize("weights", ["nowhere/mit_b0.pth", "/no/such/directory"])
def test_load_pretrained_backbone_reports_missing_path_without_download(weights):
    with pytest.raises(InputError, match="does not exist"):
        load_pretrained_backbone(build_mit(), weights)


@pytest.mark.parametrize(
    "name", ["resnet18", "convnext_atto", "mobilenetv3_small_050", "swin_tiny_patch4_window7_224"]
)
@torch.no_grad()
def test_timm_backbone_features_equal_timm(tmp_path, name):
    save_file(timm.create_model(name).state_dict(), tmp_path / "model.safetensors")
    overlay = {"file": str(tmp_path / "model.safetensors")}
    reference = timm.create_model(name, True, pretrained_cfg_overlay=overlay, features_only=True)
    backbone = TimmBackbone(name=name).eval()
    load_pretrained_backbone(backbone, str(tmp_path))

    images = torch.randn(1, 3, 224, 224)
    expected = reference.eval()(images)[-1]
    expected = expected.permute(0, 3, 1, 2) if "swin" in name else expected
    torch.testing.assert_close(backbone(images)["res5"], expected, atol=1e-4, rtol=1e-4)
    shapes = {
        k: (1, s.channels, 64 // s.stride, 96 // s.stride)
        for k, s in backbone.output_shape().items()
    }
    assert {k: v.shape for k, v in backbone(torch.zeros(1, 3, 64, 96)).items()} == shapes


def test_timm_backbone_rejects_weights_of_a_deeper_model(tmp_path):
    with pytest.raises(InputError, match=r"unknown: layer1\.2"):
        load_weights(
            TimmBackbone(name="resnet18"), timm.create_model("resnet34").state_dict(), tmp_path
        )


def test_load_pretrained_backbone_downloads_by_hub_name():
    name = "timm/resnet18.a1_in1k"
    backbone = TimmBackbone(name="resnet18")
    load_pretrained_backbone(backbone, name)
    stored = load_file(f"{snapshot_download(name, local_files_only=True)}/model.safetensors")
    assert torch.equal(backbone.model.layer4[1].conv2.weight, stored["layer4.1.conv2.weight"])


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, and answers other requests with `server.errors` or a missing entry.

    It closes the connection early if `server.is_interrupted`.
    """

    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        content = self.server.files.get(name, b"")
        status, error_code = self.server.errors.get(name, (404, "EntryNotFound"))
        self.send_response(200 if content else status)
        self.send_header("Content-Length", len(content))
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header(*(("ETag", "weights") if content else ("X-Error-Code", error_code)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        if not self.server.is_interrupted:
            self.wfile.write(content)


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.errors, server.is_interrupted = {}, {}, False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        options = {"endpoint": endpoint, "cache_dir": tmp_path / "cache", "token": False}
        download = partial(huggingface_hub.hf_hub_download, **options)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 2**31)  # Overflows
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_load_pretrained_backbone_reports_interrupted_download(hub_server, tmp_path):
    expected, encoder = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    torch.save(expected.state_dict(), tmp_path / "weights.bin")
    hub_server.files = {"pytorch_model.bin": (tmp_path / "weights.bin").read_bytes()}
    hub_server.is_interrupted = True
    with pytest.raises(RetryableError, match=r"failed \(peer closed connection.*try again"):
        load_pretrained_backbone(encoder, "owner/encoder")
    hub_server.is_interrupted = False
    load_pretrained_backbone(encoder, "owner/encoder")
    assert torch.equal(encoder.weight, expected.weight)


def test_load_pretrained_backbone_reports_cache_error_instead_of_next_file(hub_server, tmp_path):
    hub_server.files = {"model.safetensors": b"weights"}
    (tmp_path / "cache/models--owner--encoder").mkdir(parents=True)
    (tmp_path / "cache/models--owner--encoder/blobs").touch()
    with pytest.raises(RetryableError, match=r"failed \(.*blobs"):
        load_pretrained_backbone(torch.nn.Linear(2, 2), "owner/encoder")


@pytest.mark.parametrize(
    ("errors", "error_class"),
    [
        ({}, InputError),
        ({"model.safetensors": (404, "RepoNotFound")}, InputError),
        ({"model.safetensors": (401, "GatedRepo")}, InputError),
        ({"model.safetensors": (404, "")}, InputError),
        ({"model.safetensors": (503, "")}, RetryableError),
        ({"pytorch_model.bin": (503, "")}, RetryableError),
    ],
    ids=["no weights", "no repository", "gated", "plain 404", "first outage", "second outage"],
)
def test_load_pretrained_backbone_distinguishes_wrong_name_from_outage(
    hub_server, errors, error_class
):
    hub_server.errors = errors
    with pytest.raises(error_class, match="'owner/encoder' is no local path"):
        load_pretrained_backbone(torch.nn.Linear(2, 2), "owner/encoder")


def test_load_pretrained_backbone_reports_closed_connection(hub_server, monkeypatch):
    monkeypatch.setattr(HubHandler, "do_HEAD", lambda handler: None)
    with pytest.raises(RetryableError, match="Check the connection"):
        load_pretrained_backbone(torch.nn.Linear(2, 2), "owner/encoder")


def test_load_pretrained_backbone_reports_invalid_repository_name(hub_server):
    with pytest.raises(InputError, match="'owner/a--b' is no local path"):
        load_pretrained_backbone(torch.nn.Linear(2, 2), "owner/a--b")


@pytest.mark.parametrize(
    ("name", "message"), [("resnet81", "Did you mean"), ("vit_tiny_patch16_224", "at strides")]
)
def test_timm_backbone_rejects_unsuitable_models(name, message):
    with pytest.raises(InputError, match=message):
        TimmBackbone(name=name)


@pytest.mark.parametrize("freeze_bn", [True, False])
def test_timm_backbone_freeze_bn_freezes_statistics_and_scale(freeze_bn):
    backbone = TimmBackbone(name="resnet18", freeze_bn=freeze_bn).train()
    backbone(torch.ones(2, 3, 64, 64))
    assert bool(backbone.model.bn1.running_mean.any()) != freeze_bn
    assert backbone.model.bn1.weight.requires_grad != freeze_bn


def test_freeze_at_freezes_the_first_stages_of_mit():
    backbone = build_backbone(build_tiny_config({"MODEL.BACKBONE.FREEZE_AT": 3}))
    trained = [{p.requires_grad for p in stage.parameters()} for stage in backbone.stages]
    assert trained == [{False}, {False}, {True}, {True}]


def test_freeze_finds_the_first_stages_of_a_plugin():
    backbone = PlainNet(CfgNode({"MODEL": {"PLAIN_NET": {"WIDTH": 4}}}), None)
    backbone.freeze(4)
    trained = [{p.requires_grad for p in stage.parameters()} for stage in backbone.stages]
    assert trained == [{False}, {False}, {False}, {True}]


def test_timm_backbone_loads_the_format_before_pytorch_1_6(tmp_path):
    state, backbone = (
        timm.create_model("test_resnet").state_dict(),
        TimmBackbone(name="test_resnet"),
    )
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    load_pretrained_backbone(backbone, str(tmp_path / "old.pth"))
    assert torch.equal(backbone.model.layer4[0].conv1.weight, state["layer4.0.conv1.weight"])
