# Tables 3 and 7: no adaptation of any kind.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/source_only.yaml
DATALOADER:
  RARE_CLASS_SAMPLING:
    ENABLED: False
UDA:
  OBJECTIVES: []
OUTPUT_DIR: output/edaps_source_only
