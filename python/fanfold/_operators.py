"""A group's calls as PyTorch operators.

They are effects, so a compiler keeps each one, in order, even if nothing uses its result. An
operator names its group by number, and its plan by the spec and the storage.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._library.effects import EffectType

from fanfold import _gradients, quantised
from fanfold._gradients import FORWARD, NO_OPTIONS, NOT_QUANTISED, Options, Origin, Quantising
from fanfold._registry import CORES
from fanfold.plan import BY_TOKEN, LAYOUTS, MAP, OVERFLOWS, PlacementTable, Plan, PlanSpec
from fanfold.quantised import QuantisedRows

Tensor = torch.Tensor


def _plan_of(spec: Sequence[int], storage: Any, table: Tensor | None) -> Plan:
    named = PlanSpec(*spec)
    return Plan(named, storage, table, (), named.row_shape)


def _options_of(spec: PlanSpec, table: Tensor | None) -> Options:
    sizes = spec.num_ranks, spec.num_slots, spec.num_experts, spec.fingerprint
    names = OVERFLOWS[spec.on_overflow], LAYOUTS[spec.layout]
    placement = None if table is None else PlacementTable(table, *sizes)
    return spec.num_experts, spec.pad_multiple, spec.capacity, *names, placement


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _keep_from_recomputing() -> None:
    """For the node that is being traced. Effects cannot move into the backward graph, and PyTorch
    fails if activation checkpointing has marked one to do so."""
    torch.fx.traceback.get_current_meta().pop("recompute", None)


@torch.library.custom_op("fanfold::dispatch", mutates_args=())
def dispatch_op(
    group: int,
    spec: list[int],
    route: Tensor,
    table: Tensor | None,
    arrays: list[Tensor],
    values: Tensor | None,
    storage_bytes: int,
    quantise: str | None,
    scale_layout: str,
    scale_number: float | None,
    scale_tensor: Tensor | None,
    forward: Tensor | None,
    array: int | None,
    zeroes: bool,
    tracks: bool,
) -> list[Tensor]:
    """`route` is the routing if `storage_bytes` are given for a new plan, and else the storage.

    Returns the native call's outputs, and then those of these that exist: the global scale, the
    stand-in, the routing of the rows, and the new plan's storage or else the call's number.
    """
    plan = _plan_of(spec, route, table)
    options = _options_of(plan._spec, table) if storage_bytes else NO_OPTIONS
    quantising = quantise, scale_layout, scale_number if scale_tensor is None else scale_tensor
    mode = zeroes, tracks, forward, array, storage_bytes
    outputs, plan, number, global_scale = CORES[group].dispatch(
        arrays, route if storage_bytes else plan, options, values, quantising, False, mode
    )
    stand_in = quantised.stand_in_for(arrays[0], plan.row_shape) if quantise and tracks else None
    last = plan._storage if storage_bytes else number
    return _present(*outputs, global_scale, stand_in, plan._row_routing, last)


@dispatch_op.register_fake
def _(
    group: int,
    spec: list[int],
    route: Tensor,
    table: Tensor | None,
    arrays: list[Tensor],
    values: Tensor | None,
    storage_bytes: int,
    quantise: str | None,
    scale_layout: str,
    *rest: Any,
) -> list[Tensor]:
    _keep_from_recomputing()
    named, tracks = PlanSpec(*spec), rest[-1]
    shape = named.row_shape
    outputs = [array.new_empty(shape + array.shape[1:]) for array in arrays]
    if values is not None:
        outputs.append(route.new_empty(shape, dtype=torch.float32))
    if quantise:
        outputs[0], scales = quantised.empty_rows(arrays[0], shape, quantise, scale_layout)
        outputs.append(scales)
        outputs += [route.new_empty((), dtype=torch.float32)] if quantise == "nvfp4" else []
        outputs += [quantised.stand_in_for(arrays[0], shape)] if tracks else []
    elif scale_layout != "rows":
        scales = arrays[1]
        outputs[1] = quantised.empty_scales(
            scales, shape, scales.shape[1], scales.dtype, scale_layout
        )
    if storage_bytes and named.layout == BY_TOKEN:
        dtype = torch.bool if named.routing_kind == MAP else torch.int64
        outputs.append(route.new_empty(shape + route.shape[1:], dtype=dtype))
    if storage_bytes or tracks:
        outputs.append(route.new_empty(storage_bytes or 8, dtype=torch.uint8))
    return outputs


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.group, ctx.spec, route, table, arrays, values, plans, quantise, *_ = inputs
    ctx.save_for_backward(table, *((output[-1], None) if plans else (route, output[-1])))
    # For each array and then the values, the output whose gradient it needs.
    ctx.sources = [
        i if getattr(x, "requires_grad", False) else None for i, x in enumerate((*arrays, values))
    ]
    if quantise and ctx.sources[0] is not None:
        ctx.sources[0] = len(arrays) + (values is not None) + 1 + (quantise == "nvfp4")
    ctx.mark_non_differentiable(*(x for i, x in enumerate(output) if i not in ctx.sources))


def _dispatch_backward(ctx: Any, given: list[Tensor]) -> tuple[Any, ...]:
    table, storage, number = ctx.saved_tensors
    gradients = [None if index is None else given[index] for index in ctx.sources]
    plan = _plan_of(ctx.spec, storage, table)
    *arrays, values = _gradients.of_dispatch(Operators(ctx.group), plan, number, gradients)
    return None, None, None, None, arrays, values, *[None] * 9


@torch.library.custom_op("fanfold::combine", mutates_args=())
def combine_op(
    group: int,
    spec: list[int],
    storage: Tensor,
    table: Tensor | None,
    rows: Tensor,
    weights: Tensor | None,
    values: Tensor | None,
    addends: list[Tensor],
    invariant: bool,
    forward: Tensor | None,
    array: int | None,
    tracks: bool,
) -> list[Tensor]:
    """Returns those of these that exist: the sums, the values, and the call's number."""
    plan, mode = _plan_of(spec, storage, table), (False, tracks, forward, array, 0)
    return _present(
        *CORES[group].combine(rows, plan, weights, values, addends, invariant, None, False, mode)
    )


@combine_op.register_fake
def _(
    group: int,
    spec: list[int],
    storage: Tensor,
    table: Tensor | None,
    rows: Tensor,
    weights: Tensor | None,
    values: Tensor | None,
    *rest: Any,
) -> list[Tensor]:
    _keep_from_recomputing()
    named, tracks = PlanSpec(*spec), rest[-1]
    return _present(
        rows.new_empty((named.num_tokens, *rows.shape[len(named.row_shape) :])),
        None if values is None else rows.new_empty(named.routing_shape, dtype=torch.float32),
        storage.new_empty(8) if tracks else None,
    )


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.group, ctx.spec, storage, table, rows, weights, values, addends, *_ = inputs
    ctx.has_values, ctx.num_addends = values is not None, len(addends)
    ctx.save_for_backward(storage, table, output[-1], *(() if weights is None else (rows, weights)))


def _combine_backward(ctx: Any, given: list[Tensor]) -> tuple[Any, ...]:
    storage, table, number, *saved = ctx.saved_tensors
    gradients = given[0], given[1] if ctx.has_values else None
    plan = _plan_of(ctx.spec, storage, table)
    results = _gradients.of_combine(Operators(ctx.group), plan, number, gradients, saved)
    return None, None, None, None, *results, [given[0]] * ctx.num_addends, *[None] * 4


@torch.library.custom_op("fanfold::combine_backward", mutates_args=())
def combine_backward_op(
    group: int,
    spec: list[int],
    storage: Tensor,
    table: Tensor | None,
    gradient: Tensor,
    rows: Tensor,
    weights: Tensor,
    forward: Tensor | None,
    array: int | None,
) -> tuple[Tensor, Tensor]:
    plan, mode = _plan_of(spec, storage, table), (True, False, forward, array, 0)
    return CORES[group].combine_backward(gradient, plan, rows, weights, mode)


@combine_backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    *_, rows, weights, _, _ = arguments
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape, dtype=torch.float32)


@torch.library.custom_op("fanfold::reject", mutates_args=())
def reject_op(group: int) -> None:
    CORES[group].reject()


reject_op.register_fake(lambda group: None)
dispatch_op.register_autograd(_dispatch_backward, setup_context=_save_dispatch)
combine_op.register_autograd(_combine_backward, setup_context=_save_combine)
for _operator in dispatch_op, combine_op, combine_backward_op, reject_op:
    _operator.register_effect(EffectType.ORDERED)


class Operators:
    """See `_gradients.Calls`. It takes only plans with a capacity, and never defers."""

    def __init__(self, group: int) -> None:
        self._group = group

    def dispatch(
        self,
        arrays: list[Any],
        route: Any,
        options: Options = NO_OPTIONS,
        values: Any = None,
        quantising: Quantising = NOT_QUANTISED,
        defer: Any = False,
        origin: Origin = FORWARD,
    ) -> tuple[list[Any], Plan]:
        return self.dispatch_on(route, route._storage, 0, arrays, values, quantising, origin), route

    def dispatch_on(
        self,
        plan: Plan,
        route: Tensor,
        storage_bytes: int,
        arrays: list[Tensor],
        values: Tensor | None,
        quantising: Quantising,
        origin: Origin = FORWARD,
    ) -> list[Any]:
        """Dispatches, and with `storage_bytes` completes `plan` from the routing first."""
        name, scale_layout, scale = quantising
        scales = (None, scale.detach()) if isinstance(scale, Tensor) else (scale, None)
        tracks = _gradients.needs_gradient(values, *arrays)
        zeroes = origin.array is not None or torch.is_grad_enabled()
        naming = self._group, list(plan._spec), route, plan._table
        outputs: list[Any] = dispatch_op(
            *naming,
            arrays,
            values,
            storage_bytes,
            name,
            scale_layout,
            *scales,
            *origin,
            zeroes,
            tracks,
        )
        count = len(arrays) + (values is not None)
        rows, rest = [*outputs[:count]], [*outputs[count:]]
        if storage_bytes:
            plan._storage = rest.pop()
            plan._row_routing = rest.pop() if plan._spec.layout == BY_TOKEN else None
        elif tracks:
            rest.pop()
        if name is not None:
            stand_in = rest.pop() if tracks else quantised.stand_in_for(arrays[0], plan.row_shape)
            global_scale = rest[1] if name == "nvfp4" else None
            rows[0] = QuantisedRows(rows[0], rest[0], stand_in, name, scale_layout, global_scale)
        return rows

    def combine(
        self,
        rows: Any,
        plan: Plan,
        weights: Any = None,
        values: Any = None,
        addends: Sequence[Any] = (),
        invariant: Any = False,
        into: Any = None,
        defer: Any = False,
        origin: Origin = FORWARD,
    ) -> tuple[Tensor, Tensor | None]:
        tracks = _gradients.needs_gradient(rows, weights, values, *addends)
        naming = self._group, list(plan._spec), plan._storage, plan._table
        outputs = combine_op(
            *naming, rows, weights, values, list(addends), bool(invariant), *origin, tracks
        )
        return outputs[0], None if values is None else outputs[1]

    def combine_backward(
        self, gradient: Tensor, plan: Plan, rows: Tensor, weights: Tensor, origin: Origin
    ) -> tuple[Tensor, Tensor]:
        naming = self._group, list(plan._spec), plan._storage, plan._table
        gradients: tuple[Tensor, Tensor] = combine_backward_op(
            *naming, gradient, rows, weights, *origin
        )
        return gradients
