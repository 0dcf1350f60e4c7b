"""A layer of experts: dispatch, grouped GEMMs and combine."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from fanfold.group import Group
from fanfold.placement import Placement

Tensor = torch.Tensor

#: Grouped GEMMs need every size, and every expert's rows, to be a multiple of 16 bytes.
_GEMM_MULTIPLE = 8


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def check_sizes(weight: Tensor) -> None:
    if any(size % _GEMM_MULTIPLE for size in weight.shape[1:]):
        raise ValueError(
            f"expert weights of shape {list(weight.shape[1:])} "
            f"are not multiples of {_GEMM_MULTIPLE}"
        )


class Shard:
    """One rank's run of consecutive experts. If they divide unevenly, the last have fewer."""

    def __init__(self, group: Group, num_experts: int) -> None:
        self.group, self.num_experts = group, num_experts
        #: Experts that each rank has room for.
        self.size = math.ceil(num_experts / group.num_ranks)
        self._placement = None
        if num_experts % group.num_ranks:
            slots = torch.arange(self.size * group.num_ranks).view(group.num_ranks, -1)
            self._placement = Placement(
                slots.where(slots < num_experts, -1), num_experts, group.device
            )

    def __deepcopy__(self, memo: object) -> "Shard":
        """A copy of a model runs on the same group."""
        return self

    def take(self, weight: Tensor) -> torch.nn.Parameter:
        """This rank's part of all experts' weight, on the group's device. Spare room is zero."""
        check_sizes(weight)
        mine = weight.detach()[self.group.rank * self.size :][: self.size].to(self.group.device)
        spare = mine.new_zeros((self.size - len(mine), *mine.shape[1:]))
        return torch.nn.Parameter(torch.cat([mine, spare]), weight.requires_grad)

    def apply(
        self,
        tokens: tuple[Tensor, Tensor, Tensor],
        gate_up_proj: Tensor,
        down_proj: Tensor,
        gate: Callable[[Tensor], Tensor],
        capacity: int | None = None,
    ) -> Tensor:
        """`tokens` is x, the ids and the weights, with any leading dimensions."""
        if not all(isinstance(array, Tensor) for array in tokens):
            self.group._refuse(TypeError, "x, topk_ids and topk_weights must be tensors")
        x, ids, weights = (torch.atleast_2d(array).flatten(0, -2) for array in tokens)
        if x.shape[1] != gate_up_proj.shape[2]:
            sizes = f"hidden size {x.shape[1]}, but the experts take {gate_up_proj.shape[2]}"
            self.group._refuse(ValueError, f"x has {sizes}")
        dtype = gate_up_proj.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        rows, plan = self.group.dispatch(
            x.to(dtype), ids, self.num_experts, _GEMM_MULTIPLE, capacity, placement=self._placement
        )
        if plan.num_rows == 0:
            # Grouped GEMMs refuse an empty batch, and the backward pass needs them on every rank.
            rows = F.pad(rows, (0, 0, 0, _GEMM_MULTIPLE))
        inner = gate(F.grouped_mm(rows, gate_up_proj.to(dtype).mT, offs=plan.offsets))
        out = F.grouped_mm(inner, down_proj.to(dtype).mT, offs=plan.offsets)
        y: Tensor = self.group.combine(out[: plan.num_rows], plan, weights)
        return y.to(x.dtype).view(tokens[0].shape)


class Experts(torch.nn.Module):
    """This rank's share of `num_experts` gated MLPs.

    `gate_up_proj` is [local experts, 2 * intermediate, hidden] with the gate's rows first, and
    `down_proj` is [local experts, hidden, intermediate]. Their gradients cover the tokens of all
    ranks. `gate` turns [rows, 2 * intermediate] into [rows, intermediate]. With a `capacity` of
    rows, a call never waits, and can be compiled or captured.
    """

    def __init__(
        self,
        group: Group,
        num_experts: int,
        hidden: int,
        intermediate: int,
        *,
        gate: Callable[[Tensor], Tensor] = swiglu,
        capacity: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if hidden % _GEMM_MULTIPLE or intermediate % _GEMM_MULTIPLE:
            raise ValueError(f"hidden and intermediate must be multiples of {_GEMM_MULTIPLE}")
        self.shard, self.gate, self.capacity = Shard(group, num_experts), gate, capacity
        # Ranks usually share a seed, and their experts must not come out alike.
        generator = torch.Generator(group.device).manual_seed(
            int(torch.randint(1 << 40, (), device="cpu")) + group.rank
        )

        def linear(outputs: int, inputs: int) -> torch.nn.Parameter:
            weight = torch.empty(self.shard.size, outputs, inputs, dtype=dtype, device=group.device)
            return torch.nn.Parameter(
                weight.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
            )

        self.gate_up_proj = linear(2 * intermediate, hidden)
        self.down_proj = linear(hidden, intermediate)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`x` is [..., hidden], and the others are [..., top-k]."""
        tokens = x, topk_ids, topk_weights
        return self.shard.apply(tokens, self.gate_up_proj, self.down_proj, self.gate, self.capacity)
