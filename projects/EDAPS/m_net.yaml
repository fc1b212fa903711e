# Table 5: an encoder for each task. Target crops are cut at 1024x512, and the detector's encoder
# is not trained on them.
_BASE_: ../../projects/EDAPS/cityscapes.yaml
RECIPE: projects/EDAPS/m_net.yaml
MODEL:
  INSTANCE_HEAD:
    SHARES: nothing
OUTPUT_DIR: output/edaps_m_net
