"""Weights that are stored by slot: moving them to a new placement, and summing their replicas."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from fanfold.group import Group
from fanfold.placement import Placement
from fanfold.plan import Plan
from fanfold.sharding import local_part

Tensor = torch.Tensor


def _holders(group: Group, placement: Placement) -> dict[int, list[int]]:
    """Each expert's slots on ranks that are not masked, numbered over the whole group."""
    masked = [0] * group.num_ranks if group.mask is None else group.mask.tolist()
    holders = defaultdict(list)
    for rank, experts in enumerate(placement.slots):
        for slot, expert in enumerate(experts):
            if expert >= 0 and not masked[rank]:
                holders[expert].append(rank * len(experts) + slot)
    return holders


def _check(group: Group, weights: list[Tensor], *placements: Placement) -> None:
    for placement in placements:
        if (len(placement.slots), placement.num_experts) != (
            group.num_ranks,
            placements[0].num_experts,
        ):
            raise ValueError(
                f"a placement has {placement.num_experts} experts on {len(placement.slots)} ranks"
            )
    each = len(placements[0].slots[0])
    for weight in weights:
        if local_part(weight).shape[:1] != (each,):
            raise ValueError(
                f"a weight has shape {list(local_part(weight).shape)}, but a rank has {each} slots"
            )


def _plan(group: Group, targets: list[list[int]], num_slots: int) -> Plan:
    """A plan that gives each slot in `targets[token]` a row, in the order of the slots."""
    width = max(map(len, targets), default=1)
    padded = [slots + [-1] * (width - len(slots)) for slots in targets]
    ids = torch.tensor(padded, dtype=torch.int64, device=group.device).view(len(targets), width)
    return group._plan_uncounted(ids, num_slots)


@torch.no_grad()
def move_experts(
    group: Group,
    weights: Iterable[Tensor],
    old: Placement,
    new: Placement,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Turns `weights`, each [slots, ...] as `old` says, into what `new` says. Collective.

    Their gradients and their state in `optimizer` move too. All change in place, and only once
    every transfer has succeeded. Only slots that change travel, and empty ones become zero.
    """
    with group.rejecting():
        tensors = list(weights)
        _check(group, tensors, old, new)
        before, after = len(old.slots[0]), len(new.slots[0])
        for weight in tensors.copy():
            state = optimizer.state.get(weight, {}) if optimizer else {}
            tensors += [
                value
                for value in (weight.grad, *(state[name] for name in sorted(state)))
                if isinstance(value, Tensor) and value.shape[:1] == weight.shape[:1]
            ]
        if before != after and any(local_part(tensor) is not tensor for tensor in tensors):
            raise ValueError("a DTensor cannot change its number of slots")

        holders, sources = _holders(group, old), {}
        for expert, slots in _holders(group, new).items():
            if not holders[expert]:
                raise ValueError(
                    f"expert {expert} has no slot on a live rank; load it from a checkpoint"
                )
            for slot in slots:
                rank, place = divmod(slot, after)
                if old.slots[rank][place : place + 1] != (expert,):
                    near = [holder for holder in holders[expert] if holder // before == rank]
                    sources[slot] = (near or holders[expert])[slot % len(near or holders[expert])]
        sent = [slot for slot, source in sorted(sources.items()) if source // before == group.rank]
        read = [sources[slot] % before for slot in sent]
        written = [slot % after for slot in sorted(sources) if slot // after == group.rank]

        plan = _plan(group, [[slot] for slot in sent], group.num_ranks * after)
        arrived = [group.dispatch(local_part(tensor)[read], plan)[0] for tensor in tensors]
        group.check()

    empty = [place for place, expert in enumerate(new.slots[group.rank]) if expert < 0]
    for tensor, rows in zip(tensors, arrived, strict=True):
        if before != after:
            resized = tensor.new_zeros((after, *tensor.shape[1:]))
            resized[:before] = tensor[:after]
            tensor.set_(resized)  # type: ignore[call-overload]
        local_part(tensor)[written] = rows
        local_part(tensor)[empty] = 0


@torch.no_grad()
def sum_replica_gradients(group: Group, weights: Iterable[Tensor], placement: Placement) -> None:
    """Gives every slot of an expert the sum of its slots' gradients, bit for bit. Collective.

    Replicas then take the same optimiser step, and so stay equal.
    """
    with group.rejecting():
        tensors = [weight for weight in weights if weight.requires_grad]
        _check(group, tensors, placement)
        each = len(placement.slots[0])
        replicas = [slots for slots in _holders(group, placement).values() if len(slots) > 1]
        mine = sorted(
            slot % each for slots in replicas for slot in slots if slot // each == group.rank
        )
        # An expert is a token of its first slot's rank, and chooses all its slots.
        led = [slots for slots in replicas if slots[0] // each == group.rank]
        plan = _plan(group, led, group.num_ranks * each)
        for weight in tensors:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [local_part(weight.grad) for weight in tensors]
        sums = [
            group.dispatch(group.combine(g[mine], plan, invariant=True), plan)[0] for g in gradients
        ]
        group.check()
    for gradient, rows in zip(gradients, sums, strict=True):
        gradient[mine] = rows
