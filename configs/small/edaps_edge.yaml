# The small EDAPS with ELDA's edge head.
_BASE_: ../../configs/small/edaps.yaml
RECIPE: configs/small/edaps_edge.yaml
MODEL:
  EDGE_HEAD:
    ENABLED: True
    DILATIONS: [2, 4]
OUTPUT_DIR: output/small_edaps_edge
