"""The direct path, deferred calls, and going on without a rank."""

import threading
import time
import warnings

import pytest
import torch

import fanfold
import reference
from cases import Case
from reference import assert_same_bits
from worlds import outcome_of

#: 272 choices fit its mailboxes, and 270 KB of tokens its outbox.
WINDOW = 8 << 20


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("capacity", [None, 2000], ids=["waiting", "queued"])
@pytest.mark.parametrize(
    ("tokens", "width"),
    [((1, 16, 0), 7168), ((3, 400, 1), 256), ((2, 30, 5), 7168), ((60, 60, 60), 7168)],
    ids=["all small", "one has many tokens", "one has many bytes", "all have many bytes"],
)
def test_both_paths_and_any_mix_give_the_same_bits(few, tokens, width, capacity, weighted):
    case = Case(
        tokens, width, 4, 4, pad_multiple=8, capacity=capacity, weighted=weighted, with_values=True
    )

    def body(group):
        rows, plan = case.dispatch(group)
        y = case.combine(group, plan)
        x, values = (array[group.rank].to(group.device) for array in (case.x, case.numbers))
        return rows, y, group.dispatch(x, plan, values=values)[0]

    for rank, (rows, y, again) in enumerate(few.run(3, body, window_bytes=WINDOW, sms=3)):
        case.check_rows(rank, rows)
        case.check_sums(rank, y)
        case.check_rows(rank, again)


@pytest.mark.parametrize(("tokens", "width"), [((5, 7), 64), ((5, 7), 7), ((900, 3000), 64)])
def test_ranks_may_differ_in_whether_they_wait_defer_or_weight(few, tokens, width):
    case = Case(tokens, width)

    def body(group):
        x, ids = case.x[group.rank].to(group.device), case.routings[group.rank].to(group.device)
        results = []
        for options in (
            {"capacity": case.num_rows(1)},
            {"capacity": case.num_rows(1), "defer": True},
        ):
            rows, plan = group.dispatch(x, ids, 4, **options if group.rank else {})
            weights = torch.ones_like(ids) if group.rank else None
            out = case.expert_output(group.rank).to(group.device)
            results.append((rows, group.combine(out, plan, weights, defer=group.rank == 0)))
        group.receive()
        return results

    for rank, results in enumerate(few.run(2, body)):
        for rows, y in results:
            case.check_rows(rank, rows)
            case.check_sums(rank, y)


@pytest.mark.parametrize("tokens", [8, 3000], ids=["fits", "does not fit"])
def test_a_deferred_call_does_not_wait_for_a_peer(threads, tokens):
    case = Case((tokens, 4), 64, capacity=7000, weighted=True, invariant=True)
    sent = [threading.Event() for _ in range(2)]

    def body(group):
        x, ids, weights = (
            a[group.rank].to(group.device) for a in (case.x, case.routings, case.numbers)
        )
        out = case.expert_output(group.rank).to(group.device)

        def in_turn(step, call):
            """Rank 1 does nothing until rank 0's send has finished on its device."""
            assert group.rank == 0 or sent[step].wait(10)
            result = call()
            if x.is_cuda:
                torch.cuda.current_stream().synchronize()
            sent[step].set()
            group.receive()
            return result

        rows, plan = in_turn(0, lambda: group.dispatch(x, ids, 4, capacity=7000, defer=True))
        return rows, in_turn(
            1, lambda: group.combine(out, plan, weights, invariant=True, defer=True)
        )

    for rank, (rows, y) in enumerate(threads.run(2, body)):
        case.check_rows(rank, rows)
        case.check_sums(rank, y)


def test_a_batch_that_fits_has_left_when_its_send_is_done(one_domain):
    case = Case((128, 100), 512, 4, 8, capacity=2000, weighted=True, invariant=True)
    window_bytes = fanfold.window_bytes_for(2, 128, 8, 8, 1024)

    def body(group):
        arrays = case.x[group.rank], case.routings[group.rank], case.numbers[group.rank]
        x, ids, weights = (array.to(group.device, copy=True) for array in arrays)
        rows, plan = group.dispatch(x, ids, 8, capacity=2000, defer=True)
        x.fill_(torch.nan)
        group.receive()
        out = case.expert_output(group.rank).to(group.device)
        into = torch.empty_like(x)
        assert group.combine(out, plan, weights, invariant=True, into=into, defer=True) is into
        out.fill_(torch.nan)
        group.receive()
        return rows, into

    for rank, (rows, y) in enumerate(one_domain.run(2, body, window_bytes=window_bytes)):
        case.check_rows(rank, rows)
        case.check_sums(rank, y)


def test_the_strided_layout_raises_for_the_expert_that_overflows(few):
    def body(group):
        ids = torch.tensor([[2], [2], [0]], device=group.device)
        group.dispatch(ids, ids, 4, capacity=3, layout="strided")

    for outcome in few.run(2, outcome_of(body)):
        assert isinstance(outcome, fanfold.CapacityError)
        assert "rank 1 needs 4 rows for one expert but its capacity is 3" in str(outcome)


def without(case, rank):
    """The case as the other ranks see it once `rank` is masked."""
    first, end = rank * case.experts_per_rank, (rank + 1) * case.experts_per_rank
    routings = [ids.where((ids < first) | (ids >= end), -1) for ids in case.routings]
    routings[rank] = torch.full_like(routings[rank], -1)
    fields = {name: getattr(case, name) for name in case.__dataclass_fields__}
    left = Case(**fields | {"routings": routings})
    left.numbers = case.numbers
    return left


@pytest.mark.parametrize(
    "summing", [{}, {"weighted": True}, {"weighted": True, "invariant": True}], ids=str
)
def test_a_masked_rank_is_left_out(one_domain, summing):
    case = Case((6, 9, 4), 520, top_k=4, capacity=90, pad_multiple=4, with_values=True, **summing)
    left = without(case, 1)

    def body(group):
        if group.rank == 1:
            return None
        group.mask[1] = 1
        rows, plan = case.dispatch(group)
        return rows, left.combine(group, plan)

    results = one_domain.run(3, body, on_timeout="mask", sms=2)
    for rank in (0, 2):
        left.check_rows(rank, results[rank][0])
        left.check_sums(rank, results[rank][1])


def test_a_rank_that_times_out_is_masked_and_corrupts_nothing_when_it_wakes(one_domain):
    case = Case((6, 9, 4), 520, top_k=4, capacity=90, weighted=True)
    left = without(case, 1)

    def body(group):
        results = [case.round_trip(group)[:2]]
        time.sleep(1.5 * (group.rank == 1))
        for _ in range(1 if group.rank == 1 else 30):
            rows, plan = case.dispatch(group)
            results.append((rows, left.combine(group, plan)))
            group.check()
            time.sleep(0.06)
        return results, group.mask.tolist()

    with warnings.catch_warnings(action="ignore"):
        outcomes = one_domain.run(3, body, on_timeout="mask", timeout=0.7, sms=2)
    assert [mask for _, mask in outcomes] == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    for rank in (0, 2):
        for index, (rows, y) in enumerate(outcomes[rank][0]):
            (left if index else case).check_rows(rank, rows)
            (left if index else case).check_sums(rank, y)


def test_a_rank_that_stops_between_calls_on_one_plan_is_reported(threads):
    case = Case((3, 3), capacity=20, routing_kind="distinct")

    def body(group):
        rows, plan = case.dispatch(group)
        if group.rank == 1:
            return None
        results = group.combine(rows, plan), group.dispatch(case.x[0].to(group.device), plan)[0]
        group.check()
        return results

    with pytest.warns(RuntimeWarning, match=r"rank 0 goes on without ranks \[1\]"):
        (y, rows), _ = threads.run(2, body, on_timeout="mask", timeout=0.2)
    assert_same_bits(y, case.x[0] * (case.routings[0] < 2).sum(1, keepdim=True))
    expected = reference.dispatch([case.x[0], torch.zeros_like(case.x[1])], case.layouts[0])
    assert_same_bits(rows[: len(expected)], expected)


def test_a_group_that_masks_refuses_a_batch_that_does_not_fit(device):
    (group,) = fanfold.Group.local(1, device, on_timeout="mask", window_bytes=1 << 20)
    ids = torch.zeros(500, 2, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="must fit the window"):
        group.dispatch(ids, ids, 1)
