"""Dispatch and combine are each other's gradient. Eager and compiled code share these formulas."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fanfold.plan import Plan
from fanfold.quantised import QuantisedRows

Tensor = torch.Tensor

#: num_experts, pad_multiple, capacity, on_overflow, layout and the placement's table.
Options = tuple[Any, ...]
NO_OPTIONS: Options = (None,) * 6
#: quantise, scale_layout and global_scale.
Quantising = tuple[Any, Any, Any]
NOT_QUANTISED: Quantising = (None, "rows", None)


class Origin(NamedTuple):
    """What a call belongs to. Ranks compare it."""

    #: In a backward call the forward call's number, or None if that call made the plan. In a
    #: forward call, the number of its layer if it has one.
    number: Tensor | None
    #: Which of the forward call's arrays it concerns, or None in a forward call.
    array: int | None


FORWARD = Origin(None, None)


class Calls(Protocol):
    """A group's calls, in a form that autograd follows. Group documents their arguments."""

    def dispatch(
        self,
        arrays: list[Any],
        route: Any,
        options: Options = NO_OPTIONS,
        values: Any = None,
        quantising: Quantising = NOT_QUANTISED,
        defer: Any = False,
        origin: Origin = FORWARD,
    ) -> tuple[list[Tensor | QuantisedRows], Plan]:
        """The rows of each array and then their values, and the plan."""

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
    ) -> tuple[Tensor, Tensor | None]: ...

    def combine_backward(
        self, gradient: Tensor, plan: Plan, rows: Tensor, weights: Tensor, origin: Origin
    ) -> tuple[Tensor, Tensor]:
        """The gradients of a weighted combine's rows and weights. Autograd does not follow it."""


def needs_gradient(*inputs: Any) -> bool:
    """The inputs have yet to be checked, so they may be anything."""
    if torch.is_grad_enabled():
        for value in inputs:
            if value is not None and getattr(value, "requires_grad", False):
                return True
    return False


def of_dispatch(
    calls: Calls, plan: Plan, number: Tensor | None, gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """From the gradient of each array's rows and then of the values, where one is needed."""
    *of_rows, pending = gradients
    results: list[Tensor | None] = [None] * len(gradients)
    for index, rows in enumerate(of_rows):
        if rows is not None:
            origin = Origin(number, index)
            results[index], returned = calls.combine(rows, plan, values=pending, origin=origin)
            if pending is not None:
                results[-1], pending = returned, None
    if pending is not None:
        results[-1] = _return_values(calls, plan, pending, Origin(number, len(of_rows)))
    return results


def of_combine(
    calls: Calls,
    plan: Plan,
    number: Tensor,
    gradients: Sequence[Any],
    rows_and_weights: Sequence[Tensor],
) -> tuple[Any, Any, Any]:
    """From the gradients of the sums and the values, those of the rows, weights and values."""
    gradient, of_values = gradients
    origin = Origin(number, 0)
    if not rows_and_weights:
        delivered = calls.dispatch([gradient], plan, values=of_values, origin=origin)[0]
        return delivered[0], None, None if of_values is None else delivered[1]

    rows, weights = rows_and_weights
    if torch.is_grad_enabled():
        of_rows, of_weights = _of_weighted_sum(calls, plan, gradient, rows, weights, origin)
    else:
        of_rows, of_weights = calls.combine_backward(gradient, plan, rows, weights, origin)
    if of_values is not None:
        no_columns = gradient.new_empty((plan.num_tokens, 0))
        origin = Origin(number, 1)
        of_values = calls.dispatch([no_columns], plan, values=of_values, origin=origin)[0][1]
    return of_rows, of_weights, of_values


def _of_weighted_sum(
    calls: Calls, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor, origin: Origin
) -> tuple[Tensor, Any]:
    """As `combine_backward`, in steps that can be differentiated again."""
    spread: Any
    factors: Any
    spread, factors = calls.dispatch([gradient], plan, values=weights, origin=origin)[0]
    flat = (*plan.row_shape, rows.shape[len(plan.row_shape) :].numel())
    spread = spread.reshape(flat).float()
    of_rows = (spread * factors[..., None]).to(rows.dtype).view(rows.shape)
    return of_rows, _return_values(calls, plan, (spread * rows.reshape(flat)).sum(-1), origin)


def _return_values(calls: Calls, plan: Plan, values: Tensor, origin: Origin) -> Tensor | None:
    # Values that travel alone need rows without columns to travel with.
    no_columns = values.new_empty((*plan.row_shape, 0))
    return calls.combine(no_columns, plan, values=values, origin=origin)[1]
