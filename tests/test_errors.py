"""A call that cannot give the exact result gives a typed error, on every rank."""

import time

import pytest
import torch

import fanfold
from cases import Case
from worlds import assert_raised, in_processes, outcome_of


def dispatch(group, tokens=3, width=64, dtype=torch.bfloat16, ids=None, num_experts=4, **options):
    x = torch.ones(tokens, width, dtype=dtype, device=group.device)
    ids = torch.tensor([[0, 3]] * tokens if ids is None else ids, device=group.device)
    return group.dispatch(x, ids, num_experts, **options)


@pytest.mark.parametrize("capacity", [None, 16], ids=["waiting", "queued"])
@pytest.mark.parametrize(
    ("name", "values", "patterns"),
    [
        ("width", (64, 128), ["hidden size", "width 64", "width 128"]),
        ("dtype", (torch.bfloat16, torch.float16), ["dtype", " bfloat16", " float16"]),
        ("num_experts", (4, 8), ["num_experts", "has 4", "has 8"]),
        ("pad_multiple", (1, 2), ["pad_multiple", "has 1", "has 2"]),
    ],
)
def test_ranks_that_disagree(few, name, values, patterns, capacity):
    def body(group):
        dispatch(group, capacity=capacity, **{name: values[group.rank]})

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "rank 0", "rank 1", *patterns)


def test_a_call_that_waits_raises_by_itself(few):
    def body(group):
        with pytest.raises(fanfold.MismatchError):
            dispatch(group, width=8 + group.rank)
        with pytest.raises(fanfold.MismatchError):
            dispatch(group)
        return True

    assert few.run(2, body) == [True, True]


def test_ranks_in_different_operations(few):
    def body(group):
        rows, plan = dispatch(group)
        return group.combine(rows, plan) if group.rank == 0 else dispatch(group)

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "operation", "combine", "dispatch")


def test_ranks_with_different_plans(few):
    def body(group):
        made = [dispatch(group) for _ in range(2)]
        group.combine(*made[group.rank])

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "the plan")


def test_values_that_one_rank_leaves_out(few):
    def body(group):
        dispatch(group, values=torch.ones(3, 2, device=group.device) if group.rank else None)

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "rank 0 passed no values")


@pytest.mark.parametrize("capacity", [None, 8])
def test_values_travel_when_only_one_rank_waits_for_its_rows(few, capacity):
    def body(group):
        values = torch.full((3, 2), 1.0 + group.rank, device=group.device)
        (_, rows), _ = dispatch(group, values=values, capacity=capacity if group.rank else 6)
        return rows[:6].tolist()

    assert few.run(2, body) == [[1, 1, 1, 2, 2, 2]] * 2


@pytest.mark.parametrize("capacity", [None, 8])
def test_a_rank_without_rows_may_leave_out_its_values(few, capacity):
    def body(group):
        rows, plan = dispatch(group, 1, ids=[[0, 1]], capacity=capacity)
        if group.rank == 1:
            return group.combine(rows, plan)[0, 0].item()
        values = torch.arange(1, len(rows) + 1, device=group.device)
        return group.combine(rows, plan, values=values)[1].tolist()

    assert few.run(2, body) == [[[1, 3]], 2]


@pytest.mark.parametrize("capacity", [None, 16], ids=["waiting", "queued"])
@pytest.mark.parametrize("value", [4, -2, 2**32, -(2**63)])
def test_an_id_out_of_range(few, value, capacity):
    def body(group):
        ids = [[0, 1], [2, 3], [0, value if group.rank == 1 else 1], [group.rank * 9, 0]]
        dispatch(group, 4, ids=ids, capacity=capacity)

    for outcome in few.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.RoutingError, f"rank 1, token 2 has expert id {value};")


def test_a_map_with_too_many_choices(threads):
    def body(group):
        dispatch(group, 2, ids=[[False] * 2048, [True] * 2048], num_experts=2048)

    for outcome in threads.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.RoutingError, "rank 0, token 1", "1024")


def test_an_overflow(few):
    for outcome in few.run(2, outcome_of(lambda g: dispatch(g, ids=[[0]] * 3, capacity=4))):
        assert_raised(outcome, fanfold.CapacityError, "rank 0 needs 6 rows", "capacity is 4")


def test_dropping_keeps_the_first_rows(few):
    def body(group):
        rows, plan = dispatch(group, ids=[[0]] * 3, capacity=4, on_overflow="drop")
        y = group.combine(rows, plan)
        return len(rows), plan.num_dropped.item(), plan.tokens_per_expert.tolist(), y[:, 0].tolist()

    assert few.run(2, body) == [(4, 2, [4, 0], [1, 1, 1]), (4, 0, [0, 0], [1, 0, 0])]


def on(group, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=group.device)


WRONG_CALLS = {
    "float ids": (TypeError, "integers", lambda g, r, p: dispatch(g, ids=[[0.0]] * 3)),
    "ids of one dimension": (ValueError, "top-k", lambda g, r, p: dispatch(g, ids=[0, 1, 2])),
    "ids for other tokens": (ValueError, "2 tokens", lambda g, r, p: dispatch(g, ids=[[0]] * 2)),
    "uneven experts": (
        ValueError,
        "7 experts.* 2 ranks",
        lambda g, r, p: dispatch(g, num_experts=7),
    ),
    "no expert count": (TypeError, "num_experts", lambda g, r, p: dispatch(g, num_experts=None)),
    "too many experts": (ValueError, "16384", lambda g, r, p: dispatch(g, num_experts=2**15)),
    "too many choices": (ValueError, "1024", lambda g, r, p: dispatch(g, ids=[[0] * 1025] * 3)),
    "a map of another width": (
        ValueError,
        "3 columns",
        lambda g, r, p: dispatch(g, ids=[[True] * 3] * 3),
    ),
    "no padding": (ValueError, "pad_multiple", lambda g, r, p: dispatch(g, pad_multiple=0)),
    "a fractional capacity": (TypeError, "capacity", lambda g, r, p: dispatch(g, capacity=1.5)),
    "a negative capacity": (ValueError, "capacity", lambda g, r, p: dispatch(g, capacity=-1)),
    "a huge capacity": (ValueError, "capacity", lambda g, r, p: dispatch(g, capacity=2**70)),
    "an unknown policy": (ValueError, "on_overflow", lambda g, r, p: dispatch(g, on_overflow="x")),
    "another token count": (ValueError, "3 tokens", lambda g, r, p: g.dispatch(on(g, 4, 8), p)),
    "another padding": (ValueError, "plan was", lambda g, r, p: g.dispatch(on(g, 3), p, 4, 8)),
    "too many arrays": (
        ValueError,
        "at most 8 arrays",
        lambda g, r, p: g.dispatch((on(g, 3),) * 9, p),
    ),
    "no arrays": (ValueError, "empty", lambda g, r, p: g.dispatch((), p)),
    "a list": (TypeError, "tensor", lambda g, r, p: g.dispatch([1, 2, 3], p)),
    "another device": (ValueError, "meta", lambda g, r, p: g.combine(r.to("meta"), p)),
    "a row too few": (ValueError, "6 rows", lambda g, r, p: g.combine(r[1:], p)),
    "integer rows": (TypeError, "int32", lambda g, r, p: g.combine(r.int(), p)),
    "no plan": (TypeError, "Plan", lambda g, r, p: g.combine(r, None)),
    "misshapen weights": (ValueError, r"\[3, 2\]", lambda g, r, p: g.combine(r, p, on(g, 3, 1))),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_call_that_all_ranks_refuse_costs_nothing(threads, name):
    kind, pattern, wrong_call = WRONG_CALLS[name]

    def body(group):
        rows, plan = dispatch(group)
        with pytest.raises(kind, match=pattern):
            wrong_call(group, rows, plan)
        return group.combine(rows, plan).unique().tolist()

    assert threads.run(2, body) == [[2], [2]]


@pytest.mark.parametrize("name", ["another token count", "a row too few", "uneven experts"])
@pytest.mark.parametrize("retries", [False, True], ids=["stops", "retries"])
def test_a_call_that_one_rank_refuses_fails_on_its_peers(few, name, retries):
    kind, _, wrong_call = WRONG_CALLS[name]

    def body(group):
        rows, plan = dispatch(group)
        if group.rank == 0:
            with pytest.raises(kind):
                wrong_call(group, rows, plan)
            if not retries:
                return None
        return group.combine(rows, plan)

    outcomes = few.run(2, outcome_of(body))
    for outcome in outcomes[0 if retries else 1 :]:
        assert_raised(outcome, fanfold.MismatchError, "rank 0 refused")


def test_a_plan_of_another_group(device):
    (first,), (second,) = (fanfold.Group.local(1, device) for _ in range(2))
    with pytest.raises(ValueError, match="another group"):
        second.combine(*dispatch(first))


def test_a_peer_that_never_calls(few):
    def body(group):
        return dispatch(group, num_experts=6) if group.rank != 2 else None

    for outcome in few.run(3, outcome_of(body), timeout=0.3)[:2]:
        assert_raised(outcome, fanfold.PeerTimeout, "^rank 2 ", "0.3 s")


def test_a_peer_that_is_late_but_in_time(few):
    case = Case((4, 4))

    def body(group):
        time.sleep(1.0 * group.rank)
        return case.round_trip(group)

    case.check(few.run(2, body, timeout=10))


def test_the_runner_raises_the_cause_and_frees_the_other_ranks(device):
    def body(group):
        return 1 / 0 if group.rank == 1 else dispatch(group)

    with pytest.raises(ZeroDivisionError):
        fanfold.run(fanfold.Group.local(2, device), body)


def test_a_build_without_cuda_says_so(device, monkeypatch):
    monkeypatch.setattr(fanfold._devices, "BUILT_WITH_CUDA", False)
    with pytest.raises(fanfold.Error, match="no CUDA support"):
        fanfold.Group.local(1, "cuda")
    (group,) = fanfold.Group.local(1)
    assert group.device.type == "cpu"
    if device == "cuda":
        ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
        with pytest.raises(ValueError, match="no CUDA support"):
            group.dispatch(ids, ids, 1)


def test_a_closed_group(device):
    with fanfold.Group.local(1, device)[0] as group:
        rows, plan = dispatch(group)
    group.close()
    assert rows.unique().tolist() == [1]
    for call in (group.check, lambda: group.combine(rows, plan), lambda: group.empty(1)):
        with pytest.raises(fanfold.Error, match="closed"):
            call()


@pytest.mark.parametrize(
    ("options", "kind", "pattern"),
    [
        ({"ranks": 0}, ValueError, "from 1 to 72"),
        ({"ranks": 73}, ValueError, "from 1 to 72"),
        ({"sms": 0}, ValueError, "sms"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
        ({"window_bytes": 1000}, ValueError, "window_bytes"),
        ({"device": "meta"}, ValueError, "meta"),
        ({"device": "cuda:99"}, fanfold.Error, "no GPU"),
    ],
    ids=str,
)
def test_wrong_group_options(options, kind, pattern):
    with pytest.raises(kind, match=pattern):
        fanfold.Group.local(**{"ranks": 2, "device": "cpu", **options})


@pytest.mark.parametrize(
    ("name", "values", "kinds"),
    [
        ("window_bytes", (1 << 20, 2 << 20), (fanfold.MismatchError, fanfold.MismatchError)),
        ("sms", (1, -1), (fanfold.MismatchError, ValueError)),
    ],
)
def test_set_up_that_fails_on_one_rank_fails_on_all(name, values, kinds):
    def task(rank):
        with pytest.raises(kinds[rank], match=name):
            fanfold.Group(None, "cpu", **{name: values[rank]})
        return True

    assert in_processes(2, task) == [True, True]


def test_a_process_outside_the_process_group():
    def task(rank):
        first_alone = torch.distributed.new_group([0])
        try:
            return fanfold.Group(first_alone, "cpu").num_ranks
        except ValueError as error:
            return str(error)

    assert in_processes(2, task) == [1, "this process is not a member of process_group"]
