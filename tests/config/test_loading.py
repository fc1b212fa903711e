import pytest
import yaml
from detectron2.config import get_cfg

from tests.support import ROOT
from udaplugins import add_uda_config
from udaplugins.config import loading
from udaplugins.config.values import flatten_settings, get_value, to_settings
from udaplugins.engine import load_config
from udaplugins.modeling import validation
from udaplugins.utils import InputError

SMALL = ROOT / "configs/small/edaps.yaml"
# What a config.yaml from Detectron2's git main has beyond one from its 0.6 tag
MAIN_ONLY_YAML = """
FLOAT32_PRECISION: ''
DATALOADER: {REPEAT_SQRT: true}
MODEL:
  ROI_BOX_HEAD:
    FED_LOSS_FREQ_WEIGHT_POWER: 0.5
    FED_LOSS_NUM_CLASSES: 50
    USE_FED_LOSS: false
    USE_SIGMOID_CE: false
SOLVER: {BASE_LR_END: 0.0, NUM_DECAYS: 3, RESCALE_INTERVAL: false}
"""


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("DATASETS.TARGET", "my data/a,b", ("my data/a,b",)),
        ("DATASETS.TARGET", "('a',)", ("a",)),
        ("DATASETS.TARGET", '["a", "b"]', ("a", "b")),
        ("DATASETS.TARGET", "[a, b/c]", ("a", "b/c")),
        ("DATASETS.TARGET", "2024", ("2024",)),
        ("DATASETS.TARGET", "007", ("007",)),
        ("DATASETS.TARGET", "()", ()),
        ("DATASETS.TARGET", "", ()),
        ("INPUT.MIN_SIZE_TRAIN", "512", (512,)),
        ("SOLVER.BASE_LR", "1e-4", 1e-4),
        ("SOLVER.MAX_ITER", "4e4", 40000),
        ("UDA.TEACHER.MOMENTUM", "0", 0.0),
        ("UDA.SELF_TRAINING.CLASS_MIX", "false", False),
        ("OUTPUT_DIR", "123", "123"),
        ("MODEL.BACKBONE.WEIGHTS", '""', ""),
    ],
)
def test_load_config_parses_override_strings(key, text, expected):
    value = load_config(SMALL, [key, text])
    for name in key.split("."):
        value = value[name]
    assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.MAXITER", "1"], "Did you mean 'SOLVER.MAX_ITER'"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes a value like"),
        (["SOLVER.MAX_ITER"], "KEY VALUE pairs"),
        (["OUTPUT_DIR", ""], "OUTPUT_DIR must be a directory path"),
        (["SOLVER", "1"], "is a group"),
        (["UDA.TEACHER.MOMENTUM", "99"], "from 0 to 1"),
        (["MODEL.PRECISION", "bf17"], "Did you mean 'bf16'"),
        (["MODEL.DEVICE", "cuda:99"], "not available"),
        (["MODEL.SEM_SEG_HEAD.DROPOUT", "7.0"], "DROPOUT must be from 0 to 1, not 7.0"),
        (["UDA.SELF_TRAINING.LOSS_WEIGHT", "-1"], "LOSS_WEIGHT must be at least 0, not -1"),
        (["INPUT.FORMAT", "BGR"], "INPUT.FORMAT"),
    ],
)
def test_load_config_names_key_of_invalid_override(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(SMALL, overrides)


@pytest.mark.parametrize(
    "text",
    [
        "SEED: [",
        "- a list",
        "_BASE_: gone.yaml",
        "RECIPE: gone.yaml",
        "SEED: !!python/object/apply:int ['1']",
    ],
)
def test_load_config_names_invalid_file(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=r"mine\.yaml"):
        load_config(tmp_path / "mine.yaml")


def test_load_config_finds_shipped_configs_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("configs/small/edaps.yaml") == load_config(SMALL)
    assert load_config("small/edaps.yaml") == load_config(SMALL)
    with pytest.raises(InputError, match=r"Did you mean 'demo\.yaml'"):
        load_config("demo.yml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_reads_encodings_and_crlf(tmp_path, encoding):
    text = "_BASE_: demo.yaml\r\nOUTPUT_DIR: é\r\nSOLVER:\r\n  BASE_LR: 1e-3\r\nUDA:\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    cfg = load_config(tmp_path / "mine.yaml")
    assert (cfg.OUTPUT_DIR, cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER) == ("é", 0.001, 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [("SOLVER: {}\nSEED: 1\nSOLVER: {}", "SOLVER occurs twice"), ("_BASE_: mine.yaml", "own")],
)
def test_load_config_rejects_duplicate_key_and_base_cycle(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "mine.yaml")


@pytest.fixture
def get_tag_config(monkeypatch):
    """Give the configs the keys of Detectron2's 0.6 tag, whichever version is installed."""

    def get_tag_config():
        cfg = get_cfg()
        for key, _ in flatten_settings(yaml.safe_load(MAIN_ONLY_YAML)):
            group, _, name = key.rpartition(".")
            (get_value(cfg, group) if group else cfg).pop(name, None)
        return cfg

    for module in (loading, validation):
        monkeypatch.setattr(module, "get_cfg", get_tag_config)
    return get_tag_config


def test_load_config_accepts_keys_of_detectron2_main(tmp_path, get_tag_config):
    path = tmp_path / "config.yaml"
    path.write_text(f"_BASE_: {SMALL}{MAIN_ONLY_YAML}")
    assert load_config(path) == load_config(SMALL)
    path.write_text(path.read_text().replace("NUM_DECAYS", "NUM_DECAY"))
    with pytest.raises(InputError, match=r"SOLVER\.NUM_DECAY is not a config key"):
        load_config(path)


def test_add_uda_config_gives_same_keys_under_both_detectron2_versions(tmp_path, get_tag_config):
    (tmp_path / "config.yaml").write_text(f"VERSION: 2{MAIN_ONLY_YAML}")
    tag, installed = get_tag_config(), get_cfg()
    for cfg in (tag, installed):
        add_uda_config(cfg)
    tag.merge_from_file(str(tmp_path / "config.yaml"))
    assert to_settings(tag) == to_settings(installed)


@pytest.mark.parametrize("name", ["USE_FED_LOSS", "USE_SIGMOID_CE"])
def test_load_config_refuses_loss_that_detectron2_lacks(get_tag_config, name):
    with pytest.raises(InputError, match=f"{name} is True, but the installed Detectron2"):
        load_config(SMALL, [f"MODEL.ROI_BOX_HEAD.{name}", True])
