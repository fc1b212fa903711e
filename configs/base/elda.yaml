# The ELDA network and training rules (Liao et al., BMVC 2022), for any data: DeepLabV2 with the
# edge head, adapted by DACS. It is semantic only.
_BASE_: ../../configs/base/common.yaml
RECIPE: configs/base/elda.yaml
MODEL:
  BACKBONE:
    NAME: DilatedResNet
    # ImageNet weights. The paper starts from DeepLabV2's COCO weights: give that file's path here.
    WEIGHTS: timm/resnet101.tv_in1k
  SEM_SEG_HEAD:
    NAME: DeepLabV2Head
    DILATIONS: [6, 12]  # The official code builds 18 and 24 too, but never runs them.
    DROPOUT: 0.0
    ALIGN_CORNERS: True
    AVERAGE_OVER: labelled
  EDGE_HEAD:
    ENABLED: True
  INSTANCE_HEAD:
    NAME: ""
INPUT:
  RANDOM_FLIP: none
  CROP:
    SINGLE_CATEGORY_MAX_AREA: 1.0
DATALOADER:
  RARE_CLASS_SAMPLING:
    ENABLED: False
UDA:
  OBJECTIVES: [SelfTraining]
  SELF_TRAINING:
    JITTER_STRENGTH: 0.25
SOLVER:
  OPTIMIZER: SGD
  MOMENTUM: 0.9
  MAX_ITER: 250000
  BASE_LR: 0.00025
  ENCODER_LR_FACTOR: 3.0  # The official optimizer lists the encoder's weights three times.
  WEIGHT_DECAY: 0.0005
  POLY_LR_POWER: 0.9
  WARMUP_ITERS: 0
