"""With a capacity, a layer compiles as one graph, forward and backward."""

import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch.utils.checkpoint import checkpoint

import fanfold
from cases import Case
from fanfold import _operators
from test_autograd import check_gradients, layer
from worlds import Processes, assert_raised, outcome_of


def compiled(function, backend="aot_eager"):
    def run(*arguments):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=backend)(*arguments)

    return run


@pytest.mark.parametrize("weighting", [{}, {"weighted": True}, {"with_values": True}], ids=str)
def test_gradients_of_a_compiled_layer(processes, weighting):
    case = Case((23, 9), 40, 2, 3, torch.float32, 4, capacity=80, **weighting)
    check_gradients(processes, case, compiled(layer))


def test_inductor_with_activation_checkpointing(processes):
    case = Case((23, 9), 40, 2, 3, torch.float32, 4, capacity=80, weighted=True)
    check_gradients(
        processes, case, compiled(lambda *a: checkpoint(layer, *a, use_reentrant=False), "inductor")
    )


def test_one_rank_may_run_eagerly_while_another_is_compiled(processes):
    case = Case((23, 9), 40, 2, 3, torch.float32, 4, capacity=80, weighted=True)
    check_gradients(
        processes,
        case,
        lambda c, group, *a: (compiled(layer) if group.rank else layer)(c, group, *a),
    )


def test_every_option_compiles_and_token_counts_may_change(device):
    torch.compiler.reset()
    (group,) = fanfold.Group.local(1, device)
    placement = fanfold.Placement([[2, 0, 1, 0]], 3, device)

    def everything(x, ids):
        rows, plan = group.dispatch(
            x, ids, capacity=32, layout="strided", placement=placement, quantise="fp8"
        )
        y = group.combine(rows.dequantise(), plan, addend=x, invariant=True)
        _, by_token = group.dispatch(x, ids, 3, capacity=len(x), layout="token")
        return y, plan.tokens_per_expert, by_token.local_experts, plan

    fast = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 10, 11, 12, 13, 14, 15, 16, 3, 6, 7):
        case = Case((tokens,), 128, 3, routing_kind="distinct")
        x, ids = case.x[0].to(device).requires_grad_(), case.routings[0].to(device)
        (*actual, plan), (*expected, _) = fast(x, ids), everything(x, ids)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert torch.autograd.grad(actual[0].sum(), x)[0].unique().tolist() == [3]
        assert group.combine(
            group.dispatch(torch.ones_like(x), plan)[0], plan
        ).unique().tolist() == [2]


def test_one_compiled_function_serves_many_groups_and_sizes():
    def round_trip(group, x, ids, experts, capacity):
        return group.combine(*group.dispatch(x, ids, experts, capacity=capacity))

    torch.compiler.reset()
    fast = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    for index in range(12):
        (group,) = fanfold.Group.local(1, "cpu")
        x, ids = torch.ones(4, 8), torch.zeros(4, 2, dtype=torch.int64)
        assert fast(group, x, ids, 2 + index % 2, 8 + index).unique().tolist() == [2]


def test_a_dispatch_without_a_capacity_is_refused(device):
    (group,) = fanfold.Group.local(1, device)
    ids = torch.zeros(2, 1, dtype=torch.int32, device=device)
    with pytest.raises(Exception, match="capacity"):
        compiled(lambda: group.dispatch(ids, ids, 1)[0])()


def test_the_operators_pass_opcheck(device):
    (group,) = fanfold.Group.local(1, device)
    case = Case((6,), 16, 3, dtype=torch.float32, routing_kind="distinct")
    x, weights = (array[0].to(device).requires_grad_() for array in (case.x, case.numbers))
    ids = case.routings[0].to(device)
    (rows, values), plan = group.dispatch(x, ids, 3, capacity=12, values=weights)
    rows, values = (array.detach().requires_grad_() for array in (rows, values))
    naming = group._number, list(plan._spec)
    stored, plain = (
        (*naming, plan._storage, None),
        (None, "rows", None, None, None, None, True, True),
    )
    untracked = (
        *stored,
        rows.detach(),
        weights.detach(),
        values.detach(),
        [x.detach()],
        False,
        None,
        None,
        False,
    )
    for operator, arguments, is_repeatable in (
        (_operators.combine_op, untracked, True),
        (
            _operators.dispatch_op,
            (*stored, [x.detach(), ids], weights.detach(), 0, *plain[:-1], False),
            True,
        ),
        (_operators.dispatch_op, (*naming, ids, None, [x], weights, 1 << 20, *plain), False),
        (_operators.dispatch_op, (*stored, [x, ids], weights, 0, *plain), False),
        (
            _operators.combine_op,
            (*stored, rows, weights, values, [x], False, None, None, True),
            False,
        ),
        (
            _operators.combine_backward_op,
            (*stored, x.detach(), rows.detach(), weights.detach(), None, 0),
            True,
        ),
    ):
        # The last check compares two runs, so it cannot apply to outputs that number the call.
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        checks += ("test_aot_dispatch_dynamic",) * is_repeatable
        results = torch.library.opcheck(operator, arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_inductor_keeps_the_calls_of_a_rank_without_tokens(processes):
    def residual(case, group, x, weights):
        return x + layer(case, group, x, weights)

    case = Case((5, 0), 8, dtype=torch.float32, capacity=16, weighted=True)
    check_gradients(processes, case, lambda *a: compiled(residual, "inductor")(*a) - a[2])


def test_calls_whose_results_are_unused_are_kept_in_order(processes):
    def step(group, x, ids):
        rows, plan = group.dispatch(x, ids, 2, capacity=4)
        group.dispatch(x[:, :1], plan)
        y = group.combine(rows, plan)
        group.dispatch(ids, plan)
        return y

    def body(group):
        x = torch.ones(2, 4, device=group.device)
        ids = torch.tensor([[0], [1]], device=group.device)
        return (compiled(step, "inductor") if group.rank else step)(group, x, ids).unique().tolist()

    assert processes.run(2, body) == [[1], [1]]


WRONG = {
    "too many tokens": lambda group, x, ids: (
        x + group.combine(*group.dispatch(x, ids[1:], 2, capacity=4))
    ),
    "no tensor": lambda group, x, ids: group.dispatch(None, ids, 2, capacity=4),
    "too many arrays": lambda group, x, ids: group.dispatch((x,) * 9, ids, 2, capacity=4)[0],
    "a module's check": lambda group, x, ids: group.experts(x[:, :4], ids, ids.float()),
}


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("on_all", [False, True], ids=["one rank", "all ranks"])
def test_a_wrong_call_in_compiled_code_counts_once(name, fullgraph, on_all):
    def body(group):
        torch.compiler.reset()
        x, ids = torch.ones(2, 8), torch.tensor([[0], [1]])
        group.experts = fanfold.nn.Experts(group, 2, 8, 8, capacity=16)
        wrong = WRONG[name]
        if group.rank == 1:
            wrong = torch.compile(wrong, fullgraph=fullgraph, backend="aot_eager")
        if group.rank == 1 or on_all:
            # With fullgraph, PyTorch turns what goes wrong while tracing into an error of its own.
            with pytest.raises((ValueError, TypeError, *[Unsupported] * fullgraph)):
                wrong(group, x, ids)
        return group.combine(*group.dispatch(x, ids, 2, capacity=4)).unique().tolist()

    for outcome in Processes("cpu").run(2, outcome_of(body)):
        if on_all:
            assert outcome == [1]
        else:
            assert_raised(outcome, fanfold.MismatchError, "rank 1 refused")


def test_compiled_code_can_catch_a_wrong_call_and_reject_one():
    (group,), (other,) = (fanfold.Group.local(1, "cpu") for _ in range(2))
    x, ids = torch.ones(2, 8), torch.tensor([[0], [1]])
    rows, plan = other.dispatch(x, ids, 2, capacity=2)

    def step():
        try:
            return group.combine(rows, plan)
        except ValueError:
            return x + 1

    torch.compiler.reset()
    for count in (1, 2):
        assert torch.compile(step, backend="aot_eager")().unique().tolist() == [2]
        assert group._core.num_refused == count
    compiled(lambda: group.reject() or x + 1)()
    assert group._core.num_refused == 3


def test_what_cannot_be_compiled_runs_eagerly_between_graphs(device):
    (group,) = fanfold.Group.local(1, device)
    x, ids = (
        torch.ones(2, 8, device=device, requires_grad=True),
        torch.tensor([[0], [1]], device=device),
    )

    def step(x):
        rows, plan = group.dispatch(2 * x, ids, 2)
        return group.combine(3 * rows, plan)

    torch.compiler.reset()
    torch.compile(step, backend="aot_eager")(x).sum().backward()
    assert x.grad.unique().tolist() == [6]


@pytest.mark.gpu
def test_inductor_s_own_graphs():
    (group,) = fanfold.Group.local(1, "cuda")
    placement = fanfold.Placement([[1, 0]], 2, "cuda")

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(x, ids, weights):
        rows, plan = group.dispatch(x, ids, capacity=8, placement=placement)
        return group.combine(rows * rows, plan, weights).sum()

    for value in range(1, 6):
        x = torch.full((2, 8), float(value), device="cuda", requires_grad=True)
        step(
            x, torch.tensor([[0, 1], [1, 1]], device="cuda"), torch.ones(2, 2, device="cuda")
        ).backward()
        assert x.grad.unique().tolist() == [4 * value]
