"""The declarations of our keys, and of those Detectron2 keys that we check or fit.

Defaults are the EDAPS paper's. Descriptions are Markdown, for docs/reference.md.
"""

from collections.abc import Container, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from udaplugins.config.declarations import INHERITED, Constraint, Key, register_keys, require_range
from udaplugins.config.values import Settings


def _require_integers(minimum: int, description: str, lengths: Container[int]) -> Constraint:
    def is_valid(values: Sequence[Any]) -> bool:
        return len(values) in lengths and all(type(x) is int and x >= minimum for x in values)

    return Constraint(is_valid, description)


def _create_unsupported_key(name: str, value: Any) -> Key:
    """A Detectron2 key that nothing here reads must keep the value that describes a run."""
    hint = f"{value}, as in each of our configs (name one in _BASE_)"
    return Key(name, INHERITED, "", Constraint(lambda actual: actual == value, hint))


def _get_legacy_capped_crops(stored: Settings) -> int:
    """An older model keeps its limit only if that was chosen: by its user, or by a paper."""
    is_lowered = stored.get("TEST.DETECTIONS_PER_IMAGE", 100) < 100
    is_paper = stored.get("DATASETS.TEST") in (["cityscapes_val"], ["mapillary_val"])
    return 9 if is_lowered or is_paper else 0


_NATURAL, _POSITIVE = require_range(1), Constraint(lambda value: value > 0, "above 0")
_NONNEGATIVE, _FRACTION = require_range(0), require_range(0, 1)
_SIZES = _require_integers(0, "a list of sizes in pixels, or 0 to keep them", range(1, 2**31))
_CHANNELS = _require_integers(0, "a list of up to three indices, like [2, 1, 0]", range(4))
_SCALES = Constraint(
    lambda values: bool(values) and all(type(x) in (int, float) and 0.25 <= x <= 4 for x in values),
    "a list of factors from 0.25 to 4",
)
_TRAIN, _BOTH = ("TRAIN",), ("TRAIN", "TARGET")
_Architecture = partial(Key, is_architecture=True)

# fmt: off
register_keys(
    Key("OUTPUT_DIR", INHERITED, "Where a run writes.", Constraint(bool, "a directory path"),
        is_incidental=True),
    Key("SEED", INHERITED, "A negative value draws a random seed."),
    Key("PLUGINS", [], "Python files to import, relative to the config file that lists them.",
        legacy=[], is_incidental=True),
    Key("RECIPE", "", "In a shipped config or a copy of it, the original's name. Values that equal "
        "the original's may be fitted to your data.", legacy=""),
    Key("FIT_TO_DATA", [], "The keys that training fits to the data. Unless you set it, it lists "
        "all fitted keys that you did not set. `[]` disables fitting."),
    Key("VIS_PERIOD", INHERITED, "Steps between TensorBoard images. 0 disables them.", _NONNEGATIVE,
        is_incidental=True),

    Key("DATASETS.TRAIN", INHERITED, "The labeled source datasets: registered names or paths. "
        "Without any, a run adapts `MODEL.WEIGHTS` source-free."),
    Key("DATASETS.TARGET", (), "The unlabeled target datasets: registered names or paths."),
    Key("DATASETS.TARGET_LABELED", (), "Labeled datasets of the target domain, to train on beside "
        "the source. They get the target's scale, white level and channels.", legacy=[]),
    Key("DATASETS.TEST", INHERITED, "The labeled datasets to score on."),
    Key("DATASETS.ORACLE", False, "Train on the labels of `DATASETS.TARGET` instead of "
        "`DATASETS.TRAIN`, as an upper bound."),
    Key("DATALOADER.NUM_WORKERS", INHERITED, "Worker processes per loader.", _NONNEGATIVE,
        is_incidental=True),
    Key("DATALOADER.DATASET_SIZE_EXPONENT", 0.5, "Each labeled dataset is sampled in proportion to "
        "its image count to this power.", _FRACTION),
    Key("DATALOADER.TARGET_LABELED_SHARE", 0.34, "Fraction of the labeled crops that is drawn from "
        "`DATASETS.TARGET_LABELED`, if there is a source too.", _FRACTION, legacy=0.34),
    Key("DATALOADER.RARE_CLASS_SAMPLING.ENABLED", True, "Sample a class, then an image with it."),
    Key("DATALOADER.RARE_CLASS_SAMPLING.TEMPERATURE", 0.01, "Lower values favor rare classes more.",
        require_range(1e-9)),
    Key("DATALOADER.RARE_CLASS_SAMPLING.MIN_PIXELS", 3000, "An image needs more pixels of the "
        "sampled class than this, before resizing.", _NONNEGATIVE, fitted_to=_TRAIN),
    Key("DATALOADER.RARE_CLASS_SAMPLING.MIN_CROP_RATIO", 0.5, "A crop needs this fraction of "
        "`MIN_PIXELS` of the sampled class.", _NONNEGATIVE),

    Key("INPUT.MIN_SIZE_TRAIN", INHERITED, "Short side of source images. 0 keeps the size.", _SIZES,
        fitted_to=_TRAIN, tied_to="TRAIN"),
    Key("INPUT.MAX_SIZE_TRAIN", INHERITED, "Maximum long side of resized source images.", _NATURAL,
        tied_to="TRAIN"),
    Key("INPUT.STRETCH_TRAIN_TO", [], "Size to stretch source images to before other resizing.",
        _require_integers(1, "[height, width], or []", (0, 2)), tied_to="TRAIN"),
    Key("INPUT.MIN_SIZE_TARGET", (0,), "Short side of target images. 0 keeps the size.", _SIZES,
        fitted_to=_BOTH, tied_to="TARGET"),
    Key("INPUT.MAX_SIZE_TARGET", 4096, "Maximum long side of resized target images.", _NATURAL,
        tied_to="TARGET"),
    Key("INPUT.MIN_SIZE_TEST", INHERITED, "Short side in inference. 0 keeps the size.",
        _NONNEGATIVE, fitted_to=_BOTH, tied_to="TARGET"),
    Key("INPUT.MAX_SIZE_TEST", INHERITED, "Maximum long side of resized images in inference.",
        _NATURAL, tied_to="TARGET"),
    Key("INPUT.SCALE_BY", "", "What is constant where image sizes differ. If it is empty, an image "
        "for which that matters is refused.", ["", "magnification", "field_of_view"], legacy=""),
    Key("INPUT.REFERENCE_SIDES", [], "The low, median and high short side of the images that "
        "`MIN_SIZE_TEST` refers to. Its ratio to the median is the model's scale factor. With "
        "`[]`, every image gets that short side.", fitted_to=_BOTH, tied_to="TARGET", legacy=[],
        allowed=_require_integers(1, "three sizes, or []", (0, 3))),
    Key("INPUT.TRAIN_REFERENCE_SIDES", [0, 0], "The same median for `MIN_SIZE_TRAIN` and for "
        "`MIN_SIZE_TARGET`, or 0 for none.", _require_integers(0, "two sizes", (2,)),
        fitted_to=_BOTH, legacy=[0, 0]),
    Key("INPUT.OBJECT_SIZE", 0, "Fitting enlarges the images until the source's median object has "
        "this side, in pixels, and by `MAX_ZOOM` more in inference. 0 enlarges only "
        "objects under 8 pixels.", require_range(0, 256),
        legacy=0),
    Key("INPUT.MAX_ZOOM", 1.0, "Training images of both domains are enlarged by a random factor "
        "from 1 to this.", require_range(1, 8), legacy=1.0),
    Key("INPUT.CROP.SIZE", INHERITED, "`[height, width]` of training crops in both domains."),
    Key("INPUT.CROP.SINGLE_CATEGORY_MAX_AREA", 0.75, "Source crops are resampled until no class "
        "has this fraction of their labeled pixels. 1 disables that.", _NONNEGATIVE),
    Key("INPUT.RANDOM_FLIP", INHERITED, "Flip axis of training crops in both domains.",
        ["none", "horizontal", "vertical"]),
    Key("INPUT.COLOR_AUG_SSD", False, "Apply SSD's color distortion to source crops."),
    Key("INPUT.WHITE_LEVEL", 0, "The value of white in 16-bit images, such as 4095 for 12 bits. 0 "
        "means 65535, but refuses images that would be nearly black.", require_range(0, 65535)),
    Key("INPUT.SOURCE_WHITE_LEVEL", 0, "The white level of `DATASETS.TRAIN`. 0 means "
        "`INPUT.WHITE_LEVEL`.", require_range(0, 65535)),
    Key("INPUT.CHANNELS", [], "The bands or channels of an image to read, counted from 0: one as "
        "gray, or two or three as red, green and blue.", _CHANNELS, legacy=[]),
    Key("INPUT.SOURCE_CHANNELS", [], "The channels of `DATASETS.TRAIN`. `[]` means "
        "`INPUT.CHANNELS`.", _CHANNELS, legacy=[]),

    _Architecture("MODEL.META_ARCHITECTURE", INHERITED, "`PanopticSegmenter`, `MaskTransformer`, "
        "`PanopticFPNSegmenter`, or another registered `Segmenter`."),
    Key("MODEL.WEIGHTS", INHERITED, "A model file to start from, or to score."),
    Key("MODEL.DEVICE", INHERITED, "By default `cuda` if there is a GPU, otherwise `cpu`.",
        is_incidental=True),
    Key("MODEL.PRECISION", "auto", "`auto` is bf16 on hardware that has it, otherwise fp32.",
        ["auto", "fp32", "bf16", "fp16"]),
    Key("MODEL.ACTIVATION_CHECKPOINTING", False, "Save memory by recomputing the encoder's blocks "
        "and the context decoder's branches in the backward pass."),
    Key("MODEL.CUDA_GRAPHS", True, "On a GPU, run the encoders as CUDA graphs, unless activations "
        "are checkpointed.", legacy=True),
    Key("MODEL.CLASSES.NAMES", [], "The class names, by class id. Training fills this in."),
    Key("MODEL.CLASSES.THINGS", [], "The names of the thing classes. Training fills this in."),
    Key("MODEL.CLASSES.COLORS", [], "The RGB colors, by class id. Training fills this in."),
    _Architecture("MODEL.BACKBONE.NAME", INHERITED, "`MixTransformer`, `DinoV2`, `TimmBackbone`, "
        "`SwinTransformer`, `DilatedResNet`, or another registered backbone."),
    Key("MODEL.BACKBONE.WEIGHTS", "", "Pretrained weights: a Hugging Face name, a file or a "
        "directory. Empty means random weights."),
    Key("MODEL.BACKBONE.FREEZE_AT", INHERITED, "Freeze the encoder up to this stage, 2 to 5. 0 "
        "freezes nothing."),
    _Architecture("MODEL.MIT.VARIANT", "b5", "The size of `MixTransformer`, `b0` to `b5`."),
    Key("MODEL.MIT.DROP_PATH_RATE", 0.1, "Stochastic depth of the last block.", _FRACTION),
    _Architecture("MODEL.TIMM.NAME", "resnet18", "The timm model of `TimmBackbone`."),
    Key("MODEL.TIMM.FREEZE_BN", True, "Freeze BatchNorm's statistics, scale and shift."),
    _Architecture("MODEL.DILATED_RESNET.DEPTH", 101, "The layer count of `DilatedResNet`.",
        Constraint(lambda depth: depth in (18, 34, 50, 101, 152), "18, 34, 50, 101 or 152")),
    Key("MODEL.DILATED_RESNET.FREEZE_BN", False, "Freeze BatchNorm's statistics. Its scale and "
        "shift are always frozen."),
    _Architecture("MODEL.SWIN.WIDTH", 128, "Channels of `SwinTransformer`'s first stage.",
        Constraint(lambda width: width > 0 and width % 32 == 0, "a multiple of 32"), legacy=128),
    _Architecture("MODEL.SWIN.DEPTHS", [2, 2, 18, 2], "Blocks of each stage.",
        _require_integers(1, "a list of four counts", (4,)), legacy=[2, 2, 18, 2]),
    _Architecture("MODEL.SWIN.WINDOW", 12, "Side of an attention window, in cells.", _NATURAL,
        legacy=12),
    Key("MODEL.SWIN.DROP_PATH_RATE", 0.3, "Stochastic depth of the last block.", _FRACTION,
        legacy=0.3),
    _Architecture("MODEL.DINOV2.VARIANT", "small", "The size of `DinoV2`.",
        ["small", "base", "large"], legacy="small"),
    _Architecture("MODEL.DINOV2.PATCH_STRIDE", 16, "Input pixels per patch side.",
        require_range(4, 32), legacy=16),
    _Architecture("MODEL.DINOV2.DETAIL_WIDTH", 64, "Channels of the two finest feature maps.",
        Constraint(lambda width: width > 0 and width % 16 == 0, "a multiple of 16"), legacy=64),
    Key("MODEL.DINOV2.DROP_PATH_RATE", 0.0, "Stochastic depth of the last block.", _FRACTION,
        legacy=0.0),
    Key("MODEL.DINOV2.FROZEN_BLOCKS", 0, "The number of lowest blocks that are not trained, and so "
        "need no backward pass.", _NONNEGATIVE, legacy=0),
    Key("MODEL.DINOV2.WINDOW", 0, "Maximum side of an attention window, in pixels. 0 means two "
        "training crops.", Constraint(lambda x: x == 0 or x >= 64, "0, or at least 64"), legacy=0),

    _Architecture("MODEL.SEM_SEG_HEAD.NAME", INHERITED, "`ContextAwareHead`, `DeepLabV2Head`, or "
        "another registered head."),
    _Architecture("MODEL.SEM_SEG_HEAD.CONVS_DIM", INHERITED, "Channels of the dense decoders."),
    _Architecture("MODEL.SEM_SEG_HEAD.DILATIONS", [6, 12, 18], "Dilations of the head's branches.",
        _require_integers(1, "a list like [6, 12]", range(2**31))),
    _Architecture("MODEL.SEM_SEG_HEAD.ALIGN_CORNERS", False, "`align_corners` for upsampling "
        "logits. True suits `DilatedResNet`."),
    Key("MODEL.SEM_SEG_HEAD.DROPOUT", 0.1, "Dropout before the last layer.", _FRACTION),
    Key("MODEL.SEM_SEG_HEAD.AVERAGE_OVER", "all", "Which pixels the source cross-entropy is "
        "averaged over.", ["all", "labelled"]),
    Key("MODEL.SEM_SEG_HEAD.DICE_WEIGHT", 0.0, "Weight of a Dice loss over the batch's classes.",
        _NONNEGATIVE, legacy=0.0),
    _Architecture("MODEL.EDGE_HEAD.ENABLED", False, "Add ELDA's auxiliary edge task."),
    _Architecture("MODEL.EDGE_HEAD.CORRELATION", True, "Use ELDA's correlation module."),
    _Architecture("MODEL.EDGE_HEAD.DILATIONS", [6, 12], "Dilations of the final predictors.",
        _require_integers(1, "a list like [6, 12]", range(1, 2**31))),
    _Architecture("MODEL.EDGE_HEAD.INITIAL_PREDICTION", "branch", "Whether the initial logits come "
        "from the class branch or from the unchanged semantic head.", ["branch", "head"]),
    Key("MODEL.EDGE_HEAD.LOSS_WEIGHT", 0.5, "Weight of the edge losses.", _NONNEGATIVE),
    Key("MODEL.EDGE_HEAD.CANNY_SIGMA", 2.0, "Blur of the Canny targets, in pixels before resizing.",
        _NONNEGATIVE),

    _Architecture("MODEL.INSTANCE_HEAD.NAME", "TopDownInstanceHead", "This, `BottomUpInstanceHead` "
        "or another registered head. Empty makes every class stuff."),
    _Architecture("MODEL.INSTANCE_HEAD.SHARES", "encoder", "What the instance head shares with the "
        "semantic head.", ["encoder", "decoder", "nothing"]),
    Key("MODEL.INSTANCE_HEAD.INIT", "mmdetection", "Which library's initialization the FPN and RoI "
        "heads get.", ["mmdetection", "detectron2"]),
    Key("MODEL.INSTANCE_HEAD.IGNORE_VOID", False, "Sample no background boxes on void and crowds, "
        "and make uncertain pseudo-labeled things void.", legacy=False),
    _Architecture("MODEL.ANCHOR_GENERATOR.SIZES", INHERITED, "Anchor sizes per level, in pixels.",
        fitted_to=_TRAIN),
    Key("MODEL.RPN.IOU_FLOOR", 0.3, "Minimum IoU at which a box's best anchors become positive.",
        _FRACTION),
    Key("MODEL.RPN.PRE_NMS_TOPK_TEST", INHERITED, "Proposals per level before NMS, in inference.",
        fitted_to=_TRAIN),
    Key("MODEL.RPN.POST_NMS_TOPK_TEST", INHERITED, "Proposals after NMS, in inference.",
        fitted_to=_TRAIN),
    *(Key(f"MODEL.TOP_DOWN.LOSS_WEIGHTS.{name}", 1.0, f"Weight of `loss_{name.lower()}`.",
          _NONNEGATIVE) for name in ("RPN_CLS", "RPN_LOC", "CLS", "BOX_REG", "MASK")),
    Key("MODEL.BOTTOM_UP.LOSS_WEIGHTS.CENTER", 10.0, "Weight of `loss_center`.", _NONNEGATIVE),
    Key("MODEL.BOTTOM_UP.LOSS_WEIGHTS.OFFSET", 0.1, "Weight of `loss_offset`.", _NONNEGATIVE),
    Key("MODEL.BOTTOM_UP.SIGMA", 8.0, "Standard deviation of a center's Gaussian, in pixels.",
        _POSITIVE, fitted_to=_TRAIN),
    Key("MODEL.BOTTOM_UP.CENTER_THRESHOLD", 0.1, "A center's heatmap value must exceed this."),
    Key("MODEL.BOTTOM_UP.NMS_KERNEL", 7, "A center is the maximum of a window with this side.",
        Constraint(lambda side: side > 0 and side % 2 == 1, "an odd number")),
    Key("MODEL.BOTTOM_UP.MAX_CENTERS", 200, "Maximum center count per forward pass.", _NATURAL,
        fitted_to=_TRAIN),
    _Architecture("MODEL.MASK_TRANSFORMER.WIDTH", 256, "Channels of both decoders.",
        Constraint(lambda x: x >= 64 and x % 32 == 0, "a multiple of 32, from 64"), legacy=256),
    _Architecture("MODEL.MASK_TRANSFORMER.NUM_HEADS", 8, "Attention heads of both decoders.",
        Constraint(lambda count: count in (1, 2, 4, 8, 16), "1, 2, 4, 8 or 16"), legacy=8),
    _Architecture("MODEL.MASK_TRANSFORMER.NUM_QUERIES", 200, "Maximum segment count per forward "
        "pass.", _NATURAL, fitted_to=_TRAIN, legacy=200),
    _Architecture("MODEL.MASK_TRANSFORMER.PIXEL_LAYERS", 6, "Deformable attention layers of the "
        "pixel decoder.", _NONNEGATIVE, legacy=6),
    _Architecture("MODEL.MASK_TRANSFORMER.PIXEL_FFN_WIDTH", 1024, "Hidden channels of those "
        "layers.", _NATURAL, legacy=1024),
    _Architecture("MODEL.MASK_TRANSFORMER.QUERY_LAYERS", 9, "Masked attention layers of the "
        "query decoder.", _NATURAL, legacy=9),
    _Architecture("MODEL.MASK_TRANSFORMER.QUERY_FFN_WIDTH", 2048, "Hidden channels of those "
        "layers.", _NATURAL, legacy=2048),
    Key("MODEL.MASK_TRANSFORMER.NUM_POINTS", 12544, "Points at which a mask is matched and "
        "trained.", require_range(4), legacy=12544),
    *(Key(f"MODEL.MASK_TRANSFORMER.LOSS_WEIGHTS.{name}", x, f"Weight of `loss_{name.lower()}`.",
          _NONNEGATIVE, legacy=x) for name, x in {"CLS": 2.0, "MASK": 5.0, "DICE": 5.0}.items()),
    Key("MODEL.MASK_TRANSFORMER.MIN_VISIBLE_SHARE", 0.8, "A query must win this fraction of its "
        "mask's area to become a segment.", _FRACTION, legacy=0.8),
    Key("MODEL.FUSION.NAME", "MajorityVoteFusion", "This, `AgreementFusion` or another registered "
        "fusion.", legacy="MajorityVoteFusion"),
    Key("MODEL.FUSION.SCORE_THRESHOLD", 0.95, "Minimum score of a thing segment.", _FRACTION),
    Key("MODEL.FUSION.STUFF_THRESHOLD", 0.6, "In `AgreementFusion`, the minimum mean probability "
        "of a stuff segment.", _FRACTION, legacy=0.6),
    Key("MODEL.FUSION.MIN_STUFF_AREA", 2048, "Smaller stuff segments become void. In output "
        "pixels.", fitted_to=_BOTH),
    Key("MODEL.FUSION.OVERLAP_ORDER", "score", "Where masks overlap, `score` keeps the highest "
        "score. `official` keeps the last class's lowest score.", ["score", "official"]),

    Key("UDA.OBJECTIVES", ["FeatureDistance", "SelfTraining"], "Registered objectives, such as "
        "these, `InstanceMix` and `ColorMatching`. Those that need a target are skipped without."),
    Key("UDA.SOURCE_ONLY_SHARE", 0.0, "Fraction of `SOLVER.MAX_ITER` before objectives get target "
        "images. In a short run, it keeps the student from learning an untrained teacher's errors.",
        _FRACTION),
    Key("UDA.TARGET_ONLY_SHARE", 0.0, "Final fraction of `SOLVER.MAX_ITER` in which self-training "
        "runs without the source, mixing or masking, and with a frozen teacher.", _FRACTION,
        legacy=0.0),
    Key("UDA.TEACHER.MOMENTUM", 0.999, "EMA momentum. 0 copies the student.", _FRACTION),
    Key("UDA.TEACHER.HEAD_STATISTICS", "batch", "Whether the teacher's semantic head normalizes "
        "with each batch's or the student's running statistics.", ["batch", "running"],
        legacy="batch"),
    Key("UDA.TEACHER.SCORE_THRESHOLD", 0.4, "The teacher's `MODEL.FUSION.SCORE_THRESHOLD`.",
        _FRACTION, legacy=0.4),
    Key("UDA.TEACHER.WEIGHTS", "", "A model file that is the teacher for `FROZEN_ITERS` steps. "
        "Then the student replaces it, and the EMA begins.", legacy=""),
    Key("UDA.TEACHER.FROZEN_ITERS", 15000, "Steps with `UDA.TEACHER.WEIGHTS` as the teacher.",
        _NATURAL, legacy=15000),
    Key("UDA.PSEUDO_LABELS.WEIGHT_BY", "batch", "Weight target pixels by the batch's fraction of "
        "confident pixels, or each by its own confidence.", ["batch", "pixel"], legacy="batch"),
    Key("UDA.PSEUDO_LABELS.CONFIDENCE_THRESHOLD", 0.968, "The probability from which a pixel is "
        "confident. 0 gives every batch the weight 1.", _FRACTION),
    Key("UDA.PSEUDO_LABELS.IGNORE_TOP", 0, "Top rows of a target crop with weight 0.", _NONNEGATIVE,
        tied_to="TARGET"),
    Key("UDA.PSEUDO_LABELS.IGNORE_BOTTOM", 0, "Bottom rows of a target crop with weight 0.",
        _NONNEGATIVE, tied_to="TARGET"),
    Key("UDA.PSEUDO_LABELS.INITIAL_PREDICTION_ITERS", 0, "Steps in which pseudo-labels come from "
        "the edge head's initial logits.", _NONNEGATIVE),
    Key("UDA.SELF_TRAINING.LOSS_WEIGHT", 1.0, "Weight of the target losses. `InstanceMix` also "
        "reads this group.", _NONNEGATIVE),
    Key("UDA.SELF_TRAINING.CLASS_MIX", True, "Paste half of the source's classes onto the target."),
    Key("UDA.SELF_TRAINING.JITTER_PROBABILITY", 0.8, "Probability of color jitter, per batch.",
        _FRACTION),
    Key("UDA.SELF_TRAINING.JITTER_STRENGTH", 0.2, "Maximum change of brightness, contrast, "
        "saturation and hue.", _FRACTION),
    Key("UDA.SELF_TRAINING.BLUR_PROBABILITY", 0.5, "Probability of blur, per batch.", _FRACTION),
    Key("UDA.SELF_TRAINING.MASKED_SHARE", 0.0, "Fraction of the mixed image's blocks that is "
        "masked.", _FRACTION, legacy=0.0),
    Key("UDA.SELF_TRAINING.MASK_BLOCK", 32, "Side of a masked block, in pixels.", _NATURAL,
        legacy=32),
    Key("UDA.SELF_TRAINING.MASK_THINGS", True, "Whether blocks with things can be masked. A hidden "
        "small object cannot be inferred from its context.", legacy=True),
    Key("UDA.MASKED_CONSISTENCY.LOSS_WEIGHT", 1.0, "Weight of `MaskedConsistency`'s losses. Its "
        "jitter and blur are `UDA.SELF_TRAINING`'s.", _NONNEGATIVE, legacy=1.0),
    Key("UDA.MASKED_CONSISTENCY.MASKED_SHARE", 0.7, "Fraction of the unmixed target image's blocks "
        "that is masked.", _FRACTION, legacy=0.7),
    Key("UDA.MASKED_CONSISTENCY.MASK_BLOCK", 64, "Side of a masked block, in pixels.", _NATURAL,
        legacy=64),
    Key("UDA.STORE.NUM_IMAGES", 0, "Target images whose pseudo-labels are computed whole, refined "
        "and stored, in each period. 0 disables the store.", _NONNEGATIVE, legacy=0),
    Key("UDA.STORE.MAX_MEGAPIXELS", 40.0, "Limit on the total size of a period's images at the "
        "scale of inference. An image of over a quarter of it is not stored.", _POSITIVE,
        legacy=40.0),
    Key("UDA.STORE.PERIOD", 1000, "Steps between refreshes of the store.", _NATURAL, legacy=1000),
    Key("UDA.STORE.DELAY", 0, "Steps of adaptation before the first refresh.", _NONNEGATIVE,
        legacy=0),
    Key("UDA.STORE.SHARE", 0.67, "Fraction of the target crops that is drawn from stored images.",
        _FRACTION, legacy=0.67),
    Key("UDA.STORE.ZOOM", 1.0, "Enlargement of stored images for the teacher, relative to "
        "inference.", require_range(0.25, 4), legacy=1.0),
    Key("UDA.STORE.MIN_SCORE", 0.5, "Minimum score of a stored thing.", _FRACTION, legacy=0.5),
    Key("UDA.STORE.SAM_WEIGHTS", "", "A SAM 2 model that redraws and confirms the stored things: a "
        "Hugging Face name or a directory. Empty keeps the teacher's masks.", legacy=""),
    Key("UDA.STORE.SAM_ZOOM", 2.0, "Enlargement of stored images for SAM, relative to inference.",
        require_range(0.25, 4), legacy=2.0),
    Key("UDA.STORE.MIN_SAM_SCORE", 0.8, "Minimum IoU that SAM must estimate for its mask.",
        _FRACTION, legacy=0.8),
    Key("UDA.INSTANCE_MIX.RELATIVE_THRESHOLD", 0.6, "Minimum score of a pseudo-labeled instance, "
        "as a fraction of its class's average best score.", _FRACTION, legacy=0.6),
    Key("UDA.MC_PANDA.MASK_THRESHOLD", 0.99, "A mask's weight is the fraction of its pixels with a "
        "higher confidence. 0 gives every mask the weight 1.", require_range(0, 0.9999),
        legacy=0.99),
    Key("UDA.MC_PANDA.THRESHOLD_MOMENTUM", 1.0, "Below 1, each class's mask threshold follows the "
        "teacher's confidence, as an EMA with this momentum.", _FRACTION, legacy=1.0),
    Key("UDA.MC_PANDA.POINT_THRESHOLD", 0.8, "Minimum confidence of the teacher at a hard point. 0 "
        "disables the filter.", _FRACTION, legacy=0.8),
    Key("UDA.MC_PANDA.MIN_AREA", 26, "Smaller segments of a mixed crop are dropped. In pixels.",
        _NATURAL, legacy=26),
    Key("UDA.MC_PANDA.JITTER_STRENGTH", 0.8, "Maximum relative change of the target's brightness, "
        "contrast and saturation.", _FRACTION, legacy=0.8),
    Key("UDA.MC_PANDA.MASK_LOSS_FACTOR", 1.0, "Further weight of the target's mask and Dice "
        "losses.", _NONNEGATIVE, legacy=1.0),
    Key("UDA.COLOR_MATCHING.PROBABILITY", 0.5, "Probability that a source crop gets a target "
        "crop's histogram.", _FRACTION, legacy=0.5),
    Key("UDA.FEATURE_DISTANCE.LOSS_WEIGHT", 0.005, "Weight of the distance to the pretrained "
        "encoder's features.", _NONNEGATIVE),
    Key("UDA.FEATURE_DISTANCE.CLASSES", [], "The classes whose features are compared. `[]` means "
        "the things.", tied_to="TRAIN"),
    Key("UDA.FEATURE_DISTANCE.MIN_CELL_SHARE", 0.75, "A feature cell counts if one of those "
        "classes covers this fraction of it.", _FRACTION),
    Key("UDA.SIGNS.PERIOD", 2000, "Steps between label-free diagnostics. 0 disables them.",
        _NONNEGATIVE, legacy=2000),
    Key("UDA.SIGNS.NUM_IMAGES", 16, "Target images that the diagnostics use.", _NATURAL, legacy=16),

    Key("SOLVER.MAX_ITER", INHERITED, "The step count.", _NATURAL),
    Key("SOLVER.IMS_PER_BATCH", INHERITED, "Source crops per step, over all processes. There are "
        "as many target crops.", _NATURAL),
    Key("SOLVER.ACCUMULATION_STEPS", 1, "Micro-batches per step and process.", _NATURAL),
    Key("SOLVER.OPTIMIZER", "AdamW", "`SGD` reads `SOLVER.MOMENTUM` and `SOLVER.NESTEROV`.",
        ["AdamW", "SGD"]),
    Key("SOLVER.BASE_LR", INHERITED, "The learning rate that the factors multiply.", _NONNEGATIVE),
    Key("SOLVER.ENCODER_LR_FACTOR", 1.0, "Learning rate factor of the encoders.", _NONNEGATIVE),
    Key("SOLVER.HEAD_LR_FACTOR", 10.0, "Learning rate factor of the heads and objectives.",
        _NONNEGATIVE),
    Key("SOLVER.BOX_HEAD_LR_FACTOR", 1.0, "Further factor for the box head's hidden layers.",
        _NONNEGATIVE, legacy=1.0),
    Key("SOLVER.LAYER_DECAY", 1.0, "Learning rate of each `DinoV2` block, as a fraction of the "
        "next one's.", _FRACTION, legacy=1.0),
    Key("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", INHERITED, "`full_model` clips the norm of all "
        "gradients together, and the others each parameter's.", ["value", "norm", "full_model"]),
    Key("SOLVER.WARMUP_ITERS", INHERITED, "Steps of linear warm-up.", _NONNEGATIVE),
    Key("SOLVER.POLY_LR_POWER", 1.0, "Exponent of the polynomial decay.", _NONNEGATIVE),
    Key("SOLVER.CHECKPOINT_PERIOD", INHERITED, "Steps between checkpoints.", _NATURAL,
        is_incidental=True),
    Key("SOLVER.LOG_PERIOD", 20, "Steps between log lines.", _NATURAL, is_incidental=True),

    Key("TEST.EVAL_PERIOD", INHERITED, "Steps between evaluations. 0 scores only at the end."),
    Key("TEST.DETECTIONS_PER_IMAGE", INHERITED, "Maximum detection count per forward pass.",
        fitted_to=_TRAIN),
    Key("TEST.DENSEST_OBJECT_COUNT", 0, "The most objects in a training image, which sizes the "
        "limits of an ONNX graph.", _NONNEGATIVE, fitted_to=_TRAIN, tied_to="TRAIN", legacy=0),
    Key("TEST.BATCH_SIZE", 0, "Images of one size per forward pass of `predict` and `Predictor`. 0 "
        "means 8 on a GPU, and 1 on a CPU.", _NONNEGATIVE, legacy=0),
    Key("TEST.AUG.ENABLED", INHERITED, "Merge the predictions for several views of each image."),
    Key("TEST.AUG.FLIP", INHERITED, "Add a horizontally flipped view at each scale."),
    Key("TEST.AUG.SCALES", [0.75, 1.0, 1.25], "The views' sizes, relative to the resized image.",
        _SCALES, legacy=[0.75, 1.0, 1.25]),
    Key("TEST.WINDOW.CAPPED_CROPS", 0, "Images with up to this many training crops' area keep the "
        "limit on detections, as the papers' protocol requires. Others are split if they reach it.",
        _NONNEGATIVE, tied_to="TARGET", legacy=_get_legacy_capped_crops),
    Key("TEST.WINDOW.MAX_PIXELS", 2662400, "Larger resized images are segmented in overlapping "
        "windows.", _NATURAL, legacy=2662400),
    Key("TEST.WINDOW.SIZE", 1024, "Maximum side of a window, in pixels.", require_range(128),
        legacy=1024),
    Key("TEST.WINDOW.MARGIN", 96, "Pixels by which a window extends into each neighbor.",
        _NONNEGATIVE, legacy=96),
    Key("TEST.UNSCORED_CLASSES", [], "Classes to exclude from the means. Their pixels stay in the "
        "ground truth.", tied_to="TRAIN"),
    Key("TEST.MIOU_WITHOUT", [], "Each list of class names adds a mIoU without them, named by its "
        "class count, such as `mIoU13`.", Constraint(lambda x: all(type(y) is list for y in x),
        "a list of lists of names, like [[wall, fence]]"), tied_to="TRAIN"),
    Key("TEST.PANOPTIC_EVALUATOR", "PanopticQualityEvaluator", "`COCOPanopticEvaluator` needs "
        "panopticapi.", ["PanopticQualityEvaluator", "COCOPanopticEvaluator"]),
    Key("TEST.INSTANCE_EVALUATOR", "MaskAPEvaluator", "COCO's or Cityscapes' mask AP.",
        ["MaskAPEvaluator", "CityscapesAPEvaluator"]),
    Key("TEST.VOID_AS", "", "A stuff class that PQ counts predicted void as. The official EDAPS "
        "code uses road."),
    Key("TEST.SAVE_PREDICTIONS", False, "Write the predictions to `OUTPUT_DIR/inference/`."),
    Key("TEST.NUM_PICTURES", 0, "Number of test images to visualize there.", _NONNEGATIVE),

    *starmap(_create_unsupported_key, {
        "MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": False, "MODEL.LOAD_PROPOSALS": False,
        "INPUT.FORMAT": "RGB", "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
        "SOLVER.BIAS_LR_FACTOR": 1.0, "SOLVER.WEIGHT_DECAY_BIAS": None,
        "TEST.PRECISE_BN.ENABLED": False,
    }.items()),
    # Detectron2's keys under MODEL that only affect training or post-processing
    *(Key(f"MODEL.{group}.{name}", INHERITED, "") for group, names in {
        "RPN": "BATCH_SIZE_PER_IMAGE BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT BOUNDARY_THRESH "
               "IOU_LABELS IOU_THRESHOLDS LOSS_WEIGHT NMS_THRESH POSITIVE_FRACTION "
               "POST_NMS_TOPK_TRAIN PRE_NMS_TOPK_TRAIN SMOOTH_L1_BETA",
        "ROI_HEADS": "BATCH_SIZE_PER_IMAGE IOU_LABELS IOU_THRESHOLDS NMS_THRESH_TEST "
                     "POSITIVE_FRACTION PROPOSAL_APPEND_GT SCORE_THRESH_TEST",
        "ROI_BOX_HEAD": "BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT SMOOTH_L1_BETA",
        "SEM_SEG_HEAD": "LOSS_WEIGHT",
    }.items() for name in names.split()),
)

# Keys of Detectron2's git main that its 0.6 tag lacks, with main's defaults. Every config gets
# them, so that a config.yaml written under either version loads under both.
DETECTRON2_MAIN_DEFAULTS = {
    "FLOAT32_PRECISION": "", "DATALOADER.REPEAT_SQRT": True, "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3, "SOLVER.RESCALE_INTERVAL": False,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False, "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
}
# fmt: on
