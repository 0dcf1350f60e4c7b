"""What a call or a graph reads stays alive, and is read only once it is ready."""

import gc
import threading
import time
import weakref

import pytest
import torch

import fanfold
from worlds import BUSY_CYCLES, TIMEOUT, in_processes

TOKENS, WIDTH = 64, 128


def inputs(device, value=1.0):
    x = (value * torch.arange(TOKENS * WIDTH, device=device)).view(TOKENS, WIDTH)
    return x, torch.arange(TOKENS, device=device)[:, None] * 2 // TOKENS


def transposed(tensor):
    return tensor.t().contiguous().t()


def fill_free_memory(*like):
    return [torch.full_like(tensor, 1) for tensor in like for _ in range(4)]


def test_a_view_of_deferred_rows_is_read_after_they_arrive(threads):
    def body(group):
        x, ids = inputs(group.device, group.rank + 1.0)
        rows, plan = group.dispatch(x, ids, 2, capacity=TOKENS, defer=True)
        return torch.equal(group.combine(rows[:, ::2], plan), x[:, ::2])

    assert threads.run(2, body) == [True, True]


def test_threads_that_defer_on_one_group_keep_their_inputs(device):
    (group,) = fanfold.Group.local(1, device)
    exact = []

    def work(value):
        for _ in range(200):
            x, ids = inputs(device, value)
            rows, _ = group.dispatch(transposed(x), ids.short(), 2, capacity=TOKENS, defer=True)
            fill_free_memory(x, ids)
            group.receive()
            exact.append(torch.equal(rows, x))

    workers = [threading.Thread(target=work, args=(value,)) for value in (2.0, 3.0)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert exact == [True] * 400


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["x", "ids", "values", "out", "weights", "addend"])
def test_an_input_that_needs_a_copy_may_be_dropped_at_once(name):
    (group,), side = fanfold.Group.local(1, "cuda"), torch.cuda.Stream()
    x, ids = inputs("cuda")
    weights = torch.full((TOKENS, 1), 3.0, device="cuda")
    given = {"x": x, "ids": ids, "values": weights, "out": x, "weights": weights, "addend": x}
    converts = {
        "ids": torch.Tensor.short,
        "values": torch.Tensor.half,
        "weights": torch.Tensor.half,
    }
    given[name] = converts.get(name, transposed)(given[name])
    like = torch.empty_like(given[name])
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        (rows, values), plan = group.dispatch(
            given["x"], given["ids"], 2, capacity=TOKENS, values=given["values"]
        )
        y = group.combine(given["out"], plan, given["weights"], addend=given["addend"])
    del given
    fillers = fill_free_memory(like)
    torch.cuda.synchronize()
    assert torch.equal(rows, x)
    assert values.unique().tolist() == [3]
    assert torch.equal(y, 4 * x)
    assert len(fillers) == 4


@pytest.mark.gpu
def test_a_view_of_another_stream_s_rows_is_read_after_they_arrive():
    (group,), side = fanfold.Group.local(1, "cuda"), torch.cuda.Stream()
    x, ids = inputs("cuda", 5.0)
    x[:, ::2].contiguous()  # loads the kernel, which would otherwise wait for the GPU
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    rows, plan = group.dispatch(x, ids, 2, capacity=TOKENS)
    with torch.cuda.stream(side):
        y = group.combine(rows[:, ::2], plan)
    torch.cuda.synchronize()
    assert torch.equal(y, x[:, ::2])


@pytest.mark.gpu
def test_receive_waits_even_if_another_stream_has_received():
    (group,), side = fanfold.Group.local(1, "cuda"), torch.cuda.Stream()
    x, ids = inputs("cuda", 7.0)
    x.clone()
    rows, plan = group.dispatch(x, ids, 2, capacity=TOKENS, defer=True)
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        group.dispatch(x, plan)
    group.receive()
    assert torch.equal(rows.clone(), x)


def captured(action):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = action()
    return graph, result


@pytest.mark.gpu
def test_a_send_that_is_captured_without_its_receive_ends_the_group():
    (group,) = fanfold.Group.local(1, "cuda")
    x, ids = inputs("cuda")
    graph, (rows, _) = captured(lambda: group.dispatch(x, ids, 2, capacity=TOKENS, defer=True))
    for _ in range(2):
        graph.replay()
        with pytest.raises(fanfold.MismatchError, match="without its receive"):
            group.receive()
    assert rows.isnan().all()


@pytest.mark.gpu
def test_a_receive_cannot_be_captured_without_its_send():
    (group,) = fanfold.Group.local(1, "cuda")
    x, ids = inputs("cuda")
    rows, _ = group.dispatch(x, ids, 2, capacity=TOKENS, defer=True)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.clone()
        with pytest.raises(ValueError, match="sent outside"):
            group.receive()
    group.receive()
    assert torch.equal(rows, x)


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_a_graph_keeps_its_placement_its_plan_and_its_group(compiles):
    x, ids = inputs("cuda")

    def capture():
        (group,) = fanfold.Group.local(1, "cuda")
        placement = fanfold.Placement([[1, 0]], 2, "cuda")
        _, plan = group.dispatch(x, ids, 2, capacity=TOKENS)

        def place():
            return group.dispatch(x, ids, capacity=TOKENS, placement=placement)[0]

        place = torch.compile(place, fullgraph=True) if compiles else place
        place()
        like = placement._table.words.clone(), plan._storage.clone()
        return *captured(lambda: (place(), group.dispatch(x, plan)[0])), like

    graph, (placed, plain), like = capture()
    torch.compiler.reset()
    gc.collect()
    fillers = fill_free_memory(*like)
    graph.replay()
    assert torch.equal(placed, x.roll(TOKENS // 2, 0))
    assert torch.equal(plain, x)
    assert len(fillers) == 8


@pytest.mark.gpu
def test_a_graph_lets_go_of_its_group():
    (group,) = fanfold.Group.local(1, "cuda")
    x, ids = inputs("cuda")
    group.empty(1)
    memory = weakref.ref(group._shared.held[0][0].mine)
    graph, _ = captured(lambda: group.dispatch(x, ids, 2, capacity=TOKENS)[0])
    group.close()
    assert memory() is not None
    del graph
    deadline = time.monotonic() + TIMEOUT
    while memory() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert memory() is None


@pytest.mark.gpu
@pytest.mark.parametrize("domain_size", [2, 1])
def test_a_closed_group_s_replay_gives_nan(domain_size):
    def task(_rank):
        x, ids = inputs("cuda")
        with fanfold.Group(timeout=TIMEOUT, domain_size=domain_size) as group:
            graph, y = captured(lambda: group.combine(*group.dispatch(x, ids, 2, capacity=TOKENS)))
            graph.replay()
            assert torch.equal(y, x)
        torch.distributed.barrier()
        graph.replay()
        return y.isnan().all().item()

    assert in_processes(2, task) == [True, True]


@pytest.mark.gpu
def test_groups_may_be_collected_during_a_capture():
    def task(_rank):
        x, ids = inputs("cuda")
        groups = [fanfold.Group(timeout=TIMEOUT), *fanfold.Group.local(1, "cuda")]
        garbage = [
            (group, group.empty(8), group.dispatch(x, ids, 2, capacity=TOKENS)) for group in groups
        ]
        del groups

        def collect():
            garbage.clear()
            gc.collect()
            return x + 1

        graph, y = captured(collect)
        graph.replay()
        return torch.equal(y, x + 1)

    assert in_processes(2, task) == [True, True]
