"""Dispatch and combine are each other's gradient. Eager and compiled code share these formulas."""

from collections.abc import Sequence
from typing import Protocol

import torch

from fanfold import _arguments
from fanfold._endpoint import Summing
from fanfold.plan import Plan
from fanfold.quantised import Narrowing

Tensor = torch.Tensor


class Calls(Protocol):
    """Differentiable forms of an endpoint's calls."""

    def fan_out(
        self,
        plan: Plan,
        arrays: Sequence[Tensor],
        values: Tensor | None,
        narrowing: Narrowing = ...,
    ) -> Sequence[Tensor]:
        """The rows of each array, then their values. Quantised rows are a stand-in, and their
        elements and scales come last."""

    def fold(self, plan: Plan, rows: Tensor, summing: Summing) -> tuple[Tensor, Tensor | None]: ...

    def scale(
        self, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]: ...


def with_stand_in(plan: Plan, tokens: Tensor, outputs: list[Tensor]) -> list[Tensor]:
    """Puts an endpoint's quantised outputs in the order of `Calls.fan_out`."""
    stand_in = tokens.new_full((), torch.nan).expand(plan.row_shape + tokens.shape[1:])
    return [stand_in, *outputs[2:], *outputs[:2]]


def of_fan_out(
    calls: Calls,
    plan: Plan,
    gradients: Sequence[Tensor],
    for_arrays: Sequence[bool],
    for_values: bool,
) -> tuple[list[Tensor | None], Tensor | None]:
    pending = gradients[len(for_arrays)] if for_values else None
    results: list[Tensor | None] = [None] * len(for_arrays)
    value_gradient = None
    for index in (index for index, needed in enumerate(for_arrays) if needed):
        rows = _arguments.summed("the gradient of a dispatched array", gradients[index])
        results[index], returned = calls.fold(plan, rows, Summing(values=pending))
        if pending is not None:
            value_gradient, pending = returned, None
    if pending is not None:
        # Values that travel alone need rows without columns to travel with.
        _, value_gradient = calls.fold(
            plan, pending.new_empty((*plan.row_shape, 0)), Summing(values=pending)
        )
    return results, value_gradient


def of_fold(
    calls: Calls,
    plan: Plan,
    gradient: Tensor,
    value_gradient: Tensor | None,
    rows_and_weights: Sequence[Tensor],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the rows, the weights and the values."""
    if not rows_and_weights:
        row_gradient, *delivered = calls.fan_out(plan, [gradient], value_gradient)
        return row_gradient, None, delivered[0] if delivered else None
    row_gradient, weight_gradient = calls.scale(plan, gradient, *rows_and_weights)
    if value_gradient is None:
        return row_gradient, weight_gradient, None
    no_columns = gradient.new_empty((plan.num_tokens, 0))
    return row_gradient, weight_gradient, calls.fan_out(plan, [no_columns], value_gradient)[1]
