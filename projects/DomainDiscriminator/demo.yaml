# The demo, with an adversarial objective beside self-training. The values are untuned.
_BASE_: ../../configs/demo.yaml
PLUGINS: [domain_discriminator.py]  # Relative to this file
UDA:
  OBJECTIVES: [SelfTraining, DomainDiscriminator]
  DOMAIN_DISCRIMINATOR:
    WIDTH: 16
OUTPUT_DIR: output/domain_discriminator
