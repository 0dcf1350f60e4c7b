"""Making the core's groups, in one process or across several."""

from typing import Any, NamedTuple

import torch

from fanfold import _arguments, _core
from fanfold._peers import Peers

_ON_TIMEOUT = ("raise", "mask")


class Settings(NamedTuple):
    """A group's arguments, as the user gave them."""

    sms: Any
    timeout: Any
    window_bytes: Any
    on_timeout: Any
    bulk_copies: Any


class Member(NamedTuple):
    """One rank's core group, and the tensors that its kernels keep up to date."""

    core: _core.Group
    mask: torch.Tensor | None
    waited_ns: torch.Tensor
    window_bytes: int


def refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph cannot capture set-up; do it before the capture")


def _prepare(
    num_ranks: int, num_local: int, device: torch.device, settings: Settings
) -> tuple[_core.Options, torch.Tensor | None, torch.Tensor]:
    if not isinstance(settings.timeout, int | float):
        raise TypeError(
            f"timeout must be a number of seconds, not {type(settings.timeout).__name__}"
        )
    masks = _arguments.option("on_timeout", settings.on_timeout, _ON_TIMEOUT)
    plain = (
        device.index,
        None if settings.sms is None else _arguments.integer("sms", settings.sms, bits=32),
        float(settings.timeout),
        _arguments.integer("window_bytes", settings.window_bytes),
        bool(settings.bulk_copies),
    )
    _core.check_options(num_ranks, _core.Options(*plain, 0, 0))
    # Not inference tensors, which could not be changed outside inference mode.
    with torch.inference_mode(False):
        waited = torch.zeros(num_local, num_ranks, dtype=torch.int64, device=device)
        mask = torch.zeros_like(waited, dtype=torch.int32) if masks else None
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    options = _core.Options(*plain, 0 if mask is None else mask.data_ptr(), waited.data_ptr())
    return options, mask, waited


def connect(peers: Peers, settings: Settings) -> Member:
    options, mask, waited = peers.attempt(
        lambda: _prepare(peers.num_ranks, 1, peers.device, settings)
    )
    peers.agree(
        {
            "the kind of device": peers.device.type,
            "window_bytes": settings.window_bytes,
            "on_timeout": settings.on_timeout,
        }
    )
    window = peers.share(settings.window_bytes)
    owned = window, mask, waited
    core = _core.connect(
        peers.rank, peers.num_ranks, peers.gather_bytes, window.addresses, owned, options
    )
    return Member(core, None if mask is None else mask[0], waited[0], settings.window_bytes)


def local(ranks: Any, device: torch.device, settings: Settings) -> list[Member]:
    count = _arguments.integer("ranks", ranks, bits=32)
    options, mask, waited = _prepare(count, count, device, settings)
    cores = _core.local(count, (mask, waited), options)
    return [
        Member(core, None if mask is None else mask[r], waited[r], settings.window_bytes)
        for r, core in enumerate(cores)
    ]
