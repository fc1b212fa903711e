"""Detectron2's `DefaultTrainer` with `UDAHook` and rare class sampling, as a template to copy.

python tools/train_with_default_trainer.py --config-file demo.yaml OUTPUT_DIR output/custom
"""

from detectron2.engine import DefaultTrainer, HookBase, default_argument_parser, default_setup

from udaplugins import UDAHook
from udaplugins.data import build_train_loader, resolve_classes
from udaplugins.engine import build_lr_scheduler, build_optimizer, fit_to_data, load_config
from udaplugins.modeling import load_pretrained_backbone


class Trainer(DefaultTrainer):
    build_train_loader = staticmethod(build_train_loader)  # With rare class sampling
    build_optimizer = staticmethod(build_optimizer)
    build_lr_scheduler = staticmethod(build_lr_scheduler)

    def build_hooks(self) -> list[HookBase]:
        return [UDAHook(self.cfg), *super().build_hooks()]


if __name__ == "__main__":
    args = default_argument_parser().parse_args()
    # `DefaultTrainer` has no evaluator.
    cfg = load_config(args.config_file, ["DATASETS.TEST", [], *args.opts])
    resolve_classes(cfg)
    fit_to_data(cfg)
    default_setup(cfg, None)
    trainer = Trainer(cfg)
    for encoder in trainer.model.encoders.values():
        load_pretrained_backbone(encoder, cfg.MODEL.BACKBONE.WEIGHTS)
    trainer.resume_or_load(resume=args.resume)
    trainer.train()
