"""An endpoint's calls with autograd, outside torch.compile. Operators would cost more host time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fanfold import _gradients
from fanfold._endpoint import PLAIN, Endpoint, Summing
from fanfold.plan import Plan, PlanSpec
from fanfold.quantised import Narrowing

Tensor = torch.Tensor


def tracks(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


class Eager:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def plan(
        self,
        spec: PlanSpec,
        routing: Tensor,
        table: Tensor | None,
        arrays: Sequence[Tensor],
        narrowing: Narrowing,
    ) -> Plan:
        """With a capacity, the planning is left to the first fan-out, which may fuse the two."""
        plan = self.endpoint.new_plan(spec, routing, table)
        if spec.capacity is None:
            self.endpoint.make_plan(plan, arrays, narrowing)
        return plan

    def fan_out(
        self,
        plan: Plan,
        arrays: Sequence[Tensor],
        values: Tensor | None,
        narrowing: Narrowing = PLAIN,
        defer: bool = False,
    ) -> Sequence[Tensor]:
        outputs: Sequence[Tensor]
        if tracks(values, *arrays):
            outputs = _FanOut.apply(self, plan, narrowing, defer, values, *arrays)
        else:
            outputs = self.endpoint.fan_out(plan, arrays, values, narrowing, defer)
            if narrowing.format:
                outputs = _gradients.with_stand_in(plan, arrays[0], outputs)
        return outputs

    def fold(
        self,
        plan: Plan,
        rows: Tensor,
        summing: Summing,
        into: Tensor | None = None,
        defer: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        weights, values, addends, invariant = summing
        if not tracks(rows, weights, values, *addends):
            return self.endpoint.fold(plan, rows, summing, into, defer)
        tokens, returned = _Fold.apply(
            self, plan, invariant, defer, rows, weights, values, *addends
        )
        return tokens, returned

    def scale(
        self, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradients: tuple[Tensor, Tensor] = once_differentiable(self.endpoint.scale)(
            plan, gradient, rows, weights
        )
        return gradients


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        calls: Eager,
        plan: Plan,
        narrowing: Narrowing,
        defer: bool,
        values: Tensor | None,
        *arrays: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.calls, ctx.plan = calls, plan
        outputs = calls.fan_out(plan, arrays, values, narrowing, defer)
        tracked = {i for i, x in enumerate((*arrays, values)) if x is not None and x.requires_grad}
        ctx.mark_non_differentiable(*(out for i, out in enumerate(outputs) if i not in tracked))
        # Autograd would otherwise fill a gradient as large as the rows for each of those.
        ctx.set_materialize_grads(False)
        ctx.forms = [
            (out.shape, out.dtype) if i in tracked else None for i, out in enumerate(outputs)
        ]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        for_values, *for_arrays = ctx.needs_input_grad[4:]
        device = ctx.calls.endpoint.device
        gradients: list[Any] = [
            torch.zeros((), dtype=form[1], device=device).expand(form[0])
            if form and gradient is None
            else gradient
            for gradient, form in zip(given, ctx.forms, strict=True)
        ]
        results, values = _gradients.of_fan_out(
            ctx.calls, ctx.plan, gradients, for_arrays, for_values
        )
        return None, None, None, None, values, *results


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        calls: Eager,
        plan: Plan,
        invariant: bool,
        defer: bool,
        rows: Tensor,
        weights: Tensor | None,
        values: Tensor | None,
        *addends: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.calls, ctx.plan, ctx.num_addends = calls, plan, len(addends)
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return calls.endpoint.fold(
            plan, rows, Summing(weights, values, addends, invariant), None, defer
        )

    @staticmethod
    def backward(
        ctx: Any, gradient: Tensor, value_gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        gradients = _gradients.of_fold(
            ctx.calls, ctx.plan, gradient, value_gradient, ctx.saved_tensors
        )
        return None, None, None, None, *gradients, *[gradient] * ctx.num_addends
