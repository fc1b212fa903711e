# Tables 1 and 3: DACS, which is ELDA without the edge head.
_BASE_: ../../projects/ELDA/gta5.yaml
RECIPE: projects/ELDA/gta5_dacs.yaml
MODEL:
  EDGE_HEAD:
    ENABLED: False
OUTPUT_DIR: output/elda_gta5_dacs
