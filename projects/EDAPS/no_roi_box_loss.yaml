# Table S1, model 6.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/no_roi_box_loss.yaml
MODEL:
  TOP_DOWN:
    LOSS_WEIGHTS:
      BOX_REG: 0.0
OUTPUT_DIR: output/edaps_no_roi_box_loss
