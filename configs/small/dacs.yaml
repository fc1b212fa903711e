# The small ELDA without its edge head, which leaves DACS.
_BASE_: ../../configs/small/elda.yaml
RECIPE: configs/small/dacs.yaml
MODEL:
  EDGE_HEAD:
    ENABLED: False
OUTPUT_DIR: output/small_dacs
