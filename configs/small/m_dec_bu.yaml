# The small EDAPS with the bottom-up instance head in place of Mask R-CNN.
_BASE_: ../../configs/small/edaps.yaml
RECIPE: configs/small/m_dec_bu.yaml
MODEL:
  INSTANCE_HEAD:
    NAME: BottomUpInstanceHead
  BOTTOM_UP:
    SIGMA: 4.0
OUTPUT_DIR: output/small_m_dec_bu
