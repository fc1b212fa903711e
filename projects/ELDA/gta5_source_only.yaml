# Table 1: the same network, trained on the source alone.
_BASE_: ../../projects/ELDA/gta5.yaml
RECIPE: projects/ELDA/gta5_source_only.yaml
UDA:
  OBJECTIVES: []
OUTPUT_DIR: output/elda_gta5_source_only
