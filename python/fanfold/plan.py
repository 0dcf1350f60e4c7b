"""The record of one routing."""

from functools import cached_property
from typing import NamedTuple

import torch

from fanfold import _core


class PlanOptions(NamedTuple):
    layout: int
    pad_multiple: int
    capacity: int | None
    drops: bool


class Plan:
    """Says where each token's rows are. It never changes, and any number may be alive.

    Its tensors are on the group's device, in the order of the stream that made it.
    """

    def __init__(
        self, core: _core.Plan, storage: torch.Tensor, routing_shape: torch.Size, num_experts: int, options: PlanOptions
    ) -> None:
        self._core = core
        self._storage = storage
        self._options = options
        self._routing_shape = routing_shape
        # In the layout by token: each row's choices as its owner made them, and the local ones.
        self._row_routing: torch.Tensor | None = None
        self._local_experts = range(0)
        self.num_experts = num_experts
        self.num_tokens: int = routing_shape[0]
        #: The capacity if there was one, else the rows that this rank gets, padding included.
        self.num_rows: int = core.num_rows

    @cached_property
    def tokens_per_expert(self) -> torch.Tensor:
        """int64 [segments]: the rows of each local expert, without padding or dropped rows."""
        return self._field(self._core.tokens_per_expert, torch.int64, self._core.num_segments)

    @cached_property
    def offsets(self) -> torch.Tensor:
        """int32 [segments]: the end of each padded segment, as grouped GEMMs take it."""
        return self._field(self._core.offsets, torch.int32, self._core.num_segments)

    @cached_property
    def num_dropped(self) -> torch.Tensor:
        """int64 scalar: the rows that `on_overflow="drop"` dropped on this rank."""
        return self._field(self._core.num_dropped, torch.int64, 1)[0]

    @property
    def local_experts(self) -> torch.Tensor:
        """In the layout by token, what each row's token chose on this rank.

        For ids, int64 [rows, top-k] with local expert numbers, and -1 in the other places. For a
        map, bool [rows, local experts].
        """
        routing, local = self._row_routing, self._local_experts
        if routing is None:
            raise ValueError('local_experts needs a plan made with layout="token"')
        real = torch.arange(self.num_rows, device=routing.device)[:, None] < self.tokens_per_expert
        if routing.dtype == torch.bool:
            return routing[:, local.start : local.stop] & real
        chosen = real & (routing >= local.start) & (routing < local.stop)
        return torch.where(chosen, routing - local.start, -1)

    def _field(self, address: int, dtype: torch.dtype, count: int) -> torch.Tensor:
        start = address - self._storage.data_ptr()
        return self._storage[start : start + count * dtype.itemsize].view(dtype)
