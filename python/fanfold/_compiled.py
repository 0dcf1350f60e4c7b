"""An endpoint's calls as PyTorch operators, for torch.compile.

An operator names its group by number, and its plan by the storage and the spec.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fanfold import _core, _gradients
from fanfold._endpoint import ENDPOINTS, PLAIN, Summing, empty_outputs
from fanfold.plan import Plan, PlanSpec
from fanfold.quantised import Narrowing

Tensor = torch.Tensor


def _spec_of(fields: Sequence[Any]) -> PlanSpec:
    """The fields are the group's number, its size, and then the spec."""
    spec = PlanSpec(*fields[2:])
    return spec._replace(drops=bool(spec.drops))


def _plan_of(fields: Sequence[int], storage: Tensor, table: Tensor | None) -> Plan:
    return Plan(_spec_of(fields), storage, table, fields[1])


@torch.library.custom_op("fanfold::plan", mutates_args=["storage"])
def plan_op(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    routing: Tensor,
    arrays: list[Tensor],
    quantise: int,
    global_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    endpoint = ENDPOINTS[fields[0]]
    plan = endpoint.new_plan(_spec_of(fields), routing.contiguous(), table, storage)
    endpoint.make_plan(plan, arrays, Narrowing(quantise, 0, global_scale))
    return plan.tokens_per_expert.clone(), plan.offsets.clone(), plan.num_dropped.reshape(1).clone()


@plan_op.register_fake
def _(fields: list[int], storage: Tensor, table: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    count = _plan_of(fields, storage, table)._num_segments
    forms = (count, torch.int64), (count, torch.int32), (1, torch.int64)
    return tuple(storage.new_empty(size, dtype=dtype) for size, dtype in forms)


@torch.library.custom_op("fanfold::fan_out", mutates_args=())
def fan_out_op(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    arrays: list[Tensor],
    values: Tensor | None,
    quantise: int,
    scale_layout: int,
    global_scale: Tensor | None,
) -> list[Tensor]:
    plan = _plan_of(fields, storage, table)
    narrowing = Narrowing(quantise, scale_layout, global_scale)
    outputs = ENDPOINTS[fields[0]].fan_out(plan, arrays, values, narrowing)
    return _gradients.with_stand_in(plan, arrays[0], outputs) if quantise else outputs


@fan_out_op.register_fake
def _(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    arrays: list[Tensor],
    values: Tensor | None,
    *how: Any,
) -> list[Tensor]:
    plan = _plan_of(fields, storage, table)
    outputs = empty_outputs(plan.row_shape, arrays, Narrowing(*how))
    outputs += [] if values is None else [values.new_empty(plan.row_shape)]
    return _gradients.with_stand_in(plan, arrays[0], outputs) if how[0] else outputs


@torch.library.custom_op("fanfold::fold", mutates_args=())
def fold_op(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    rows: Tensor,
    weights: Tensor | None,
    values: Tensor | None,
    addends: list[Tensor],
    invariant: bool,
) -> list[Tensor]:
    summing = Summing(weights, values, addends, invariant)
    tokens, returned = ENDPOINTS[fields[0]].fold(_plan_of(fields, storage, table), rows, summing)
    return [tokens] if returned is None else [tokens, returned]


@fold_op.register_fake
def _(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    rows: Tensor,
    weights: Tensor | None,
    values: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    plan = _plan_of(fields, storage, table)
    tokens = rows.new_empty((plan.num_tokens, *rows.shape[len(plan.row_shape) :]))
    return [tokens] if values is None else [tokens, values.new_empty(plan._routing_shape)]


@torch.library.custom_op("fanfold::scale", mutates_args=())
def scale_op(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    gradient: Tensor,
    rows: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    return ENDPOINTS[fields[0]].scale(_plan_of(fields, storage, table), gradient, rows, weights)


@scale_op.register_fake
def _(
    fields: list[int],
    storage: Tensor,
    table: Tensor | None,
    gradient: Tensor,
    rows: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), weights.new_empty(weights.shape)


def _restore(ctx: Any) -> tuple["Compiled", Plan, Sequence[Tensor]]:
    storage, table, *rest = ctx.saved_tensors
    return Compiled(*ctx.fields[:2]), _plan_of(ctx.fields, storage, table), rest


def _save_fan_out(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.fields, storage, table, arrays, values, *_ = inputs
    ctx.save_for_backward(storage, table)
    ctx.for_arrays = [array.requires_grad for array in arrays]
    ctx.for_values = values is not None and values.requires_grad
    tracked = [*ctx.for_arrays, ctx.for_values, False, False]
    ctx.mark_non_differentiable(
        *(out for out, needed in zip(output, tracked, strict=False) if not needed)
    )


def _fan_out_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    calls, plan, _ = _restore(ctx)
    results = _gradients.of_fan_out(calls, plan, gradients, ctx.for_arrays, ctx.for_values)
    return None, None, None, *results, None, None, None


def _save_fold(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.fields, storage, table, rows, weights, _, addends, _ = inputs
    ctx.num_addends = len(addends)
    ctx.save_for_backward(storage, table, *(() if weights is None else (rows, weights)))


def _fold_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    calls, plan, saved = _restore(ctx)
    results = _gradients.of_fold(
        calls, plan, gradients[0], gradients[1] if gradients[1:] else None, saved
    )
    return None, None, None, *results, [gradients[0]] * ctx.num_addends, None


fan_out_op.register_autograd(_fan_out_backward, setup_context=_save_fan_out)
fold_op.register_autograd(_fold_backward, setup_context=_save_fold)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _storage_bytes(ranks: int, domain_size: int, window_bytes: int, slots: int, *sizes: int) -> int:
    return _core.most_plan_bytes((*sizes, 1, 0, False, slots, 0), ranks, domain_size, window_bytes)


class Compiled:
    def __init__(
        self, number: int, num_ranks: int, domain_size: int = 0, window_bytes: int = 0
    ) -> None:
        """Only planning needs the last two."""
        self._number, self._num_ranks = number, num_ranks
        self._domain_size, self._window_bytes = domain_size, window_bytes

    def _naming(self, plan: Plan) -> tuple[list[int], Tensor, Tensor | None]:
        spec = plan._spec
        if spec.capacity is None:
            raise ValueError("compiled code needs a plan with a capacity")
        fields = [*spec[:6], spec.capacity, int(spec.drops), spec.num_slots, spec.fingerprint]
        return [self._number, self._num_ranks, *fields], plan._storage, plan._table

    def plan(
        self,
        spec: PlanSpec,
        routing: Tensor,
        table: Tensor | None,
        arrays: Sequence[Tensor],
        narrowing: Narrowing,
    ) -> Plan:
        # One graph then serves all token counts up to the next power of two.
        most_tokens = 1
        while most_tokens < spec.num_tokens:
            most_tokens *= 2
        sizes = (
            self._num_ranks,
            self._domain_size,
            self._window_bytes,
            spec.num_slots,
            spec.routing_kind,
            most_tokens,
            *spec[2:5],
        )
        size = _storage_bytes(*[guard_scalar(value) for value in sizes])
        plan = Plan(spec, routing.new_empty(size, dtype=torch.uint8), table, self._num_ranks)
        detached = [array.detach() for array in arrays]
        plan._counts = plan_op(
            *self._naming(plan), routing, detached, narrowing.format, narrowing.global_scale
        )
        return plan

    def fan_out(
        self,
        plan: Plan,
        arrays: Sequence[Tensor],
        values: Tensor | None,
        narrowing: Narrowing = PLAIN,
        defer: bool = False,
    ) -> Sequence[Tensor]:
        assert not defer
        outputs: list[Tensor] = fan_out_op(*self._naming(plan), list(arrays), values, *narrowing)
        return outputs

    def fold(self, plan: Plan, rows: Tensor, summing: Summing) -> tuple[Tensor, Tensor | None]:
        weights, values, addends, invariant = summing
        outputs = fold_op(*self._naming(plan), rows, weights, values, list(addends), invariant)
        return outputs[0], None if values is None else outputs[1]

    def scale(
        self, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradients: tuple[Tensor, Tensor] = scale_op(*self._naming(plan), gradient, rows, weights)
        return gradients
