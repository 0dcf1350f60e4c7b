"""The record of one routing."""

from typing import NamedTuple

import torch

from fanfold._core import Plan as CorePlan

LAYOUTS = ("expert", "token", "strided")
BY_TOKEN, STRIDED = LAYOUTS.index("token"), LAYOUTS.index("strided")
ROUTING_KINDS = {torch.int32: 0, torch.int64: 1, torch.bool: 2}


class PlanSpec(NamedTuple):
    """All that the host knows of a plan."""

    routing_kind: int
    num_tokens: int
    num_columns: int
    num_experts: int
    layout: int
    pad_multiple: int
    capacity: int | None
    drops: bool
    #: Both zero without a placement.
    num_slots: int
    fingerprint: int


class Plan:
    """Says where each token's rows are. It never changes, and any number may be alive.

    Its tensors are on the group's device, in the order of the stream that made it. A segment is the
    rows of one local expert, of one slot if there is a placement, or all rows in the layout
    by token.
    """

    # Set once planning is queued. Compiled code has no core plan, and has the counts as tensors.
    _core: CorePlan | None = None
    _counts: tuple[torch.Tensor, ...] | None = None
    # Set while the first dispatch has yet to do the planning.
    _routing: torch.Tensor | None = None
    # In the layout by token: each row's choices as its owner made them, and the local experts.
    _row_routing: torch.Tensor | None = None
    _first_expert = 0

    def __init__(
        self, spec: PlanSpec, storage: torch.Tensor, table: torch.Tensor | None, num_ranks: int
    ) -> None:
        self._spec, self._storage, self._table, self._num_ranks = spec, storage, table, num_ranks
        #: The leading sizes of an array of rows: (rows,), or (local experts, capacity) if strided.
        self.row_shape: tuple[int, ...] = (spec.capacity or 0,)
        if spec.layout == STRIDED:
            self.row_shape = (self._num_segments, *self.row_shape)

    @property
    def num_tokens(self) -> int:
        return self._spec.num_tokens

    @property
    def num_experts(self) -> int:
        return self._spec.num_experts

    @property
    def num_rows(self) -> int:
        """The rows that this rank has room for, or else those that it gets, padding included."""
        shape = self.row_shape
        return shape[0] if len(shape) == 1 else shape[0] * shape[1]

    @property
    def tokens_per_expert(self) -> torch.Tensor:
        """int64 [segments]: the rows of each, without padding or dropped rows."""
        return self._field(0, "tokens_per_expert", torch.int64, self._num_segments)

    @property
    def offsets(self) -> torch.Tensor:
        """int32 [segments]: the end of each padded segment, as grouped GEMMs take it."""
        return self._field(1, "offsets", torch.int32, self._num_segments)

    @property
    def num_dropped(self) -> torch.Tensor:
        """int64 scalar: the rows that `on_overflow="drop"` dropped on this rank."""
        return self._field(2, "num_dropped", torch.int64, 1)[0]

    @property
    def local_experts(self) -> torch.Tensor:
        """In the layout by token, what each row's token chose on this rank.

        For ids, int64 [rows, top-k] with local expert numbers, and -1 in the other places. For a
        map, bool [rows, local experts].
        """
        routing, first = self._row_routing, self._first_expert
        if routing is None:
            raise ValueError('local_experts needs a plan made with layout="token"')
        end = first + self.num_experts // self._num_ranks
        real = torch.arange(self.num_rows, device=routing.device)[:, None] < self.tokens_per_expert
        if routing.dtype == torch.bool:
            return routing[:, first:end] & real
        return torch.where(real & (routing >= first) & (routing < end), routing - first, -1)

    @property
    def _routing_shape(self) -> tuple[int, int]:
        return self._spec.num_tokens, self._spec.num_columns

    @property
    def _num_segments(self) -> int:
        spec = self._spec
        if spec.layout == BY_TOKEN:
            return 1
        return (spec.num_slots or spec.num_experts) // self._num_ranks

    def _field(self, index: int, name: str, dtype: torch.dtype, count: int) -> torch.Tensor:
        if self._counts is not None:
            return self._counts[index]
        start = getattr(self._core, name) - self._storage.data_ptr()
        return self._storage[start : start + count * dtype.itemsize].view(dtype)
