# Tables 1 and 3: ELDA from GTA5 to Cityscapes.
_BASE_: ../../configs/elda.yaml
RECIPE: projects/ELDA/gta5.yaml
OUTPUT_DIR: output/elda_gta5
