# EDAPS on a pretrained ResNet-18 with narrow heads: minutes on a laptop CPU.
# Give DATASETS.TRAIN, DATASETS.TARGET and DATASETS.TEST on the command line.
_BASE_: ../../configs/base/edaps.yaml
RECIPE: configs/small/edaps.yaml
MODEL:
  BACKBONE:
    NAME: TimmBackbone
    WEIGHTS: timm/resnet18.a1_in1k
  TIMM:
    NAME: resnet18
  SEM_SEG_HEAD:
    CONVS_DIM: 48
    DILATIONS: [2, 4, 8]
  INSTANCE_HEAD:
    INIT: detectron2
  FPN:
    OUT_CHANNELS: 48
  ANCHOR_GENERATOR:
    SIZES: [[12], [24], [56], [128]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 300
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 96
    NMS_THRESH_TEST: 0.3  # Each remaining duplicate becomes a thin false segment.
  ROI_BOX_HEAD:
    FC_DIM: 256
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 48
  FUSION:
    SCORE_THRESHOLD: 0.5  # A briefly trained detector seldom reaches the paper's 0.95.
    MIN_STUFF_AREA: 80
INPUT:
  CROP:
    SIZE: [128, 128]
DATALOADER:
  NUM_WORKERS: 0
  RARE_CLASS_SAMPLING:
    TEMPERATURE: 0.1  # At 0.01, a short run samples almost only the rarest classes.
    MIN_PIXELS: 100
UDA:
  SOURCE_ONLY_SHARE: 0.3
  TEACHER:
    MOMENTUM: 0.99
  SIGNS:
    PERIOD: 100
SOLVER:
  MAX_ITER: 700
  IMS_PER_BATCH: 5  # Many small crops stabilize the teacher's batch statistics.
  BASE_LR: 0.00015
  HEAD_LR_FACTOR: 25.0
  # Each unit sums thousands of inputs. At the full rate, one step can kill its ReLU.
  BOX_HEAD_LR_FACTOR: 0.1
  WARMUP_ITERS: 50
VIS_PERIOD: 100
OUTPUT_DIR: output/small_edaps
