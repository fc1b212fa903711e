# Table S1, model 3.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/no_rpn_class_loss.yaml
MODEL:
  TOP_DOWN:
    LOSS_WEIGHTS:
      RPN_CLS: 0.0
OUTPUT_DIR: output/edaps_no_rpn_class_loss
