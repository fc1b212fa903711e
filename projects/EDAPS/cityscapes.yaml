# Table 1: SYNTHIA to Cityscapes. Also M-Dec-TD in table 5, and the last row of tables 7 and S1.
# Target crops are cut from Cityscapes at 1024x512.
_BASE_: ../../configs/edaps.yaml
RECIPE: projects/EDAPS/cityscapes.yaml
TEST:
  INSTANCE_EVALUATOR: CityscapesAPEvaluator
OUTPUT_DIR: output/edaps_cityscapes
