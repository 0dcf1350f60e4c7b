"""The fanfold groups behind a buffer."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import fanfold
from deep_ep._streams import CommStream

TOKEN_BITS = 32
DOMAIN_SIZE_VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"
_READY_SOURCES = 1 << 15


class Groups:
    """A buffer is not told its device, so it has a group for each kind that its tensors are on."""

    def __init__(
        self,
        ranks: dist.ProcessGroup | fanfold.Group,
        comm: CommStream | None = None,
        **options: Any,
    ) -> None:
        self._ranks, self._comm, self._options = ranks, comm or CommStream(), options
        self._groups: dict[str, fanfold.Group] = {}
        self._sources: dict[str, torch.Tensor] = {}
        if isinstance(ranks, fanfold.Group):
            self.rank, self.size = ranks.rank, ranks.num_ranks
            self._groups = {"cpu": ranks, "cuda": ranks}
        else:
            self.rank, self.size = ranks.rank(), ranks.size()
            self._options["domain_size"] = _stated_domain_size()

    @property
    def domain_size(self) -> int:
        """Collective, unless a group has been made or the size is stated."""
        if self._groups:
            return self.default().domain_size
        assert isinstance(self._ranks, dist.ProcessGroup)
        size: int = self._options["domain_size"] or fanfold.find_domain_size(self._ranks)
        return size

    @torch.inference_mode(False)
    def connect(self) -> "Groups":
        """Makes the default group now, so that a CUDA graph can capture the first call."""
        device = self.default().device
        self._sources[device.type] = self.sources(_READY_SOURCES, device)
        return self

    def sources(self, count: int, device: torch.device) -> torch.Tensor:
        """An int64 for each token that names it and this rank, to send along with the rows."""
        ready = self._sources.get(device.type)
        if ready is not None and count <= _READY_SOURCES:
            return ready[:count]
        first = self.rank << TOKEN_BITS
        return torch.arange(first, first + count, device=device)

    def default(self) -> fanfold.Group:
        """The group that is in use, or else the one for this machine's default device."""
        latest = next(reversed(self._groups.values()), None)
        return latest or self._on(fanfold.default_device().type)

    def _on(self, kind: str) -> fanfold.Group:
        if kind not in self._groups:
            assert isinstance(self._ranks, dist.ProcessGroup)
            self._groups[kind] = fanfold.Group(self._ranks, kind, **self._options)
        return self._groups[kind]

    @contextlib.contextmanager
    def checking(self, x: object) -> Iterator[fanfold.Group]:
        """The group for a call on `x`. If the block raises, the call counts as refused."""
        tensor = x[0] if isinstance(x, tuple) and x else x
        kind = tensor.device.type if isinstance(tensor, torch.Tensor) else None
        group = self._on(kind) if kind in ("cpu", "cuda") else self.default()
        with group.rejecting(), self._comm.rejoining():
            require(isinstance(tensor, torch.Tensor), f"expected a tensor, not {type(tensor)}")
            yield group

    def close(self) -> None:
        for group in self._groups.values():
            group.close()


def _stated_domain_size() -> int | None:
    text = os.environ.get(DOMAIN_SIZE_VARIABLE, "").strip()
    require(not text or text.isdecimal(), f"{DOMAIN_SIZE_VARIABLE} is {text!r}, not a rank count")
    return int(text) if text else None


def token_of(sources: torch.Tensor) -> torch.Tensor:
    return (sources & (1 << TOKEN_BITS) - 1).int()


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is ready on return, pinned so that it can go back without blocking."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


def barrier(group: fanfold.Group) -> None:
    """A call without tokens, which ends on no rank before all have begun it."""
    nothing = torch.empty(0, 1, dtype=torch.int32, device=group.device)
    group.dispatch(nothing, nothing, group.num_ranks, capacity=0)


def histogram(bins: torch.Tensor, size: int) -> torch.Tensor:
    """int32 counts along the last dimension, leaving out what is no bin. It never waits."""
    bins = bins.long()
    inside = bins.clamp(0, size - 1)
    counts = bins.new_zeros((*bins.shape[:-1], size), dtype=torch.int32)
    return counts.scatter_add_(-1, inside, (inside == bins).int())


def require_ids(topk_idx: torch.Tensor, num_tokens: int | None = None) -> None:
    if topk_idx.is_floating_point() or topk_idx.is_complex() or topk_idx.dtype == torch.bool:
        raise TypeError(f"topk_idx must hold integers, not {topk_idx.dtype}")
    require(
        topk_idx.dim() == 2 and num_tokens in (None, len(topk_idx)),
        f"topk_idx has shape {list(topk_idx.shape)}; it must be [{num_tokens or 'tokens'}, top-k]",
    )


def long_ids(topk_idx: torch.Tensor) -> torch.Tensor:
    """PyTorch lacks most operators for unsigned types, and narrow ones cannot hold every expert."""
    ids = topk_idx.long()
    # The largest uint64 would otherwise become -1, and pass for no expert.
    return (
        ids.where(ids >= 0, torch.iinfo(ids.dtype).max) if topk_idx.dtype == torch.uint64 else ids
    )
