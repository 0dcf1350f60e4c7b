"""Dispatch and combine are each other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from fanfold import _arguments
from fanfold._endpoint import Endpoint
from fanfold.plan import Plan


def _tracks(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def fan_out(
    endpoint: Endpoint, plan: Plan, arrays: Sequence[torch.Tensor], values: torch.Tensor | None
) -> Sequence[torch.Tensor]:
    if not _tracks(values, *arrays):
        return endpoint.fan_out(plan, arrays, values)
    outputs: Sequence[torch.Tensor] = _FanOut.apply(endpoint, plan, values, *arrays)
    return outputs


def fold(
    endpoint: Endpoint,
    plan: Plan,
    rows: torch.Tensor,
    weights: torch.Tensor | None,
    values: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not _tracks(rows, weights, values):
        return endpoint.fold(plan, rows, weights, values)
    tokens, returned = _Fold.apply(endpoint, plan, rows, weights, values)
    return tokens, returned


def _no_columns(like: torch.Tensor, count: int) -> torch.Tensor:
    """A payload for values that travel alone."""
    return like.new_empty((count, 0))


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, endpoint: Endpoint, plan: Plan, values: torch.Tensor | None, *arrays: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.endpoint, ctx.plan = endpoint, plan
        outputs = endpoint.fan_out(plan, arrays, values)
        inputs = zip(outputs, (*arrays, values), strict=False)
        ctx.mark_non_differentiable(*(out for out, given in inputs if not _wants_gradient(given)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, _, for_values, *for_arrays = ctx.needs_input_grad
        pending = gradients[-1] if for_values else None
        results: list[torch.Tensor | None] = [None] * len(for_arrays)
        value_gradient = None
        for index in (index for index, needed in enumerate(for_arrays) if needed):
            rows = _arguments.summed("the gradient of a dispatched array", gradients[index])
            results[index], returned = fold(ctx.endpoint, ctx.plan, rows, None, pending)
            if pending is not None:
                value_gradient, pending = returned, None
        if pending is not None:
            rows = _no_columns(pending, ctx.plan.num_rows)
            _, value_gradient = fold(ctx.endpoint, ctx.plan, rows, None, pending)
        return None, None, value_gradient, *results


def _wants_gradient(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        endpoint: Endpoint,
        plan: Plan,
        rows: torch.Tensor,
        weights: torch.Tensor | None,
        values: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        ctx.endpoint, ctx.plan = endpoint, plan
        if weights is not None:
            ctx.save_for_backward(rows, weights)
        return endpoint.fold(plan, rows, weights, values)

    @staticmethod
    def backward(
        ctx: Any, gradient: torch.Tensor, value_gradient: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        # Activation checkpointing lets saved tensors be unpacked only once.
        saved = ctx.saved_tensors
        row_gradient = weight_gradient = None
        if saved:
            row_gradient, weight_gradient = _scale(ctx, gradient, *saved)
            gradient = _no_columns(gradient, ctx.plan.num_tokens)
        delivered = None
        if not saved or value_gradient is not None:
            rows, *rest = fan_out(ctx.endpoint, ctx.plan, [gradient], value_gradient)
            row_gradient = row_gradient if saved else rows
            delivered = rest[0] if rest else None
        return None, None, row_gradient, weight_gradient, delivered


@once_differentiable
def _scale(
    ctx: Any, gradient: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    endpoint: Endpoint = ctx.endpoint
    return endpoint.scale(ctx.plan, gradient, rows, weights)
