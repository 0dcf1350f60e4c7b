"""The record of one routing."""

from typing import Any, NamedTuple

import torch

# These are in the order of the core's enumerations.
LAYOUTS = ("expert", "token", "strided")
OVERFLOWS = ("raise", "drop")
ROUTING_KINDS = {torch.int32: 0, torch.int64: 1, torch.bool: 2}
BY_TOKEN, STRIDED, MAP = LAYOUTS.index("token"), LAYOUTS.index("strided"), ROUTING_KINDS[torch.bool]


class PlacementTable(NamedTuple):
    """A placement as a call takes it."""

    words: torch.Tensor
    num_ranks: int
    num_slots: int
    num_experts: int
    fingerprint: int


class PlanSpec(NamedTuple):
    """All that the host knows of a plan."""

    #: The number of the group that made it.
    group: int
    rank: int
    num_ranks: int
    routing_kind: int
    num_tokens: int
    num_columns: int
    num_experts: int
    layout: int
    pad_multiple: int
    #: None if the host has waited for the row count.
    capacity: Any
    on_overflow: int
    #: Both zero without a placement.
    num_slots: int
    fingerprint: int

    @property
    def routing_shape(self) -> tuple[int, int]:
        return self.num_tokens, self.num_columns

    @property
    def num_segments(self) -> int:
        if self.layout == BY_TOKEN:
            return 1
        return (self.num_slots or self.num_experts) // self.num_ranks

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Of a plan with a capacity."""
        return (self.num_segments, self.capacity) if self.layout == STRIDED else (self.capacity,)


class Plan:
    """Says where each token's rows are. It never changes, and any number may be alive.

    Its tensors are on the group's device, in the order of the stream that made it. A segment is the
    rows of one local expert, of one slot if there is a placement, or all rows in the layout
    by token.
    """

    # The core's plan. One from compiled code gets it in its first eager call.
    _native: object = None
    # In the layout by token, each row's choices as its owner made them.
    _row_routing: torch.Tensor | None = None

    def __init__(
        self,
        spec: PlanSpec,
        storage: Any,
        table: torch.Tensor | None,
        field_offsets: tuple[int, ...],
        row_shape: tuple[int, ...],
    ) -> None:
        self._spec, self._storage, self._table = spec, storage, table
        self._field_offsets = field_offsets
        #: The leading sizes of an array of rows: (rows,), or (local experts, capacity) if strided.
        self.row_shape = row_shape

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
        return self._field(0, torch.int64, self._spec.num_segments)

    @property
    def offsets(self) -> torch.Tensor:
        """int32 [segments]: the end of each padded segment, as grouped GEMMs take it."""
        return self._field(1, torch.int32, self._spec.num_segments)

    @property
    def num_dropped(self) -> torch.Tensor:
        """int64 scalar: the rows that `on_overflow="drop"` dropped on this rank."""
        return self._field(2, torch.int64, 1)[0]

    @property
    def local_experts(self) -> torch.Tensor:
        """In the layout by token, what each row's token chose on this rank.

        For ids, int64 [rows, largest top-k] with local expert numbers, and -1 in the other places.
        For a map, bool [rows, local experts].
        """
        routing, each = self._row_routing, self.num_experts // self._spec.num_ranks
        if routing is None:
            raise ValueError('local_experts needs a plan made with layout="token"')
        first, end = self._spec.rank * each, (self._spec.rank + 1) * each
        real = torch.arange(self.num_rows, device=routing.device)[:, None] < self.tokens_per_expert
        if routing.dtype == torch.bool:
            return routing[:, first:end] & real
        return torch.where(real & (routing >= first) & (routing < end), routing - first, -1)

    def _field(self, index: int, dtype: torch.dtype, count: int) -> torch.Tensor:
        start = self._field_offsets[index]
        field: torch.Tensor = self._storage[start : start + count * dtype.itemsize].view(dtype)
        return field
