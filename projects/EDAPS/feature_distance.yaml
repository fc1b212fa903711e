# Table 7: self-training, the mean teacher and feature distance, without rare class sampling.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/feature_distance.yaml
DATALOADER:
  RARE_CLASS_SAMPLING:
    ENABLED: False
OUTPUT_DIR: output/edaps_feature_distance
