"""Running a `DomainAdapter` inside a trainer that does not know about it."""

from contextlib import ExitStack
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from udaplugins.distributed import average_gradients, broadcast_state
from udaplugins.modeling import add_losses, disable_tf32
from udaplugins.structures import Batch
from udaplugins.uda.adapter import DomainAdapter, Losses, check_adaptation_config
from udaplugins.uda.objective import Step
from udaplugins.utils import InputError

_OPTIMIZER_KEY = "objective_optimizer"


class UDAHook(HookBase):
    """Adds the objectives in `UDA.OBJECTIVES` to a Detectron2 trainer, such as `DefaultTrainer`.

    It intercepts two calls of each step. The model's first call returns the adapter's source
    losses. The optimizer's `step` first backpropagates the objectives' own passes and, in place of
    `DistributedDataParallel`, averages all gradients.

    Args:
        cfg: the trainer's config.
    """

    adapter: DomainAdapter  # Built in `before_train`

    def __init__(self, cfg: CfgNode) -> None:
        check_adaptation_config(cfg)
        if cfg.SOLVER.ACCUMULATION_STEPS > 1:
            raise InputError("SOLVER.ACCUMULATION_STEPS above 1 needs udaplugins.engine.train.")
        self._cfg = cfg
        self._cleanup = ExitStack()
        self._loaded_state: dict[str, Any] | None = {}  # None once the adapter has it
        self._target: Batch | None = None  # From `before_step` until the source pass
        self._step: Step | None = None  # From the source pass until the optimizer's step
        self._source_losses: Losses = {}
        self._parameter_group: dict[str, Any] | None = None  # While the optimizer has it

    def before_train(self) -> None:
        student, optimizer = self.trainer.model, self.trainer.optimizer
        if isinstance(student, DistributedDataParallel):
            self._cleanup.enter_context(student.no_sync())
            student = student.module
        if student.compute_dtype == torch.float16:
            raise InputError("MODEL.PRECISION fp16 needs udaplugins' trainer. Use auto or bf16.")
        state, self._loaded_state = self.state_dict(), None
        self.adapter = DomainAdapter(self._cfg, student)
        self.adapter.restore_state(state)
        broadcast_state(nn.ModuleDict(self.adapter.objectives))
        self._parameters = self.adapter.get_objective_parameters()
        self._optimizer_state = {
            name: {key: tensor.to(student.device, copy=True) for key, tensor in tensors.items()}
            for name, tensors in state.get(_OPTIMIZER_KEY, {}).items()
        }
        self._target_batches = self.adapter.iterate_target_batches(self.trainer.start_iter)
        # Attached last, so that the teacher and other copies of the student do not inherit it.
        vars(student)["forward"] = self._run_model
        self._cleanup.callback(vars(student).pop, "forward")
        self._cleanup.enter_context(optimizer.register_step_pre_hook(self._finish_gradients))
        self._cleanup.enter_context(optimizer.register_step_post_hook(self._remove_parameter_group))
        self._cleanup.enter_context(disable_tf32())  # For the trainer's backward pass

    def before_step(self) -> None:
        self._target = next(self._target_batches)

    def after_train(self) -> None:
        self._cleanup.close()
        self._target_batches = iter(())  # Stops the loader's workers.

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state is not None:
            return self._loaded_state
        optimizer_state = {_OPTIMIZER_KEY: self._optimizer_state} if self._optimizer_state else {}
        return self.adapter.get_state() | optimizer_state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keep `state` for `before_train`, which builds the modules that it belongs to."""
        self._loaded_state = dict(state)

    def _run_model(self, batch: Batch) -> Any:
        adapter, iteration = self.adapter, self.trainer.iter
        if self._target is None or not adapter.student.training:  # Not the step's source pass
            return type(adapter.student).forward(adapter.student, batch)
        target, self._target = self._target, None
        if target and len(target) != len(batch):
            raise InputError(
                f"The model got {len(batch)} source images, but SOLVER.IMS_PER_BATCH gives each "
                f"process {len(target)}. Build the source loader from the same config."
            )
        adapter.update_teacher(iteration)
        position = adapter.get_position(iteration, 0)
        self._step = adapter.create_step(iteration, position, batch, target)
        losses = adapter.compute_source_losses(self._step)
        self._source_losses = {name: loss.detach() for name, loss in losses.items()}
        # A target-only step has no source losses, but the trainer backpropagates the result.
        return losses or {"loss_source": torch.zeros((), requires_grad=True)}

    def _finish_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        step, self._step = self._step, None
        if step is None:  # An optimizer with gradient clipping runs its hooks twice.
            return
        total_losses: Losses = {}
        with torch.enable_grad():
            for losses in self.adapter.iterate_own_losses(step):
                torch.stack(list(losses.values())).sum().backward()
                total_losses = add_losses(total_losses, {k: x.detach() for k, x in losses.items()})
        if not all(loss.isfinite() for loss in total_losses.values()):
            raise FloatingPointError(
                f"A loss is not finite at step {step.iteration}: {total_losses}"
            )
        same_names = {k: x for k, x in self._source_losses.items() if k in total_losses}
        self.trainer.storage.put_scalars(**add_losses(total_losses, same_names), **step.scalars)
        self.adapter.log_visualizations(step)
        if isinstance(self.trainer.model, DistributedDataParallel):
            average_gradients(self.adapter.trained_modules)
        if self._parameters:
            self._add_parameter_group(optimizer)

    def _add_parameter_group(self, optimizer: Optimizer) -> None:
        """Add the objectives' parameters for one `step` only, at the highest current rate.

        A permanent group would not match the trainer's scheduler, or its optimizer on resuming.
        """
        template = max(optimizer.param_groups, key=lambda group: group["lr"])
        used = {name: x for name, x in self._parameters.items() if x.grad is not None}
        self._parameter_group = template | {"params": list(used.values()), "weight_decay": 0.0}
        optimizer.param_groups.append(self._parameter_group)
        for name, parameter in used.items():
            optimizer.state[parameter] = self._optimizer_state.setdefault(name, {})

    def _remove_parameter_group(self, optimizer: Optimizer, *_: Any) -> None:
        if self._parameter_group is not None:
            for parameter in optimizer.param_groups.pop()["params"]:
                del optimizer.state[parameter]
                parameter.grad = None
            self._parameter_group = None
