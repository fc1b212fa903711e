"""The script that each rank runs in test_distributed.py. It writes one result file per rank."""

import json
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from detectron2.engine import SimpleTrainer, hooks
from detectron2.modeling import build_model
from detectron2.utils.comm import get_rank
from torch.nn.parallel import DistributedDataParallel

from tests.engine.sync_batch_norm import simulate_gpu_batch_norms
from tests.support import build_tiny_config
from udaplugins import UDAHook
from udaplugins.cli.exits import handle_cli_errors
from udaplugins.data import RunDatasets, build_train_loader, resolve_classes
from udaplugins.distributed import average_gradients
from udaplugins.engine import build_lr_scheduler, build_optimizer, evaluate, train
from udaplugins.engine.launch import join_process_group
from udaplugins.engine.trainer import Trainer
from udaplugins.uda import OBJECTIVE_REGISTRY, Objective


@OBJECTIVE_REGISTRY.register()
class SampleRecorder(Objective):
    """Records its rank's source samples. Rank 1 kills itself in step `kill_iteration`."""

    kill_iteration = None

    def __init__(self, cfg, student):
        super().__init__()
        self.samples = []

    def source_losses(self, step, features):
        if self.kill_iteration == step.iteration and get_rank() == 1:
            signal.raise_signal(signal.SIGKILL)
        (sample,) = step.source
        checksum = int(sample["image"].sum())
        self.samples.append({"checksum": checksum, "instance_count": len(sample["instances"])})
        return {}


@OBJECTIVE_REGISTRY.register()
class MeanColorRegression(Objective):
    """Has a parameter whose initial value and gradient both differ between the ranks."""

    def __init__(self, cfg, student):
        super().__init__()
        self.color = torch.nn.Parameter(torch.tensor(float(get_rank())))

    def source_losses(self, step, features):
        mean_color = step.source_images.float().mean() / 255
        return {"loss_color": (self.color - mean_color).square()}


def run_steps(settings, use_ddp=False):
    """Train with `Trainer`, or with `UDAHook` in `SimpleTrainer` and `DistributedDataParallel`."""
    cfg = build_tiny_config(settings)
    join_process_group(cfg)
    resolve_classes(cfg)
    torch.manual_seed(get_rank())  # The ranks must start from equal weights regardless.
    model, gradients = build_model(cfg), []
    if use_ddp:
        optimizer, adapter_holder = build_optimizer(cfg, model), UDAHook(cfg)
        trainer = SimpleTrainer(DistributedDataParallel(model), build_train_loader(cfg), optimizer)
        scheduler = hooks.LRScheduler(optimizer, build_lr_scheduler(cfg, optimizer))
        trainer.register_hooks([adapter_holder, scheduler])
    else:
        trainer = adapter_holder = Trainer(cfg, model, RunDatasets.from_config(cfg))

    def record_gradients(*_):
        parameters = adapter_holder.adapter.trained_modules.named_parameters()
        gradients.append({name: x.grad.clone() for name, x in parameters if x.requires_grad})

    trainer.optimizer.register_step_post_hook(record_gradients)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as spy:
        trainer.train(0, cfg.SOLVER.MAX_ITER)
    if use_ddp:
        state = trainer.state_dict()["hooks"]["UDAHook"]
        moments = state["objective_optimizer"]
    else:
        trainer_state = torch.load(Path(cfg.OUTPUT_DIR, "model_final.pth"))["trainer"]
        state, moments = trainer_state["hooks"]["UDAHook"], trainer_state["optimizer"]
    adapter = adapter_holder.adapter
    return {
        "gradient": gradients[0],
        "student": model.state_dict(),
        "teacher": adapter.teacher.state_dict(),
        "store": adapter.store and adapter.store.get_state(),
        "color": adapter.objectives["MeanColorRegression"].color.detach(),
        "saved_color": state["MeanColorRegression"]["color"],
        "saved_color_moments": moments["MeanColorRegression.color"],
        "samples": adapter.objectives["SampleRecorder"].samples,
        "synchronized_norms": [
            name for name, m in model.named_modules() if isinstance(m, torch.nn.SyncBatchNorm)
        ],
        "all_reduce_count": spy.call_count,
    }


def average_uneven_norm():
    """Return the state of a BatchNorm that rank 0 has called once, and rank 1 three times."""
    norm = torch.nn.BatchNorm1d(3)
    for _ in range(1 + 2 * get_rank()):
        norm(torch.rand(4, 3))
    average_gradients(norm)
    return norm.state_dict()


def main(plan_file):
    plan, results = json.loads(Path(plan_file).read_text()), {}
    for name, settings in plan["steps"].items():
        results[name] = run_steps(settings, use_ddp=name == "ddp")
    results["uneven_norm"] = average_uneven_norm()
    with simulate_gpu_batch_norms():
        for name, settings in plan["synchronized_steps"].items():
            results[f"synchronized {name}"] = run_steps(settings)
        train(build_tiny_config(plan["synchronized_run"]))
    # The backend name of a run on GPUs
    with mock.patch("torch.distributed.get_backend", return_value="cpu:gloo,cuda:nccl"):
        for settings in plan["evaluate"]:
            evaluate(build_tiny_config(settings))
    torch.save(results, f"{plan_file}.{get_rank()}")
    for kill_iteration, settings in plan["train"]:
        SampleRecorder.kill_iteration = kill_iteration
        train(build_tiny_config(settings), resume=True)


if __name__ == "__main__":
    with handle_cli_errors():
        main(sys.argv[1])
