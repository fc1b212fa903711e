"""A fake CUDA device for tests on a CPU: it tags CPU storages and enforces CUDA's device rules.

    with enable_fake_cuda() as mode:  # Needs MODEL.DEVICE cuda and no loader workers
        train(cfg)
    mode.sync_counts  # Host-device synchronizations, by source line

The real `cuda` branches run. Mixing devices, or `.numpy()` on a tagged tensor, raises. It does not
check NCCL, memory, CUDA's autocast lists or activation checkpointing.
"""

import contextlib
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA_DEVICE = torch.device("cuda", 0)
HOST_READ_OPS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
DYNAMIC_SHAPE_OPS = {
    "nonzero",
    "unique",
    "bincount",
    "masked_select",
    "nms",
    "equal",
    "repeat_interleave",
    "argwhere",
}
CROSS_DEVICE_OPS = {
    "_has_compatible_shallow_copy_type",
    "__set__",
    "view_as",
    "expand_as",
    "_parse_to",
    "__get__",
}


def is_tagged(tensor):
    return getattr(tensor.untyped_storage(), "is_fake_cuda", False)


def tag_tensors(tree):
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            leaf.untyped_storage().is_fake_cuda = True
    return tree


class FakeGraph(TorchDispatchMode):
    """Records operators and replays them on the same tensors, as a CUDA graph does with kernels.

    Unlike a real capture, recording also runs them.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        output = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, output))
        return output

    def pool(self):
        return None

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, output in self.calls:
                if not func.is_view:
                    results = tree_leaves(func(*args, **kwargs))
                    for recorded, result in zip(tree_leaves(output), results, strict=True):
                        if isinstance(recorded, Tensor):
                            recorded.data.copy_(result)


def is_cuda_device(device):
    return torch.device(device).type == "cuda"


class FakeCudaMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()

    def record_sync(self, sync_type):
        """Count under (line in udaplugins, innermost line outside torch, `sync_type`)."""
        frame, innermost = sys._getframe(1), None
        while frame:
            filename = frame.f_code.co_filename
            location = f"{Path(filename).name}:{frame.f_lineno}"
            if innermost is None and "/torch/" not in filename and filename != __file__:
                innermost = location
            if "/udaplugins/" in filename:
                break
            frame = frame.f_back
        self.sync_counts[location, innermost, sync_type] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            attribute, is_on_cuda = func.__self__.__name__, is_tagged(args[0])
            if is_on_cuda and attribute in ("device", "is_cuda", "is_cpu"):
                return {"device": CUDA_DEVICE, "is_cuda": True, "is_cpu": False}[attribute]
            return tag_tensors(func(*args)) if is_on_cuda and attribute == "grad" else func(*args)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self.move_tensor(name, *args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_cuda = any(map(is_tagged, tensors))
        if kwargs.get("device") is not None and name != "_parse_to":
            is_on_cuda, kwargs["device"] = is_cuda_device(kwargs["device"]), "cpu"
            output = func(*args, **kwargs)
            if name in ("tensor", "as_tensor"):
                if is_on_cuda and not (tensors and is_tagged(tensors[0])):
                    self.record_sync("upload")
                output = output.clone()
            return tag_tensors(output) if is_on_cuda else output
        if not is_on_cuda or name in CROSS_DEVICE_OPS:
            return func(*args, **kwargs)
        has_host_input = any(tensor.dim() and not is_tagged(tensor) for tensor in tensors)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "copy_":
            if has_host_input:
                self.record_sync("copy")
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            self.check_indexing(*args)
            return tag_tensors(func(*args)) if is_tagged(args[0]) else func(*args)
        if has_host_input:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in HOST_READ_OPS:
            self.record_sync("read")
        elif name == "new_tensor":
            self.record_sync("upload")
        elif (name in DYNAMIC_SHAPE_OPS and "output_size" not in kwargs) or (
            name == "where" and len(args) == 1
        ):
            self.record_sync(name)
        return tag_tensors(func(*args, **kwargs))

    def check_indexing(self, tensor, indices, value=None):
        indices = indices if isinstance(indices, tuple) else (indices,)
        if not is_tagged(tensor):
            if any(
                isinstance(index, Tensor) and index.dim() and is_tagged(index) for index in indices
            ):
                raise RuntimeError("indices should be either on cpu or on the same device")
            self.record_sync("read")
            return
        for index in indices:
            is_tensor = isinstance(index, Tensor)
            if isinstance(index, list) or (is_tensor and index.dim() and not is_tagged(index)):
                self.record_sync("upload")
            elif is_tensor and index.dtype == torch.bool:
                if value is None or isinstance(value, Tensor):  # Assigning a scalar is masked_fill.
                    self.record_sync("mask")
            elif is_tensor and not index.dim():
                self.record_sync("read")

    def move_tensor(self, name, tensor, *args, **kwargs):
        if name != "to":
            args = (name,)
        copy = kwargs.pop("copy", False)
        memory_format = kwargs.pop("memory_format", torch.preserve_format)
        if args and isinstance(args[0], Tensor):
            dtype, is_to_cuda = args[0].dtype, is_tagged(args[0])
            non_blocking = kwargs.get("non_blocking")
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            is_to_cuda = is_tagged(tensor) if device is None else is_cuda_device(device)
        is_transfer = is_to_cuda != is_tagged(tensor)
        if is_transfer and not non_blocking and tensor.numel():
            self.record_sync("upload" if is_to_cuda else "download")
        output = tensor.to(
            dtype=dtype or tensor.dtype, copy=copy or is_transfer, memory_format=memory_format
        )
        return tag_tensors(output) if is_to_cuda else output


@contextlib.contextmanager
def enable_fake_cuda():
    def map_device(device_type):
        return "cpu" if device_type == "cuda" else device_type

    init, is_enabled, get_dtype = (
        torch.autocast.__init__,
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
    )
    with (
        mock.patch("torch.cuda._lazy_init"),
        mock.patch("torch.cuda.is_bf16_supported", lambda **_: True),
        mock.patch("torch.cuda.get_device_name", lambda *_: "fake"),
        mock.patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        mock.patch.object(
            torch.autocast,
            "__init__",
            lambda self, device_type, *a, **k: init(self, map_device(device_type), *a, **k),
        ),
        mock.patch(
            "torch.is_autocast_enabled",
            lambda device_type="cuda": is_enabled(map_device(device_type)),
        ),
        mock.patch(
            "torch.get_autocast_dtype", lambda device_type: get_dtype(map_device(device_type))
        ),
        mock.patch.multiple(
            "torch.cuda",
            CUDAGraph=FakeGraph,
            graph=lambda graph, *_, **__: graph,
            Stream=mock.Mock,
            current_stream=mock.Mock(),
            get_sync_debug_mode=mock.Mock(),
            set_sync_debug_mode=mock.Mock(),
            mem_get_info=lambda: (2**36, 2**36),
            max_memory_allocated=lambda *_: 0,
            memory_reserved=lambda: 0,
            current_device=lambda: 0,
            device_of=contextlib.nullcontext,
            stream=contextlib.nullcontext,
            get_rng_state=lambda *_: None,
            set_rng_state=lambda *_: None,
        ),
        FakeCudaMode() as mode,
    ):
        yield mode
