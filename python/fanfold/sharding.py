"""How a layer's experts are divided among a group's ranks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fanfold._gradients import Origin
from fanfold.group import Group
from fanfold.placement import Placement
from fanfold.plan import Plan

Tensor = torch.Tensor
#: From rows and their plan to the experts' output for each row.
Compute = Callable[[Tensor, Plan], Tensor]


def is_distributed(tensor: Tensor) -> bool:
    # Importing DTensor takes half a second, which local groups are spared.
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return local


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / ctx.divisor, None


class Shard:
    """One rank's run of consecutive experts. If they divide unevenly, the last ranks have fewer.

    Between processes a weight is a DTensor of all experts. In a local group it is a plain tensor of
    `size` experts, of which the spare ones are zero.
    """

    def __init__(
        self,
        group: Group,
        num_experts: int,
        capacity: int | None = None,
        average_gradients: bool | None = None,
    ) -> None:
        self.group, self.num_experts, self.capacity = group, num_experts, capacity
        self.mesh = group.mesh
        self.average_gradients = (
            self.mesh is not None if average_gradients is None else average_gradients
        )
        #: Experts that each rank has room for.
        self.size = math.ceil(num_experts / group.num_ranks)
        self.first = min(group.rank * self.size, num_experts)
        #: Experts that this rank has.
        self.count = min(self.size, num_experts - self.first)
        self._placement = None
        if num_experts % group.num_ranks:
            slots = torch.arange(self.size * group.num_ranks, device="cpu").view(
                group.num_ranks, -1
            )
            self._placement = Placement(
                slots.where(slots < num_experts, -1), num_experts, group.device
            )

    def __deepcopy__(self, memo: object) -> "Shard":
        """A copy of a model runs on the same group."""
        return self

    def on(self, group: Group, capacity: int | None = None) -> "Shard":
        """The same experts on a group that replaces this one's."""
        old, new = ((g.rank, g.num_ranks, g.device, g._family is None) for g in (self.group, group))
        if old != new:
            raise ValueError(
                f"the experts are sharded for {self.group}, so their new group must be of the same "
                f"kind, size and device and give this process the same rank, unlike {group}"
            )
        capacity = self.capacity if capacity is None else capacity
        return Shard(group, self.num_experts, capacity, self.average_gradients)

    def wrap(self, mine: Tensor) -> Tensor:
        """The weight whose part on this rank is the first `count` experts of `mine`."""
        mine = mine[: self.count].to("meta" if mine.is_meta else self.group.device, copy=True)
        if self.mesh is None:
            spare = mine.new_zeros((self.size - self.count, *mine.shape[1:]))
            return torch.cat([mine, spare]) if len(spare) else mine.contiguous()
        from torch.distributed import tensor as distributed

        whole = torch.empty((self.num_experts, *mine.shape[1:]), device="meta")
        return distributed.DTensor.from_local(
            mine.contiguous(),
            self.mesh,
            [distributed.Shard(0)],
            shape=whole.shape,
            stride=whole.stride(),
        )

    def take(self, weight: Tensor) -> torch.nn.Parameter:
        """This rank's share of all experts' weight, on the group's device."""
        return torch.nn.Parameter(self.wrap(weight.detach()[self.first :]), weight.requires_grad)

    def use(self, weight: Tensor) -> Tensor:
        """The `count` experts that this rank computes with."""
        local = local_part(weight)
        if self.average_gradients and local.requires_grad and torch.is_grad_enabled():
            local = _DivideGradient.apply(local, self.group.num_ranks)
        return local if len(local) == self.count else local[: self.count]

    def adapt_state(self, state: dict[str, Any], keys: Sequence[str]) -> None:
        """Lets a state dict hold all experts, or this rank's as a plain tensor (format 1)."""
        for key in keys:
            value = state.get(key)
            if not isinstance(value, Tensor) or is_distributed(value) or value.dim() == 0:
                continue
            if len(value) == self.num_experts:
                state[key] = self.wrap(value.detach()[self.first :])
            elif len(value) == self.size and self.mesh is not None:
                state[key] = self.wrap(value.detach())

    def apply(
        self,
        tokens: tuple[Tensor, Tensor, Tensor | None],
        compute: Compute,
        weights: Sequence[Tensor],
        pad_multiple: int = 1,
        layer: Tensor | None = None,
    ) -> Tensor:
        """Sends x by its ids, has `compute` run `weights` on the rows, and combines them.

        Ranks compare `layer`, an int64 on the device, if it is given.
        """
        x, ids, factors = tokens
        dtype = weights[0].dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        table = None if self._placement is None else self._placement._table
        options = self.num_experts, pad_multiple, self.capacity, None, None, table
        (rows,), plan = self.group._dispatch(
            [x.to(dtype)], ids, options, origin=Origin(layer, None)
        )
        if self.count == 0 or plan.num_rows == 0:
            # GEMMs refuse an empty batch, and every rank's backward pass needs the same calls.
            out = rows + sum(weight.flatten()[:0].sum() for weight in weights)
        else:
            out = compute(rows, plan)
        y: Tensor = self.group.combine(out.to(dtype), plan, factors)
        return y.to(x.dtype)
