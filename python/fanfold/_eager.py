"""A group's calls outside torch.compile: one native call each, to which autograd is attached."""

from collections.abc import Sequence
from typing import Any

import torch

from fanfold import _core, _gradients
from fanfold._gradients import (
    FORWARD,
    NO_OPTIONS,
    NOT_QUANTISED,
    Options,
    Origin,
    Quantising,
    needs_gradient,
)
from fanfold.plan import Plan
from fanfold.quantised import QuantisedRows, stand_in_for

Tensor = torch.Tensor


class Eager:
    """See `_gradients.Calls`."""

    def __init__(self, core: _core.Group, device: torch.device) -> None:
        self._core = core
        # Made once, so that a stand-in for quantised rows launches nothing.
        with torch.inference_mode(False):
            self._nan = torch.full((), torch.nan, dtype=torch.bfloat16, device=device)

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
        tracks = needs_gradient(values, *arrays)
        mode = origin.array is not None or torch.is_grad_enabled(), tracks, *origin, None
        outputs, plan, number, global_scale = self._core.dispatch(
            arrays, route, options, values, quantising, defer, mode
        )
        name, scale_layout, _ = quantising
        if name is not None:
            narrow = outputs[0], outputs.pop()
            outputs[0] = stand_in_for(arrays[0], plan.row_shape, self._nan)
        if tracks:
            inputs = *arrays, values
            tracked = [i for i, x in enumerate(inputs) if x is not None and x.requires_grad]
            record = self, plan, number, tracked, [outputs[i] for i in tracked]
            for index, output in zip(tracked, _attach_dispatch(record, *inputs), strict=True):
                outputs[index] = output
        if name is not None:
            return [
                QuantisedRows(*narrow, outputs[0], name, scale_layout, global_scale),
                *outputs[1:],
            ], plan
        return outputs, plan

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
        tracks = needs_gradient(rows, weights, values, into, *addends)
        sums, returned, number = self._core.combine(
            rows,
            plan,
            weights,
            values,
            [*addends],
            invariant,
            into,
            defer,
            (False, tracks, *origin, None),
        )
        if tracks:
            record = self, plan, number, (sums, returned)
            sums, returned = _attach_combine(record, rows, weights, values, *addends)
        return sums, returned

    def combine_backward(
        self, gradient: Tensor, plan: Plan, rows: Tensor, weights: Tensor, origin: Origin
    ) -> tuple[Tensor, Tensor]:
        return self._core.combine_backward(
            gradient, plan, rows, weights, (True, False, *origin, None)
        )


# The call has been made by now. Its outputs come in a record, so autograd takes them for new ones.


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        *ctx.call, ctx.tracked, outputs = record
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        calls, plan, number = ctx.call
        by_input = dict(zip(ctx.tracked, given, strict=True))
        gradients = [by_input.get(index) for index in range(len(ctx.needs_input_grad) - 1)]
        return None, *_gradients.of_dispatch(calls, plan, number, gradients)


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, record: tuple[Any, ...], rows: Tensor, weights: Tensor | None, *_: Tensor | None
    ) -> Any:
        *ctx.call, outputs = record
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        calls, plan, number = ctx.call
        gradients = _gradients.of_combine(calls, plan, number, given, ctx.saved_tensors)
        return None, *gradients, *[given[0] for _ in ctx.needs_input_grad[4:]]


# Function.apply spends 3 µs on torch.func's wrappers before it calls these. No input can be one.
_attach_dispatch = super(torch.autograd.Function, _Dispatch).apply
_attach_combine = super(torch.autograd.Function, _Combine).apply
