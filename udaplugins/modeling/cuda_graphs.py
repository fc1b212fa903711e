"""Running an encoder as CUDA graphs.

At a batch size of 2, a GPU finishes a kernel sooner than Python launches the next. A graph
launches all of a pass's kernels in one call.
"""

import gc
import logging
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.func import functional_call

from udaplugins.modeling.kernels.cpu_layers import PixelLinear
from udaplugins.modeling.meta_arch.segmenter import Segmenter

logger = logging.getLogger(__name__)

_EAGER_CALL_COUNT = 2  # Calls with one input shape before it is captured
# By whether gradients are needed. A graph keeps its memory, and activations take gigabytes.
_MAX_GRAPH_COUNTS = {True: 1, False: 3}
_MAX_RELATIVE_ERROR = 0.05
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv2d, PixelLinear)

type _NamedTensors = dict[str, Tensor]


def enable_cuda_graphs(model: Segmenter) -> None:
    """Replay the encoders' passes on repeated input shapes. Deep copies of them do the same.

    Their gradients then bypass autograd's hooks, on which `DistributedDataParallel` relies.
    """
    for encoder in model.encoders.values() if model.device.type == "cuda" else ():
        if vars(type(encoder)).get("supports_cuda_graphs"):
            encoder.__dict__["forward"] = GraphedForward(encoder)  # Keeps the state-dict keys


class GraphedForward:
    """Chooses between a graph and eager mode for each call, and captures graphs on demand."""

    def __init__(self, encoder: nn.Module) -> None:
        self._encoder = encoder
        self._call_counts: Counter[tuple[Any, ...]] = Counter()
        self._lock = threading.Lock()
        self.graphs: dict[tuple[Any, ...], _EncoderGraph] = {}
        self.is_enabled = True

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._encoder,)

    def __call__(self, images: Tensor) -> _NamedTensors:
        if images.is_cuda and self.is_enabled and not images.requires_grad:
            with self._lock:
                graph = self._get_graph(images)
                if graph is not None and not graph.awaits_backward:
                    return graph(images)
        return type(self._encoder).forward(self._encoder, images)

    def _get_graph(self, images: Tensor) -> _EncoderGraph | None:
        encoder = self._encoder
        needs_gradient = torch.is_grad_enabled()
        key = (
            needs_gradient,
            images.shape,
            images.dtype,
            encoder.training,
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.cuda.current_stream(images.device),
            next(encoder.parameters()).data_ptr(),
        )
        if key in self.graphs:
            return self.graphs[key]
        if (
            sum(other[0] == needs_gradient for other in self.graphs)
            >= (_MAX_GRAPH_COUNTS[needs_gradient])
        ):
            return None
        self._call_counts[key] += 1
        if self._call_counts[key] <= _EAGER_CALL_COUNT:
            return None
        if any(isinstance(m, nn.SyncBatchNorm) and m.training for m in encoder.modules()):
            self.is_enabled = False  # Processes may capture in different steps, and would hang.
            return None
        try:
            with torch.cuda.device_of(images):
                gc.collect()  # Freeing an earlier model's graphs would invalidate the capture.
                _check_free_memory()
                self.graphs[key] = _EncoderGraph(encoder, images)
        except Exception as error:  # Eager mode works whatever the cause.
            self.is_enabled = False
            self.graphs.clear()
            reason = str(error).strip().partition("\n")[0]
            logger.warning("The encoder runs without CUDA graphs, which is slower: %s", reason)
        return self.graphs.get(key)


def _check_free_memory() -> None:
    """Graphs reserve memory that eager mode would reuse, and must not make a later step fail."""
    free_bytes, _ = torch.cuda.mem_get_info()
    if 2 * torch.cuda.max_memory_allocated() > free_bytes + torch.cuda.memory_reserved():
        raise RuntimeError("the model needs more than half of the available GPU memory.")


class _DirectForward(nn.Module):
    """Calls the class's own `forward`, so that neither hooks nor `GraphedForward` run again."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, images: Tensor) -> _NamedTensors:
        return type(self.encoder).forward(self.encoder, images)


class _EncoderGraph:
    """The forward graph of one input shape, and its backward graph if gradients are enabled.

    Construction raises a `RuntimeError` if capture fails or the graphs differ from eager mode.
    """

    def __init__(self, encoder: nn.Module, images: Tensor) -> None:
        self._module = _DirectForward(encoder)
        self._parameters = dict(self._module.named_parameters())
        self._trained = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter.requires_grad and torch.is_grad_enabled()
        }
        self._images = images.clone()
        self._pending_node: Callable[[], object] | None = None
        is_autocast = torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda")
        # Autocast's cache would hold weights that the graph cannot refresh.
        with torch.autocast("cuda", dtype, enabled=is_autocast, cache_enabled=False):
            with _restore_state(encoder):
                expected = self._run_eagerly()
            with _restore_state(encoder):
                self._capture_graphs(dtype if is_autocast else None)
            with _restore_state(encoder):
                self._check_replay(*expected)

    @property
    def awaits_backward(self) -> bool:
        """Whether an earlier call's backward pass still needs the activations in the graph."""
        return self._pending_node is not None and self._pending_node() is not None

    def __call__(self, images: Tensor) -> _NamedTensors:
        self._images.copy_(images)
        if self._trained:
            outputs = _Replay.apply(self, next(iter(self._trained.values())))
        else:
            outputs = self.replay_forward()
        return dict(zip(self._outputs, outputs, strict=True))

    def replay_forward(self, node: object = None) -> tuple[Tensor, ...]:
        self._forward_graph.replay()
        self._pending_node = None if node is None else weakref.ref(node)
        return tuple(output.detach().clone() for output in self._outputs.values())

    def replay_backward(self, node: object, output_gradients: Sequence[Tensor]) -> None:
        """Add to each parameter's `grad`, in one launch, where autograd would take one each."""
        if self._pending_node is None or self._pending_node() is not node:
            raise RuntimeError("A second backward pass needs MODEL.CUDA_GRAPHS False.")
        self._pending_node = None
        torch._foreach_copy_(self._output_gradients, list(output_gradients))
        self._backward_graph.replay()
        accumulated = []
        for name in self._gradients:
            parameter = self._trained[name]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            accumulated.append(parameter.grad)
        torch._foreach_add_(accumulated, list(self._gradients.values()))

    def _create_leaves(self, dtype: torch.dtype | None) -> _NamedTensors:
        """Alias each parameter, or copy it to `dtype` if autocast would cast it.

        The parameters' own autograd nodes belong to the default stream, which breaks a capture.
        """
        leaves = {}
        for name, parameter in self._parameters.items():
            layer = self._module.get_submodule(name.rpartition(".")[0])
            is_cast = dtype is not None and type(layer) in _AUTOCAST_LAYERS
            leaf = parameter.detach().to(dtype if is_cast else parameter.dtype)
            leaves[name] = leaf.requires_grad_(name in self._trained)
        return leaves

    def _compute_gradients(self, outputs: _NamedTensors, leaves: _NamedTensors) -> _NamedTensors:
        """Return the gradient of each trained leaf that the outputs depend on."""
        pairs = zip(outputs.values(), self._output_gradients, strict=True)
        tensors, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        with torch.autocast("cuda", enabled=False):
            inputs = [leaves[name] for name in self._trained]
            gradients = torch.autograd.grad(tensors, inputs, weights, allow_unused=True)
        return {k: x for k, x in zip(self._trained, gradients, strict=True) if x is not None}

    def _run_eagerly(self) -> tuple[list[Tensor], _NamedTensors]:
        leaves = self._create_leaves(None)
        outputs = functional_call(self._module, leaves, self._images)
        gradients = {}
        if self._trained:
            self._output_gradients = [
                torch.randn_like(x) / x.numel() ** 0.5 for x in outputs.values()
            ]
            gradients = self._compute_gradients(outputs, leaves)
        return [output.detach() for output in outputs.values()], gradients

    def _capture_graphs(self, dtype: torch.dtype | None) -> None:
        # Autocast launches a kernel for each weight and each gradient. These are cast together.
        leaves = self._leaves = self._create_leaves(dtype)
        cast = [name for name, leaf in leaves.items() if leaf.dtype != self._parameters[name].dtype]
        with _run_on_side_stream() as stream:
            # Libraries allocate their workspaces by stream, which they cannot do in a capture.
            with _raise_on_synchronization():
                outputs = functional_call(self._module, leaves, self._images)
                if self._trained:
                    self._compute_gradients(outputs, leaves)
                del outputs
            capture = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")

            self._forward_graph = torch.cuda.CUDAGraph()
            with capture(self._forward_graph):
                _copy_tensors([leaves[k] for k in cast], [self._parameters[k] for k in cast])
                self._outputs = functional_call(self._module, leaves, self._images)
            if self._trained:
                self._backward_graph = torch.cuda.CUDAGraph()
                with capture(self._backward_graph, self._forward_graph.pool()):
                    gradients = self._compute_gradients(self._outputs, leaves)
                    self._gradients = {k: torch.empty_like(self._trained[k]) for k in gradients}
                    _copy_tensors(list(self._gradients.values()), list(gradients.values()))

    def _check_replay(
        self, expected_outputs: list[Tensor], expected_gradients: _NamedTensors
    ) -> None:
        pairs = zip(self.replay_forward(), expected_outputs, strict=True)
        errors = [_compute_relative_error([actual], [expected]) for actual, expected in pairs]
        if self._trained:
            self._backward_graph.replay()
            actual = [self._gradients[name] for name in expected_gradients]
            errors.append(_compute_relative_error(actual, list(expected_gradients.values())))
        self.relative_error = torch.stack(errors).max().item()
        if not self.relative_error <= _MAX_RELATIVE_ERROR:
            raise RuntimeError(f"they differ from eager mode by {self.relative_error:.1%}.")


class _Replay(torch.autograd.Function):
    """Its input is any trained parameter, only so that the outputs require gradients."""

    @staticmethod
    def forward(ctx: Any, graph: _EncoderGraph, parameter: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        return graph.replay_forward(ctx)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        ctx.graph.replay_backward(ctx, gradients)
        return None, None


@contextmanager
def _run_on_side_stream() -> Iterator[torch.cuda.Stream]:
    """Run on a new stream, in order with the current one. The default one cannot be captured."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _raise_on_synchronization() -> Iterator[None]:
    """Raise on a host-device synchronization. In a capture, one would corrupt the RNG's state."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # The API warns that it is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def _restore_state(module: nn.Module) -> Iterator[None]:
    """Undo what trial passes do to random number generators and to BatchNorm's statistics."""
    buffers = list(module.buffers())
    saved = [buffer.clone() for buffer in buffers]
    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            yield
    finally:
        # Through `data`, which leaves the version that an earlier pass's backward checks.
        _copy_tensors([buffer.data for buffer in buffers], saved)


@torch.no_grad()
def _copy_tensors(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copy in few launches. One pair with another dtype or layout forces one per tensor."""
    groups: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        key = destination.dtype, source.dtype, destination.stride() == source.stride()
        groups.setdefault(key, []).append((destination, source))
    for pairs in groups.values():
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _compute_relative_error(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    expected = [tensor.float() for tensor in expected]
    differences = [a - e for a, e in zip(actual, expected, strict=True)]
    norm = torch.nn.utils.get_total_norm
    return norm(differences) / norm(expected).clamp(min=1e-30)
