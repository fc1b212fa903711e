# Table 5: one decoder for classes, centers and offsets. Target crops are cut at 2048x1024.
_BASE_: ../../projects/EDAPS/m_dec_bu.yaml
RECIPE: projects/EDAPS/s_net.yaml
MODEL:
  INSTANCE_HEAD:
    SHARES: decoder
OUTPUT_DIR: output/edaps_s_net
