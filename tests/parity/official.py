"""Access to the outputs of the official code."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.parity.make_checkpoint import make_checkpoint
from tests.support import get_shared_path
from udaplugins import Predictor
from udaplugins.checkpoint.edaps_import import convert_official_weights
from udaplugins.cli import main
from udaplugins.engine import build_optimizer

FIXTURES = Path(__file__).parent / "fixtures"
VOID = 255000
OFFICIAL_SETTINGS = [
    *("MODEL.PRECISION", "fp32", "INPUT.MIN_SIZE_TEST", 0),
    *("MODEL.FUSION.OVERLAP_ORDER", "official"),
]


def fixture(name):
    return FIXTURES / name if (FIXTURES / name).exists() else get_shared_path(f"parity/{name}")


def load_arrays(name):
    return {key: torch.from_numpy(value) for key, value in np.load(fixture(name)).items()}


def checkpoint(manifest_name, keep=""):
    """Return an official checkpoint of random weights, with the keys that start with `keep`."""
    manifest = json.loads(fixture(manifest_name).read_text())
    entries = manifest["state_dict"].items()
    manifest["state_dict"] = {key: entry for key, entry in entries if key.startswith(keep)}
    return make_checkpoint(manifest)


def unpack_masks(packed, width):
    return torch.from_numpy(np.unpackbits(packed.numpy(), axis=-1, count=width)).bool()


def to_official_ids(panoptic_seg, classes):
    """Number segments as the official code does: class * 1000, plus n for the n-th instance."""
    id_map, segments = panoptic_seg
    result = torch.full_like(id_map, VOID)
    counts = [0] * len(classes)
    for segment in segments:
        class_id = classes.class_id_of(segment)
        counts[class_id] += segment["isthing"]
        result[id_map == segment["id"]] = class_id * 1000 + counts[class_id]
    return result


def imported(network, variant, directory, device="cpu"):
    """B0 is imported from a whole training checkpoint, and B5 from one stripped for publication."""
    manifest = f"manifest_{network}_{variant}.json"
    if variant == "b0":
        content = checkpoint(manifest)
    else:
        content = {"state_dict": checkpoint(manifest, "model.")["state_dict"]}
    torch.save(content, directory / "official.pth")
    main(["import-edaps", str(directory / "official.pth"), str(directory / "model.pth")])
    predictor = Predictor(directory / "model.pth", [*OFFICIAL_SETTINGS, "MODEL.DEVICE", device])
    for file in directory.iterdir():
        file.unlink()
    return predictor


def assert_samples_match(tensor, expected, name):
    assert list(tensor.shape) == expected[f"{name}_shape"].tolist()
    samples = tensor.reshape(-1)[torch.arange(2048) * 1_000_003 % tensor.numel()]
    # Ten times tighter than the fixtures ask, which also tells the exact GELU from tanh's.
    torch.testing.assert_close(samples.cpu(), expected[name], atol=1e-4, rtol=0)


def assert_pixels_match(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.cpu() == expected).float().mean() >= 0.999


def assert_parameter_groups_match(predictor, network):
    official = json.loads(fixture(f"param_groups_{network}_b5.json").read_text())
    # The importer renames the settings as if they were weights.
    settings = {key.removeprefix("model."): torch.tensor([v]) for key, v in official.items()}
    expected = {k: v.flatten().tolist() for k, v in convert_official_weights(settings).items()}
    names = {parameter: name for name, parameter in predictor.model.named_parameters()}
    actual = {
        names[parameter]: pytest.approx([group["lr"], group["weight_decay"]], rel=1e-6)
        for group in build_optimizer(predictor.cfg, predictor.model).param_groups
        for parameter in group["params"]
    }
    assert expected == actual
