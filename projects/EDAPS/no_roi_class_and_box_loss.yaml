# Table S1, model 4.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/no_roi_class_and_box_loss.yaml
MODEL:
  TOP_DOWN:
    LOSS_WEIGHTS:
      CLS: 0.0
      BOX_REG: 0.0
OUTPUT_DIR: output/edaps_no_roi_class_and_box_loss
