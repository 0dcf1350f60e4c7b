"""One group serves any sequence of calls, and plans outlive the calls that made them."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch

import fanfold
import reference
from cases import Case, random_rows
from reference import assert_same_bits


def run_in_turn(world, cases, **options):
    results = world.run(cases[0].ranks, lambda g: [case.round_trip(g) for case in cases], **options)
    for index, case in enumerate(cases):
        case.check([rank[index] for rank in results])


def test_token_counts_differ_between_ranks_and_calls(world):
    run_in_turn(world, [Case(world.spread(5, 1, 67)), Case(world.spread(5, 900, 2))])


def test_empty_ranks(world):
    nothing = torch.empty(0, 1, dtype=torch.int64)
    to_rank_0 = torch.zeros(4, 2, dtype=torch.int64)
    run_in_turn(
        world,
        [
            Case(world.spread(0, 3), routings=world.spread(nothing, [[0]] * 3)),
            Case(world.spread(0, 0), weighted=True, with_values=True),
            Case(
                world.spread(4, 4),
                routings=world.spread(to_rank_0, to_rank_0),
                weighted=True,
                with_values=True,
            ),
        ],
    )


def test_no_expert_and_repeated_experts(world):
    skipping = [[0, -1], [-1, -1], [-1, 3]]
    run_in_turn(
        world,
        [
            Case(world.spread(3, 3), routings=world.spread(skipping, skipping)),
            Case(world.spread(1, 1), routings=world.spread([[2, 2]], [[2, 2]]), weighted=True),
        ],
    )


def test_shapes_alternate_with_no_cleaning(threads):
    run_in_turn(threads, [Case((64, 64), 256), Case((3, 3), 64, dtype=torch.float32)] * 100)


def test_the_smallest_ring_carries_any_skew(threads):
    hot = torch.zeros(20_000, 1, dtype=torch.int32)

    def body(group):
        Case((8,) * 4).round_trip(group)
        x = random_rows(len(hot), 32, torch.bfloat16, group.rank).to(group.device)
        rows, plan = group.dispatch(x, hot.to(group.device), 8)
        return x, rows, group.combine(rows, plan)

    xs, rows, ys = zip(*threads.run(4, body, window_bytes=fanfold.MIN_WINDOW_BYTES), strict=True)
    assert_same_bits(rows[0], torch.cat(xs))
    assert [len(array) for array in rows[1:]] == [0, 0, 0]
    assert_same_bits(torch.cat(ys), torch.cat(xs))


def test_plans_can_be_used_in_any_order_and_with_any_width(world):
    a, b, c = (
        Case(world.spread(9, 4), seed=1),
        Case(world.spread(2, 30), 40, seed=2),
        Case(world.spread(7, 7), top_k=3, seed=3),
    )
    fresh = [random_rows(count, 300, torch.float32, count) for count in a.tokens]

    def body(group):
        plan_a, plan_b, plan_c = (case.dispatch(group)[1] for case in (a, b, c))
        sums = c.combine(group, plan_c), a.combine(group, plan_a), b.combine(group, plan_b)
        rows, same_plan = group.dispatch(fresh[group.rank].to(group.device), plan_a)
        return sums, rows, same_plan is plan_a

    for rank, (sums, rows, same_plan) in enumerate(world.run(a.ranks, body)):
        for case, y in zip((c, a, b), sums, strict=True):
            case.check_sums(rank, y)
        assert_same_bits(rows, reference.dispatch(fresh, a.layouts[rank]))
        assert same_plan


def test_changing_a_plans_tensors_or_its_routing_does_not_change_the_plan(world):
    case = Case(world.spread(9, 4), pad_multiple=4)

    def body(group):
        x, ids = case.x[group.rank].to(group.device), case.routings[group.rank].to(group.device)
        ids = ids.clone()
        _, plan = group.dispatch(x, ids, case.num_experts, 4)
        for tensor in (plan.offsets, plan.tokens_per_expert, ids):
            tensor.fill_(10**6)
        return group.dispatch(x, plan)[0]

    for rank, rows in enumerate(world.run(case.ranks, body)):
        case.check_rows(rank, rows)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_delays_change_no_bit_and_no_earlier_output(world, late_rank):
    case, other = (
        Case(world.spread(40, 25), 512, weighted=True),
        Case(world.spread(3, 50), 96, seed=1),
    )

    def body(group):
        results = []
        for step in (case, other, case, other):
            time.sleep(0.03 * (group.rank == late_rank))
            results.append(step.round_trip(group))
        return results

    results = world.run(case.ranks, body, window_bytes=fanfold.MIN_WINDOW_BYTES)
    for index, step in enumerate((case, other, case, other)):
        step.check([rank[index] for rank in results])


UNTIDY = {
    "column slice": lambda x: torch.cat([x, x, x], 1)[:, 64:128],
    "transpose": lambda x: x.T.contiguous().T,
    "repeated row": lambda x: x[:1].expand_as(x),
    "repeated element": lambda x: x[0, 0].expand_as(x),
    "2 bytes in": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    "negated": lambda x: torch.complex(x.float(), x.float()).conj().imag,
}


@pytest.mark.parametrize("untidy", UNTIDY.values(), ids=UNTIDY)
def test_strides_and_alignment_do_not_matter(few, untidy):
    case = Case((12, 5), 64, routing_kind="distinct")

    def body(group):
        ids, weights = (a[group.rank].to(group.device) for a in (case.routings, case.numbers))
        x = untidy(case.x[group.rank].to(group.device))
        rows, plan = group.dispatch(x, ids.T.contiguous().T, case.num_experts)
        out = untidy(rows)
        y = group.combine(out, plan, weights.double().T.contiguous().T)
        tidy_rows, _ = group.dispatch(x.clone().contiguous(), ids, case.num_experts)
        return rows, tidy_rows, y, group.combine(out.clone().contiguous(), plan, weights)

    for rows, tidy_rows, y, tidy_y in few.run(case.ranks, body):
        assert_same_bits(rows, tidy_rows)
        assert_same_bits(y, tidy_y)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32], ids=str)
def test_any_integer_type_of_ids(few, dtype):
    ids = Case((6, 9), routing_kind="distinct").routings
    Case((6, 9), routings=[routing.to(dtype) for routing in ids]).verify(few)


def test_numpy_scalars_serve_as_options():
    def rows_with(integer, real):
        (group,) = fanfold.Group.local(integer(1), "cpu", integer(2), real(5))
        x, ids = random_rows(3, 32, torch.bfloat16, 0), torch.tensor([[0], [1], [0]])
        rows, _ = group.dispatch(
            x, ids, integer(2), integer(4), integer(8), quantise="nvfp4", global_scale=real(3)
        )
        return rows.dequantise()

    assert torch.equal(rows_with(np.int16, np.float32), rows_with(int, float))


def test_a_registered_tensor_may_be_overwritten_as_soon_as_its_call_is_done(world):
    case = Case(world.spread(60, 3), 1024, top_k=1, routing_kind="distinct")

    def body(group):
        x = group.empty(case.x[group.rank].shape, dtype=case.dtype)
        out = group.empty(case.expert_output(group.rank).shape, dtype=case.dtype)
        results = []
        for _ in range(10):
            rows, plan = group.dispatch(
                x.copy_(case.x[group.rank]),
                case.routings[group.rank].to(group.device),
                case.num_experts,
            )
            x.fill_(torch.nan)
            y = group.combine(out.copy_(case.expert_output(group.rank)), plan)
            out.fill_(torch.nan)
            results.append((rows, y))
        return results

    for rank, results in enumerate(world.run(case.ranks, body)):
        for rows, y in results:
            case.check_rows(rank, rows)
            case.check_sums(rank, y)


def test_a_local_rank_s_registered_memory_outlasts_it_for_late_peers():
    first, second = fanfold.Group.local(2, "cpu")
    first.empty(10)
    memory = weakref.ref(first._shared.held[0][0].mine)
    first.close()
    del first
    assert memory() is not None
    del second
    assert memory() is None


def test_registered_memory_stays_until_all_ranks_drop_it(processes):
    case = Case((20, 20), 64, top_k=1)

    def body(group):
        x = group.empty((20, 64), dtype=case.dtype).copy_(case.x[group.rank])
        if group.rank == 0:
            x = x.clone()
        for _ in range(5):
            group.empty(1000)
            gc.collect()
        rows, _ = group.dispatch(x, case.routings[group.rank].to(group.device), 4)
        return rows, len(group._shared.held)

    for rank, (rows, held) in enumerate(processes.run(2, body)):
        case.check_rows(rank, rows)
        assert held == 2
