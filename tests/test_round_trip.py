"""Dispatch and combine give the reference's bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fanfold
import reference
from cases import Case, random_rows
from reference import assert_same_bits
from worlds import Threads

SUMMED = [torch.bfloat16, torch.float16, torch.float32]


@st.composite
def cases(draw, rank_counts):
    ranks = draw(st.sampled_from(rank_counts))
    layout = draw(st.sampled_from(["expert", "expert", "strided", "token"]))
    by_expert = layout != "token"
    return Case(
        tokens=tuple(draw(st.sampled_from([33, 0, 1, 7, 70])) for _ in range(ranks)),
        width=draw(st.sampled_from([64, 1, 7, 10, 72, 520, 2880, 4104])),
        experts_per_rank=draw(st.sampled_from([2, 1, 5, 40])),
        top_k=draw(st.sampled_from([4, 1, 2, 8, 13, 37])),
        dtype=draw(st.sampled_from(SUMMED)),
        pad_multiple=draw(st.sampled_from([1, 3, 32])),
        capacity=draw(st.sampled_from([30, 5] if layout == "strided" else [None, 500, 0, 50])),
        routing_kind=draw(st.sampled_from(["ids", "ids", "map"])),
        layout=layout,
        weighted=by_expert and draw(st.booleans()),
        with_values=by_expert and draw(st.booleans()),
        registered=draw(st.booleans()),
        num_addends=draw(st.sampled_from([0, 0, 1, 2])),
        invariant=by_expert and draw(st.booleans()),
        defer=draw(st.booleans()),
        spare_slots_per_rank=draw(st.sampled_from([0, 0, 2])) if by_expert else 0,
        seed=draw(st.integers(0, 1000)),
    )


def test_any_round_trip_is_exact(world):
    @settings(max_examples=80 if isinstance(world, Threads) else 15)
    @given(
        cases(world.rank_counts), st.sampled_from([64 << 20, 64 << 10, 4 << 20]), st.integers(1, 3)
    )
    def check(case, ring_bytes, sms):
        # The smallest ring has no room for the lists of a token with hundreds of experts.
        wide_map = case.routing_kind == "map" and case.num_experts > 200
        extra = max(ring_bytes, 1 << 20) if wide_map else ring_bytes - (64 << 10)
        # Across domains this sum has a row for each expert. A small window then takes thousands of
        # messages, and processes that take turns on one GPU need minutes for them.
        is_crossing = world.device == "cuda" and world.domain_size is not None
        if is_crossing and case.routing_kind == "map" and case.invariant and case.capacity:
            extra = 256 << 20
        case.verify(world, window_bytes=fanfold.MIN_WINDOW_BYTES + extra, sms=sms)

    check()


def verify_model_sized_rows(world, dtype, weighted):
    case = Case(
        world.spread(150, 90), 7168, 4, 6, dtype, 8, routing_kind="distinct", weighted=weighted
    )
    case.verify(world, window_bytes=2 << 20, sms=2)


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_model_sized_rows_pass_through_the_ring_many_times(world, weighted):
    verify_model_sized_rows(world, torch.bfloat16, weighted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_model_sized_rows_of_other_types(few, dtype, weighted):
    verify_model_sized_rows(few, dtype, weighted)


def test_row_order_is_expert_then_rank_then_token_then_choice(few):
    ids = [[[3, 0], [0, 0]], [[1, 0], [-1, 3]]]

    def body(group):
        x = torch.tensor([[1.0], [2.0]], device=group.device) + 10 * group.rank
        routing = torch.tensor(ids[group.rank], device=group.device)
        rows, plan = group.dispatch(x, routing, num_experts=4, pad_multiple=3)
        return rows.flatten().tolist(), plan.tokens_per_expert.tolist(), plan.offsets.tolist()

    assert few.run(2, body) == [
        ([1, 2, 2, 11, 0, 0, 11, 0, 0], [4, 1], [6, 9]),
        ([1, 12, 0], [0, 2], [0, 3]),
    ]


@pytest.mark.parametrize("top_k", [0, 1, 16, 33, 100])
def test_any_top_k(world, top_k):
    Case(world.spread(9, 5), 264, 32, top_k, weighted=True).verify(world)


def test_the_largest_top_k_and_expert_count(threads):
    Case((3, 2), 8, 8192, 1024, weighted=True).verify(threads)


@pytest.mark.parametrize("ranks", [1, 33, 65, 72])
@pytest.mark.parametrize("window_bytes", [1 << 20, 8 << 20], ids=["ring", "direct"])
def test_every_rank_sends_to_every_rank(threads, ranks, window_bytes):
    one_each = [torch.arange(ranks)[:, None]] * ranks
    Case((ranks,) * ranks, 24, 1, 1, routings=one_each).verify(
        threads, window_bytes=window_bytes, sms=132 if threads.device == "cuda" else 2
    )


def test_a_token_can_reach_all_of_72_ranks(threads):
    Case((2,) * 72, 264, 1, 72, routing_kind="distinct", weighted=True).verify(
        threads, window_bytes=1 << 20
    )


def test_many_tokens_are_numbered_across_tiles(threads):
    Case((5000, 1, 2100), 4, 3, 3, torch.float32, 4).verify(threads)
    Case((700, 300), 4, 48, 5, routing_kind="map", with_values=True).verify(threads)


def test_rows_wider_than_the_window(world):
    Case(world.spread(3, 2), 300_000, weighted=True, with_values=True, pad_multiple=2).verify(
        world, window_bytes=fanfold.MIN_WINDOW_BYTES + (128 << 10)
    )


@pytest.mark.parametrize(
    "dtype",
    [torch.uint8, torch.bool, torch.int64, torch.float64, torch.float8_e4m3fn, torch.complex64],
    ids=str,
)
def test_dispatch_moves_any_type_and_shape_in_a_tuple(few, dtype):
    case = Case((21, 8), pad_multiple=4)

    def body(group):
        tokens = [
            (
                random_rows(n, 15, torch.float32, n).relu().to(dtype).view(n, 3, 5),
                torch.arange(n),
                x,
            )
            for n, x in zip(case.tokens, case.x, strict=True)
        ]
        x = tuple(array.to(group.device) for array in tokens[group.rank])
        rows, _ = group.dispatch(x, case.routings[group.rank].to(group.device), case.num_experts, 4)
        for array, sent in zip(rows, zip(*tokens, strict=True), strict=True):
            assert_same_bits(array, reference.dispatch(sent, case.layouts[group.rank]))
        return type(rows)

    assert few.run(case.ranks, body) == [tuple] * case.ranks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weight", [1.0, 0.3])
def test_every_16_bit_value_sums_as_in_fp32(threads, dtype, weight):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    rows = torch.stack([every, shuffled, every, every.roll(1)])

    def body(group):
        ids = torch.tensor([[0, 1], [2, 3]], device=group.device)
        _, plan = group.dispatch(ids, ids, 4)
        weights = torch.tensor([[1.0, weight]] * 2, device=group.device)
        return group.combine(rows.to(group.device), plan, weights)

    (y,) = threads.run(1, body)
    factor = torch.tensor(weight).item()
    expected = (rows[::2].double() + factor * rows[1::2].double()).float().to(dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["ids", "map"])
@pytest.mark.parametrize("capacity", [None, 60])
def test_the_layout_by_token_names_each_rows_local_experts(world, kind, capacity):
    case = Case(
        world.spread(19, 11),
        8,
        3,
        4,
        routing_kind=kind,
        layout="token",
        capacity=capacity,
        pad_multiple=8,
    )

    for rank, chosen in enumerate(
        world.run(case.ranks, lambda group: case.dispatch(group)[1].local_experts)
    ):
        expected = torch.full_like(chosen, False if kind == "map" else -1)
        for row, source in enumerate(case.layouts[rank].sources):
            if source is not None:
                routing = case.routings[source[0]][source[1]]
                if kind == "map":
                    expected[row] = routing[3 * rank : 3 * rank + 3]
                else:
                    expected[row] = torch.where(routing // 3 == rank, routing % 3, -1)
        assert torch.equal(chosen, expected)


def test_ranks_with_different_sms_work_together(processes):
    Case((300, 40, 170), 2048, top_k=3, weighted=True).verify(processes, sms=[1, 5, 2])


def test_ranks_may_differ_in_top_k_and_in_the_form_of_their_routing(world):
    tokens = world.spread(5, 2)
    routings = world.spread([[0, 3, 2]] * 5, [[True, False, False, True] * (len(tokens) // 2)] * 2)
    Case(tokens, routings=routings, weighted=True, with_values=True).verify(world)
