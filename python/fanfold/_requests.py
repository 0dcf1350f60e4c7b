"""Checks the options of dispatch and combine, which must fit each other as well as their types."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from fanfold import _arguments, quantised
from fanfold._endpoint import PLAIN, Summing
from fanfold.placement import Placement
from fanfold.plan import LAYOUTS, ROUTING_KINDS, Plan, PlanSpec
from fanfold.quantised import Narrowing

Tensor = torch.Tensor

_OVERFLOWS = ("raise", "drop")
_MOST_ADDENDS = 2
_PLAIN_SUM = Summing()
#: num_experts, pad_multiple, capacity, on_overflow, layout and placement.
UNSET_PLAN_OPTIONS = (None, 1, None, "raise", "expert", None)


def plan_spec(
    routing: Tensor, num_ranks: int, options: tuple[Any, ...]
) -> tuple[PlanSpec, Tensor | None]:
    """The spec, and the placement's table."""
    num_experts, pad_multiple, capacity, on_overflow, layout, placement = options
    tokens, columns = routing.shape
    table, slots, fingerprint = None, 0, 0
    if placement is not None:
        _check_placement(placement, num_experts, num_ranks, routing.device)
        table, fingerprint = placement._table, placement._fingerprint
        num_experts = placement.num_experts
        slots = num_ranks * len(placement.slots[0])
    if num_experts is None and routing.dtype != torch.bool:
        raise TypeError("dispatch needs num_experts along with expert ids")
    spec = PlanSpec(
        ROUTING_KINDS[routing.dtype],
        tokens,
        columns,
        columns if num_experts is None else _arguments.integer("num_experts", num_experts),
        _arguments.option("layout", layout, LAYOUTS),
        _arguments.integer("pad_multiple", pad_multiple),
        None if capacity is None else _arguments.integer("capacity", capacity),
        _arguments.option("on_overflow", on_overflow, _OVERFLOWS) == 1,
        slots,
        fingerprint,
    )
    return spec, table


def _check_placement(
    placement: Any, num_experts: int | None, num_ranks: int, on: torch.device
) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a Placement, not {type(placement).__name__}")
    _arguments.tensor("the placement", placement._table, on)
    if len(placement.slots) != num_ranks or num_experts not in (None, placement.num_experts):
        raise ValueError(
            f"the placement is for {placement.num_experts} experts on {len(placement.slots)} ranks"
        )


def check_repeated_options(plan: Plan, options: tuple[Any, ...]) -> None:
    """A plan fixes its options. Repeating them is harmless; changing them would go unnoticed."""
    spec = plan._spec
    fixed = {
        "num_experts": spec.num_experts,
        "pad_multiple": spec.pad_multiple,
        "capacity": spec.capacity,
        "on_overflow": _OVERFLOWS[spec.drops],
        "layout": LAYOUTS[spec.layout],
    }
    for (name, value), given, unset in zip(
        fixed.items(), options, UNSET_PLAN_OPTIONS, strict=False
    ):
        if given not in (unset, value):
            raise ValueError(f"{name} is {given!r}, but the plan was made with {value!r}")
    if options[-1] is not None and getattr(options[-1], "_fingerprint", None) != spec.fingerprint:
        raise ValueError("the plan was made with another placement")


def narrowing(
    arrays: Sequence[Tensor], quantise: Any, scale_layout: Any, global_scale: Any
) -> Narrowing:
    if quantise is None and scale_layout == "rows" and global_scale is None:
        return PLAIN
    code = _arguments.option("quantise", quantise, quantised.NAMES)
    layout = _arguments.option("scale_layout", scale_layout, quantised.SCALE_LAYOUTS)
    first = arrays[0]
    if code and (first.dtype != torch.bfloat16 or first.dim() != 2):
        raise TypeError(
            f"quantise takes bfloat16 [tokens, hidden], not {first.dtype} {list(first.shape)}"
        )
    if (
        not code
        and layout
        and (len(arrays) < 2 or arrays[1].dim() != 2 or layout != quantised.COLUMNS)
    ):
        raise ValueError(
            'without quantise, scale_layout may be "columns", for a second array of scales'
        )
    if (quantise == "nvfp4") != (global_scale is not None):
        raise ValueError('"nvfp4" needs a global_scale, and no other format takes one')
    if isinstance(global_scale, Real):
        global_scale = float(global_scale)
        if not 0 < global_scale < torch.inf:
            raise ValueError(f"global_scale is {global_scale}; it must be positive and finite")
        global_scale = first.new_full((), global_scale, dtype=torch.float32)
    elif global_scale is not None:
        global_scale = _arguments.tensor("global_scale", global_scale, first.device)
        if global_scale.numel() != 1:
            raise ValueError(
                f"global_scale has shape {list(global_scale.shape)}; it must be one number"
            )
        global_scale = global_scale.detach().float().reshape(())
    return Narrowing(code, layout, global_scale)


def summing(
    rows: Tensor, plan: Plan, weights: Any, values: Any, addend: Any, invariant: Any
) -> Summing:
    if weights is None and values is None and addend is None and not invariant:
        return _PLAIN_SUM
    on = rows.device
    addends = (
        () if addend is None else tuple(addend) if isinstance(addend, tuple | list) else (addend,)
    )
    if len(addends) > _MOST_ADDENDS:
        raise ValueError(f"combine takes at most {_MOST_ADDENDS} addends, not {len(addends)}")
    for each in addends:
        like_the_sums("addend", each, rows, plan)
    return Summing(
        _arguments.numbers("weights", weights, on, plan._routing_shape),
        _arguments.numbers("values", values, on, plan.row_shape),
        addends,
        bool(invariant),
    )


def like_the_sums(name: str, value: Any, rows: Tensor, plan: Plan) -> Tensor:
    checked = _arguments.tensor(name, value, rows.device)
    shape = [plan.num_tokens, *rows.shape[len(plan.row_shape) :]]
    if checked.dtype != rows.dtype:
        raise TypeError(f"{name} is {checked.dtype}, but the rows are {rows.dtype}")
    if list(checked.shape) != shape:
        raise ValueError(f"{name} has shape {list(checked.shape)}; it must be {shape}")
    return checked
