"""Reads a `pytorch_model.bin`, as EAGLE-3's authors publish them, through the calls that a safetensors file has."""

import pickle
import zipfile
from collections.abc import KeysView
from pathlib import Path

import torch
from torch import Tensor

from enfilade.parallel.errors import first_line
from enfilade.runtime.errors import ConfigError

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class _Slices:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return _DTYPE_NAMES.get(self._tensor.dtype, str(self._tensor.dtype))

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor:
        return self._tensor[index]


class PickledFile:
    """A pickle can hold code. With `weights_only`, PyTorch refuses such a file and runs none of it."""

    def __init__(self, path: Path) -> None:
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:  # PyTorch's message advises turning the protection off.
            raise ConfigError(
                f"cannot read {path}: it is damaged or holds more than tensors, and no code in it is ever run"
            ) from None
        except Exception as error:  # A damaged file may fail anywhere in the unpickler.
            cause = first_line(error) or "it is damaged"
            raise ConfigError(f"cannot read {path}: {cause if path.exists() else 'it is missing'}") from None
        if not isinstance(content, dict) or not all(
            isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
        ):
            raise ConfigError(f"{path} must hold tensors by name and nothing else, as a model's state_dict does")
        self._tensors = {name: tensor.detach() for name, tensor in content.items()}

    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def get_tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def get_slice(self, name: str) -> _Slices:
        return _Slices(self._tensors[name])
