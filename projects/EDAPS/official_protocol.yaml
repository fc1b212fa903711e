# Scores as the official code does, flaws included, to compare with its published figures.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/official_protocol.yaml
MODEL:
  PRECISION: fp32
  FUSION:
    OVERLAP_ORDER: official
TEST:
  VOID_AS: road
OUTPUT_DIR: output/edaps_official_protocol
