"""A layer of experts: dispatch, grouped GEMMs and combine."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fanfold.group import Group
from fanfold.plan import Plan
from fanfold.sharding import Shard, is_distributed, local_part

Tensor = torch.Tensor

#: Grouped GEMMs need every size, and every expert's rows, to be a multiple of 16 bytes.
_GEMM_MULTIPLE = 8
_WEIGHTS = ("gate_up_proj", "down_proj")


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class Experts(torch.nn.Module):
    """This rank's share of `num_experts` gated MLPs.

    `gate_up_proj` is [experts, 2 * intermediate, hidden] with the gate's rows first, and
    `down_proj` is [experts, hidden, intermediate]. Between processes they are DTensors. In a local
    group they hold only this rank's experts.

    Args:
        gate: Turns [rows, 2 * intermediate] into [rows, intermediate].
        capacity: With this many rows a call never waits, and can be compiled or captured.
        device: "meta" makes no weights, as does a default device of "meta".
        average_gradients: Whether a weight's gradient is the mean over the ranks, as DDP and FSDP
            give other weights, or the sum. The default is the mean between processes only.
    """

    gate_up_proj: torch.nn.Parameter
    down_proj: torch.nn.Parameter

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
        device: torch.device | str | None = None,
        average_gradients: bool | None = None,
    ) -> None:
        super().__init__()
        if hidden % _GEMM_MULTIPLE or intermediate % _GEMM_MULTIPLE:
            raise ValueError(f"hidden and intermediate must be multiples of {_GEMM_MULTIPLE}")
        wanted = torch.get_default_device() if device is None else torch.device(device)
        if device is not None and wanted.type not in ("meta", group.device.type):
            raise ValueError(f"device is {wanted}, but the group is on {group.device}")
        self.shard, self.gate = Shard(group, num_experts, capacity, average_gradients), gate
        for name, shape in zip(
            _WEIGHTS, ((2 * intermediate, hidden), (hidden, intermediate)), strict=True
        ):
            nothing = torch.empty(
                (), dtype=dtype, device=wanted if wanted.type == "meta" else group.device
            )
            setattr(
                self,
                name,
                torch.nn.Parameter(self.shard.wrap(nothing.expand(self.shard.count, *shape))),
            )
        self.register_load_state_dict_pre_hook(_adapt_state)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws one seed from PyTorch's generator. It gives the same experts on any rank count."""
        if self.down_proj.is_meta:
            return
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        for index, weight in enumerate((self.gate_up_proj, self.down_proj)):
            local, (first, *starts) = local_part(weight).zero_(), self._offsets(weight)
            part = tuple(
                slice(start, start + n) for start, n in zip(starts, local.shape[1:], strict=True)
            )
            bound, generator = weight.shape[2] ** -0.5, torch.Generator(local.device)
            for expert, mine in zip(range(first, self.shard.num_experts), local, strict=False):
                generator.manual_seed(seed + 2 * expert + index)
                mine.copy_(
                    local.new_empty(weight.shape[1:]).uniform_(-bound, bound, generator=generator)[
                        part
                    ]
                )

    def _offsets(self, weight: Any) -> tuple[int, ...]:
        """Where this rank's part begins in the whole weight, which FSDP may have cut further."""
        if not is_distributed(weight):
            return self.shard.first, 0, 0
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        return compute_local_shape_and_global_offset(
            weight.shape, weight.device_mesh, weight.placements
        )[1]

    def set_group(self, group: Group) -> None:
        """Goes on with a new group of the same ranks, as after an error or `Group.close`."""
        self.shard = self.shard.on(group)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """`x` is [..., hidden], and the others are [..., top-k]."""
        shard, given = self.shard, (x, topk_ids, topk_weights)
        if not all(isinstance(array, Tensor) for array in given):
            shard.group._refuse(TypeError, "x, topk_ids and topk_weights must be tensors")
        tokens, ids, factors = (torch.atleast_2d(array).flatten(0, -2) for array in given)
        if tokens.shape[1] != self.down_proj.shape[1]:
            sizes = f"hidden size {tokens.shape[1]}, but the experts take {self.down_proj.shape[1]}"
            shard.group._refuse(ValueError, f"x has {sizes}")
        gate_up, down = shard.use(self.gate_up_proj), shard.use(self.down_proj)

        def compute(rows: Tensor, plan: Plan) -> Tensor:
            offsets = plan.offsets[: shard.count]
            inner = self.gate(F.grouped_mm(rows, gate_up.to(rows.dtype).mT, offs=offsets))
            return F.grouped_mm(inner, down.to(rows.dtype).mT, offs=offsets)

        return shard.apply((tokens, ids, factors), compute, (gate_up, down), _GEMM_MULTIPLE).view(
            x.shape
        )


def _adapt_state(module: Experts, state: dict[str, Any], prefix: str, *_: object) -> None:
    module.shard.adapt_state(state, [prefix + name for name in _WEIGHTS])
