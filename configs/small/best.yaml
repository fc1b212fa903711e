# The most accurate recipe for your own data that a CPU can train: DINOv2, with both heads adapted.
# Give DATASETS.TRAIN, DATASETS.TARGET and DATASETS.TEST on the command line.
_BASE_: ../../configs/small/edaps.yaml
RECIPE: configs/small/best.yaml
MODEL:
  BACKBONE:
    NAME: DinoV2
    WEIGHTS: facebook/dinov2-small
  DINOV2:
    PATCH_STRIDE: 14
    FROZEN_BLOCKS: 6
  SEM_SEG_HEAD:
    CONVS_DIM: 64
    DILATIONS: []  # Attention already provides the context.
    DROPOUT: 0.0
    DICE_WEIGHT: 1.0
  INSTANCE_HEAD:
    IGNORE_VOID: True
  FPN:
    OUT_CHANNELS: 64
    NORM: GN
  RPN:
    BATCH_SIZE_PER_IMAGE: 64
    POST_NMS_TOPK_TRAIN: 150
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 64
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
  ROI_MASK_HEAD:
    NORM: BN
  FUSION:
    NAME: AgreementFusion
    SCORE_THRESHOLD: 0.65
INPUT:
  COLOR_AUG_SSD: True
  OBJECT_SIZE: 16
  MAX_ZOOM: 1.4
  CROP:
    SIZE: [192, 192]
UDA:
  OBJECTIVES: [ColorMatching, InstanceMix]
  TARGET_ONLY_SHARE: 0.25
  TEACHER:
    HEAD_STATISTICS: running
  PSEUDO_LABELS:
    WEIGHT_BY: pixel
  SELF_TRAINING:
    MASKED_SHARE: 0.6
    MASK_BLOCK: 24
    MASK_THINGS: False
  STORE:
    NUM_IMAGES: 64
    PERIOD: 300
    DELAY: 240
    SAM_WEIGHTS: facebook/sam2.1-hiera-tiny
    SAM_ZOOM: 1.25
  SIGNS:
    PERIOD: 360
    NUM_IMAGES: 12
SOLVER:
  MAX_ITER: 1200
  IMS_PER_BATCH: 3
  BASE_LR: 0.00002
  HEAD_LR_FACTOR: 120.0
  BOX_HEAD_LR_FACTOR: 1.0  # The learning rate is lower, and the FPN normalizes the inputs.
  LAYER_DECAY: 0.8
  WARMUP_ITERS: 30
OUTPUT_DIR: output/small_best
