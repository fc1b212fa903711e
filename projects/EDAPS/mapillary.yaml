# Table 2: SYNTHIA to Mapillary Vistas, which its reader fits into 1024x768.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/mapillary.yaml
DATASETS:
  TARGET: [mapillary_train]
  TEST: [mapillary_val]
INPUT:
  MIN_SIZE_TARGET: [0]
  MIN_SIZE_TEST: 0
UDA:
  PSEUDO_LABELS:
    IGNORE_TOP: 0
    IGNORE_BOTTOM: 0
OUTPUT_DIR: output/edaps_mapillary
