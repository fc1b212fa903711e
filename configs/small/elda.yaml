# ELDA on a dilated ResNet-18 with narrow branches: minutes on a laptop CPU. It is semantic only.
# Give DATASETS.TRAIN, DATASETS.TARGET and DATASETS.TEST on the command line.
_BASE_: ../../configs/base/elda.yaml
RECIPE: configs/small/elda.yaml
MODEL:
  BACKBONE:
    WEIGHTS: timm/resnet18.a1_in1k
  DILATED_RESNET:
    DEPTH: 18
    FREEZE_BN: True  # A few small crops give poor statistics.
  SEM_SEG_HEAD:
    CONVS_DIM: 64
    DILATIONS: [2, 4]
  EDGE_HEAD:
    DILATIONS: [2, 4]
  FUSION:
    MIN_STUFF_AREA: 80
INPUT:
  CROP:
    SIZE: [128, 160]
DATALOADER:
  NUM_WORKERS: 0
UDA:
  SOURCE_ONLY_SHARE: 0.3
  TEACHER:
    MOMENTUM: 0.99
SOLVER:
  OPTIMIZER: AdamW  # SGD does not converge in so few steps.
  MAX_ITER: 700
  BASE_LR: 0.00005
  HEAD_LR_FACTOR: 20.0
  WEIGHT_DECAY: 0.01
  WARMUP_ITERS: 50
VIS_PERIOD: 100
OUTPUT_DIR: output/small_elda
