# Table 3: trained on Cityscapes' own labels, at 1024x512.
_BASE_: ../../projects/EDAPS/source_only.yaml
RECIPE: projects/EDAPS/oracle.yaml
DATASETS:
  ORACLE: True
INPUT:
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 1024
  COLOR_AUG_SSD: True
OUTPUT_DIR: output/edaps_oracle
