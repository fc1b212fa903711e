"""A second architecture needs no code outside its own file."""

import json

import pytest
import torch
import torch.nn.functional as F
from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList
from scipy import ndimage
from torch import nn

from tests.support import build_tiny_config, read_metrics
from udaplugins import Predictor
from udaplugins.cli import main
from udaplugins.engine import train
from udaplugins.modeling import Features, Segmenter
from udaplugins.structures import Prediction, Segment


@META_ARCH_REGISTRY.register()
class ConnectedComponentSegmenter(Segmenter):
    """Classifies pixels, and takes each connected region of a thing class as an instance."""

    @configurable
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.classifier = nn.Conv2d(32, len(self.classes), 3, padding=1)

    def extract_features(self, images, semantic_only=False):
        images = ImageList(self.normalize_images(images.tensor), images.image_sizes)
        return Features(images, {"stem": self.stem(images.tensor)})

    def compute_logits(self, features):
        return self.classifier(features.maps["stem"])

    def compute_losses(self, features, targets):
        logits = F.interpolate(self.compute_logits(features), targets.labels.shape[1:])
        errors = F.cross_entropy(logits, targets.labels, ignore_index=255, reduction="none")
        losses = {
            "loss_pixels": (errors if targets.weights is None else errors * targets.weights).mean()
        }
        for index, instances in enumerate(targets.instances or ()):
            object_loss = (errors[index] * instances.masks.tensor.any(dim=0)).mean()
            losses["loss_objects"] = losses.get("loss_objects", 0) + object_loss
        return losses

    def predict(self, features, options):
        pairs = zip(self.compute_logits(features), options.get_sizes(features.images), strict=True)
        return [self._find_segments(sizes.restore(logits, sizes.output)) for logits, sizes in pairs]

    def _find_segments(self, logits):
        semantic_map, segments = logits.argmax(dim=0), []
        segment_map = torch.zeros_like(semantic_map, dtype=torch.int32)
        for class_id in semantic_map.unique().tolist():
            is_class = semantic_map == class_id
            ids, count = (
                ndimage.label(is_class) if self.classes[class_id].is_thing else (is_class, 1)
            )
            segment_map += (torch.as_tensor(ids).int() + len(segments)) * is_class
            segments += [Segment(class_id)] * count
        return Prediction(segment_map, segments, semantic_map, logits)


def test_custom_segmenter_trains_adapts_predicts_and_is_scored(scene_data, tmp_path):
    settings = {
        "MODEL.META_ARCHITECTURE": "ConnectedComponentSegmenter",
        "UDA.OBJECTIVES": ["ColorMatching", "InstanceMix"],
        "UDA.SOURCE_ONLY_SHARE": 0.5,
        "UDA.TEACHER.HEAD_STATISTICS": "running",
        "UDA.SIGNS.PERIOD": 20,
        "SOLVER.MAX_ITER": 40,
        "SOLVER.BASE_LR": 0.0005,
        "DATALOADER.RARE_CLASS_SAMPLING.ENABLED": False,
        "DATASETS.TEST": scene_data["DATASETS.TRAIN"],
        "OUTPUT_DIR": tmp_path,
    }
    scores = train(build_tiny_config(scene_data | settings))
    metrics = {key: value for line in read_metrics(tmp_path) for key, value in line.items()}
    assert metrics["loss_pixels_target"] > 0 and metrics["loss_objects_target"] > 0
    assert metrics["signs/confidence"] > 100 / 7
    assert scores["sem_seg"]["mIoU"] > 30 and scores["panoptic_seg"]["PQ"] > 15

    model_file, data = str(tmp_path / "model_final.pth"), scene_data["DATASETS.TRAIN"]
    assert Predictor(model_file)(data / "images/0000.png")["sem_seg"].shape == (7, 128, 256)
    main(["predict", model_file, str(data), "--output", str(tmp_path / "out")])
    main(["evaluate", str(data), str(tmp_path / "out"), "--json", str(tmp_path / "scores.json")])
    saved_scores = json.loads((tmp_path / "scores.json").read_text())
    assert saved_scores["PQ"] == pytest.approx(scores["panoptic_seg"]["PQ"], abs=1e-9)
