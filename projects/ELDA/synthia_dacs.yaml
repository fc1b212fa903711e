# Table 2: DACS, which is ELDA without the edge head.
_BASE_: ../../projects/ELDA/synthia.yaml
RECIPE: projects/ELDA/synthia_dacs.yaml
MODEL:
  EDGE_HEAD:
    ENABLED: False
OUTPUT_DIR: output/elda_synthia_dacs
