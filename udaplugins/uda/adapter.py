"""The training step, with adaptation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import ImageList
from detectron2.utils.comm import get_world_size, is_main_process
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from udaplugins.checkpoint import ModelFile, check_same_architecture, check_same_classes
from udaplugins.config import (
    PLUGIN_HINT,
    check_group,
    get_first_target_iter,
    get_first_target_only_iter,
    get_source_names,
    has_training_labels,
    to_settings,
)
from udaplugins.data import Dataset, RunDatasets, build_target_loader
from udaplugins.distributed import get_shard
from udaplugins.modeling import Segmenter, add_losses, load_state_dict_strict
from udaplugins.structures import Batch, pad_to
from udaplugins.uda.label_store import PseudoLabelStore
from udaplugins.uda.objective import OBJECTIVE_REGISTRY, Objective, Step
from udaplugins.uda.pseudo_labels import PseudoLabeler
from udaplugins.uda.teacher import Teacher
from udaplugins.utils import InputError, check_choice, create_rng, resolve_seed
from udaplugins.viz import draw_training_panels

logger = logging.getLogger(__name__)

_STORE_KEY = "pseudo_label_store"

type Losses = dict[str, Tensor]


class DomainAdapter(nn.Module):
    """Owns the teacher and the objectives in `UDA.OBJECTIVES`, and computes a step's gradients."""

    def __init__(self, cfg: CfgNode, student: Segmenter) -> None:
        super().__init__()
        check_adaptation_config(cfg)
        self.student = student
        classes = {name: OBJECTIVE_REGISTRY.get(name) for name in cfg.UDA.OBJECTIVES}
        self.objectives: dict[str, Objective] = {
            name: objective_class(cfg, student).to(student.device)
            for name, objective_class in classes.items()
            if cfg.DATASETS.TARGET or not objective_class.needs_target
        }
        # All that is trained, and that processes keep equal
        self.trained_modules = nn.ModuleDict({"student": student, **self.objectives})
        self.teacher: Teacher | None = None
        if any(objective.needs_target for objective in self.objectives.values()):
            with_instances = any(x.needs_instances for x in self.objectives.values())
            node = cfg.UDA.TEACHER
            self.teacher = Teacher(
                student,
                node.MOMENTUM,
                with_instances,
                node.HEAD_STATISTICS,
                is_pretrained=bool(node.WEIGHTS) or not has_training_labels(cfg),
                score_threshold=node.SCORE_THRESHOLD,
                frozen_iters=node.FROZEN_ITERS if node.WEIGHTS else None,
            )
        elif not has_training_labels(cfg):
            raise InputError(
                "Without DATASETS.TRAIN, nothing would be trained. Add an objective that uses the "
                "target to UDA.OBJECTIVES, such as SelfTraining."
            )
        self.store: PseudoLabelStore | None = None
        if cfg.UDA.STORE.NUM_IMAGES and self.teacher is not None and self.teacher.has_instances:
            self.store = PseudoLabelStore(cfg, student)
        self._cfg = cfg
        self._seed = resolve_seed(cfg.SEED)
        is_panoptic = any(x.needs_panoptic_labels for x in self.objectives.values())
        self._labeler = PseudoLabeler.from_config(cfg, is_panoptic)
        self._unused_state: dict[str, Any] = {}
        self._target_only_iters = range(0)
        if any(objective.can_replace_source_pass for objective in self.objectives.values()):
            self._target_only_iters = range(get_first_target_only_iter(cfg), cfg.SOLVER.MAX_ITER)

    def backpropagate_step(
        self, iteration: int, source: Batch, target: Batch, scaler: torch.amp.GradScaler
    ) -> tuple[Losses, dict[str, Tensor]]:
        """Add this process's gradients of one step. Return its losses, and scalars to log."""
        self.update_teacher(iteration)
        count = self._cfg.SOLVER.ACCUMULATION_STEPS
        size = len(source or target) // count
        total_losses: Losses = {}
        scalars: dict[str, Tensor] = {}
        for index in range(count):
            position = self.get_position(iteration, index)
            torch.manual_seed(create_rng(self._seed, "step", position).integers(2**63))
            samples = slice(index * size, (index + 1) * size)
            step = self.create_step(iteration, position, source[samples], target[samples])
            source_losses = filter(None, [self.compute_source_losses(step)])
            for losses in chain(source_losses, self.iterate_own_losses(step)):
                scaler.scale(torch.stack(list(losses.values())).sum() / count).backward()
                detached_losses = {name: loss.detach() / count for name, loss in losses.items()}
                total_losses = add_losses(total_losses, detached_losses)
            scalars = add_losses(scalars, {name: x / count for name, x in step.scalars.items()})
        self.log_visualizations(step)
        return total_losses, scalars

    def update_teacher(self, iteration: int) -> None:
        if self.teacher is not None:
            # Without the source's labels, a moving teacher compounds its own errors.
            if iteration not in self._target_only_iters:
                self.teacher.update_weights(iteration)
            if self.store is not None:
                self.store.refresh_labels(iteration, self.teacher)

    def get_position(self, iteration: int, index: int) -> int:
        """Number this process's micro-batch `index` among those of all steps and processes.

        So two processes draw the same random numbers as one that accumulates two micro-batches.
        """
        count = self._cfg.SOLVER.ACCUMULATION_STEPS * get_world_size()
        return iteration * count + get_shard(count)[index]

    def create_step(self, iteration: int, position: int, source: Batch, target: Batch) -> Step:
        rng = create_rng(self._seed, "adaptation", position)
        for objective in self._get_active_objectives(target) if source else ():
            source = objective.restyled(source, target, rng)
        models = self.student, self.teacher, self._labeler
        is_target_only = iteration in self._target_only_iters
        return Step(*models, iteration, source, target, rng, self.store, is_target_only)

    def compute_source_losses(self, step: Step) -> Losses:
        """Run the supervised pass, if the step has one, without the target's extra padding."""
        if not step.source or (step.is_target_only and not self._cfg.DATASETS.TARGET_LABELED):
            return {}
        targets = step.source_targets
        size = self.student.get_padded_size(targets.image_sizes)
        images = ImageList(pad_to(step.source_images, size), targets.image_sizes)
        features = self.student.extract_features(images)
        losses = self.student.compute_losses(features, targets.remove_padding(size))
        for objective in self._get_active_objectives(step.target):
            losses = add_losses(losses, objective.source_losses(step, features.maps))
        return losses

    def iterate_own_losses(self, step: Step) -> Iterator[Losses]:
        """Run the objectives' passes. Backpropagating each at once keeps one graph in memory."""
        objectives = self._get_active_objectives(step.target)
        return filter(None, (objective.own_losses(step) for objective in objectives))

    def _get_active_objectives(self, target: Batch) -> list[Objective]:
        return [x for x in self.objectives.values() if target or not x.needs_target]

    def log_visualizations(self, step: Step) -> None:
        """Every `VIS_PERIOD` steps and in the last, draw the first sample of each pass."""
        step_count, period = step.iteration + 1, self._cfg.VIS_PERIOD
        is_due = period and (step_count % period == 0 or step_count == self._cfg.SOLVER.MAX_ITER)
        if is_due and is_main_process() and (step.source or step.visualizations):
            rows = {"source": (step.source_images, step.source_targets)} if step.source else {}
            panels = draw_training_panels({**rows, **step.visualizations}, self.student.classes)
            get_event_storage().put_image("panels", panels.transpose(2, 0, 1))

    def iterate_target_batches(
        self, start_iter: int, datasets: Sequence[Dataset] | None = None
    ) -> Iterator[Batch]:
        """Return each step's target batch, which is empty in source-only steps."""
        if self.teacher is None:
            names = *get_source_names(self._cfg), *self._cfg.DATASETS.TARGET_LABELED
            logger.info("Training without adaptation, on the labels of %s.", ", ".join(names))
            return repeat([])
        first_iter = max(start_iter, get_first_target_iter(self._cfg))
        datasets = datasets or RunDatasets.from_config(self._cfg, ["targets"]).targets
        if self.store is not None:
            self.store.set_datasets(datasets)
        batches = iter(build_target_loader(self._cfg, first_iter, datasets))
        return chain(repeat([], first_iter - start_iter), batches)

    def get_objective_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters that the student lacks, as `Objective.name`."""
        parameters = self.trained_modules.named_parameters()  # It lists a shared one only once.
        return {k: x for k, x in parameters if x.requires_grad and not k.startswith("student.")}

    def get_state(self) -> dict[str, Any]:
        """Return what a checkpoint holds under `UDAHook`."""
        state = {name: part.state_dict() for name, part in self._get_stateful_parts().items()}
        state |= {} if self.store is None else {_STORE_KEY: self.store.get_state()}
        return self._unused_state | state

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Load `get_state`'s result. An objective without an entry gets its initial weights."""
        self._unused_state = dict(state)  # Entries of disabled objectives stay in the checkpoint.
        if self.store is not None and _STORE_KEY in state:
            self.store.restore_state(self._unused_state.pop(_STORE_KEY))
        for name, part in self._get_stateful_parts().items():
            if name in state:
                origin, hint = f"The checkpoint's {name}", "Resume with the run's own config."
                load_state_dict_strict(part, self._unused_state.pop(name), origin, hint)
            elif isinstance(part, Objective):
                part.load_initial_weights()
            elif isinstance(part, Teacher) and self._cfg.UDA.TEACHER.WEIGHTS:
                self._load_teacher(part.model, ModelFile.read(self._cfg.UDA.TEACHER.WEIGHTS))

    def _load_teacher(self, model: Segmenter, stored: ModelFile) -> None:
        hint = "Train UDA.TEACHER.WEIGHTS with this run's config and source."
        check_same_classes(stored, model.classes)
        check_same_architecture(stored, to_settings(self._cfg), hint)
        weights = {key: stored.weights[key] for key in model.state_dict() if key in stored.weights}
        load_state_dict_strict(model, weights, str(stored.path), hint)

    def _get_stateful_parts(self) -> dict[str, nn.Module]:
        return {**self.objectives, **({} if self.teacher is None else {"teacher": self.teacher})}


def check_adaptation_config(cfg: CfgNode) -> None:
    if cfg.SOLVER.AMP.ENABLED:
        raise InputError("Set SOLVER.AMP.ENABLED False: MODEL.PRECISION sets the precision.")
    check_group(cfg, "UDA")
    for name in cfg.UDA.OBJECTIVES:
        check_choice("UDA.OBJECTIVES", name, dict(OBJECTIVE_REGISTRY), PLUGIN_HINT)
