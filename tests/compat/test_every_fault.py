"""The exact result or a typed error, through each of deep_ep's interfaces."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import fanfold
from cases import ID_TYPES, Case, copy_all
from compat.buffers import mine
from compat.interfaces import INTERFACES, Elastic, Hybrid, LowLatency, Normal
from deep_ep._groups import DOMAIN_SIZE_VARIABLE
from reference import assert_same_bits
from test_faults import check_a_thousand_transfers, holding_most_sms, shared_mappings
from test_sequences import UNTIDY
from worlds import (
    BUSY_CYCLES,
    DEATHS,
    TIMEOUT,
    assert_raised,
    die,
    in_processes,
    outcome_of,
    python,
    to_host,
    with_the_last_rank_killed,
)


@pytest.fixture(params=INTERFACES, ids=lambda interface: interface.__name__)
def interface(request):
    return request.param


def whole_case(tokens, *sizes, **options):
    case = Case(tokens, *sizes, **{"routing_kind": "distinct", **options})
    case.x = [(2 * x).round().clamp(-3, 3) for x in case.x]
    return case


def trip(face, group, case, **options):
    x, ids = mine(group, case.x, case.routings)
    return face.round_trip(x, ids, case.num_experts, **{"most": max(case.tokens), **options})


def verify(world, interface, *cases, **options):
    def body(group):
        face = interface(group)
        return [trip(face, group, case) for case in cases]

    results = world.run(cases[0].ranks, body, **options)
    for case, result in zip(cases, zip(*results, strict=True), strict=True):
        interface.check(case, result)


def simple(face, device, width=64, dtype=torch.bfloat16, experts=4, ids=((0, 3),) * 3, tokens=3):
    x = torch.ones(tokens, width, dtype=dtype, device=device)
    return face.dispatch(x, torch.tensor(ids, device=device), experts, most=8)


def test_uneven_empty_and_unrouted_tokens(world, interface):
    to_rank_0, skipping = [[0, 1]] * 4, [[0, -1], [-1, -1], [-1, 3]]
    nothing = torch.empty(0, 1, dtype=torch.int64)
    verify(
        world,
        interface,
        whole_case(world.spread(5, 1, 67)),
        whole_case(world.spread(5, 900, 2)),
        whole_case(world.spread(0, 3, 0), routings=world.spread(nothing, [[0]] * 3, nothing)),
        whole_case(world.spread(0, 0, 0)),
        whole_case(world.spread(4, 4, 4), routings=world.spread(*[to_rank_0] * 3)),
        whole_case(world.spread(3, 3, 3), routings=world.spread(*[skipping] * 3)),
    )


def test_odd_widths_top_ks_and_integer_types(few, interface):
    ids = whole_case((6, 9)).routings
    verify(
        few,
        interface,
        *(whole_case((9, 5), width) for width in (2880, 72, 7)),
        *(whole_case((9, 5), 16, 32, top_k) for top_k in (1, 16, 33)),
        whole_case((6, 9), routings=[routing.int() for routing in ids]),
    )


@pytest.mark.parametrize("dtype", ID_TYPES, ids=str)
def test_every_integer_type_with_more_experts_than_the_narrow_ones_hold(threads, interface, dtype):
    def body(group):
        face, x = interface(group), torch.ones(2, 8, dtype=torch.bfloat16, device=group.device)
        ids = torch.tensor([[0, 127], [5, 9]], device=group.device).to(dtype)
        return face.round_trip(x, ids, 600, most=2)[1].unique().tolist()

    assert threads.run(2, body) == [[1 if interface is Normal else 2]] * 2


def test_a_buffer_from_inference_mode_works_outside_it(threads, interface):
    def body(group):
        with torch.inference_mode():
            face = interface(group)
            rows, handle = simple(face, group.device)
        again = face.combine(*simple(face, group.device))
        return face.combine(rows.clone(), handle).unique().tolist(), again.unique().tolist()

    assert threads.run(2, body) == [([2], [2])] * 2


@pytest.mark.parametrize("ranks", [1, 3, 33, 65, 72])
def test_every_rank_sends_to_every_rank(threads, interface, ranks):
    case = whole_case((ranks,) * ranks, 8, 1, routings=[torch.arange(ranks)[:, None]] * ranks)
    sms = 132 if threads.device == "cuda" else 2
    verify(threads, interface, case, window_bytes=1 << 20, sms=sms)


@pytest.mark.parametrize(
    ("name", "values", "patterns"),
    [
        ("width", (64, 128), ["width 64", "width 128"]),
        ("dtype", (torch.bfloat16, torch.float16), [" bfloat16", " float16"]),
        ("experts", (4, 8), ["num_experts", "has 4", "has 8"]),
    ],
)
def test_ranks_that_disagree(threads, interface, name, values, patterns):
    def body(group):
        simple(interface(group), group.device, **{name: values[group.rank]})

    for outcome in threads.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, *patterns)


def test_ranks_in_different_operations(threads, interface):
    def body(group):
        face = interface(group)
        made = simple(face, group.device)
        return face.combine(*made) if group.rank == 0 else simple(face, group.device)

    for outcome in threads.run(2, outcome_of(body)):
        assert_raised(outcome, fanfold.MismatchError, "operation", "combine", "dispatch")


WRONG_CALLS = {
    "float ids": (TypeError, "integers", lambda f, on, made: simple(f, on, ids=[[0.0]] * 3)),
    "uneven experts": (ValueError, "7.* experts", lambda f, on, made: simple(f, on, experts=7)),
    "a token too many": (ValueError, "4|3", lambda f, on, made: simple(f, on, tokens=4)),
    "a row too few": (ValueError, "rows", lambda f, on, made: f.combine(made[0][1:], made[1])),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
@pytest.mark.parametrize("on_all", [False, True], ids=["one rank", "all ranks"])
def test_a_wrong_call(threads, interface, name, on_all):
    kind, pattern, wrong_call = WRONG_CALLS[name]

    def body(group):
        face = interface(group)
        made = simple(face, group.device)
        if on_all or group.rank == 0:
            with pytest.raises(kind, match=pattern):
                wrong_call(face, group.device, made)
        return face.combine(*made).unique().tolist()

    for outcome in threads.run(2, outcome_of(body)):
        if on_all:
            assert outcome == [2]
        else:
            assert_raised(outcome, fanfold.MismatchError, "rank 0 refused")


@pytest.mark.parametrize("interface", [Hybrid, Normal, Elastic])
def test_handles_in_any_order_and_with_other_rows(few, interface):
    cases = [whole_case((9, 4), seed=1), whole_case((2, 30), 40), whole_case((7, 7), top_k=3)]
    fresh = whole_case((9, 4), 300, routings=cases[0].routings)

    def body(group):
        face = interface(group)
        made = [face.dispatch(*mine(group, case.x, case.routings), 4) for case in cases]
        sums = {index: face.combine(*made[index]) for index in (2, 0, 1)}
        (x,) = mine(group, fresh.x)
        with pytest.raises(ValueError, match="tokens"):
            face.again(torch.cat([x, x[:1]]), made[0][1])
        rows = face.again(x, made[0][1])
        return [*((made[i][0], sums[i]) for i in range(3)), (rows, face.combine(rows, made[0][1]))]

    for case, result in zip([*cases, fresh], zip(*few.run(2, body), strict=True), strict=True):
        interface.check(case, result)


def test_shapes_alternate_with_no_cleaning(threads, interface):
    cases = whole_case((64, 64), 256), whole_case((3, 3), 64, dtype=torch.float32)
    verify(threads, interface, *cases * 100)


def test_the_smallest_ring_carries_any_skew(threads, interface):
    hot = whole_case((20_000,) * 4, 8, 1, routings=[torch.zeros(20_000, 1).long()] * 4)
    verify(threads, interface, whole_case((8,) * 4), hot, window_bytes=fanfold.MIN_WINDOW_BYTES)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_delays_change_no_bit_and_no_earlier_output(threads, interface, late_rank):
    cases = [whole_case((40, 25), 512), whole_case((3, 50), 96)] * 2

    def body(group):
        face, results = interface(group), []
        for case in cases:
            time.sleep(0.03 * (group.rank == late_rank))
            results.append(trip(face, group, case))
        return results

    results = threads.run(2, body, window_bytes=fanfold.MIN_WINDOW_BYTES)
    for case, result in zip(cases, zip(*results, strict=True), strict=True):
        interface.check(case, result)


@pytest.mark.parametrize("untidy", UNTIDY)
def test_strides_and_alignment_do_not_matter(threads, interface, untidy):
    case = whole_case((12, 5), 64)

    def body(group):
        face, (x, ids) = interface(group), mine(group, case.x, case.routings)
        x = UNTIDY[untidy](x)
        _, tidy = face.round_trip(x.clone().contiguous(), ids, 4, most=12)
        return face.round_trip(x, ids.T.contiguous().T, 4, most=12)[1], tidy

    for y, tidy in threads.run(2, body):
        assert_same_bits(y, tidy)


@pytest.mark.slow
def test_rows_past_four_gigabytes(threads, interface):
    """Each interface has its own number of rows for a token, and these give 300,000 or more."""
    ranks, top_k = (8, 1) if interface is Normal else (1, 8)

    def body(group):
        numbers = torch.arange(37_500, device=group.device).remainder(31).bfloat16()
        x = numbers[:, None].expand(-1, 7168)
        ids = torch.arange(top_k, device=group.device).expand(len(x), -1)
        rows, y = interface(group).round_trip(x, ids, 8, most=len(x))
        rows = rows.flatten(0, -2)
        expected = numbers.repeat(8)[: len(rows)]
        is_exact = all(torch.equal(rows[:, column], expected) for column in (0, -1))
        is_whole = all(torch.equal(extreme, top_k * numbers) for extreme in y.aminmax(dim=1))
        return len(rows), is_exact and is_whole

    assert threads.run(ranks, body, timeout=120) == [(300_000, True)] + [(0, True)] * (ranks - 1)
    torch.cuda.empty_cache()


def test_a_peer_that_is_late_but_in_time(threads, interface):
    case = whole_case((4, 4))

    def body(group):
        time.sleep(0.5 * group.rank)
        return trip(interface(group), group, case)

    interface.check(case, threads.run(2, body, timeout=10))


@pytest.mark.slow
@pytest.mark.parametrize("when", DEATHS)
def test_survivors_name_a_killed_rank_and_form_a_smaller_group(device, interface, when):
    before, after = whole_case((500,) * 3, 1024), whole_case((5, 9))

    def task(rank):
        group = fanfold.Group(device=device, timeout=1.5, window_bytes=fanfold.MIN_WINDOW_BYTES)
        face, survivors = interface(group), dist.new_group([0, 1])
        if rank == 2:
            die(when)

        def keep_going():
            while True:
                trip(face, group, before)
                group.check()

        with pytest.raises(fanfold.PeerTimeout, match=r"^rank 2 "):
            keep_going()
        x, ids = (arrays[rank].to(device) for arrays in (after.x, after.routings))
        return interface(survivors).round_trip(x, ids, 4, most=9)

    interface.check(after, with_the_last_rank_killed(3, task))


def test_buffers_come_and_go_with_a_rank_late_and_leave_nothing(device, interface):
    case = whole_case((30, 9), 64)

    def task(rank):
        before, results = len(shared_mappings()), []
        for _ in range(20):
            time.sleep(0.01 * rank)
            x, ids = (arrays[rank].to(device) for arrays in (case.x, case.routings))
            results.append(to_host(interface(dist.group.WORLD).round_trip(x, ids, 4, most=30)))
        assert len(shared_mappings()) <= before
        return results

    for results in zip(*in_processes(2, task), strict=True):
        interface.check(case, results)


def test_hybrid_eps_variable_sets_the_domains(device, interface):
    case = whole_case((30, 9, 0, 17), 64)

    def task(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(DOMAIN_SIZE_VARIABLE, "2")
            face = interface(dist.group.WORLD)
        if interface is Hybrid:
            assert (face.buffer.node_rank, face.buffer.local_rank) == divmod(rank, 2)
        if interface is Elastic:
            assert face.buffer.get_logical_domain_size() == (2, 2)
        x, ids = (arrays[rank].to(device) for arrays in (case.x, case.routings))
        return to_host(face.round_trip(x, ids, 8, most=30))

    interface.check(case, in_processes(4, task))


WITHOUT_TOOLS = """
import torch, deep_ep, fanfold
x, ids = torch.ones(3, 8), torch.tensor([[0, 3]] * 3)
def body(group):
    buffer = deep_ep.ElasticBuffer(group)
    rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=4)
    return buffer.combine(rows, handle)[0].unique().item()
print(fanfold.run(fanfold.Group.local(4), body))
"""


def test_nothing_is_needed_at_run_time(bare_machine):
    assert python("-c", WITHOUT_TOOLS, **bare_machine) == "[2.0, 2.0, 2.0, 2.0]\n"


class Replayable:
    """One rank's round trip that does not wait, on inputs that stay in place."""

    def __init__(self, face, group, case):
        self.face, self.group, self.case = face, group, case
        self.inputs = mine(group, case.x, case.routings)

    def load(self, case):
        copy_all(self.inputs, mine(self.group, case.x, case.routings))

    def __call__(self):
        options = {"most": max(self.case.tokens), "waits": False}
        self.results = self.face.round_trip(*self.inputs, self.case.num_experts, **options)

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self()
        return self


@pytest.mark.gpu
def test_graphs_capture_a_first_call_and_replay_in_any_order(interface):
    steps = [whole_case((n, n), 256, seed=s) for s, n in enumerate([1, 8, 8, 5, 1, 5, 8], 1)]
    first = {n: whole_case((n, n), 256) for n in (1, 8)}

    def task(_rank):
        group = fanfold.Group(timeout=TIMEOUT)
        face, results = interface(group), []
        graphs = {n: Replayable(face, group, case).capture() for n, case in first.items()}
        for case in steps:
            if graph := graphs.get(case.tokens[0]):
                graph.load(case)
                graph.graph.replay()
            results.append(to_host(graph.results if graph else trip(face, group, case)))
        return results

    for case, results in zip(steps, zip(*in_processes(2, task), strict=True), strict=True):
        interface.check(case, results)


@pytest.mark.gpu
def test_what_a_graph_cannot_capture_is_refused(interface):
    def task(_rank):
        face = interface(dist.group.WORLD)
        x, ids = torch.ones(3, 8, device="cuda"), torch.tensor([[0, 3]] * 3, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(ValueError, match="cannot capture"):
                interface(dist.group.WORLD)
            if interface is not LowLatency:
                with pytest.raises(ValueError, match="cannot capture"):
                    face.dispatch(x, ids, 4)
        return face.round_trip(x, ids, 4, most=3)[1].unique().item()

    assert in_processes(2, task) == [2, 2]


@pytest.mark.gpu
def test_a_failed_replay_leaves_nan_and_is_reported(interface):
    """Rank 1 never replays."""
    groups = fanfold.Group.local(2, "cuda", timeout=0.3)
    replayable = Replayable(interface(groups[0]), groups[0], whole_case((8, 8), 256)).capture()
    replayable.graph.replay()
    assert all(result.isnan().all() for result in replayable.results)
    with pytest.raises(fanfold.PeerTimeout, match=r"^rank 1 "):
        replayable()


@pytest.mark.gpu
def test_calls_follow_their_stream_and_keep_their_inputs(interface):
    case, stale = whole_case((8,), 256, 4), whole_case((8,), 256, 4, seed=1)
    (group,) = fanfold.Group.local(1, "cuda")
    replayable, side = Replayable(interface(group), group, stale), torch.cuda.Stream()
    fresh = mine(group, case.x, case.routings)
    side.wait_stream(torch.cuda.current_stream())
    # This mode fills every new tensor with NaN, on the stream that allocates it.
    torch.use_deterministic_algorithms(True)
    try:
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
            copy_all(replayable.inputs, fresh)
            replayable()
    finally:
        torch.use_deterministic_algorithms(False)
    forms = [(array.shape, array.dtype) for array in replayable.inputs]
    del replayable.inputs
    fillers = [torch.full(shape, 2, dtype=dtype, device="cuda") for shape, dtype in forms * 3]
    torch.cuda.synchronize()
    interface.check(case, [replayable.results])
    assert all(filler.eq(2).all() for filler in fillers)


@pytest.mark.gpu
@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_thousand_transfers_of_new_values(interface, in_graph):
    groups = fanfold.Group.local(4, "cuda", timeout=TIMEOUT)
    faces = [interface(group) for group in groups]

    def dispatch(rank, x, ids):
        return faces[rank].dispatch(x, ids, 4, 1024, waits=False)[0].flatten(0, -2)[:1024]

    check_a_thousand_transfers(groups, 1024, in_graph, dispatch)


@pytest.mark.gpu
def test_calls_run_on_whatever_sms_are_free(interface):
    case = whole_case((2000,), 256)
    (group,) = fanfold.Group.local(1, "cuda", sms=1000, timeout=TIMEOUT)
    replayable = Replayable(interface(group), group, case).capture()
    replayable.graph.replay()
    for result in replayable.results:
        result.fill_(torch.nan)
    with holding_most_sms():
        replayable.graph.replay()
    interface.check(case, [replayable.results])


LAZY_LOADING = """
import sys, time, torch, fanfold
from compat import interfaces
groups = fanfold.Group.local(2, "cuda", timeout=5)
ids = torch.tensor([[0, 1]] * 4, device="cuda")
def body(group):
    time.sleep(0.1 * group.rank)
    x = torch.ones(4, 64, dtype=dtype, device="cuda")
    return interface(group).round_trip(x, ids, 2, most=4)[1].unique().item()
for interface in interfaces.INTERFACES:
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        print(*fanfold.run(groups, body))
"""


@pytest.mark.gpu
def test_a_first_call_may_come_while_a_peer_waits():
    lazily = os.environ | {"CUDA_MODULE_LOADING": "LAZY"}
    folder = os.path.dirname(os.path.dirname(__file__))
    assert python("-c", LAZY_LOADING, env=lazily, cwd=folder).split() == ["2.0"] * 24
