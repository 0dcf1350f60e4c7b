"""Whatever a program passes is taken at its value, or refused with a typed error."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.testing._internal.two_tensor import TwoTensor

import fanfold
from cases import ID_TYPES
from worlds import assert_raised, in_processes, outcome_of

ARGUMENTS = ["x", "ids", "values", "out", "weights", "row values", "addend", "gradient"]


def round_trip(group, name=None, change=None):
    """Uses every kind of tensor argument, with `change` applied to the one called `name`."""

    def given(argument, tensor):
        return change(tensor) if argument == name else tensor

    numbers = torch.arange(1.0, 7, device=group.device).view(3, 2)
    ids = torch.tensor([[0, 1], [1, -1], [0, 0]], device=group.device)
    (rows, values), plan = group.dispatch(
        given("x", numbers), given("ids", ids), 2, values=given("values", numbers)
    )
    out = rows.clone().requires_grad_()
    y, returned = group.combine(
        given("out", out),
        plan,
        given("weights", numbers),
        addend=given("addend", numbers),
        values=given("row values", values),
    )
    if name == "gradient":
        y.backward(change(numbers))
    return y.tolist(), returned.tolist(), None if out.grad is None else out.grad.tolist()


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_result_of_a_collective_is_waited_for(name):
    def reduced(tensor):
        result = all_reduce(tensor.detach(), "max", dist.group.WORLD)
        assert isinstance(result, AsyncCollectiveTensor)
        return result

    def task(_rank):
        with fanfold.Group(None, "cpu") as group:
            rows_differ = name in ("out", "row values")
            change = (lambda t: AsyncCollectiveTensor(t.detach())) if rows_differ else reduced
            return round_trip(group, name, change) == round_trip(group, name, lambda t: t)

    assert in_processes(2, task) == [True, True]


def freed(tensor):
    view = torch.cat([tensor, tensor]).detach()[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


WITHOUT_MEMORY = {
    "a wrapper": lambda t: TwoTensor(t.detach(), t.detach()),
    "sparse": lambda t: t.detach().to_sparse(),
    "freed": freed,
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_tensor_without_memory_is_refused_and_counted(device, name, kind):
    (group,) = fanfold.Group.local(1, device)
    # So that a failure's report does not read the tensor.
    outcome = outcome_of(lambda _: round_trip(group, name, WITHOUT_MEMORY[kind]))(group)
    assert_raised(outcome, TypeError, "plain tensor|dense tensor|no memory")
    assert group._core.num_refused == 1
    assert round_trip(group)[0] == [[4, 8], [12, 16], [60, 72]]


class Tagged(torch.Tensor):
    pass


SAME_VALUES = {
    "a subclass": lambda t: t.as_subclass(Tagged),
    "a parameter": lambda t: torch.nn.Parameter(t.detach(), requires_grad=False),
    "a negated view": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize("kind", SAME_VALUES)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_other_forms_of_the_same_values(device, name, kind):
    (group,) = fanfold.Group.local(1, device)
    assert round_trip(group, name, SAME_VALUES[kind]) == round_trip(group, name, lambda t: t)


@pytest.mark.parametrize("dtype", ID_TYPES, ids=str)
@pytest.mark.parametrize("layout", ["expert", "token"])
def test_ids_of_any_integer_type(device, dtype, layout):
    (group,) = fanfold.Group.local(1, device)
    x, ids = torch.arange(2.0, device=device), torch.tensor([[127], [5]], device=device)
    rows, plan = group.dispatch(x, ids.to(dtype), 300, layout=layout)
    if layout == "token":
        assert torch.equal(plan.local_experts, ids)
    else:
        assert rows.tolist() == [1, 0]


def test_the_largest_unsigned_id_is_not_minus_one(device):
    (group,) = fanfold.Group.local(1, device)
    ids = torch.tensor([[2**64 - 1]], dtype=torch.uint64).to(device)
    with pytest.raises(fanfold.RoutingError, match="token 0"):
        group.dispatch(torch.ones(1, device=device), ids, 1)


def test_every_type_has_an_identity_of_its_own():
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    dtypes = sorted((dtype for dtype in dtypes if not str(dtype).startswith("torch.q")), key=str)
    ids = torch.zeros(1, 1, dtype=torch.int64)
    for index, first in enumerate(dtypes):
        for second in (other for other in dtypes[index:] if other.itemsize == first.itemsize):
            x = [torch.zeros(1, 16, dtype=torch.uint8).view(dtype) for dtype in (first, second)]
            groups = fanfold.Group.local(2, "cpu", window_bytes=fanfold.MIN_WINDOW_BYTES)
            outcome = fanfold.run(
                groups, outcome_of(lambda g, x=x: g.dispatch(x[g.rank], ids, 2)[0].dtype)
            )[0]
            assert (
                outcome == first if first == second else isinstance(outcome, fanfold.MismatchError)
            )


@pytest.mark.parametrize("as_tensor", [False, True], ids=["number", "tensor"])
@pytest.mark.parametrize("scale", [float("inf"), float("nan"), 0.0, -1.0, 1e39, 1e-42])
def test_a_global_scale_is_checked_in_either_form(few, scale, as_tensor):
    def body(group):
        x = torch.ones(1, 16, dtype=torch.bfloat16, device=group.device)
        given = (
            torch.tensor(scale, dtype=torch.float64, device=group.device) if as_tensor else scale
        )
        group.dispatch(x, x[:, :1].long(), 2, quantise="nvfp4", global_scale=given)

    kind = fanfold.ScaleError if as_tensor and few.device == "cuda" else ValueError
    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, kind, "global_scale", "positive and finite")


def test_quantised_rows_keep_their_global_scale(device):
    (group,) = fanfold.Group.local(1, device)
    x, scale = (
        torch.ones(1, 16, dtype=torch.bfloat16, device=device),
        torch.tensor(6.0, device=device),
    )
    rows, _ = group.dispatch(x, x[:, :1].long(), 2, quantise="nvfp4", global_scale=scale)
    scale.fill_(1)
    assert torch.equal(rows.dequantise(), x)


@pytest.mark.parametrize(
    "option", [{"pad_multiple": 1}, {"on_overflow": "raise"}, {"layout": "expert"}], ids=str
)
def test_a_default_value_does_not_override_a_plan(option):
    (group,) = fanfold.Group.local(1, "cpu")
    ids, options = (
        torch.zeros(1, 1, dtype=torch.int64),
        {"pad_multiple": 8, "on_overflow": "drop", "layout": "token"},
    )
    _, plan = group.dispatch(ids, ids, 1, capacity=8, **options)
    assert len(group.dispatch(ids, plan, **options)[0]) == 8
    with pytest.raises(ValueError, match="the plan was made with"):
        group.dispatch(ids, plan, **option)


@pytest.mark.parametrize("capacity", [None, 4])
def test_the_layout_by_token_with_ranks_that_differ_in_top_k(few, capacity):
    def body(group):
        ids = torch.tensor([[[0]], [[3, 1, 2]]][group.rank], device=group.device)
        x = torch.full((1,), group.rank + 1.0, device=group.device)
        rows, plan = group.dispatch(x, ids, 4, capacity=capacity, layout="token")
        return rows.tolist(), plan.local_experts.tolist()

    outcomes = few.run(2, outcome_of(body))
    if capacity is None:
        assert outcomes == [([1, 2], [[0, -1, -1], [-1, 1, -1]]), ([2], [[1, -1, 0]])]
    for outcome in outcomes if capacity else ():
        assert_raised(outcome, fanfold.MismatchError, "top-k", "width 1", "width 3")


def test_the_row_limit():
    (group,) = fanfold.Group.local(1, "cpu")
    ids, limit = torch.zeros(1, 1, dtype=torch.int64), 2**31 - 1025
    assert len(group.dispatch(ids[:, :0], ids, 1, capacity=limit)[0]) == limit
    with pytest.raises(ValueError, match=f"to {limit}"):
        group.dispatch(ids[:, :0], ids, 1, capacity=limit + 1)


def test_into_may_not_overlap_the_weights():
    (group,) = fanfold.Group.local(1, "cpu")
    weights = torch.ones(2, 2)
    rows, plan = group.dispatch(weights, weights.long(), 2)
    with pytest.raises(ValueError, match="overlap"):
        group.combine(rows, plan, weights, into=weights)


def test_what_inference_mode_made_works_outside_it(device):
    ids = torch.tensor([[0, 1]], device=device)
    with torch.inference_mode():
        (group,) = fanfold.Group.local(1, device)
        placement, registered = fanfold.Placement([[1, 0]], 2, device), group.empty((2, 8))
        _, plan = group.dispatch(ids, ids, capacity=2, placement=placement)
        group.report()
    group.waited_ns.zero_()
    registered.fill_(1)

    def layer(x):
        rows, _ = group.dispatch(x, plan)
        return group.combine(rows * registered * plan.offsets[:, None], plan)

    for function in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        x = torch.ones(1, 8, device=device, requires_grad=True)
        function(x).sum().backward()
        assert x.grad.unique().tolist() == [3]
    assert group.report().rows_per_expert == [0, 0]
