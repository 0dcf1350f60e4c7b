"""Gradients equal those of the same layer in plain PyTorch."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fanfold
import reference
from cases import Case, random_rows


def expert(rows, rank):
    return torch.tanh(rows) * (rank + 1)


def loss_of(y, rank):
    return (y * random_rows(*y.shape, torch.float32, rank).to(y.device)).sum()


def expected_gradients(case):
    xs = [x.double().requires_grad_() for x in case.x]
    weights = [w.double().requires_grad_() for w in case.numbers]
    ys = [torch.zeros_like(x) for x in xs]
    for server, layout in enumerate(case.layouts):
        out = expert(reference.dispatch(xs, layout), server)
        for row, source in enumerate(layout.sources):
            if source is not None:
                owner, token, column = source
                weight = weights[owner][token, column] if case.weighted or case.with_values else 1
                ys[owner][token] += weight * out[row]
    loss = sum(loss_of(y, rank) for rank, y in enumerate(ys))
    gradients = torch.autograd.grad(loss, [*xs, *weights], materialize_grads=True)
    return list(zip(gradients[: case.ranks], gradients[case.ranks :], strict=True))


def layer(case, group, x, weights):
    routing = case.routings[group.rank].to(group.device)
    options = case.num_experts, case.pad_multiple, case.capacity, "drop"
    if case.with_values:
        (rows, row_weights), plan = group.dispatch(x, routing, *options, values=weights)
        return group.combine((expert(rows, group.rank) * row_weights[:, None]).to(x.dtype), plan)
    rows, plan = group.dispatch(x, routing, *options)
    return group.combine(expert(rows, group.rank), plan, weights if case.weighted else None)


def check_gradients(world, case, forward=layer, **options):
    def body(group):
        x = case.x[group.rank].to(group.device, copy=True).requires_grad_()
        weights = case.numbers[group.rank].to(group.device, copy=True).requires_grad_()
        loss = loss_of(forward(case, group, x, weights), group.rank)
        return torch.autograd.grad(loss, [x, weights], materialize_grads=True)

    tolerance = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}[case.dtype]
    results = world.run(case.ranks, body, **options)
    for actual, expected in zip(results, expected_gradients(case), strict=True):
        for got, wanted in zip(actual, expected, strict=True):
            assert got.shape == wanted.shape
            assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [7, 2056])
@pytest.mark.parametrize("weighting", [{}, {"weighted": True}, {"with_values": True}], ids=str)
def test_gradients_of_tokens_and_weights(world, dtype, width, weighting):
    check_gradients(world, Case(world.spread(23, 0, 9), width, 2, 4, dtype, 4, **weighting))


@pytest.mark.parametrize("weighting", [{"weighted": True}, {"with_values": True}], ids=str)
def test_gradients_with_a_map_and_dropped_rows(world, weighting):
    case = Case(
        world.spread(30, 12), 32, 4, 3, torch.float32, capacity=40, routing_kind="map", **weighting
    )
    assert any(layout.num_dropped for layout in case.layouts)
    check_gradients(world, case)


def test_gradients_with_more_rows_per_token_than_a_warp_has_lanes(world):
    check_gradients(world, Case(world.spread(4, 3), 264, 2, 90, torch.float32, weighted=True))


def test_gradients_of_rows_wider_than_the_window(world):
    case = Case(world.spread(4, 3), 50_000, dtype=torch.float32, weighted=True)
    check_gradients(world, case, window_bytes=fanfold.MIN_WINDOW_BYTES)


@pytest.mark.parametrize("capacity", [None, 100])
def test_activation_checkpointing(world, capacity):
    case = Case(world.spread(11, 6), dtype=torch.float32, capacity=capacity, weighted=True)
    check_gradients(world, case, lambda *args: checkpoint(layer, *args, use_reentrant=False))


def test_gradients_of_a_strided_layout_with_an_addend(few):
    def body(group):
        x, addend = (torch.ones(2, 4, device=group.device, requires_grad=True) for _ in range(2))
        ids = torch.tensor([[0, 3], [1, -1]], device=group.device)
        weights = torch.full((2, 2), 0.5, device=group.device, requires_grad=True)
        rows, plan = group.dispatch(x, ids, 4, capacity=3, layout="strided")
        (3 * group.combine(rows, plan, weights, addend=addend)).sum().backward()
        return x.grad[:, 0].tolist(), addend.grad[:, 0].tolist(), weights.grad.tolist()

    assert few.run(2, body) == [([3, 1.5], [3, 3], [[12, 12], [12, 0]])] * 2


def test_only_arrays_that_need_a_gradient_get_one(few):
    def body(group):
        a, b = (torch.ones(3, 2, device=group.device, requires_grad=True) for _ in range(2))
        ids = torch.tensor([[0, 1], [1, -1], [-1, -1]], device=group.device)
        rows, _ = group.dispatch((a, ids, a.detach(), b), ids, 2)
        (rows[0].sum() + 5 * rows[3].sum()).backward()
        return [array.requires_grad for array in rows], a.grad[:, 0].tolist(), b.grad[:, 0].tolist()

    assert few.run(2, body) == [([True, False, False, True], [2, 1, 0], [10, 5, 0])] * 2


def test_values_have_gradients_when_they_travel_back_or_alone(few):
    def body(group):
        ids = torch.tensor([[0, 1], [1, -1]], device=group.device)
        values = torch.ones(2, 2, device=group.device, requires_grad=True)
        (rows, row_values), plan = group.dispatch(ids.float(), ids, 2, values=values)
        _, returned = group.combine(
            rows, plan, values.detach(), values=row_values * (group.rank + 2)
        )
        returned.sum().backward()
        return values.grad.tolist()

    assert few.run(2, body) == [[[2, 3], [3, 0]]] * 2


def test_second_derivatives_of_a_plain_round_trip(threads):
    def body(group):
        x = torch.full((1, 1), 3.0, device=group.device, requires_grad=True)
        rows, plan = group.dispatch(x, torch.tensor([[0, 1]], device=group.device), 2)
        (first,) = torch.autograd.grad(group.combine(rows**3, plan).sum(), x, create_graph=True)
        return first.item(), torch.autograd.grad(first.sum(), x)[0].item()

    assert threads.run(2, body) == [(54, 36)] * 2
