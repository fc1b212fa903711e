# EDAPS from SYNTHIA to Cityscapes, as in the paper. datasets/README.md says where the data goes.
_BASE_: ../configs/base/edaps.yaml
RECIPE: configs/edaps.yaml
DATASETS:
  TRAIN: [synthia]
  TARGET: [cityscapes_train]
  TEST: [cityscapes_val]
INPUT:
  # SYNTHIA keeps its size. Cityscapes is halved for training, and tested at full size.
  MIN_SIZE_TARGET: [512]
  MAX_SIZE_TARGET: 1024
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
UDA:
  PSEUDO_LABELS:
    IGNORE_TOP: 15  # Rectification artifacts
    IGNORE_BOTTOM: 120  # The car's hood
  FEATURE_DISTANCE:
    CLASSES:
      [traffic light, traffic sign, person, rider, car, truck, bus, train, motorcycle, bicycle]
TEST:
  UNSCORED_CLASSES: [terrain, truck, train]  # SYNTHIA has none, which leaves 16 classes.
  WINDOW:
    CAPPED_CROPS: 9  # The paper keeps at most 100 detections on a frame, which has 8 crops.
OUTPUT_DIR: output/edaps
