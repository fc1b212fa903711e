# Table 3: the two task branches, without the correlation module.
_BASE_: ../../projects/ELDA/gta5.yaml
RECIPE: projects/ELDA/gta5_no_correlation.yaml
MODEL:
  EDGE_HEAD:
    CORRELATION: False
OUTPUT_DIR: output/elda_gta5_no_correlation
