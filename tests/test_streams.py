"""CUDA graphs, side streams, and ranks that one thread queues in turn."""

import pytest
import torch

import fanfold
from cases import Case, copy_all
from worlds import BUSY_CYCLES, TIMEOUT, in_processes, to_host

pytestmark = pytest.mark.gpu


class Replayable:
    """One rank's round trip on inputs that stay in place."""

    def __init__(self, group, case):
        self.group, self.case = group, case
        self.inputs = [array.cuda() for array in self._inputs(case)]

    def _inputs(self, case):
        rank = self.group.rank
        return case.x[rank], case.routings[rank], case.expert_output(rank), case.numbers[rank]

    def load(self, case):
        copy_all(self.inputs, self._inputs(case))

    def __call__(self):
        x, ids, out, weights = self.inputs
        case = self.case
        rows, plan = self.group.dispatch(
            x, ids, case.num_experts, case.pad_multiple, case.capacity, "drop"
        )
        y = self.group.combine(out, plan, weights)
        self.results = rows, y, plan.tokens_per_expert, plan.offsets, plan.num_dropped

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self()
        return self


def case_of(tokens, seed, ranks=2):
    return Case((tokens,) * ranks, 256, pad_multiple=2, capacity=40, weighted=True, seed=seed)


STEPS = [(1, 1), (8, 2), (8, 3), (5, 4), (1, 5), (5, 6), (8, 7)]


def test_graphs_replay_in_any_order_between_eager_calls_in_processes():
    def task(_rank):
        with fanfold.Group(timeout=TIMEOUT) as group:
            graphs = {tokens: Replayable(group, case_of(tokens, 0)).capture() for tokens in (1, 8)}
            results = []
            for tokens, seed in STEPS:
                if tokens in graphs:
                    graphs[tokens].load(case_of(tokens, seed))
                    graphs[tokens].graph.replay()
                    results.append(to_host(graphs[tokens].results))
                else:
                    results.append(case_of(tokens, seed).round_trip(group))
            return results

    for step, results in zip(STEPS, zip(*in_processes(2, task), strict=True), strict=True):
        case_of(*step).check(results)


@pytest.mark.parametrize("ranks", [2, 8, 30])
def test_one_thread_captures_and_replays_rank_by_rank(ranks):
    groups = fanfold.Group.local(ranks, "cuda", timeout=TIMEOUT, window_bytes=1 << 20)
    trips = [Replayable(group, case_of(8, 0, ranks)).capture() for group in groups]
    streams = [torch.cuda.Stream() for _ in groups]
    for seed in range(1, 4):
        case = case_of(8, seed, ranks)
        for trip in trips:
            trip.load(case)
        torch.cuda.synchronize()
        for trip, stream in zip(trips, streams, strict=True):
            with torch.cuda.stream(stream):
                trip.graph.replay()
        torch.cuda.synchronize()
        case.check(to_host([trip.results for trip in trips]))


@pytest.mark.parametrize("ranks", [3, 40])
def test_one_graph_captures_a_whole_run(ranks):
    groups = fanfold.Group.local(ranks, "cuda", timeout=TIMEOUT, window_bytes=1 << 20)
    trips = [Replayable(group, case_of(8, 0, ranks)) for group in groups]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        fanfold.run(groups, lambda group: trips[group.rank]())
    for seed in (1, 2):
        case = case_of(8, seed, ranks)
        for trip in trips:
            trip.load(case)
        graph.replay()
        case.check(to_host([trip.results for trip in trips]))


def test_a_failed_replay_leaves_nan_and_empty_offsets_and_is_reported():
    (group,) = fanfold.Group.local(1, "cuda")
    trip = Replayable(group, case_of(8, 0, ranks=1)).capture()
    trip.graph.replay()
    trip.inputs[1][5, 1] = 99
    trip.graph.replay()
    rows, y, counts, offsets, _ = trip.results
    assert rows.isnan().all()
    assert y.isnan().all()
    assert counts.tolist() == offsets.tolist() == [0, 0]
    with pytest.raises(fanfold.RoutingError, match="token 5 has expert id 99"):
        group.close()


def test_what_a_graph_cannot_capture_is_refused():
    (group,) = fanfold.Group.local(1, "cuda")
    ids = torch.zeros(1, 1, dtype=torch.int32, device="cuda")
    calls = (
        lambda: group.dispatch(ids, ids, 1),
        lambda: fanfold.Group.local(1),
        lambda: group.empty(1),
        group.check,
    )
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for call in calls:
            with pytest.raises(ValueError, match="cannot capture"):
                call()
    assert group.dispatch(ids + 7, ids, 1)[0].item() == 7


def test_calls_follow_all_earlier_work_on_their_stream():
    case, stale = case_of(8, 1), case_of(8, 2)

    def body(group):
        trip, fresh = Replayable(group, stale), Replayable(group, case)
        torch.cuda._sleep(BUSY_CYCLES)
        copy_all(trip.inputs, fresh.inputs)
        trip()
        return trip.results

    # This mode fills every new tensor with NaN, on the stream that allocates it.
    torch.use_deterministic_algorithms(True)
    try:
        case.check(to_host(fanfold.run(fanfold.Group.local(2, "cuda", timeout=TIMEOUT), body)))
    finally:
        torch.use_deterministic_algorithms(False)


def test_inputs_may_be_dropped_while_a_side_stream_reads_them():
    case = case_of(8, 1, ranks=1)
    (group,) = fanfold.Group.local(1, "cuda")
    trip, side = Replayable(group, case), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        trip()
    shapes = [(array.shape, array.dtype) for array in trip.inputs]
    del trip.inputs
    fillers = [torch.full(shape, 77, dtype=dtype, device="cuda") for shape, dtype in shapes * 3]
    torch.cuda.synchronize()
    case.check(to_host([trip.results]))
    assert all(filler.eq(77).all() for filler in fillers)


def test_calls_from_two_streams_are_ordered():
    cases = [case_of(8, seed, ranks=1) for seed in range(6)]
    (group,) = fanfold.Group.local(1, "cuda")
    trips, streams = [Replayable(group, c) for c in cases], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for index, trip in enumerate(trips):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(BUSY_CYCLES // 10)
            trip()
    group.check()
    for case, trip in zip(cases, trips, strict=True):
        case.check(to_host([trip.results]))
