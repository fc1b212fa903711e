# Table S1, model 1.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/no_rpn_loss.yaml
MODEL:
  TOP_DOWN:
    LOSS_WEIGHTS:
      RPN_CLS: 0.0
      RPN_LOC: 0.0
OUTPUT_DIR: output/edaps_no_rpn_loss
