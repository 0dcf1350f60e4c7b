"""What is particular to a group of several domains. The shared tests run on such groups too."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import fanfold
import reference
from cases import Case
from reference import assert_same_bits
from test_autograd import check_gradients, layer
from test_compile import compiled
from test_errors import dispatch
from test_streams import Replayable
from worlds import (
    BUSY_CYCLES,
    DEATHS,
    TIMEOUT,
    Domains,
    assert_raised,
    die,
    in_processes,
    outcome_of,
    to_host,
    with_the_last_rank_killed,
)

SMALLEST = fanfold.MIN_WINDOW_BYTES


def crossings(case, rank, domain_size):
    """The pairs of one of `rank`'s tokens and another domain that needs it."""
    domains = case.routings[rank] // (case.experts_per_rank * domain_size)
    others = [d for d in range(case.ranks // domain_size) if d != rank // domain_size]
    return sum(int((domains == domain).any(1).sum()) for domain in others)


def test_a_token_crosses_once_for_each_domain_that_needs_it(domains):
    case = Case(domains.spread(300, 200), 2048, 8, 8, routing_kind="distinct", weighted=True)

    def body(group):
        before = group.network_bytes
        plan = case.dispatch(group)[1]
        between = group.network_bytes
        case.combine(group, plan)
        return between - before, group.network_bytes - between

    rows = sum(crossings(case, rank, domains.domain_size) for rank in range(case.ranks))
    for sent in zip(*domains.run(case.ranks, body), strict=True):
        print(f"{sum(sent) / (rows * 4096):.4f} rows' bytes for each token and other domain")
        assert rows * 4096 <= sum(sent) <= 1.05 * rows * 4096


def test_the_counted_bytes_are_those_that_gloo_gets():
    case = Case((40, 25, 0, 9), 512, domain_size=2)

    def task(rank):
        start, seen = fanfold._gloo.GlooTransport.start, []

        def counting(self, sends, receives):
            seen.extend(len(data) for peer, data in sends if peer // 2 != rank // 2)
            start(self, sends, receives)

        with (
            pytest.MonkeyPatch.context() as patch,
            fanfold.Group(None, "cpu", domain_size=2) as group,
        ):
            patch.setattr(fanfold._gloo.GlooTransport, "start", counting)
            case.round_trip(group)
            return sum(seen), group.network_bytes

    for seen, counted in in_processes(4, task):
        assert seen == counted > 0


@pytest.mark.parametrize("capacity", [None, 4000], ids=["counted", "bounded"])
@pytest.mark.parametrize("invariant", [False, True])
def test_many_pieces_pass_through_the_smallest_staging(domains, capacity, invariant):
    options = {"weighted": True, "with_values": True, "num_addends": 1, "invariant": invariant}
    case = Case(
        domains.spread(130, 0, 57), 1000, 2, 3, pad_multiple=8, capacity=capacity, **options
    )
    case.verify(domains, window_bytes=SMALLEST)


def test_all_tokens_may_go_to_one_expert(domains):
    tokens = domains.spread(200, 90)
    hot = [torch.ones(count, 2, dtype=torch.int32) for count in tokens]
    Case(tokens, 1000, routings=hot, weighted=True).verify(domains, window_bytes=SMALLEST)


def test_memory_does_not_grow_with_the_tokens():
    def body(group):
        def beyond_the_tensors(tokens):
            x, ids = torch.ones(tokens, 4096), torch.tensor([[0, 1]]).expand(tokens, 2)
            rows, plan = group.dispatch(x, ids, 2)
            y = group.combine(rows, plan)
            assert torch.equal(y, 2 * x)
            return psutil.Process().memory_info().rss - x.nbytes - rows.nbytes - y.nbytes

        few = beyond_the_tensors(2500)
        return beyond_the_tensors(15_000) - few

    # The larger batch alone is 240 MB.
    assert max(Domains("cpu").run(2, body, window_bytes=8 << 20)) < 8 << 20


def test_an_invariant_sum_has_the_bits_of_one_domain(domains):
    case = Case(domains.spread(50, 20), 264, 2, 8, weighted=True, invariant=True, num_addends=2)
    alone = fanfold.run(fanfold.Group.local(case.ranks, "cpu"), case.round_trip)
    for actual, expected in zip(domains.run(case.ranks, case.round_trip), alone, strict=True):
        assert_same_bits(actual[1], expected[1])


def test_ranks_may_differ_in_whether_they_wait(domains):
    case = Case(domains.spread(30, 9), 64, weighted=True)

    def body(group):
        x, ids = (arrays[group.rank].to(group.device) for arrays in (case.x, case.routings))
        capacity = case.num_rows(group.rank) if group.rank % 3 else None
        rows, plan = group.dispatch(x, ids, case.num_experts, capacity=capacity)
        return rows, case.combine(group, plan)

    for rank, (rows, y) in enumerate(domains.run(case.ranks, body)):
        case.check_rows(rank, rows)
        case.check_sums(rank, y)


def test_a_compiled_layer(device):
    case = Case((23, 9, 0, 4), 40, 2, 3, torch.float32, 4, capacity=80, weighted=True)
    check_gradients(Domains(device, 2, 2), case, compiled(layer))


def last_rank_differs(**options):
    return lambda g: dispatch(g, num_experts=8, **(options if g.rank == g.num_ranks - 1 else {}))


def other_operation(group):
    rows, plan = dispatch(group, num_experts=8)
    return group.combine(rows, plan) if group.rank else group.dispatch(rows.new_ones(3, 64), plan)


def other_plan(group):
    made = [dispatch(group, num_experts=8, capacity=64) for _ in range(2)]
    group.combine(*made[group.rank == 1])


def other_global_scale(group):
    _, plan = dispatch(group, num_experts=8)
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=group.device)
    group.dispatch(x, plan, quantise="nvfp4", global_scale=1 + (group.rank == 1))


def values_from_one_rank(group):
    rows, plan = dispatch(group, num_experts=8)
    group.combine(rows, plan, values=rows[:, 0] if group.rank == group.num_ranks - 1 else None)


FAULTS = {
    "width": (last_rank_differs(width=72), fanfold.MismatchError, "width 72"),
    "operation": (other_operation, fanfold.MismatchError, "operation"),
    "plan": (other_plan, fanfold.MismatchError, "the plan"),
    "global scale": (other_global_scale, fanfold.MismatchError, "global scale of 2"),
    "values": (values_from_one_rank, fanfold.MismatchError, r"rank \d passed no values"),
    "id": (
        last_rank_differs(ids=[[0], [8], [1]], capacity=9),
        fanfold.RoutingError,
        "rank {last}, token 1 has expert id 8",
    ),
    "overflow": (
        lambda group: dispatch(group, num_experts=8, ids=[[7]] * 3, capacity=2),
        fanfold.CapacityError,
        "rank {last} needs",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_an_error_reaches_every_rank_of_every_domain(domains, name):
    body, kind, pattern = FAULTS[name]
    ranks = len(domains.spread(0))
    for outcome in domains.run(ranks, outcome_of(body)):
        assert_raised(outcome, kind, pattern.format(last=ranks - 1))


def test_a_refused_call_costs_nothing_if_all_refuse_and_else_reaches_the_peers(domains):
    def body(group):
        with pytest.raises(ValueError, match="pad_multiple"):
            dispatch(group, num_experts=8, pad_multiple=0)
        dispatch(group, num_experts=8)
        dispatch(group, num_experts=8, pad_multiple=int(group.rank != 1))

    outcomes = domains.run(len(domains.spread(0)), outcome_of(body))
    assert_raised(outcomes.pop(1), ValueError, "pad_multiple")
    for outcome in outcomes:
        assert_raised(outcome, fanfold.MismatchError, "rank 1 refused")


def test_every_survivor_names_a_rank_that_never_calls(domains):
    def body(group):
        return dispatch(group, num_experts=8) if group.rank != 2 else None

    outcomes = domains.run(len(domains.spread(0)), outcome_of(body), timeout=1.5)
    for outcome in outcomes[:2] + outcomes[3:]:
        assert_raised(outcome, fanfold.PeerTimeout, "^rank 2 ", "1.5 s")


@pytest.mark.parametrize("when", DEATHS)
def test_survivors_of_a_killed_rank_form_a_smaller_group(device, when):
    after = Case((5, 9, 2), domain_size=1)

    def task(rank):
        group = fanfold.Group(None, device, timeout=3, window_bytes=SMALLEST, domain_size=2)
        survivors = dist.new_group([0, 1, 2])
        x = torch.ones(400, 1024, device=device)
        rows, plan = group.dispatch(x, torch.arange(4, device=device).expand(400, 4), 4)
        if rank == 3:
            die(when)

        def keep_going():
            while torch.equal(group.combine(rows, plan), 4 * x):
                pass
            group.check()

        # NCCL does not tell which connection broke.
        with pytest.raises(fanfold.PeerTimeout, match="^rank 3 " if device == "cpu" else "rank"):
            keep_going()
        group.close()
        with fanfold.Group(survivors, device, timeout=TIMEOUT, domain_size=1) as smaller:
            return after.round_trip(smaller)

    after.check(with_the_last_rank_killed(4, task))


@pytest.mark.parametrize(("ranks", "suspects"), [(2, "rank 1"), (3, "one of ranks 1, 2")])
def test_a_link_that_breaks_with_no_message_missing_leaves_the_neighbours_as_suspects(
    ranks, suspects
):
    class BreaksAfterDelivering(fanfold._gloo.GlooTransport):
        def wait_briefly(self):
            return None if super().wait_briefly() is None else False

        def has_lost(self, _peer):
            return False

        def abort(self):
            dist.barrier()

    def task(_rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fanfold._setup, "GlooTransport", BreaksAfterDelivering)
            with fanfold.Group(None, "cpu", domain_size=1) as group:
                return outcome_of(lambda _: dispatch(group, num_experts=6))(group)

    assert_raised(
        in_processes(ranks, task)[0], fanfold.PeerTimeout, f"^{suspects} cannot be reached"
    )


def test_ctrl_c_ends_a_call_that_waits_for_another_domain(device):
    def task(rank):
        group = fanfold.Group(None, device, timeout=TIMEOUT, domain_size=1)
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                dispatch(group)
        dist.barrier()
        with pytest.raises(fanfold.PeerTimeout, match=r"^rank 0 "):
            dispatch(group)
        group.close()
        return True

    assert in_processes(2, task) == [True, True]


def test_processes_of_one_host_are_one_domain(device):
    def task(_rank):
        with fanfold.Group(None, device) as group:
            dispatch(group)
            return group.domain_size, fanfold.find_domain_size(None, device), group.network_bytes

    assert in_processes(4, task) == [(4, 4, 0)] * 4


@pytest.mark.parametrize(
    ("options", "kind", "pattern"),
    [
        ({"domain_size": 3}, ValueError, "does not divide 4"),
        ({"domain_size": 0}, ValueError, "domain_size"),
        ({"domain_size": "2"}, TypeError, "domain_size"),
        ({"domain_size": 2, "on_timeout": "mask"}, ValueError, "one domain"),
        ({"domain_size": [2, 2, 2, 4]}, fanfold.MismatchError, "domain_size"),
    ],
    ids=str,
)
def test_wrong_domains(options, kind, pattern):
    def task(rank):
        mine = {name: v[rank] if isinstance(v, list) else v for name, v in options.items()}
        with pytest.raises(kind, match=pattern):
            fanfold.Group(None, "cpu", **mine)
        return True

    assert all(in_processes(4, task))


@pytest.mark.gpu
@pytest.mark.parametrize("topology", [(2, 2), (2, 4), (4, 2), (4, 1)], ids=str)
def test_graphs_replay_in_any_order_between_eager_calls(topology):
    domains = Domains("cuda", *topology)

    def case_of(tokens, seed):
        counts = domains.spread(tokens, tokens // 2)
        options = {"weighted": True, "seed": seed, "domain_size": domains.domain_size}
        return Case(counts, 2048, pad_multiple=2, capacity=120, **options)

    steps = [case_of(*step) for step in [(40, 1), (2, 2), (5, 3), (40, 4), (2, 5)]]
    first = {tokens: case_of(tokens, 0) for tokens in (2, 40)}

    def body(group):
        graphs = {tokens: Replayable(group, case).capture() for tokens, case in first.items()}
        results = []
        for case in steps:
            if trip := graphs.get(case.tokens[0]):
                trip.load(case)
                trip.graph.replay()
            results.append(to_host(trip.results if trip else case.round_trip(group)))
        return results

    results = domains.run(steps[0].ranks, body, window_bytes=SMALLEST)
    for case, result in zip(steps, zip(*results, strict=True), strict=True):
        case.check(result)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["bad id", "another graph", "no replay"])
def test_a_failed_replay_leaves_nan_and_is_reported(fault):
    cases = [Case((tokens,) * 4, 256, capacity=80, weighted=True) for tokens in (8, 20)]

    def body(group):
        trips = [Replayable(group, case).capture() for case in cases]
        is_odd_one = group.rank == 3
        trips[0].graph.replay()
        torch.cuda.synchronize()
        if is_odd_one and fault == "no replay":
            return None
        trip = trips[is_odd_one and fault == "another graph"]
        if is_odd_one and fault == "bad id":
            trip.inputs[1][5, 1] = 99
        trip.graph.replay()
        rows, y, counts, *_ = to_host(trip.results)
        assert rows.isnan().all()
        assert y.isnan().all()
        assert not counts.any()
        return outcome_of(lambda _: None)(group)

    outcomes = Domains("cuda", 2, 2).run(4, body, timeout=3)
    kinds = {"bad id": fanfold.RoutingError, "no replay": fanfold.PeerTimeout}
    for outcome in outcomes[: 3 if fault == "no replay" else 4]:
        assert isinstance(outcome, kinds.get(fault, fanfold.MismatchError)), outcome


@pytest.mark.gpu
def test_a_new_group_captures_at_once_after_a_replay_has_timed_out():
    case = Case((8, 8), 256, capacity=40, weighted=True, domain_size=1)

    def replay(group, takes_part=True):
        trip = Replayable(group, case).capture()
        if takes_part:
            trip.graph.replay()
        results = to_host(trip.results)
        dist.barrier()
        return results

    def task(rank):
        with fanfold.Group(timeout=3, domain_size=1) as group:
            outcome = outcome_of(lambda _: replay(group, rank == 0))(group)
        assert isinstance(outcome, fanfold.PeerTimeout) == (rank == 0)
        with fanfold.Group(timeout=TIMEOUT, domain_size=1) as group:
            return replay(group)

    case.check(in_processes(2, task))


@pytest.mark.gpu
def test_a_call_with_a_capacity_does_not_wait_for_its_stream():
    case = Case((8, 8), 256, capacity=40, weighted=True, domain_size=1)

    def body(group):
        trip = Replayable(group, case)
        trip()
        torch.cuda._sleep(40 * BUSY_CYCLES)
        busy = torch.cuda.current_stream().record_event()
        trip()
        assert not busy.query()
        return trip.results

    case.check(Domains("cuda").run(2, body))


def test_the_reference_rounds_once_more_in_each_domain():
    """1 + 2^-8 + 2^-8 is 1 if a domain rounds after the first two, and else 1 + 2^-7."""
    layouts = reference.layouts([torch.tensor([[0, 1, 2]]), *[torch.empty(0, 3)] * 3], 4)
    rows = [torch.tensor([[value]]).bfloat16() for value in (1, 2**-8, 2**-8, 0)]
    sums = [reference.combine(rows, layouts, 0, 1, domain_size=size).item() for size in (None, 2)]
    assert sums == [1 + 2**-7, 1]


def test_giving_up_does_not_wait_for_a_half_received_message():
    def task(rank):
        peers = fanfold._peers.Peers(dist.group.WORLD, torch.device("cpu"), 20)
        sender = peers.gather(os.getpid())[1]
        transport = fanfold._gloo.GlooTransport(peers, 20)
        data = memoryview(bytearray([rank]) * (256 << 20))
        if rank == 1:
            transport.start([(0, data)], [])
            time.sleep(60)
        transport.start([], [(1, data)])
        while not data[0]:
            pass
        os.kill(sender, signal.SIGSTOP)
        start = time.monotonic()
        transport.abort()
        return data[-1], time.monotonic() - start

    ((last_byte, waited),) = with_the_last_rank_killed(2, task)
    assert last_byte == 0
    assert waited < 20
