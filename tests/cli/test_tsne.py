import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from PIL import Image

from tests.support import TOY_CLASSES, build_tiny_config, write_coco_directory
from udaplugins import Predictor
from udaplugins.checkpoint import write_model_file
from udaplugins.cli import main
from udaplugins.data import open_dataset
from udaplugins.evaluation import sample_features
from udaplugins.viz import plot_tsne


@pytest.mark.parametrize("subdirectory", ["", "images"], ids=["labeled", "unlabeled"])
def test_tsne_command_writes_plot(finished_run, scene_data, tmp_path, subdirectory, capsys):
    arguments = [finished_run / "model_final.pth", scene_data["DATASETS.TEST"] / subdirectory]
    main(["tsne", *map(str, arguments), "--points", "10", "--output", str(tmp_path / "a.png")])
    assert b"udaplugins tsne" in (tmp_path / "a.png").read_bytes()  # So that it can be replaced
    assert np.asarray(Image.open(tmp_path / "a.png").convert("HSV"))[..., 1].any()
    assert subdirectory or "road" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{}, {"MODEL.EDGE_HEAD.ENABLED": True}])
def test_sample_features_takes_cells_of_each_class(tmp_path, settings):
    cfg = build_tiny_config({"MODEL.BACKBONE.NAME": "TimmBackbone", **settings}, TOY_CLASSES)
    write_model_file(tmp_path / "model.pth", cfg, build_model(cfg))
    ids = np.ones((40, 72), int)  # The encoder pads this to 64 x 96.
    ids[32:, 64:] = 2
    categories = [{"id": 1, "name": "sky", "isthing": 0}, {"id": 2, "name": "cat", "isthing": 1}]
    segments = [{"id": 1, "category_id": 1}, {"id": 2, "category_id": 2}]
    directory = write_coco_directory(tmp_path / "data", categories, [("a.png", ids, segments)])

    predictor, head_inputs = Predictor(tmp_path / "model.pth", ["MODEL.DEVICE", "cpu"]), []
    predictor.model.sem_seg_head.predictor.register_forward_pre_hook(
        lambda _, x: head_inputs.append(x[0])
    )
    predictor(directory / "images/a.png")
    features = sample_features(
        predictor.pipeline,
        open_dataset(str(directory)),
        range(4),
        image_count=5,
        vectors_per_class=30,
    )
    assert {class_id: len(vectors) for class_id, vectors in features.items()} == {1: 4, 2: 30}
    torch.testing.assert_close(
        torch.from_numpy(features[1]).sum(dim=0), head_inputs[0][0, :, 8:10, 16:18].sum(dim=(1, 2))
    )


def test_plot_tsne_separates_distinct_classes():
    rng = np.random.default_rng(0)
    features = {TOY_CLASSES[i]: rng.normal(20 * i, 1, (20 + i, 8)) for i in range(2)}
    first, second = (c.get_offsets() for c in plot_tsne(features, "").axes[0].collections)
    assert (len(first), len(second)) == (20, 21)
    assert np.linalg.norm(first.mean(0) - second.mean(0)) > 5 * first.std(0).max()
