"""The training loop: batches, the optimizer, stop signals and checkpoints."""

import logging
import signal
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from udaplugins.checkpoint import write_model_file
from udaplugins.config import has_training_labels
from udaplugins.data import RunDatasets, build_train_loader
from udaplugins.distributed import (
    average_gradients,
    broadcast_state,
    convert_batch_norms,
    gather_objects,
    run_on_main_process,
)
from udaplugins.engine.data_digests import DataDigests
from udaplugins.engine.optimizer import build_lr_scheduler, build_optimizer
from udaplugins.engine.output_directory import FINAL_NAME, get_checkpoint_name, mark_last_checkpoint
from udaplugins.engine.step_metrics import (
    StepRecord,
    check_records,
    create_divergence_error,
    log_records,
)
from udaplugins.modeling import Segmenter, disable_tf32, enable_cuda_graphs
from udaplugins.structures import Batch
from udaplugins.uda import DomainAdapter
from udaplugins.utils import (
    InputError,
    SignalExit,
    StopRequest,
    handle_stop_signals,
    is_out_of_memory_error,
)

logger = logging.getLogger(__name__)

_ADAPTER_KEY = "UDAHook"  # Under "hooks", where a Detectron2 trainer stores the same state


class Trainer(TrainerBase):
    """Trains in one or more processes. `DomainAdapter` computes each step's gradients.

    A step's data, learning rate and random numbers follow from the seed and the iteration, so a
    checkpoint need not hold them.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: Segmenter,
        datasets: RunDatasets,
        state: dict[str, Any] | None = None,
        digests: DataDigests | None = None,
    ) -> None:
        """`state` is a checkpoint's `trainer` entry, to resume from. Checkpoints get `digests`."""
        super().__init__()
        self.cfg, self.model, self._digests = cfg, model.train(), digests or {}
        convert_batch_norms(model, model.get_per_instance_modules())
        broadcast_state(model)
        if cfg.MODEL.CUDA_GRAPHS and not cfg.MODEL.ACTIVATION_CHECKPOINTING:
            enable_cuda_graphs(model)
        self.adapter = DomainAdapter(cfg, model)
        self.adapter.restore_state((state or {}).get("hooks", {}).get(_ADAPTER_KEY, {}))
        broadcast_state(nn.ModuleDict(self.adapter.objectives))
        objective_parameters = self.adapter.get_objective_parameters()
        self._parameters = {k: x for k, x in model.named_parameters() if x.requires_grad}
        self._parameters |= objective_parameters
        for parameter in self._parameters.values():
            # Allocated once: new gradients in each step fragment a CPU's heap by half a gigabyte.
            parameter.grad = torch.zeros_like(parameter)
        start_iter = state["iteration"] + 1 if state else 0
        self.optimizer = build_optimizer(cfg, model, objective_parameters.values())
        self.scheduler = build_lr_scheduler(cfg, self.optimizer, start_iter)
        is_fp16 = model.compute_dtype == torch.float16
        self.grad_scaler = torch.amp.GradScaler(model.device.type, enabled=is_fp16)
        if state:
            self._restore_optimizer(state)
        source_batches: Iterable[Batch] = repeat([])
        if has_training_labels(cfg):
            source_batches = build_train_loader(cfg, start_iter, datasets)
        target_batches = self.adapter.iterate_target_batches(start_iter, datasets.targets)
        self._batches = zip(source_batches, target_batches, strict=False)
        self._records: list[StepRecord[Tensor]] = []  # Of the steps that are not logged yet
        self._saved_step_count = start_iter
        self._stop_request = StopRequest()  # Received by this rank
        self._stop_signal: signal.Signals | None = None  # Received by any rank, as of the last step

    def train(self, start_iter: int, max_iter: int) -> None:
        logger.info("Training from step %d to %d", start_iter, max_iter)
        with handle_stop_signals(self._stop_request.record_signal), disable_tf32():
            super().train(start_iter, max_iter)
        if self._stop_request.signal:  # It arrived while the last step was being saved.
            raise SignalExit(self._stop_request.signal)

    def run_step(self) -> None:
        try:
            with self._save_on_error(self.iter):
                source, target = self.load_batches()
                file_names = [sample["file_name"] for sample in source + target]
                self.optimizer.zero_grad(set_to_none=False)
                losses, scalars = self.adapter.backpropagate_step(
                    self.iter, source, target, self.grad_scaler
                )
        except FloatingPointError as error:  # The RPN raises it before any loss is computed.
            check_records(self._records)
            raise create_divergence_error(self.iter, "the proposals", file_names) from error
        average_gradients(self.adapter.trained_modules)
        self._stop_signal = next(filter(None, gather_objects(self._stop_request.signal)), None)
        gradients = (x.grad for x in self._parameters.values() if x.grad is not None)
        norm = None if self.grad_scaler.is_enabled() else get_total_norm(gradients)
        self._records.append(StepRecord(self.iter, file_names, losses, scalars, norm))
        if self._is_flush_due:
            log_records(self._records, self.storage)
            self._records.clear()
        self.grad_scaler.unscale_(self.optimizer)  # Before any clipping inside the step
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.storage.put_scalar("lr", self.scheduler.get_last_lr()[0], smoothing_hint=False)
        self.scheduler.step()

    def load_batches(self) -> tuple[Batch, Batch]:
        """Return the source and target batches."""
        start_time = time.perf_counter()
        batches = next(self._batches)
        self.storage.put_scalar("data_time", time.perf_counter() - start_time)
        return batches

    @contextmanager
    def _save_on_error(self, step_count: int) -> Iterator[None]:
        """On an unreadable file or a failed allocation, any rank saves the completed steps."""
        try:
            yield
        except Exception as error:
            is_input_error = isinstance(error, InputError)
            can_save = is_input_error or is_out_of_memory_error(error)
            if not can_save or step_count == self._saved_step_count:
                raise
            traceback.clear_frames(error.__traceback__)  # Frees the failed step's activations.
            check_records(self._records)
            self.save_checkpoint(step_count)
            hint = f"The run is saved after {step_count} steps: add --resume to continue."
            if is_input_error:
                raise InputError(f"{error} {hint}") from error
            logger.info(hint)
            raise

    @property
    def _is_flush_due(self) -> bool:
        """Whether to read the losses in this step. On a CPU, that needs no synchronization."""
        is_logged = self.iter == self.start_iter or self._is_period_end(self.cfg.SOLVER.LOG_PERIOD)
        return self.model.device.type == "cpu" or is_logged or self._is_checkpoint_due

    @property
    def _is_checkpoint_due(self) -> bool:
        is_periodic = self._is_period_end(self.cfg.SOLVER.CHECKPOINT_PERIOD)
        return is_periodic or self._is_last_step or self.is_evaluation_due

    @property
    def is_evaluation_due(self) -> bool:
        return self._is_period_end(self.cfg.TEST.EVAL_PERIOD) and not self._is_last_step

    @property
    def _is_last_step(self) -> bool:
        return self.iter + 1 == self.max_iter or self._stop_signal is not None

    def _is_period_end(self, period: int) -> bool:
        return period > 0 and (self.iter + 1) % period == 0

    def after_step(self) -> None:
        # Saved before the hooks run, so that a failing evaluation cannot lose the weights.
        step_count = self.iter + 1
        if self._is_checkpoint_due:
            run_on_main_process(lambda: self.save_checkpoint(step_count))
            self._saved_step_count = step_count
        with self._save_on_error(step_count):
            super().after_step()
        if self._stop_signal:
            message = "Stopped by %s, and saved after %d steps. Add --resume to continue."
            logger.info(message, self._stop_signal.name, step_count)
            raise SignalExit(self._stop_signal)

    def save_checkpoint(self, step_count: int) -> None:
        moments = self.optimizer.state
        state = {
            "iteration": step_count - 1,
            "hooks": {_ADAPTER_KEY: self.adapter.get_state()},
            "optimizer": {name: moments[x] for name, x in self._parameters.items() if x in moments},
            "grad_scaler": self.grad_scaler.state_dict(),
            "data": self._digests,
        }
        name = FINAL_NAME if step_count == self.max_iter else get_checkpoint_name(step_count)
        write_model_file(path := Path(self.cfg.OUTPUT_DIR, name), self.cfg, self.model, state)
        mark_last_checkpoint(path)

    def _restore_optimizer(self, state: dict[str, Any]) -> None:
        """Restore the moments and the loss scale. Learning rates and decays come from `cfg`."""
        names = {parameter: name for name, parameter in self._parameters.items()}
        parameters = (x for group in self.optimizer.param_groups for x in group["params"])
        # Cloned, or the moments would stay mapped to the checkpoint's file.
        moments = {
            index: {key: tensor.clone() for key, tensor in state["optimizer"][names[x]].items()}
            for index, x in enumerate(parameters)
            if names[x] in state["optimizer"]
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        if state["grad_scaler"]:
            self.grad_scaler.load_state_dict(state["grad_scaler"])
