# EDAPS with ELDA's edge head, which neither paper has. Its two branches start from the context
# head's fused feature, and pseudo-labels come from its final prediction.
_BASE_: ../configs/edaps.yaml
RECIPE: configs/edaps_edge.yaml
MODEL:
  EDGE_HEAD:
    ENABLED: True
OUTPUT_DIR: output/edaps_edge
