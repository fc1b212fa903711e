# `make demo`: from generated street scenes by day to unlabeled ones at dusk. Nothing is downloaded.
_BASE_: ../configs/small/edaps.yaml
RECIPE: configs/demo.yaml
DATASETS:
  TRAIN: [scenes_day]
  TARGET: [scenes_dusk]
  TEST: [scenes_dusk_val]
MODEL:
  BACKBONE:
    WEIGHTS: ""
  TIMM:
    NAME: test_resnet  # timm's smallest, which learns these scenes from scratch
    FREEZE_BN: False
  SEM_SEG_HEAD:
    CONVS_DIM: 32
INPUT:
  REFERENCE_SIDES: [128, 128, 128]  # The scenes' short side
  CROP:
    SIZE: [128, 160]
UDA:
  OBJECTIVES: [SelfTraining]  # Feature distance needs a pretrained encoder.
  SIGNS:
    PERIOD: 250
SOLVER:
  IMS_PER_BATCH: 2
  MAX_ITER: 1000
  BASE_LR: 0.008
  HEAD_LR_FACTOR: 1.0
  LOG_PERIOD: 50
TEST:
  NUM_PICTURES: 8
SEED: 0
OUTPUT_DIR: output/demo
