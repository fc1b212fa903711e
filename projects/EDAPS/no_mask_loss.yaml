# Table S1, model 7.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/no_mask_loss.yaml
MODEL:
  TOP_DOWN:
    LOSS_WEIGHTS:
      MASK: 0.0
OUTPUT_DIR: output/edaps_no_mask_loss
