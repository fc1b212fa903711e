# Table 2: ELDA from SYNTHIA to Cityscapes. The official code's initial head differs from GTA5's.
_BASE_: ../../projects/ELDA/gta5.yaml
RECIPE: projects/ELDA/synthia.yaml
DATASETS:
  TRAIN: [synthia]
MODEL:
  EDGE_HEAD:
    INITIAL_PREDICTION: branch
UDA:
  PSEUDO_LABELS:
    INITIAL_PREDICTION_ITERS: 0
TEST:
  UNSCORED_CLASSES: [terrain, truck, train]
  MIOU_WITHOUT: [[wall, fence, pole]]
OUTPUT_DIR: output/elda_synthia
