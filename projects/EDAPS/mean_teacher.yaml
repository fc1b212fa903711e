# Table 7: self-training with the mean teacher.
_BASE_: ../../projects/EDAPS/feature_distance.yaml
RECIPE: projects/EDAPS/mean_teacher.yaml
UDA:
  OBJECTIVES: [SelfTraining]
OUTPUT_DIR: output/edaps_mean_teacher
