# Table 7: self-training on the student's own predictions.
_BASE_: ../../projects/EDAPS/mean_teacher.yaml
RECIPE: projects/EDAPS/self_training.yaml
UDA:
  TEACHER:
    MOMENTUM: 0.0
OUTPUT_DIR: output/edaps_self_training
