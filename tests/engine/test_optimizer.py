import pytest
import torch
from detectron2.modeling import build_model

from tests.support import TINY_RESNET_OVERRIDES, TOY_CLASSES, build_tiny_config
from udaplugins.engine import build_lr_scheduler, build_optimizer


def test_optimizer_and_scheduler_load_state_without_box_head_group():
    settings = TINY_RESNET_OVERRIDES | {"SOLVER.MAX_ITER": 4}
    old_cfg, cfg = (
        build_tiny_config(settings | {"SOLVER.BOX_HEAD_LR_FACTOR": factor}, TOY_CLASSES)
        for factor in (1, 0.1)
    )
    model = build_model(cfg)
    old_optimizer = build_optimizer(old_cfg, model)
    old_scheduler = build_lr_scheduler(old_cfg, old_optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    old_optimizer.step()
    old_scheduler.step()

    optimizer = build_optimizer(cfg, model)
    scheduler = build_lr_scheduler(cfg, optimizer)
    initial_rates = [group["lr"] for group in optimizer.param_groups]
    assert len(initial_rates) == len(old_optimizer.param_groups) + 1
    optimizer.load_state_dict(old_optimizer.state_dict())
    scheduler.load_state_dict(old_scheduler.state_dict())
    for parameter in model.parameters():
        torch.testing.assert_close(optimizer.state[parameter], old_optimizer.state[parameter])
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates == pytest.approx([0.75 * rate for rate in initial_rates])
