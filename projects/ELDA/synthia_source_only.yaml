# Table 2: the same network, trained on the source alone.
_BASE_: ../../projects/ELDA/synthia.yaml
RECIPE: projects/ELDA/synthia_source_only.yaml
UDA:
  OBJECTIVES: []
OUTPUT_DIR: output/elda_synthia_source_only
