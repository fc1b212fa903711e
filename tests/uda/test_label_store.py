"""Stored pseudo-labels, their refinement by SAM, and ignored regions."""

from dataclasses import replace
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from tests.support import (
    TINY_RESNET_OVERRIDES,
    TOY_CLASSES,
    assert_same_checkpoint,
    build_tiny_config,
    save_png,
)
from udaplugins.config import update_config
from udaplugins.data import RunDatasets, StoreSchedule, TargetStream
from udaplugins.engine import load_config, train
from udaplugins.modeling.heads.box_targets import ignore_covered_boxes
from udaplugins.structures import Label, Prediction, Segment, SegmentMasks, Targets
from udaplugins.uda import BlockMasking, DomainAdapter, LabeledImages
from udaplugins.uda.label_refinement import LabelRefiner
from udaplugins.uda.sam import BoxPromptedSam, PromptedMask
from udaplugins.utils import InputError

GRASS, CAT, SKY, DOG = range(4)
SAM_WEIGHTS = "facebook/sam2.1-hiera-tiny"


@pytest.fixture(scope="module")
def sam():
    return BoxPromptedSam(SAM_WEIGHTS, torch.device("cpu"))


def create_prediction(size, *things):
    """Grass with a rectangle for each (XYXY box, score), and a cat that has no instance."""
    segment_map, segments = np.ones(size, np.int32), [Segment(GRASS)]
    for (left, top, right, bottom), score in things:
        segments.append(Segment(CAT, score=score))
        segment_map[top:bottom, left:right] = len(segments)
    segment_map[-4:, -4:] = 0
    semantic_map = torch.from_numpy(np.where(segment_map == 1, GRASS, CAT))
    logits = 9.0 * (semantic_map == torch.arange(len(TOY_CLASSES))[:, None, None])
    logits[:, -1] /= 9  # The teacher is not confident of that cat's last row.
    return Prediction(torch.from_numpy(segment_map), segments, semantic_map, logits)


def test_label_refiner_replaces_boxes_by_outlines(sam):
    image, disks = np.full((100, 170, 3), 200, np.uint8), np.zeros((2, 100, 170), np.uint8)
    for disk, center in zip(disks, [(40, 30), (120, 65)], strict=True):
        image[cv2.circle(disk, center, 20, 1, -1) > 0] = 150, 20, 20
    prediction = create_prediction((100, 170), ([20, 10, 61, 51], 0.9), ([100, 45, 141, 86], 0.9))
    label = LabelRefiner(TOY_CLASSES, 0.5, sam, 0.8)(image, prediction)
    assert label.segments == [Segment(GRASS), Segment(CAT), Segment(CAT)]
    for segment_id, disk in enumerate(disks > 0, 2):
        mask = label.segment_map == segment_id
        assert (mask & disk).sum() / (mask | disk).sum() > 0.9  # The box's IoU is 0.75.
    assert label.segment_map[11, 21] == 1 and (label.segment_map == 0).sum() == 12


def test_sam_prompts_each_box_in_its_own_window(sam):
    image = np.full((64, 1500, 3), 200, np.uint8)
    image[20:50, 1400:1440] = 150, 20, 20
    boxes = np.array([[0, 0, 1500, 64], [1400, 20, 1440, 50]])
    ((index, _, region, mask),) = sam.segment_boxes(image, boxes)
    is_red = image[region][..., 1] == 20
    assert index == 1 and (mask & is_red).sum() / (mask | is_red).sum() > 0.85


def test_sam_refuses_other_model():
    with pytest.raises(InputError, match=r"SAM_WEIGHTS: facebook/dinov2-small is no SAM 2 model"):
        BoxPromptedSam("facebook/dinov2-small", torch.device("cpu"))


def test_label_refiner_makes_unconfirmed_things_void():
    class MockSam:
        """It confirms the first box, doubts the second, and finds another object in the third."""

        def segment_boxes(self, image, boxes):
            for index, (score, shift) in enumerate([(0.9, 1), (0.5, 0), (0.9, 6)]):
                mask = np.zeros(image.shape[:2], bool)
                mask[shift : 10 + shift, boxes[index, 0] : boxes[index, 2]] = True
                yield PromptedMask(index, score, np.s_[:, :], mask)

    things = [([x, 0, x + 10, 10], score) for x, score in [(0, 1), (12, 1), (24, 1), (36, 0.4)]]
    refiner = LabelRefiner(TOY_CLASSES, 0.5, MockSam(), 0.8)
    label = refiner(np.zeros((30, 50, 3), np.uint8), create_prediction((30, 50), *things))
    assert label.segments == [Segment(GRASS), Segment(CAT)]
    assert label.compute_boxes()[1].tolist() == [0, 1, 10, 11]
    assert (label.segment_map[0, :10] == 1).all() and (label.segment_map == 0).sum() == 300 + 12


def test_target_stream_says_where_stored_crops_are_from(tmp_path):
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6).repeat(20, 0).repeat(20, 1) * 10
    for index in range(10):
        save_png(tmp_path / f"{index}.png", ids)
    settings = {"UDA.STORE.NUM_IMAGES": 3, "UDA.STORE.PERIOD": 10, "UDA.STORE.SHARE": 1.0}
    settings |= {"DATASETS.TARGET": tmp_path, "INPUT.MAX_ZOOM": 1.5, "UDA.STORE.DELAY": 1}
    cfg = build_tiny_config(settings)
    datasets = RunDatasets.from_config(cfg, ["targets"]).targets
    stream, schedule = TargetStream(cfg, datasets), StoreSchedule(cfg, datasets)
    assert "store_key" not in stream[1]
    periods = [[stream[2 + 20 * period + i] for i in range(20)] for period in range(3)]
    keys = [{sample["store_key"] for sample in samples} for samples in periods]
    assert keys == [set(map(schedule.get_key, schedule.select_images(i))) for i in range(3)]
    assert len(set.union(*keys)) == 9
    for sample in periods[0]:
        expected = sample["geometry"].apply_to_ids(ids.repeat(2, 0).repeat(2, 1))
        is_interior = cv2.morphologyEx(expected, cv2.MORPH_GRADIENT, np.ones((5, 5))) == 0
        is_equal = sample["image"][0].numpy() == expected
        assert is_equal[2:-2, 2:-2][is_interior[2:-2, 2:-2]].all() and is_interior.mean() > 0.5


@pytest.mark.parametrize(("megapixels", "expected"), [(1.0, 8), (0.11, 5), (0.07, 0)])
def test_store_schedule_limits_pixels_at_inference_scale(tmp_path, megapixels, expected):
    for index in range(10):
        save_png(tmp_path / f"{index}.png", np.zeros((50, 100), np.uint8))
    settings = {"UDA.STORE.NUM_IMAGES": 8, "UDA.STORE.MAX_MEGAPIXELS": megapixels}
    cfg = build_tiny_config(settings | {"DATASETS.TARGET": tmp_path, "INPUT.MIN_SIZE_TEST": 100})
    schedule = StoreSchedule(cfg, RunDatasets.from_config(cfg, ["targets"]).targets)
    assert len(schedule.select_images(0)) == expected
    assert (schedule.get_period(0) == 0) == bool(expected)


def test_store_skips_image_over_quarter_of_pixel_limit(tmp_path):
    for index, side in enumerate([32, 32, 32, 64]):
        save_png(tmp_path / f"{index}.png", np.zeros((side, side), np.uint8))
    settings = {"UDA.STORE.NUM_IMAGES": 4, "UDA.STORE.MAX_MEGAPIXELS": 0.01}
    settings |= {"DATASETS.TARGET": tmp_path, "INPUT.MIN_SIZE_TEST": 0}
    cfg = build_tiny_config(settings | {"UDA.OBJECTIVES": ["InstanceMix"]}, TOY_CLASSES)
    adapter = DomainAdapter(cfg, build_model(cfg))
    adapter.iterate_target_batches(0)
    adapter.update_teacher(0)
    assert sorted(adapter.store.get_state()["labels"]) == ["0/0.png", "0/1.png", "0/2.png"]


@pytest.mark.parametrize(
    ("momentum", "sources", "expected_count"), [(1.0, (), 4), (0.9, (), 6), (1.0, ("source",), 6)]
)
def test_store_reuses_labels_only_if_teacher_is_constant(
    tmp_path, momentum, sources, expected_count
):
    for index in range(4):
        save_png(tmp_path / f"{index}.png", np.zeros((32, 32), np.uint8))
    settings = {"UDA.STORE.NUM_IMAGES": 3, "UDA.STORE.PERIOD": 1, "UDA.SOURCE_ONLY_SHARE": 0}
    settings |= {"DATASETS.TARGET": tmp_path, "UDA.OBJECTIVES": ["InstanceMix"]}
    cfg = build_tiny_config(settings | {"UDA.TEACHER.MOMENTUM": momentum}, TOY_CLASSES)
    update_config(cfg, {"DATASETS.TRAIN": sources})
    adapter = DomainAdapter(cfg, build_model(cfg))
    adapter.iterate_target_batches(0)
    with patch.object(LabelRefiner, "__call__") as refine:
        refine.return_value = Label(np.zeros((32, 32), np.int32), [Segment(GRASS)])
        adapter.update_teacher(0)
        adapter.update_teacher(1)
    assert refine.call_count == expected_count
    assert len(adapter.store.get_state()["labels"]) == 3


def test_train_with_refiner_resumes_bit_for_bit(demo_run, scene_data, tmp_path):
    def run_training(name, **options):
        overrides = [
            *("MODEL.WEIGHTS", demo_run / "model_final.pth", "OUTPUT_DIR", tmp_path / name),
            *("DATASETS.TRAIN", scene_data["DATASETS.TRAIN"], "DATASETS.TEST", []),
            *("DATASETS.TARGET", scene_data["DATASETS.TARGET"], "UDA.SOURCE_ONLY_SHARE", 0),
            *("UDA.OBJECTIVES", ["InstanceMix"], "MODEL.INSTANCE_HEAD.IGNORE_VOID", True),
            *("UDA.STORE.NUM_IMAGES", 2, "UDA.STORE.PERIOD", 3, "UDA.STORE.SAM_ZOOM", 1.5),
            *("UDA.STORE.SAM_WEIGHTS", SAM_WEIGHTS, "UDA.STORE.MIN_SAM_SCORE", 0.5),
            *("SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.BASE_LR", 1e-4),
            *("UDA.TARGET_ONLY_SHARE", 0.25),
            *("MODEL.FUSION.SCORE_THRESHOLD", 1.0),  # The store has its own threshold.
        ]
        train(load_config("demo.yaml", [*overrides, *options.pop("extra", [])]), **options)

    run_training("whole")
    state = torch.load(tmp_path / "whole/model_0000001.pth")["trainer"]["hooks"]["UDAHook"]
    labels = state["pseudo_label_store"]["labels"]
    car_id = (
        len(torch.load(demo_run / "model_final.pth")["config"]["MODEL"]["CLASSES"]["NAMES"]) - 1
    )
    assert len(labels) == 2 and any(car_id in label["class_ids"] for label in labels.values())
    (tmp_path / "resumed").mkdir()
    (tmp_path / "resumed/model_0000001.pth").hardlink_to(tmp_path / "whole/model_0000001.pth")
    run_training("resumed", resume=True)
    assert_same_checkpoint(tmp_path / "whole", tmp_path / "resumed")

    run_training("strict", extra=["UDA.STORE.MIN_SCORE", 1.0, "UDA.STORE.SAM_WEIGHTS", ""])
    weights = (torch.load(tmp_path / x / "model_final.pth")["model"] for x in ("whole", "strict"))
    assert not torch.equal(*(x["sem_seg_head.predictor.weight"] for x in weights))


def test_ignore_covered_boxes_changes_only_background_labels():
    ignored = torch.zeros(20, 30, dtype=torch.bool)
    ignored[:10, :10] = True
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 10], [-9, -9, 12, 12], [8, 0, 18, 10.0]])
    labels = ignore_covered_boxes(torch.tensor([1, 0, 0, 0]), boxes, ignored)
    assert labels.tolist() == [1, -1, -1, 0]


@pytest.mark.parametrize("is_ignored", [False, True])
def test_instance_head_samples_no_background_on_void(is_ignored):
    """With a label that is all void, no sample is left to give a loss."""
    settings = TINY_RESNET_OVERRIDES | {"MODEL.INSTANCE_HEAD.IGNORE_VOID": is_ignored}
    model, size = build_model(build_tiny_config(settings, TOY_CLASSES)), (64, 96)
    masks = SegmentMasks(torch.zeros(size, dtype=torch.int32), torch.zeros(0, dtype=torch.int32))
    instances = Instances(
        size, gt_boxes=Boxes(torch.zeros(0, 4)), gt_classes=torch.zeros(0).long(), gt_masks=masks
    )
    sample = {"image": torch.rand(3, *size) * 255, "sem_seg": torch.full(size, 255)}
    with EventStorage():
        losses = model([sample | {"instances": instances}] * 2)
    assert (losses["loss_rpn_cls"] == 0) == is_ignored
    assert losses["loss_cls"].isfinite() and (losses["loss_cls"] == 0) == is_ignored


def test_block_masking_keeps_blocks_of_visible_classes():
    labels = torch.full((1, 40, 50), GRASS)
    labels[0, 17, 49] = CAT
    batch = LabeledImages(torch.ones(1, 3, 40, 50), Targets(labels, [(40, 50)]))
    masking, rng = BlockMasking(torch.zeros(3, 1, 1), 1.0, 16), np.random.default_rng(0)
    assert not masking(batch, rng).images.any()
    visible = replace(masking, visible_classes=[CAT, DOG])(batch, rng).images[0, 0]
    assert visible.sum() == visible[16:32, 48:].sum() == 32
