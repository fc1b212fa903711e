# ELDA from GTA5 to Cityscapes, as in the paper, but from ImageNet weights: see base/elda.yaml.
_BASE_: ../configs/base/elda.yaml
RECIPE: configs/elda.yaml
DATASETS:
  TRAIN: [gta5]
  TARGET: [cityscapes_train]
  TEST: [cityscapes_val]
MODEL:
  EDGE_HEAD:
    INITIAL_PREDICTION: head
INPUT:
  STRETCH_TRAIN_TO: [720, 1280]
  # Cityscapes is halved, for testing too. It is scored at full size.
  MIN_SIZE_TARGET: [512]
  MAX_SIZE_TARGET: 1024
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 1024
UDA:
  PSEUDO_LABELS:
    INITIAL_PREDICTION_ITERS: 25000
TEST:
  MIOU_WITHOUT: [[terrain, truck, train], [terrain, truck, train, wall, fence, pole]]
OUTPUT_DIR: output/elda
