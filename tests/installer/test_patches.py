"""The installed Detectron2 behaves as the patches intend. Skipped with a user's own build."""

from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import nms_rotated
from detectron2.structures import Boxes, BoxMode, Instances
from detectron2.utils.collect_env import collect_env_info

pytestmark = pytest.mark.skipif(
    not any(Path(detectron2.__file__).parent.glob("../detectron2-*+udaplugins.*")),
    reason="Detectron2 was not installed by udaplugins",
)


def test_extension_stub_supports_environment_report():
    assert "not compiled (installed by udaplugins)" in collect_env_info()


def test_extension_stub_explains_missing_operator():
    with pytest.raises(NotImplementedError, match="build Detectron2 from source"):
        nms_rotated(torch.ones(1, 5), torch.ones(1), 0.5)


def test_model_zoo_finds_configs():
    from detectron2 import model_zoo

    cfg = model_zoo.get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml")
    assert cfg.MODEL.MASK_ON


def test_coco_evaluator_scores_without_extension(tmp_path, request):
    name, box = "patched_coco_evaluator", [2.0, 2.0, 20.0, 20.0]
    annotation = {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}
    record = {"image_id": 1, "file_name": "a.png", "height": 32, "width": 32}
    DatasetCatalog.register(name, lambda: [{**record, "annotations": [annotation]}])
    request.addfinalizer(lambda: DatasetCatalog.remove(name))
    MetadataCatalog.get(name).thing_classes = ["cat"]
    evaluator = COCOEvaluator(name, output_dir=str(tmp_path))
    evaluator.reset()
    fields = {"scores": torch.ones(1), "pred_classes": torch.zeros(1, dtype=torch.long)}
    instances = Instances((32, 32), pred_boxes=Boxes(torch.tensor([box])), **fields)
    evaluator.process([record], [{"instances": instances}])
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)
