"""Which rank holds which experts."""

import heapq
from collections.abc import Sequence

import torch

from fanfold import _core
from fanfold._devices import choose_device
from fanfold.plan import PlacementTable


class Placement:
    """A table of the expert in each slot of each rank, or -1 for an empty slot.

    An expert may have several slots. They take each owner's choices of it in turn, so their loads
    differ by at most one row per owner. Every expert needs a slot. A placement never changes; to
    move experts, pass another to the next dispatch.
    """

    def __init__(
        self,
        slots: torch.Tensor | Sequence[Sequence[int]],
        num_experts: int,
        device: torch.device | str | int | None = None,
    ) -> None:
        table = torch.as_tensor(slots, device="cpu")
        if table.is_floating_point() or table.is_complex() or table.dtype == torch.bool:
            raise TypeError(f"slots must hold integers, not {table.dtype}")
        if table.dim() != 2:
            raise ValueError(
                f"slots has shape {list(table.shape)}; it must be [ranks, slots per rank]"
            )
        self.slots: tuple[tuple[int, ...], ...] = tuple(map(tuple, table.tolist()))
        self.num_experts = _core.integer("num_experts", num_experts)
        words, fingerprint = _core.placement_table(table.flatten().tolist(), self.num_experts)
        with torch.inference_mode(False):
            on_device = torch.tensor(words, dtype=torch.int32, device=choose_device(device))
        # Has a graph that reads the table keep it alive.
        on_device.fanfold_placement = True  # type: ignore[attr-defined]
        self._table = PlacementTable(
            on_device, len(table), table.numel(), self.num_experts, fingerprint
        )


def balance(
    loads: torch.Tensor | Sequence[float],
    num_ranks: int,
    spare_slots: int = 0,
    device: torch.device | str | int | None = None,
) -> Placement:
    """Places experts so that ranks get about equal shares of `loads`, the rows of each expert.

    The slots are the experts and the spare ones, rounded up to a multiple of the ranks. The same
    arguments give the same table on every rank.
    """
    weights = torch.as_tensor(loads, device="cpu").double()
    if weights.dim() != 1 or len(weights) == 0 or not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("loads must be one finite, non-negative number per expert")
    if _core.integer("num_ranks", num_ranks) < 1 or _core.integer("spare_slots", spare_slots) < 0:
        raise ValueError("num_ranks must be positive, and spare_slots must not be negative")
    each = -(-(len(weights) + spare_slots) // num_ranks)
    copies = _replicate(weights.tolist(), spare_slots, num_ranks)
    shares = [
        (load / n, expert)
        for expert, (load, n) in enumerate(zip(weights.tolist(), copies, strict=True))
        for _ in range(n)
    ]
    ranks = _pack(shares + [(0.0, -1)] * (each * num_ranks - len(shares)), num_ranks, each)
    return Placement(
        [sorted((e for _, e in rank), key=lambda e: (e < 0, e)) for rank in ranks],
        len(weights),
        device,
    )


def _replicate(loads: list[float], spare_slots: int, most: int) -> list[int]:
    """Each spare slot goes to the expert whose copies are busiest."""
    copies = [1] * len(loads)
    busiest = [(-load, expert) for expert, load in enumerate(loads)] if most > 1 else []
    heapq.heapify(busiest)
    while busiest and spare_slots > 0:
        _, expert = heapq.heappop(busiest)
        copies[expert] += 1
        spare_slots -= 1
        if copies[expert] < most:
            heapq.heappush(busiest, (-loads[expert] / copies[expert], expert))
    return copies


def _pack(
    shares: list[tuple[float, int]], num_ranks: int, each: int
) -> list[list[tuple[float, int]]]:
    """The largest share goes to the lightest rank with room, best one without that expert."""
    ranks: list[list[tuple[float, int]]] = [[] for _ in range(num_ranks)]
    held: list[set[int]] = [set() for _ in range(num_ranks)]
    totals = [0.0] * num_ranks
    for load, expert in sorted(shares, reverse=True):
        *_, rank = min(
            (expert in held[r], totals[r], len(ranks[r]), r)
            for r in range(num_ranks)
            if len(ranks[r]) < each
        )
        ranks[rank].append((load, expert))
        held[rank].add(expert)
        totals[rank] += load
    return ranks
