import numpy as np
import pytest

from tests.config.test_auto_config import write_grid_dataset
from tests.support import ROOT, TINY_RESNET_OVERRIDES, build_tiny_config, save_png
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.data import RunDatasets
from udaplugins.engine import evaluate, fit_to_data, load_config, train
from udaplugins.utils import InputError

AMBIGUOUS = r"INPUT\.SCALE_BY to magnification .* field_of_view"


@pytest.fixture(scope="module")
def tile_run(tmp_path_factory):
    """A run on 64-pixel tiles whose objects are so small that it enlarges them twice."""
    root = tmp_path_factory.mktemp("tiles")
    settings = {"DATASETS.TRAIN": write_grid_dataset(root / "source", 64, 6), "UDA.OBJECTIVES": []}
    train(build_tiny_config(settings | TINY_RESNET_OVERRIDES | {"OUTPUT_DIR": root / "run"}))
    return root / "run"


def write_images(directory, *sides):
    for side in sides:
        save_png(directory / f"{side}.png", np.zeros((side, side), np.uint8))
    return directory


def get_training_sides(cfg):
    fit_to_data(cfg)
    datasets, rng = RunDatasets.from_config(cfg), np.random.default_rng(0)
    return [
        len(dataset.scale.resize_randomly(dataset.read_image(record), rng))
        for dataset in (*datasets.sources, *datasets.targets)
        for record in dataset.records
    ]


@pytest.mark.parametrize(
    ("object_side", "scale_by", "expected"),
    [
        (20, "magnification", [128, 256, 512]),
        (20, "field_of_view", [128, 128, 128]),
        (6, "magnification", [256, 512, 1024]),
        (6, "field_of_view", [256, 256, 256]),
    ],
)
def test_training_scale_follows_scale_by(tmp_path, object_side, scale_by, expected):
    source = write_grid_dataset(tmp_path / "source", 128, object_side)
    data = {"DATASETS.TRAIN": source, "DATASETS.TARGET": write_images(tmp_path / "t", 256, 512)}
    with pytest.raises(InputError, match=rf"256\.png has .* 256 .* have 128, .*{AMBIGUOUS}"):
        fit_to_data(build_tiny_config(data))
    assert get_training_sides(build_tiny_config(data | {"INPUT.SCALE_BY": scale_by})) == expected


def test_training_keeps_factor_on_similar_sizes_and_literal_short_side(tmp_path):
    source = write_grid_dataset(tmp_path / "source", 128, 6)
    data = {"DATASETS.TRAIN": source, "DATASETS.TARGET": write_images(tmp_path / "t", 100, 180)}
    assert get_training_sides(build_tiny_config(data)) == [256, 200, 360]
    write_images(tmp_path / "t", 900)
    cfg = build_tiny_config(data | {"INPUT.MIN_SIZE_TARGET": 70})
    assert get_training_sides(cfg) == [256, 70, 70, 70]


@pytest.mark.parametrize("key", ["DATASETS.TRAIN", "DATASETS.TEST"])
def test_train_refuses_ambiguous_labeled_dataset_before_first_step(tmp_path, key):
    source, large = (write_grid_dataset(tmp_path / str(x), x, 16) for x in (64, 256))
    settings = {"DATASETS.TRAIN": source, "DATASETS.TARGET": source, "OUTPUT_DIR": tmp_path / "run"}
    with pytest.raises(InputError, match=AMBIGUOUS):
        train(build_tiny_config(settings | {key: [source, large]}))
    assert not list(tmp_path.glob("run/*.pth"))


def test_run_config_with_other_target_needs_scale_by(tile_run, tmp_path):
    overrides = ["DATASETS.TARGET", write_images(tmp_path, 192)]
    with pytest.raises(InputError, match=AMBIGUOUS):
        fit_to_data(load_config(tile_run / "config.yaml", overrides))
    for scale_by, side in {"magnification": 384, "field_of_view": 128}.items():
        cfg = load_config(tile_run / "config.yaml", [*overrides, "INPUT.SCALE_BY", scale_by])
        assert get_training_sides(cfg) == [128, side]


@pytest.mark.parametrize(
    ("overrides", "side", "expected"),
    [
        ([], 80, 160),
        (["INPUT.SCALE_BY", "magnification"], 2500, 5000),
        (["INPUT.SCALE_BY", "field_of_view"], 256, 128),
        (["INPUT.MIN_SIZE_TEST", 0], 256, 256),
        (["INPUT.MIN_SIZE_TEST", 100], 256, 100),
    ],
)
def test_predictor_scale_follows_stored_factor(tile_run, overrides, side, expected):
    pipeline = Predictor(tile_run / "model_final.pth", overrides).pipeline
    assert len(pipeline.resize_image(np.zeros((side, side, 3), np.uint8))) == expected


def test_inference_refuses_ambiguous_size_before_writing(tile_run, tmp_path, capsys):
    model_file, photos = tile_run / "model_final.pth", write_images(tmp_path / "photos", 100, 64)
    with pytest.raises(InputError, match=AMBIGUOUS):
        Predictor(model_file).label(np.zeros((256, 256, 3), np.uint8))
    with pytest.raises(SystemExit):
        main(["predict", str(model_file), str(photos), "--output", str(tmp_path / "out")])
    assert "100.png" in capsys.readouterr().err and not (tmp_path / "out").exists()
    settings = {"DATASETS.TEST": write_grid_dataset(tmp_path / "test", 256, 6)}
    settings |= {"MODEL.WEIGHTS": model_file, "OUTPUT_DIR": tmp_path / "scores"}
    with pytest.raises(InputError, match=AMBIGUOUS):
        evaluate(build_tiny_config(settings | TINY_RESNET_OVERRIDES))


def test_old_model_file_keeps_its_scale():
    path, image = ROOT / "tests/formats/format1.pth", np.zeros((700, 700, 3), np.uint8)
    assert Predictor(path).pipeline.resize_image(image) is image
    with pytest.raises(InputError, match="REFERENCE_SIDES"):
        Predictor(path, ["INPUT.SCALE_BY", "field_of_view"])


@pytest.mark.parametrize(
    "overrides",
    [
        ["SOLVER.STEPS", "[10, 20]"],
        ["SOLVER.MOMENTUM", 0.5],
        ["MODEL.RESNETS.DEPTH", 101],
        ["INPUT.MAX_SIZE_TEST", 500],
        ["SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 0.1],
        ["MODEL.SEM_SEG_HEAD.IGNORE_VALUE", 0],
    ],
    ids=lambda overrides: overrides[0],
)
def test_load_config_refuses_unread_key(tmp_path, overrides):
    (tmp_path / "mine.yaml").write_text("_BASE_: demo.yaml\n{}: {}".format(*overrides))
    for arguments in (["demo.yaml", overrides], [tmp_path / "mine.yaml"]):
        with pytest.raises(InputError, match=f"{overrides[0]} is set, but nothing reads it"):
            load_config(*arguments)


def test_load_config_accepts_keys_that_are_read(tmp_path):
    load_config("demo.yaml", ["SOLVER.OPTIMIZER", "SGD", "SOLVER.MOMENTUM", 0.5])
    load_config("demo.yaml", ["INPUT.MIN_SIZE_TEST", 100, "INPUT.MAX_SIZE_TEST", 500])
    stored = load_config("demo.yaml")
    stored.MODEL.CLASSES.NAMES, stored.SOLVER.MOMENTUM = ["road"], 0.5
    (tmp_path / "config.yaml").write_text(stored.dump())
    assert load_config(tmp_path / "config.yaml").SOLVER.MOMENTUM == 0.5
