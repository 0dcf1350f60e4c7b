"""Inputs for a round trip, and the check of its results against the reference."""

import functools
from dataclasses import dataclass, field

import torch

import fanfold
import reference
from reference import assert_same_bits

#: That of the running test's world.
DOMAIN_SIZE = None
ID_TYPES = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


def random_rows(count, width, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, width, generator=generator).to(dtype)


def copy_all(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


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
    num_addends: int = 0
    invariant: bool = False
    defer: bool = False
    #: Slots beyond the experts, which makes a random placement with replicas and gaps.
    spare_slots_per_rank: int = 0
    #: Each rank's routing, in place of a random one.
    routings: list | None = None
    seed: int = 0
    domain_size: int | None = field(default_factory=lambda: DOMAIN_SIZE)

    def __post_init__(self):
        self.ranks = len(self.tokens)
        self.num_experts = self.ranks * self.experts_per_rank
        generator = torch.Generator().manual_seed(self.seed)
        if self.routings is None:
            self.routings = [self._draw(count, generator) for count in self.tokens]
        self.routings = [torch.as_tensor(routing) for routing in self.routings]
        self.numbers = [torch.rand(r.shape, generator=generator) - 0.25 for r in self.routings]
        self.slots = self._place(generator) if self.spare_slots_per_rank else None
        self.x = [self._rows(count, rank) for rank, count in enumerate(self.tokens)]

    def _draw(self, count, generator):
        shape = count, self.num_experts
        if self.routing_kind == "map":
            return torch.rand(shape, generator=generator) < self.top_k / self.num_experts
        if self.routing_kind == "distinct":
            return torch.rand(shape, generator=generator).topk(self.top_k).indices
        return torch.randint(-1, self.num_experts, (count, self.top_k), generator=generator)

    def _place(self, generator):
        spare = torch.randint(-1, 2, (self.ranks * self.spare_slots_per_rank,), generator=generator)
        slots = torch.cat([torch.arange(self.num_experts), spare.clamp(max=self.num_experts - 1)])
        return slots[torch.randperm(len(slots), generator=generator)].view(self.ranks, -1).tolist()

    def _rows(self, count, stream):
        return random_rows(count, self.width, self.dtype, self.seed * 1000 + stream)

    @functools.cached_property
    def layouts(self):
        return reference.layouts(
            self.routings,
            self.num_experts,
            self.pad_multiple,
            self.capacity,
            self.layout,
            self.slots,
        )

    def num_rows(self, rank):
        exact = self.capacity is None or self.layout == "strided"
        return len(self.layouts[rank].sources) if exact else self.capacity

    def addends(self, rank):
        return [self._rows(self.tokens[rank], 200 + 80 * i + rank) for i in range(self.num_addends)]

    def expert_output(self, rank):
        """NaN wherever combine must not read."""
        sources = self.layouts[rank].sources
        out = self._rows(self.num_rows(rank), 100 + rank)
        out[len(sources) :] = torch.nan
        out[[row for row, source in enumerate(sources) if source is None]] = torch.nan
        return out

    def row_values(self, rank):
        return torch.arange(self.num_rows(rank), dtype=torch.float32) + 0.5 + rank

    def place(self, group, array):
        if not self.registered:
            return array.to(group.device)
        return group.empty(array.shape, array.dtype).copy_(array)

    def dispatch(self, group, **options):
        rank, device = group.rank, group.device
        result = group.dispatch(
            self.place(group, self.x[rank]),
            self.routings[rank].to(device),
            self.num_experts,
            self.pad_multiple,
            self.capacity,
            "drop" if group.mask is None else "raise",
            layout=self.layout,
            placement=self.slots and fanfold.Placement(self.slots, self.num_experts, device),
            values=self.numbers[rank].to(device) if self.with_values else None,
            defer=self.defer and self.capacity is not None,
            **options,
        )
        group.receive()
        return result

    def combine(self, group, plan):
        rank, device = group.rank, group.device
        result = group.combine(
            self.place(group, self.expert_output(rank).view(*plan.row_shape, self.width)),
            plan,
            self.numbers[rank].to(device) if self.weighted else None,
            addend=[addend.to(device) for addend in self.addends(rank)],
            invariant=self.invariant,
            values=self.row_values(rank).view(plan.row_shape).to(device)
            if self.with_values
            else None,
            defer=self.defer,
        )
        group.receive()
        return result

    def round_trip(self, group):
        rows, plan = self.dispatch(group)
        return (
            rows,
            self.combine(group, plan),
            plan.tokens_per_expert,
            plan.offsets,
            plan.num_dropped,
        )

    def specified(self, rank, array):
        """The rows of an output that must equal the reference's, with zeros in the gaps."""
        layout = self.layouts[rank]
        array = array.cpu().flatten(0, int(self.layout == "strided"))
        assert len(array) == self.num_rows(rank)
        return array[: len(layout.sources)].index_fill(0, torch.tensor(layout.gaps).long(), 0)

    def check_rows(self, rank, rows):
        layout = self.layouts[rank]
        if self.with_values:
            rows, values = rows
            expected = reference.dispatch_values(self.numbers, layout)
            assert_same_bits(self.specified(rank, values), expected)
        assert_same_bits(self.specified(rank, rows), reference.dispatch(self.x, layout))

    def check_sums(self, rank, y):
        if self.with_values:
            y, values = y
            sent = [self.row_values(server) for server in range(self.ranks)]
            shape = self.routings[rank].shape
            assert_same_bits(values, reference.combine_values(sent, self.layouts, rank, shape))
        weights = self.numbers[rank] if self.weighted else None
        how = weights, self.addends(rank), self.invariant, self.domain_size
        assert_same_bits(
            y, reference.combine(self._outputs, self.layouts, rank, self.tokens[rank], *how)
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
