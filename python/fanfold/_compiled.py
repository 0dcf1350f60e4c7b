"""What torch.compile traces in place of a group's calls.

A call becomes an operator if the native checks accept its outline. Any other breaks the graph and
runs eagerly, so a wrong one raises and is counted exactly as it is without compiling.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fanfold import _core
from fanfold._gradients import Calls, Options, Origin, Quantising
from fanfold._operators import Operators, reject_op
from fanfold._registry import CORES
from fanfold.group import Group
from fanfold.plan import LAYOUTS, OVERFLOWS, ROUTING_KINDS, PlacementTable, Plan, PlanSpec

Tensor = torch.Tensor

#: A size's present value, which adds no guard. PyTorch renamed it after 2.11.
_hint = (
    getattr(symbolic_shapes, "guarding_hint_or_throw", None) or vars(symbolic_shapes)["size_hint"]
)


def _outline(value: Any) -> tuple[Any, ...]:
    """An argument as constants, which is all that a function can take while it is being traced."""
    if isinstance(value, Tensor):
        if hasattr(value, "device_mesh"):
            return "other", None
        return "tensor", [_hint(size) for size in value.shape], value.dtype, value.device
    if isinstance(value, Plan):
        return "plan", [_outline(field) for field in value._spec]
    if isinstance(value, PlacementTable):
        return "table", [_outline(field) for field in value]
    if isinstance(value, (tuple, list)):
        return "tuple" if isinstance(value, tuple) else "list", [_outline(item) for item in value]
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return "other", _hint(value)
    return "other", guard_scalar(value) if isinstance(value, float) else value


def _restore(outline: tuple[Any, ...]) -> Any:
    kind, content, *rest = outline
    if kind == "tensor":
        return _core.TensorOutline(content, *rest)
    if kind == "other":
        return content
    items = [_restore(item) for item in content]
    if kind == "plan":
        return Plan(PlanSpec(*items), None, None, (), ())
    return PlacementTable(*items) if kind == "table" else tuple(items) if kind == "tuple" else items


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _find_problem(number: int, check: str, outline: tuple[Any, ...]) -> str | None:
    try:
        getattr(CORES[number], check)(*_restore(outline))
    except (TypeError, ValueError) as error:
        return str(error)
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _reject_unless_graphs_may_break(number: int) -> None:
    translator = InstructionTranslator.current_tx()
    if translator.one_graph or torch._dynamo.utils._get_error_on_graph_break():
        CORES[number].reject()


def leave_graph(group: Group, problem: str) -> None:
    """With fullgraph=True this fails the compilation, which then counts as a refused call."""
    if not torch.compiler.is_dynamo_compiling():
        raise ValueError(problem)
    _reject_unless_graphs_may_break(_hint(group._number))
    torch._dynamo.graph_break(msg=problem)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def eagerly(target: Calls | _core.Group, method: str, *arguments: Any) -> Any:
    return getattr(target, method)(*arguments)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe_storage(domain_size: int, window_bytes: int, *spec: int) -> tuple[Any, ...]:
    return _core.describe_storage(spec, domain_size, window_bytes)


def _new_plan(group: Group, ids: Tensor, options: Options) -> tuple[Plan, int]:
    """A plan that lacks its storage, and the size of that."""
    num_experts, pad_multiple, capacity, on_overflow, layout, placement = options
    tokens, columns = ids.shape
    table, _, slots, experts, fingerprint = placement or (None, 0, 0, num_experts or columns, 0)
    kind, layout = (
        ROUTING_KINDS.get(ids.dtype, ROUTING_KINDS[torch.int64]),
        LAYOUTS.index(layout or "expert"),
    )
    rest = pad_multiple or 1, capacity, OVERFLOWS.index(on_overflow or "raise"), slots, fingerprint
    spec = PlanSpec(
        group._number, group.rank, group.num_ranks, kind, tokens, columns, experts, layout, *rest
    )
    # One graph then serves all token counts up to the next power of two.
    most_tokens = 1
    while most_tokens < tokens:
        most_tokens *= 2
    sizing = 0, 0, group.num_ranks, kind, most_tokens, columns, experts, layout, 1, 0, 0, slots, 0
    sizes = [guard_scalar(size) for size in (group.domain_size, group._window_bytes, *sizing)]
    storage_bytes, field_offsets = _describe_storage(*sizes)
    return Plan(spec, None, table, field_offsets, spec.row_shape), storage_bytes


def _lacks_capacity(capacity: Any) -> str | None:
    return (
        "compiled code needs a capacity, as an integer"
        if not isinstance(capacity, (int, torch.SymInt))
        else None
    )


def dispatch(
    group: Group,
    arrays: list[Any],
    route: Any,
    options: Options,
    values: Any,
    quantising: Quantising,
    defer: Any,
    origin: Origin,
) -> Any:
    arguments = arrays, route, options, values, quantising
    is_planned = isinstance(route, Plan)
    problem = (
        _find_problem(_hint(group._number), "check_dispatch", _outline(arguments))
        or _lacks_capacity(route._spec.capacity if is_planned else options[2])
        or ("defer cannot be compiled" if defer else None)
    )
    if problem:
        leave_graph(group, problem)
        return eagerly(group._eager, "dispatch", *arguments, defer, origin)
    operators = Operators(group._number)
    if is_planned:
        return operators.dispatch(*arguments, origin=origin)
    plan, storage_bytes = _new_plan(group, route, options)
    return operators.dispatch_on(
        plan, route, storage_bytes, arrays, values, quantising, origin
    ), plan


def combine(
    group: Group,
    rows: Any,
    plan: Any,
    weights: Any,
    values: Any,
    addends: Sequence[Any],
    invariant: Any,
    into: Any,
    defer: Any,
) -> Any:
    arguments = rows, plan, weights, values, list(addends)
    problem = (
        _find_problem(_hint(group._number), "check_combine", _outline(arguments))
        or _lacks_capacity(plan._spec.capacity)
        or ("defer and into cannot be compiled" if defer or into is not None else None)
    )
    if problem:
        leave_graph(group, problem)
        return eagerly(group._eager, "combine", *arguments, invariant, into, defer)
    return Operators(group._number).combine(*arguments, invariant)


def reject(group: Group) -> None:
    reject_op(group._number)
