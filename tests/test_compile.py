"""With a capacity, a layer compiles as one graph, forward and backward."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fanfold
from cases import Case
from fanfold import _compiled
from test_autograd import check_gradients, layer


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
    fields, storage, table = named = group._compiled()._naming(plan)
    for operator, arguments in (
        (_compiled.plan_op, (fields, storage.clone(), table, ids, [x.detach()], 0, None)),
        (_compiled.fan_out_op, (*named, [x, ids], weights, 0, 0, None)),
        (_compiled.fold_op, (*named, rows, weights, values, [x], False)),
        (_compiled.scale_op, (*named, x.detach(), rows.detach(), weights.detach())),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
