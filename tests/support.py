"""Helpers that several test modules share."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from udaplugins.config.values import update_config
from udaplugins.engine import load_config
from udaplugins.structures import Category, ClassTable

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

TOY_CLASSES = ClassTable(
    (
        Category("grass", (0, 200, 0), False),
        Category("cat", (200, 0, 0), True),
        Category("sky", (0, 0, 200), False),
        Category("dog", (200, 200, 0), True),
    )
)


def get_shared_path(relative):
    """Return a path in the directory of third-party files, or skip the test where it is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}, which is not part of the repository")
    return path


def to_overrides(settings):
    return [item for pair in settings.items() for item in pair]


TINY_OVERRIDES = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PRECISION": "fp32",
    "MODEL.BACKBONE.NAME": "MixTransformer",
    "MODEL.BACKBONE.WEIGHTS": "",
    "MODEL.MIT.VARIANT": "b0",
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 8,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 20,
    "TEST.DETECTIONS_PER_IMAGE": 10,
    "INPUT.CROP.SIZE": [64, 96],
    "DATALOADER.NUM_WORKERS": 0,
    "DATALOADER.RARE_CLASS_SAMPLING.TEMPERATURE": 0.01,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 2,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.LOG_PERIOD": 1,
    # So that an untrained teacher, and crops of a few cells, give losses that are not zero
    "UDA.PSEUDO_LABELS.CONFIDENCE_THRESHOLD": 0.1,
    "UDA.FEATURE_DISTANCE.CLASSES": ["road", "building"],
    "UDA.FEATURE_DISTANCE.MIN_CELL_SHARE": 0.1,
    "UDA.SOURCE_ONLY_SHARE": 0,
    "SEED": 1,
}
SHRUNKEN_OVERRIDES = {
    **{key: value for key, value in TINY_OVERRIDES.items() if key != "MODEL.BACKBONE.NAME"},
    "MODEL.DILATED_RESNET.DEPTH": 18,
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.DINOV2.VARIANT": "small",
    "INPUT.MIN_SIZE_TEST": 64,
    "UDA.STORE.NUM_IMAGES": 0,
    "UDA.PSEUDO_LABELS.IGNORE_BOTTOM": 10,
    "UDA.PSEUDO_LABELS.CONFIDENCE_THRESHOLD": 0.01,
    "UDA.FEATURE_DISTANCE.CLASSES": ["road", "car", "person"],
    # Without decay, only a gradient moves a weight.
    "SOLVER.WEIGHT_DECAY": 0,
}


TINY_PANOPTIC_FPN_OVERRIDES = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RESNETS.NORM": "BN",  # Random weights need normalization.
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
}


def get_shrunken_settings(path):
    """Return the settings that make any shipped config's step take about a second."""
    model = load_config(path).MODEL
    if model.META_ARCHITECTURE == "MaskTransformer":
        return TINY_MASK_TRANSFORMER_OVERRIDES | {"INPUT.MIN_SIZE_TEST": 64}
    if model.META_ARCHITECTURE == "PanopticFPNSegmenter":
        return SHRUNKEN_OVERRIDES | TINY_PANOPTIC_FPN_OVERRIDES
    if model.FPN.NORM == "GN":  # It has 32 groups.
        return SHRUNKEN_OVERRIDES | {
            "MODEL.FPN.OUT_CHANNELS": 32,
            "MODEL.ROI_MASK_HEAD.CONV_DIM": 32,
        }
    return SHRUNKEN_OVERRIDES


def build_tiny_arguments(settings):
    """The arguments of `udaplugins train` that give `tiny_config(settings)`."""
    overrides = map(str, to_overrides({**TINY_OVERRIDES, **settings}))
    return ["--config-file", str(ROOT / "configs/small/edaps.yaml"), *overrides]


def build_tiny_config(settings=None, classes=None):
    """The small recipe, shrunk until a step takes a fraction of a second."""
    if (settings or {}).get("MODEL.META_ARCHITECTURE") == "MaskTransformer":
        return build_mask_transformer_config(settings, classes)
    return load_with_classes("configs/small/edaps.yaml", TINY_OVERRIDES | (settings or {}), classes)


def load_with_classes(name, settings, classes):
    cfg = load_config(ROOT / name, to_overrides(settings))
    if classes is not None:
        update_config(cfg, classes.to_settings())
    return cfg


# A smaller encoder still, for tests that write many checkpoints
TINY_RESNET_OVERRIDES = {
    "MODEL.BACKBONE.NAME": "TimmBackbone",
    "MODEL.TIMM.NAME": "test_resnet",
    "MODEL.TIMM.FREEZE_BN": False,
}


TINY_DECODER_OVERRIDES = {
    "MODEL.MASK_TRANSFORMER.WIDTH": 64,
    "MODEL.MASK_TRANSFORMER.NUM_HEADS": 2,
    "MODEL.MASK_TRANSFORMER.NUM_QUERIES": 16,
    "MODEL.MASK_TRANSFORMER.PIXEL_LAYERS": 1,
    "MODEL.MASK_TRANSFORMER.PIXEL_FFN_WIDTH": 32,
    "MODEL.MASK_TRANSFORMER.QUERY_LAYERS": 2,
    "MODEL.MASK_TRANSFORMER.QUERY_FFN_WIDTH": 32,
    "MODEL.MASK_TRANSFORMER.NUM_POINTS": 64,
}
_DETECTOR_PREFIXES = ("MODEL.ROI_", "MODEL.RPN", "MODEL.FPN", "TEST.DETECTIONS")
TINY_MASK_TRANSFORMER_OVERRIDES = {
    **{k: x for k, x in TINY_OVERRIDES.items() if not k.startswith(_DETECTOR_PREFIXES)},
    **TINY_RESNET_OVERRIDES,
    **TINY_DECODER_OVERRIDES,
}


def build_mask_transformer_config(settings=None, classes=None, name="configs/base/mc_panda.yaml"):
    return load_with_classes(name, TINY_MASK_TRANSFORMER_OVERRIDES | (settings or {}), classes)


def assert_same_checkpoint(first, second):
    first, second = (torch.load(directory / "model_final.pth") for directory in (first, second))
    for part in ("model", "trainer"):
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.json").read_text().splitlines()]


def save_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), pixels)


def write_coco_directory(directory, categories, frames):
    """Write frames of (name, id map, segments_info) without using the package's own writer."""
    images, annotations = [], []
    for index, (name, ids, segments) in enumerate(frames):
        bgr = _encode_ids_as_bgr(ids)
        label_name = str(Path(name).with_suffix(".png"))
        save_png(directory / "panoptic" / label_name, bgr)
        save_png(directory / "images" / name, bgr * np.uint8(37))
        images.append({"id": index, "file_name": name})
        infos = [{"iscrowd": 0, **s, "area": int((ids == s["id"]).sum())} for s in segments]
        annotations.append({"image_id": index, "file_name": label_name, "segments_info": infos})
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "panoptic.json").write_text(json.dumps(content))
    return directory


def rewrite_json(directory, change):
    content = json.loads((directory / "panoptic.json").read_text())
    change(content)
    (directory / "panoptic.json").write_text(json.dumps(content))


def write_synthia(root, count=2, size=(200, 320)):
    """Sky over road, with a lane marking, a sign, two cars and a person. Returns the directory."""
    height, width = size
    for index in range(count):
        classes = np.full(size, 3, np.uint16)
        instances = np.zeros(size, np.uint16)
        classes[: height // 3] = 1
        instances[: height // 3, width // 2 :] = 9  # Stuff carries instance values too.
        classes[-4:] = 22
        boxes = [(9, 0, 10, 200), (8, 0, 80, 10), (8, 700, 80, 110), (10, 700, 100, 230)]
        for synthia_id, instance, top, left in boxes:
            classes[top : top + 64, left : left + 80] = synthia_id
            instances[top : top + 64, left : left + 80] = instance
        name = f"{index:07d}.png"
        bgr = np.stack([np.zeros_like(classes), instances, classes], axis=-1)
        save_png(root / "synthia/GT/LABELS" / name, bgr)
        save_png(root / "synthia/RGB" / name, _draw_image(classes, index))
    return root / "synthia"


def write_cityscapes(root, split, count=2, size=(128, 256), labeled=True):
    """Sky over road, with terrain, the ego vehicle, a caravan, a crowd, two cars and a person."""
    for index in range(count):
        ids = np.full(size, 7, np.uint16)
        ids[:40] = 23
        ids[-6:] = 1
        for position, value in enumerate([22, 29000, 24, 26000, 26001, 24005]):
            ids[50:90, 40 * position : 40 * position + 30] = value
        frame = f"{split}/town{index}/town{index}_000000_000019"
        save_png(root / f"cityscapes/leftImg8bit/{frame}_leftImg8bit.png", _draw_image(ids, index))
        if labeled:
            save_png(root / f"cityscapes/gtFine/{frame}_gtFine_instanceIds.png", ids)
    return root / "cityscapes"


def save_palette_png(path, indices, palette=None):
    """By default, the colors say nothing about the indices."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(indices.astype(np.uint8))
    if palette is None:
        palette = np.random.default_rng(0).integers(0, 256, (256, 3))
    image.putpalette(np.ravel(palette).tolist())
    image.save(path)


def write_gta5(root, count=2, size=(105, 191)):
    """Sky over road, with a car, a train and a bridge, which is void. Odd labels are smaller."""
    for index in range(1, count + 1):
        label_ids = np.full(size, 7, np.uint8)
        label_ids[: size[0] // 3] = 23
        for position, value in enumerate([26, 31, 15]):
            label_ids[50:90, 60 * position : 60 * position + 50] = value
        save_png(root / f"gta5/images/{index:05d}.png", _draw_image(label_ids, index))
        save_palette_png(root / f"gta5/labels/{index:05d}.png", label_ids[: -(index % 2) or None])
    return root / "gta5"


def write_mapillary(root, split, version="", sizes=((300, 600), (400, 300))):
    """Bands of sky, road, lane marking, two poles, two riders, a crowd of cars and a bird.

    `version` is "v1.2" for the layout of the v2.0 download.
    """
    directory, annotations = root / "mapillary" / split, []
    labels = [27, 13, 24, 45, 47, 20, 21, 55, 0, 65]
    segments = [
        {"id": 70_001 * (i + 1), "category_id": label + 1, "iscrowd": int(label in (55, 47))}
        for i, label in enumerate(labels)
    ]
    for index, (height, width) in enumerate(sizes):
        ids = 70_001 * (1 + np.arange(height) * 10 // height)[:, None].repeat(width, axis=1)
        key = f"-aB_{index}x"
        bgr = _encode_ids_as_bgr(ids)
        save_png(directory / version / f"panoptic/{key}.png", bgr)
        save_png(directory / f"images/{key}.jpg", _draw_image(ids, index))
        annotations.append({"image_id": key, "file_name": f"{key}.png", "segments_info": segments})
    index_file = directory / version / "panoptic/panoptic_2018.json"
    index_file.write_text(json.dumps({"annotations": annotations}))
    return directory


def _encode_ids_as_bgr(ids):
    return (ids[..., None] // [65536, 256, 1] % 256).astype(np.uint8)


def _draw_image(ids, seed):
    noise = np.random.default_rng(seed).integers(0, 30, (*ids.shape, 3))
    return (ids[..., None].astype(int) * [37, 59, 83] % 220 + noise).astype(np.uint8)
