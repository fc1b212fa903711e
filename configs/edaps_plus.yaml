# The method of small/best.yaml at the paper's scale, from SYNTHIA to Cityscapes.
# Its score there is unmeasured, and its learning rates are untuned.
_BASE_: ../configs/edaps.yaml
RECIPE: configs/edaps_plus.yaml
MODEL:
  BACKBONE:
    NAME: DinoV2
    WEIGHTS: facebook/dinov2-base
  DINOV2:
    VARIANT: base
    DETAIL_WIDTH: 128
    DROP_PATH_RATE: 0.1
  SEM_SEG_HEAD:
    DILATIONS: []
    DICE_WEIGHT: 1.0
  INSTANCE_HEAD:
    IGNORE_VOID: True
  FPN:
    NORM: GN
  ROI_MASK_HEAD:
    NORM: GN
  FUSION:
    NAME: AgreementFusion
    SCORE_THRESHOLD: 0.65
INPUT:
  COLOR_AUG_SSD: True
  OBJECT_SIZE: 16
  MAX_ZOOM: 1.4
UDA:
  OBJECTIVES: [ColorMatching, InstanceMix]
  SOURCE_ONLY_SHARE: 0.1
  TARGET_ONLY_SHARE: 0.1
  TEACHER:
    HEAD_STATISTICS: running
  PSEUDO_LABELS:
    WEIGHT_BY: pixel
  SELF_TRAINING:
    MASKED_SHARE: 0.6
    MASK_THINGS: False
  STORE:
    NUM_IMAGES: 256
    MAX_MEGAPIXELS: 160.0
    DELAY: 1000
    SAM_WEIGHTS: facebook/sam2.1-hiera-tiny
    SAM_ZOOM: 1.25
SOLVER:
  BASE_LR: 0.00001
  HEAD_LR_FACTOR: 30.0
  LAYER_DECAY: 0.9
TEST:
  WINDOW:
    CAPPED_CROPS: 0
OUTPUT_DIR: output/edaps_plus
