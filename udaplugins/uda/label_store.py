"""Pseudo-labels of whole target images, which cost too much to compute in every step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from udaplugins.config import ResizeRule
from udaplugins.data import Dataset, StoreSchedule, resize_image
from udaplugins.distributed import gather_objects, get_shard
from udaplugins.inference import InferenceOptions, InferencePipeline
from udaplugins.modeling import Segmenter
from udaplugins.structures import (
    Batch,
    Label,
    Segment,
    Targets,
    convert_label_to_sample,
    copy_to_device,
    encode_runs,
)
from udaplugins.uda.label_refinement import LabelRefiner
from udaplugins.uda.sam import BoxPromptedSam
from udaplugins.uda.teacher import Teacher

logger = logging.getLogger(__name__)

type _EncodedLabel = dict[str, Any]  # Run lengths as tensors, which a checkpoint can hold


class PseudoLabelStore:
    """Holds the labels of the images that `StoreSchedule` selects for the current period."""

    def __init__(self, cfg: CfgNode, student: Segmenter) -> None:
        node, self._cfg, self._student = cfg.UDA.STORE, cfg, student
        sam = BoxPromptedSam(node.SAM_WEIGHTS, student.device) if node.SAM_WEIGHTS else None
        self._refiner = LabelRefiner(student.classes, node.MIN_SCORE, sam, node.MIN_SAM_SCORE)
        options = InferenceOptions.from_config(cfg)
        self._resize_rule = options.resize_rule
        options = replace(
            options,
            resize_rule=ResizeRule(),
            known_sides=None,
            capped_pixels=0,
            score_threshold=node.MIN_SCORE,
            views=(),
        )
        self._pipeline = InferencePipeline(student, options)
        self._schedule: StoreSchedule | None = None
        self._period = -1
        self._labels: dict[str, _EncodedLabel] = {}  # By `StoreSchedule.get_key`

    def set_datasets(self, datasets: Sequence[Dataset]) -> None:
        self._schedule = StoreSchedule(self._cfg, datasets)
        if not self._schedule.image_count:
            logger.info("The target images are too large for UDA.STORE.MAX_MEGAPIXELS to store.")

    def refresh_labels(self, iteration: int, teacher: Teacher) -> None:
        """At the start of a period, label its images. Each process labels a shard of them."""
        schedule = self._schedule
        if schedule is None or (period := schedule.get_period(iteration)) in (-1, self._period):
            return
        indices, labels = schedule.select_images(period).tolist(), {}
        logger.info("Step %d: computing the pseudo-labels of %d images", iteration, len(indices))
        with teacher.apply_weights_to(self._student):
            for index in (indices[i] for i in get_shard(len(indices))):
                key = schedule.get_key(index)
                if teacher.is_constant and key in self._labels:
                    labels[key] = self._labels[key]
                elif schedule.can_store((image := schedule.read_image(index)).shape[:2]):
                    labels[key] = _encode_label(self._compute_label(image))
        self._labels = {key: x for shard in gather_objects(labels) for key, x in shard.items()}
        self._period = period

    def _compute_label(self, image: np.ndarray) -> Label:
        node, factor = self._cfg.UDA.STORE, self._resize_rule.compute_factor(image.shape[:2])
        prediction = self._pipeline(resize_image(image, factor * node.ZOOM), with_logits=True)
        zoom = node.SAM_ZOOM if node.SAM_WEIGHTS else node.ZOOM
        return self._refiner(resize_image(image, factor * zoom), prediction)

    def merge_labels(self, targets: Targets, batch: Batch) -> Targets:
        """Replace the things in the teacher's `targets` of each crop whose image is stored."""
        if targets.instances is None or targets.weights is None:
            return targets
        classes, device = self._student.classes, self._student.device
        labels, weights = targets.labels.clone(), targets.weights.clone()
        instances, size = list(targets.instances), (labels.shape[1], labels.shape[2])
        # The store decides wherever either has a thing, and the teacher between stuff classes.
        overruling = copy_to_device(torch.tensor([*classes.things, classes.ignore_value]), device)
        for index, sample in enumerate(batch):
            if (encoded := self._labels.get(sample.get("store_key", ""))) is None:
                continue
            label = _decode_label(encoded)
            ids = sample["geometry"].apply_to_ids(label.segment_map)
            ids = np.pad(ids, [(0, x - y) for x, y in zip(size, ids.shape, strict=True)])
            converted = convert_label_to_sample(Label(ids, label.segments), classes)
            stored = Targets.from_samples([sample | converted], classes, size, device)
            assert stored.instances is not None
            instances[index], stored_labels = stored.instances[0], stored.labels[0]
            is_decided = torch.isin(stored_labels, overruling) | torch.isin(
                labels[index], overruling
            )
            labels[index] = torch.where(is_decided, stored_labels, labels[index])
            is_labeled = (stored_labels != classes.ignore_value).float()
            is_decided &= weights[index] > 0
            weights[index] = torch.where(is_decided, is_labeled, weights[index])
        return replace(targets, labels=labels, weights=weights, instances=instances)

    def get_state(self) -> dict[str, Any]:
        return {"period": self._period, "labels": self._labels}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        self._period, self._labels = state["period"], dict(state["labels"])


def _encode_label(label: Label) -> _EncodedLabel:
    ids, _, lengths = encode_runs(label.segment_map)
    return {
        "runs": torch.from_numpy(np.stack([ids, lengths]).astype(np.int32)),
        "class_ids": torch.tensor([segment.class_id for segment in label.segments]),
        "height": len(label.segment_map),
    }


def _decode_label(encoded: _EncodedLabel) -> Label:
    segment_map = np.repeat(*encoded["runs"].cpu().numpy()).reshape(encoded["height"], -1)
    return Label(segment_map, [Segment(class_id) for class_id in encoded["class_ids"].tolist()])
