"""Inputs for a round trip, and the check of its results against the reference."""

import functools
from dataclasses import dataclass

import torch

import reference
from reference import assert_same_bits


def random_rows(count, width, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, width, generator=generator).to(dtype)


@dataclass
class Case:
    tokens: tuple
    width: int = 16
    experts_per_rank: int = 2
    top_k: int = 2
    dtype: torch.dtype = torch.bfloat16
    pad_multiple: int = 1
    capacity: int | None = None
    #: "ids" may repeat and be -1; "distinct" does neither; "map" is a boolean map.
    routing_kind: str = "ids"
    layout: str = "expert"
    weighted: bool = False
    with_values: bool = False
    registered: bool = False
    #: Each rank's routing, in place of a random one.
    routings: list | None = None
    seed: int = 0

    def __post_init__(self):
        self.ranks = len(self.tokens)
        self.num_experts = self.ranks * self.experts_per_rank
        generator = torch.Generator().manual_seed(self.seed)
        if self.routings is None:
            self.routings = [self._draw(count, generator) for count in self.tokens]
        self.routings = [torch.as_tensor(routing) for routing in self.routings]
        self.numbers = [torch.rand(r.shape, generator=generator) - 0.25 for r in self.routings]
        self.x = [self._rows(count, rank) for rank, count in enumerate(self.tokens)]

    def _draw(self, count, generator):
        shape = count, self.num_experts
        if self.routing_kind == "map":
            return torch.rand(shape, generator=generator) < self.top_k / self.num_experts
        if self.routing_kind == "distinct":
            return torch.rand(shape, generator=generator).topk(self.top_k).indices
        return torch.randint(-1, self.num_experts, (count, self.top_k), generator=generator)

    def _rows(self, count, stream):
        return random_rows(count, self.width, self.dtype, self.seed * 1000 + stream)

    @functools.cached_property
    def layouts(self):
        by_token = self.layout == "token"
        return reference.layouts(
            self.routings, self.num_experts, self.pad_multiple, self.capacity, by_token
        )

    def expert_output(self, rank):
        """NaN wherever combine must not read."""
        sources = self.layouts[rank].sources
        out = self._rows(len(sources) if self.capacity is None else self.capacity, 100 + rank)
        out[len(sources) :] = torch.nan
        out[[row for row, source in enumerate(sources) if source is None]] = torch.nan
        return out

    def row_values(self, rank):
        return torch.arange(len(self.expert_output(rank)), dtype=torch.float32) + 0.5 + rank

    def place(self, group, array):
        if not self.registered:
            return array.to(group.device)
        return group.empty(array.shape, array.dtype).copy_(array)

    def dispatch(self, group):
        rank, device = group.rank, group.device
        return group.dispatch(
            self.place(group, self.x[rank]),
            self.routings[rank].to(device),
            self.num_experts,
            self.pad_multiple,
            self.capacity,
            "drop",
            layout=self.layout,
            values=self.numbers[rank].to(device) if self.with_values else None,
        )

    def combine(self, group, plan):
        rank, device = group.rank, group.device
        return group.combine(
            self.place(group, self.expert_output(rank)),
            plan,
            self.numbers[rank].to(device) if self.weighted else None,
            values=self.row_values(rank).to(device) if self.with_values else None,
        )

    def round_trip(self, group):
        rows, plan = self.dispatch(group)
        return rows, self.combine(group, plan), plan.tokens_per_expert, plan.offsets, plan.num_dropped

    def check_rows(self, rank, rows):
        layout = self.layouts[rank]
        used = len(layout.sources)
        if self.with_values:
            rows, values = rows
            assert_same_bits(values[:used], reference.dispatch_values(self.numbers, layout))
        assert len(rows) == (used if self.capacity is None else self.capacity)
        assert_same_bits(rows[:used], reference.dispatch(self.x, layout))

    def check_sums(self, rank, y):
        if self.with_values:
            y, values = y
            sent = [self.row_values(server) for server in range(self.ranks)]
            shape = self.routings[rank].shape
            assert_same_bits(values, reference.combine_values(sent, self.layouts, rank, shape))
        weights = self.numbers[rank] if self.weighted else None
        assert_same_bits(
            y, reference.combine(self._outputs, self.layouts, rank, self.tokens[rank], weights)
        )

    @functools.cached_property
    def _outputs(self):
        return [self.expert_output(server) for server in range(self.ranks)]

    def check(self, results):
        assert len(results) == self.ranks
        for rank, (rows, y, counts, offsets, dropped) in enumerate(results):
            layout = self.layouts[rank]
            assert_same_bits(counts, torch.tensor(layout.tokens_per_expert))
            assert_same_bits(offsets, torch.tensor(layout.offsets, dtype=torch.int32))
            assert dropped.item() == layout.num_dropped
            self.check_rows(rank, rows)
            self.check_sums(rank, y)

    def verify(self, world, **options):
        assert self.layouts  # worked out once, not by every rank
        self.check(world.run(self.ranks, self.round_trip, **options))
