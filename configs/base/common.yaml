# The base of every shipped config. Keys that no config sets default to the EDAPS paper's values:
# see docs/reference.md. docs/training.md explains RECIPE.
VERSION: 2
RECIPE: configs/base/common.yaml
MODEL:
  META_ARCHITECTURE: PanopticSegmenter
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  MASK_ON: True
  BACKBONE:
    FREEZE_AT: 0
  SEM_SEG_HEAD:
    IN_FEATURES: [res2, res3, res4, res5]
    CONVS_DIM: 256
    NORM: BN
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask
  MIN_SIZE_TRAIN: [0]
  MAX_SIZE_TRAIN: 4096
  MIN_SIZE_TEST: 0
  MAX_SIZE_TEST: 4096
  CROP:
    ENABLED: True
    TYPE: absolute
    SIZE: [512, 512]
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  IMS_PER_BATCH: 2  # Source crops per step. There are as many target crops.
  LR_SCHEDULER_NAME: WarmupPolyLR
VIS_PERIOD: 500  # Steps between TensorBoard images
