"""Choosing a placement from the experts' loads."""

import heapq
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fanfold._core import integer
from fanfold._devices import Device
from fanfold.placement import Placement

#: [ranks, slots per rank] of experts, with -1 for an empty slot.
Table = NDArray[np.int64]

#: A table that follows a previous one may load its busiest rank this much more than a fresh one.
_TOLERANCE = 1.025


def balance(
    loads: torch.Tensor | Sequence[float],
    num_ranks: int,
    spare_slots: int = 0,
    device: Device = None,
    *,
    previous: Placement | None = None,
    domain_size: int | None = None,
    num_groups: int | None = None,
    without: Collection[int] = (),
) -> Placement:
    """Places experts so that ranks get about equal shares of `loads`, the rows of each expert.

    The slots are the experts and the spare ones, rounded up to a multiple of the ranks. The same
    arguments give the same table on every rank.

    Args:
        previous: Few of its slots change. The busiest rank is within 3% of a fresh table's.
        domain_size: With `num_groups`, keeps each routing group in one domain of so many ranks.
        num_groups: The routing groups, which are equal runs of consecutive experts.
        without: Ranks that get no expert. If the spare slots run out, every rank gets more.
    """
    weights = torch.as_tensor(loads, device="cpu").detach().double()
    if weights.dim() != 1 or len(weights) == 0 or not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("loads must be one finite, non-negative number per expert")
    if integer("num_ranks", num_ranks) < 1 or integer("spare_slots", spare_slots) < 0:
        raise ValueError("num_ranks must be positive, and spare_slots must not be negative")
    domains = _live_domains(num_ranks, domain_size, without)
    groups = _routing_groups(len(weights), num_groups, domain_size, len(domains))
    room = [len(ranks) for ranks in domains]
    each = -(-(len(weights) + spare_slots) // num_ranks)
    while sum(count * each // groups.shape[1] for count in room) < len(groups):
        each += 1
    problem = _Problem(weights.numpy(), domains, groups, (num_ranks, each), spare_slots)

    table = problem.fill(np.full(problem.shape, -1), problem.assign_groups())
    if previous is None:
        table = np.sort(np.where(table < 0, len(weights), table))
        table[table == len(weights)] = -1
    elif not isinstance(previous, Placement):
        raise TypeError(f"previous must be a Placement, not {type(previous).__name__}")
    elif (previous.num_experts, len(previous.slots)) != (len(weights), num_ranks):
        raise ValueError(
            f"previous is for {previous.num_experts} experts on {len(previous.slots)} ranks"
        )
    else:
        table = problem.follow(np.array(previous.slots), table)
    return Placement(table.tolist(), len(weights), device)


def _live_domains(
    num_ranks: int, domain_size: int | None, without: Collection[int]
) -> list[list[int]]:
    dead = {integer("a rank in without", rank) for rank in without}
    if not dead < set(range(num_ranks)):
        raise ValueError(
            f"without is {sorted(dead)}; it must name some of {num_ranks} ranks, not all"
        )
    size = num_ranks if domain_size is None else integer("domain_size", domain_size)
    if size < 1 or num_ranks % size:
        raise ValueError(f"domain_size is {size}, which does not divide {num_ranks} ranks")
    domains = [
        [r for r in range(first, first + size) if r not in dead]
        for first in range(0, num_ranks, size)
    ]
    return [ranks for ranks in domains if ranks]


def _routing_groups(
    num_experts: int, num_groups: int | None, domain_size: int | None, num_domains: int
) -> Table:
    if (num_groups is None) != (domain_size is None):
        raise ValueError("pass both domain_size and num_groups, or neither")
    count = 1 if num_groups is None else integer("num_groups", num_groups)
    if count < num_domains or num_experts % count:
        raise ValueError(
            f"num_groups is {count}; it must divide {num_experts} experts, and give each of "
            f"{num_domains} domains a group"
        )
    return np.arange(num_experts).reshape(count, -1)


@dataclass
class _Problem:
    loads: NDArray[np.float64]
    #: The live ranks of each domain.
    domains: list[list[int]]
    #: [groups, experts per group]
    groups: Table
    shape: tuple[int, int]
    spare_slots: int

    def shares(self, table: Table) -> NDArray[np.float64]:
        """The load of each slot."""
        copies = np.bincount(table[table >= 0], minlength=len(self.loads))
        return np.where(table >= 0, (self.loads / np.maximum(copies, 1))[table], 0)

    def _groups_that_fit(self, domain: int) -> int:
        return int(len(self.domains[domain]) * self.shape[1] // self.groups.shape[1])

    def assign_groups(self) -> list[int]:
        """Each group's domain: the heaviest first to the lightest with room, and then swaps."""
        loads, sizes = (
            self.loads[self.groups].sum(1),
            np.array([len(ranks) for ranks in self.domains]),
        )
        homes, totals = [-1] * len(loads), np.zeros(len(sizes))
        for group in np.argsort(-loads, kind="stable"):
            open_ = [d for d in range(len(sizes)) if homes.count(d) < self._groups_that_fit(d)]
            homes[group] = min(open_, key=lambda d: (totals[d] + loads[group]) / sizes[d])
            totals[homes[group]] += loads[group]
        for _ in range(len(loads)):
            busiest = int((totals / sizes).argmax())
            gains = loads[:, None] - loads
            after = np.maximum(
                (totals[busiest] - gains) / sizes[busiest], (totals[homes] + gains) / sizes[homes]
            )
            after[np.array(homes) != busiest] = np.inf
            a, b = np.unravel_index(after.argmin(), after.shape)
            if after[a, b] >= totals[busiest] / sizes[busiest] * (1 - 1e-9):
                break
            totals[[busiest, homes[b]]] += -gains[a, b], gains[a, b]
            homes[a], homes[b] = homes[b], homes[a]
        return homes

    def fill(self, start: Table, homes: list[int], keeps_copies: bool = False) -> Table:
        """A whole table with what can stay of `start`, and by default the best copy counts."""
        table = np.full(self.shape, -1)
        experts = [
            self.groups[np.array(homes) == d].ravel().tolist() for d in range(len(self.domains))
        ]
        room = [
            len(ranks) * self.shape[1] - len(own)
            for ranks, own in zip(self.domains, experts, strict=True)
        ]
        copies = self._replicate(experts, room)
        for ranks, own in zip(self.domains, experts, strict=True):
            missing = {expert: copies[expert] for expert in own}
            if keeps_copies:
                held = np.bincount(start[ranks][start[ranks] >= 0], minlength=len(copies))
                if sum(kept := [max(int(held[e]), 1) for e in own]) <= len(ranks) * self.shape[1]:
                    missing = dict(zip(own, kept, strict=True))
            shares = {expert: self.loads[expert] / count for expert, count in missing.items()}
            for rank, slot in itertools.product(ranks, range(self.shape[1])):
                if missing.get(start[rank, slot], 0) > 0:
                    table[rank, slot] = start[rank, slot]
                    missing[start[rank, slot]] -= 1
            _pack(table, ranks, shares, missing)
        return table

    def _replicate(self, experts: list[list[int]], room: list[int]) -> list[int]:
        """Each spare slot goes to the expert whose copies are busiest, if its domain has room."""
        copies, spare = [1] * len(self.loads), self.spare_slots
        busiest = [(-self.loads[e], e, domain) for domain, own in enumerate(experts) for e in own]
        heapq.heapify(busiest)
        while busiest and spare > 0:
            _, expert, domain = heapq.heappop(busiest)
            if room[domain] > 0 and copies[expert] < len(self.domains[domain]):
                copies[expert] += 1
                room[domain], spare = room[domain] - 1, spare - 1
                heapq.heappush(busiest, (-self.loads[expert] / copies[expert], expert, domain))
        return copies

    def follow(self, previous: Table, fresh: Table) -> Table:
        """The first table that is nearly as good as `fresh`, of some that keep less and less."""
        limit = self.shares(fresh).sum(1).max() * _TOLERANCE
        start = np.full(self.shape, -1)
        start[:, : previous.shape[1]] = previous[:, : self.shape[1]]
        choices = [homes for homes in (self._homes_in(start), self.assign_groups()) if homes]
        same_slots = (start >= 0).sum() == (fresh >= 0).sum()
        for homes, keeps_copies in itertools.product(
            choices, (True, False) if same_slots else (False,)
        ):
            table = self.fill(start, homes, keeps_copies)
            if self._swap_until(table, limit):
                return table
        # Even a fresh table can leave in place the experts that stay on their rank.
        table = np.where((start[:, :, None] == fresh[:, None]).any(2), start, -1)
        for mine, wanted in zip(table, fresh, strict=True):
            rest = wanted[wanted >= 0].tolist()
            for slot, expert in enumerate(mine.tolist()):
                if expert in rest:
                    rest.remove(expert)
                else:
                    mine[slot] = -1
            mine[np.flatnonzero(mine < 0)[: len(rest)]] = rest
        return table

    def _homes_in(self, table: Table) -> list[int] | None:
        """The domain that has most of each group, unless the groups would not fit."""
        held = [np.isin(self.groups, table[ranks]).sum(1) for ranks in self.domains]
        homes: list[int] = np.argmax(held, 0).tolist()
        fits = all(homes.count(d) <= self._groups_that_fit(d) for d in range(len(self.domains)))
        return homes if fits else None

    def _swap_until(self, table: Table, limit: float) -> bool:
        """Swaps slots of the busiest rank within its domain, until no rank is over `limit`."""
        shares = self.shares(table)
        for _ in range(table.size):
            totals = shares.sum(1)
            busiest = int(totals.argmax())
            if totals[busiest] <= limit:
                return True
            ranks = np.array(next(ranks for ranks in self.domains if busiest in ranks))
            # [slot of the busiest, other rank, its slot]
            gains = shares[busiest][:, None, None] - shares[ranks]
            after = np.maximum(totals[busiest] - gains, totals[ranks][:, None] + gains)
            # A second copy on one rank would share no load.
            after[
                (table[busiest][:, None, None] == table[ranks]).any(2)
                & (table[busiest] >= 0)[:, None]
            ] = np.inf
            after[:, np.isin(table[ranks], table[busiest]) & (table[ranks] >= 0)] = np.inf
            mine, other, theirs = np.unravel_index(after.argmin(), after.shape)
            if after[mine, other, theirs] >= totals[busiest] * (1 - 1e-9):
                break
            for array in table, shares:
                array[busiest, mine], array[ranks[other], theirs] = (
                    array[ranks[other], theirs],
                    array[busiest, mine],
                )
        return False


def _pack(
    table: Table, ranks: list[int], shares: dict[int, float], missing: dict[int, int]
) -> None:
    """The largest share goes to the lightest rank with room, best one without that expert."""
    held = {rank: [e for e in table[rank].tolist() if e >= 0] for rank in ranks}
    totals = {rank: sum(shares[expert] for expert in held[rank]) for rank in ranks}
    waiting = [(shares[expert], expert) for expert, count in missing.items() for _ in range(count)]
    for share, expert in sorted(waiting, reverse=True):
        *_, rank = min(
            (expert in held[r], totals[r], len(held[r]), r)
            for r in ranks
            if len(held[r]) < table.shape[1]
        )
        table[rank, table[rank].argmin()] = expert
        held[rank].append(expert)
        totals[rank] += share
