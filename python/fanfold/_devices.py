"""Choosing a group's device."""

import torch

from fanfold._core import BUILT_WITH_CUDA, Error

Device = torch.device | str | int | None


def default_device() -> torch.device:
    """The current GPU, or the CPU if there is none or if fanfold was built without CUDA."""
    return choose_device("cuda" if BUILT_WITH_CUDA and torch.cuda.is_available() else "cpu")


def choose_device(value: Device) -> torch.device:
    """The device with its index."""
    if value is None:
        return default_device()
    chosen = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(f"fanfold runs on cuda and cpu devices, not on {chosen}")
    if not BUILT_WITH_CUDA:
        raise Error(
            "there is no GPU for fanfold to use: this build of fanfold has no CUDA support; "
            "reinstall it with nvcc on the PATH"
        )
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (chosen.index or 0) >= count:
        raise Error(f"there is no GPU {chosen}: PyTorch sees {count} on this machine")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())
