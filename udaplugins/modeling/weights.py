"""Reading tensors from files, and loading them strictly."""

import codecs
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor, nn

from udaplugins.utils import InputError, format_truncated_list, is_out_of_memory_error

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def read_tensor_file(path: Path) -> dict[str, Any]:
    """Read a PyTorch or safetensors file onto the CPU, without running any code in it."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        if is_zip:
            # With mmap, unused tensors such as the optimizer's state are never read.
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        else:
            content = _read_legacy_file(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a weights file, or holds Python objects that are unsafe to load. "
            "Use a file of only tensors, numbers and text."
        ) from error
    except Exception as error:  # Each parser has its own exception types.
        if is_out_of_memory_error(error) or isinstance(error, PermissionError):
            raise  # The file is intact.
        raise InputError(f"{path} is corrupt or truncated. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not named tensors.")
    return content


def _read_legacy_file(path: Path) -> Any:
    """Read `torch.save`'s format from before PyTorch 1.6, which many published encoders have.

    PyTorch 2.16 reads it only with `weights_only=False`. A file is five pickles: three of header,
    the content, and the order of the storages. Each storage follows, after its 8-byte length.
    """
    with path.open("rb") as file:
        create_unpickler = partial(_TensorUnpickler, file, path.stat().st_size)
        if create_unpickler().load() != torch.serialization.MAGIC_NUMBER:
            raise pickle.UnpicklingError("The file does not start with PyTorch's magic number.")
        for _ in range(2):
            create_unpickler().load()
        unpickler = create_unpickler()
        content, storage_keys = unpickler.load(), create_unpickler().load()
        if sorted(storage_keys) != sorted(unpickler.storages):
            raise ValueError("The list of storages does not match the tensors.")
        for key in storage_keys:
            storage = unpickler.storages[key]
            element_count = int.from_bytes(file.read(8), "little")
            byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
            if (element_count, byte_count) != (len(storage), storage.nbytes):
                raise ValueError(f"Storage {key} is truncated.")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Reads one pickle. Objects other than tensors and containers raise `UnpicklingError`."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self._unallocated_bytes = file_size
        self.storages: dict[str, Tensor] = {}

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> Tensor:
        """Return a storage as a flat tensor, which is filled after unpickling."""
        _, dtype, key, _, element_count, view = persistent_id
        if key not in self.storages:
            self._unallocated_bytes -= element_count * dtype.itemsize
            if self._unallocated_bytes < 0:
                raise ValueError("The storages are larger than the file.")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: storage.as_strided(
                    size, stride, storage.storage_offset() + offset
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return OrderedDict
            case "_codecs", "encode":  # How protocol 2 stores bytes
                return lambda text, _: codecs.encode(text, "latin1")
        raise pickle.UnpicklingError(f"{module}.{name} is not a tensor or a container.")


def unwrap_state_dict(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors at a file's top level, or under its `state_dict` or `model` key."""
    for key in ("state_dict", "model"):
        if isinstance(content.get(key), dict):
            return unwrap_state_dict(content[key])
    return {key: value for key, value in content.items() if isinstance(value, Tensor)}


def load_state_dict_strict(
    module: nn.Module, state: Mapping[str, Tensor], origin: str, hint: str
) -> None:
    """Load `state`, or fail if a tensor is missing, unknown, of another shape or not finite."""
    expected = module.state_dict()
    required = [key for key in expected if not key.endswith("num_batches_tracked")]
    problems = {
        "missing": [key for key in required if key not in state],
        "unknown": [key for key in state if key not in expected],
        "of another shape": [
            f"{key} ({list(state[key].shape)} for {list(tensor.shape)})"
            for key, tensor in expected.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    lines = [f"\n  {k}: {format_truncated_list(keys, 3)}" for k, keys in problems.items() if keys]
    if lines:
        raise InputError(f"{origin} does not match the model. Tensors{''.join(lines)}\n{hint}")
    # A buffer that starts as NaN or infinite, such as an attention mask, may stay so.
    non_finite = (key for key, tensor in state.items() if not tensor.isfinite().all())
    if keys := [key for key in non_finite if expected[key].isfinite().all()]:
        raise InputError(
            f"{origin} has NaN or infinite values in {format_truncated_list(keys, 3)}, so the "
            "model's outputs would be invalid. Use an earlier checkpoint, or another copy."
        )
    module.load_state_dict({**expected, **state})
