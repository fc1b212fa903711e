# The EDAPS network and training rules (Saha et al., ICCV 2023), for any data.
_BASE_: ../../configs/base/common.yaml
RECIPE: configs/base/edaps.yaml
MODEL:
  BACKBONE:
    NAME: MixTransformer
    WEIGHTS: nvidia/mit-b5
  MIT:
    VARIANT: b5
  SEM_SEG_HEAD:
    NAME: ContextAwareHead
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  PROPOSAL_GENERATOR:
    NAME: IoUFloorRPN
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: PreciseROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NUM_CONV: 4
SOLVER:
  MAX_ITER: 40000
  BASE_LR: 0.00006
  WEIGHT_DECAY: 0.01
  WARMUP_ITERS: 1500
  WARMUP_FACTOR: 0.000001
