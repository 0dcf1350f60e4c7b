"""Checks what users pass, and brings it into a form that the core reads."""

import operator
from typing import Any

import torch

from fanfold._core import BUILT_WITH_CUDA, Error

_SUMMED = (torch.bfloat16, torch.float16, torch.float32)
_STRIDED = torch.strided
_ROUTING = (torch.int32, torch.int64, torch.bool)
_NO_CUDA = "this build of fanfold has no CUDA support; reinstall it with nvcc on the PATH"


def integer(name: str, value: Any, bits: int = 64) -> int:
    if type(value) is int and 0 <= value < 0x7FFFFFFF:
        return value
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not -(1 << bits - 1) < number < 1 << bits - 1:
        raise ValueError(f"{name} is {number}, which does not fit {bits} bits")
    return number


def option(name: str, value: Any, choices: tuple[str | None, ...]) -> int:
    if value in choices:
        return choices.index(value)
    raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")


def default_device() -> torch.device:
    """The current GPU, or the CPU if there is none or if fanfold was built without CUDA."""
    return device("cuda" if BUILT_WITH_CUDA and torch.cuda.is_available() else "cpu")


def device(value: torch.device | str | int | None) -> torch.device:
    """The device with its index."""
    if value is None:
        return default_device()
    chosen = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"fanfold runs on cuda and cpu devices, not on {chosen}")
    if not BUILT_WITH_CUDA:
        raise Error(f"there is no GPU for fanfold to use: {_NO_CUDA}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= count:
        raise Error(f"there is no GPU {chosen}: PyTorch sees {count} on this machine")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def tensor(name: str, value: Any, on: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.device != on:
        cause = f": {_NO_CUDA}" if value.is_cuda and not BUILT_WITH_CUDA else ""
        raise ValueError(f"{name} is on {value.device}, but the group is on {on}{cause}")
    if value.layout is not _STRIDED:
        raise TypeError(f"{name} must be a dense tensor")
    return value


def rows(
    name: str, value: Any, on: torch.device, leading: tuple[int, ...], of: str
) -> torch.Tensor:
    """An array whose shape begins with `leading`."""
    checked = tensor(name, value, on)
    if (*checked.shape,)[: len(leading)] != leading:
        count = " x ".join(map(str, leading))
        raise ValueError(f"{name} has shape {list(checked.shape)}, but there are {count} {of}")
    return checked


def summed(name: str, value: torch.Tensor) -> torch.Tensor:
    if value.dtype not in _SUMMED:
        raise TypeError(f"{name} is {value.dtype}; combine sums bfloat16, float16 and float32")
    return value


def routing(value: Any, on: torch.device) -> torch.Tensor:
    """Contiguous expert ids or a routing map, of a type that planning reads."""
    checked = tensor("topk_ids", value, on)
    if checked.dim() != 2:
        raise ValueError(f"topk_ids has shape {list(checked.shape)}; it must be [tokens, top-k]")
    dtype = checked.dtype
    if dtype not in _ROUTING:
        if dtype.is_floating_point or dtype.is_complex:
            raise TypeError(f"topk_ids must hold integers or booleans, not {dtype}")
        checked = checked.to(torch.int64)
    return checked.contiguous()


def numbers(name: str, value: Any, on: torch.device, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Weights or values as float32. Autograd converts their gradient back."""
    if value is None:
        return None
    checked = tensor(name, value, on)
    if checked.shape != shape:
        raise ValueError(f"{name} has shape {list(checked.shape)}; it must be {list(shape)}")
    if checked.is_complex():
        raise TypeError(f"{name} must be real, not {checked.dtype}")
    return checked if checked.dtype is torch.float32 else checked.float()
