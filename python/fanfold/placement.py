"""Which rank holds which experts."""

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
