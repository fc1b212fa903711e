# Table 5: one encoder, and a second context decoder for centers and offsets. As in the official
# code, target crops are cut from Cityscapes at 2048x1024, twice the top-down models' scale.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/m_dec_bu.yaml
MODEL:
  INSTANCE_HEAD:
    NAME: BottomUpInstanceHead
INPUT:
  MIN_SIZE_TARGET: [1024]
  MAX_SIZE_TARGET: 2048
OUTPUT_DIR: output/edaps_m_dec_bu
