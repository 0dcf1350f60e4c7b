"""Dead peers, interrupts, crowded GPUs and very large calls."""

import contextlib
import os
import pathlib
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import fanfold
from cases import Case
from test_streams import Replayable
from worlds import DEATHS, TIMEOUT, die, in_processes, python, to_host, with_the_last_rank_killed


def shared_mappings(process="self"):
    return [
        line
        for line in pathlib.Path(f"/proc/{process}/maps").read_text().splitlines()
        if "memfd:fanfold" in line
    ]


@pytest.mark.parametrize("when", DEATHS)
def test_survivors_name_a_killed_rank_and_form_a_smaller_group(device, when):
    after = Case((5, 9))

    def task(rank):
        group = fanfold.Group(device=device, timeout=2, window_bytes=fanfold.MIN_WINDOW_BYTES)
        survivors = dist.new_group([0, 1])
        x = torch.ones(4000, 1024, device=device)
        ids = torch.arange(3, device=device).expand(4000, 3)
        rows, plan = group.dispatch(x, ids, 3)
        if rank == 2:
            die(when)

        def keep_going():
            for _ in range(100_000):
                group.combine(rows, plan)
                group.check()

        with pytest.raises(fanfold.PeerTimeout, match=r"^rank 2 "):
            keep_going()
        group.close()
        with fanfold.Group(survivors, device, timeout=TIMEOUT) as smaller:
            return after.round_trip(smaller)

    after.check(with_the_last_rank_killed(3, task))


def test_the_default_deadline_outlasts_a_checkpoint():
    assert fanfold.Group.__init__.__defaults__[-1] >= 600


@pytest.mark.parametrize("call", ["dispatch", "check"])
def test_ctrl_c_ends_a_blocked_call_and_tells_the_peers(device, call):
    def task(rank):
        group = fanfold.Group(device=device)
        ids = torch.zeros(1, 1, dtype=torch.int32, device=device)

        def wait_for_rank_1():
            group.dispatch(ids, ids, 2, capacity=None if call == "dispatch" else 2)
            group.check()

        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait_for_rank_1()
        dist.barrier()
        with pytest.raises(fanfold.PeerTimeout, match="rank 0 was interrupted"):
            group.dispatch(ids, ids, 2)
        return True

    assert in_processes(2, task) == [True, True]


def test_ctrl_c_ends_a_run_of_local_ranks(device):
    def body(group):
        ids = torch.zeros(1, 1, dtype=torch.int32, device=device)
        return group.rank == 0 and group.dispatch(ids, ids, 2)

    groups = fanfold.Group.local(2, device)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        fanfold.run(groups, body)


def test_shared_memory_has_no_name_is_private_and_goes_with_its_group():
    def task(_rank):
        before = len(shared_mappings())
        with fanfold.Group(device="cpu") as group:
            group.empty(10)
            new = [line for line in shared_mappings() if line.endswith("(deleted)")][before:]
            modes = (
                {os.stat(f"/proc/self/map_files/{line.split()[0]}").st_mode & 0o777 for line in new}
                if os.geteuid() == 0
                else {0o600}
            )
        return len(new), modes, len(shared_mappings()) - before

    assert in_processes(2, task) == [(4, {0o600}, 0)] * 2


@pytest.mark.parametrize("domain_size", [None, 1])
def test_a_closed_group_lets_go_of_its_process_group(domain_size):
    """gloo's threads end only with their group, and can abort an interpreter that is exiting."""

    def task(_rank):
        ranks = weakref.ref(dist.new_group())
        with fanfold.Group(ranks(), "cpu", domain_size=domain_size) as group:
            registered = group.empty(10)
        dist.destroy_process_group(ranks())
        return ranks(), registered.numel()

    assert in_processes(2, task) == [(None, 10)] * 2


@pytest.mark.parametrize("domain_size", [None, 1])
def test_a_rank_may_leave_long_before_its_peer(processes, domain_size):
    case = Case((300, 300), 512, domain_size=domain_size)

    def task(rank):
        group = fanfold.Group(device=processes.device, timeout=TIMEOUT, domain_size=domain_size)
        result = to_host(case.round_trip(group))
        time.sleep(0.5 * rank)
        del group
        return result

    case.check(in_processes(2, task))


def test_nothing_is_needed_at_run_time(bare_machine):
    assert "on the CPU" in python("-m", "fanfold", "demo", "--tokens", "16", **bare_machine)


def test_a_failed_deferred_call_leaves_nan(threads):
    def body(group):
        ids = torch.full((2, 1), 7 * group.rank, device=group.device)
        x = torch.ones(2, 128, dtype=torch.bfloat16, device=group.device)
        (rows, values), plan = group.dispatch(
            x, ids, 2, capacity=4, values=ids, quantise="fp8", defer=True
        )
        with pytest.raises(fanfold.RoutingError):
            group.check()
        outputs = rows.elements.float(), rows.scales, values
        return [array.isnan().all().item() for array in outputs], plan.offsets.tolist()

    assert threads.run(2, body) == [([True] * 3, [0])] * 2


def test_two_groups_at_once_do_not_mix(device):
    cases = [Case((30, 200), 64, seed=seed) for seed in range(2)]
    families = [fanfold.Group.local(2, device, timeout=TIMEOUT) for _ in cases]
    results = [None] * 2

    def use(index):
        trips = fanfold.run(
            families[index], lambda g: [cases[index].round_trip(g) for _ in range(20)]
        )
        results[index] = to_host(trips)

    users = [threading.Thread(target=use, args=(index,)) for index in range(2)]
    for user in users:
        user.start()
    for user in users:
        user.join()
    for case, trips in zip(cases, results, strict=True):
        for trip in zip(*trips, strict=True):
            case.check(trip)


@pytest.mark.slow
def test_rows_past_four_gigabytes(threads):
    def body(group):
        count = 37_500 * (group.rank == 1)
        x = (
            torch.arange(count, device=group.device)
            .remainder(251)
            .bfloat16()[:, None]
            .expand(-1, 7168)
            .contiguous()
        )
        rows, plan = group.dispatch(
            x, torch.zeros(count, 8, dtype=torch.int32, device=group.device), 2
        )
        expected = torch.arange(len(rows), device=group.device).div(8, rounding_mode="floor") % 251
        is_exact = all(torch.equal(extreme.long(), expected) for extreme in rows.aminmax(dim=1))
        return len(rows), is_exact, torch.equal(group.combine(rows, plan), 8 * x)

    assert threads.run(2, body, timeout=120) == [(300_000, True, True), (0, True, True)]
    torch.cuda.empty_cache()


def check_a_thousand_transfers(groups, tokens, in_graph, dispatch):
    """Rank 0 of four sends new values to ranks 0 and 1, by `dispatch(rank, x, ids)`."""
    x = torch.randint(2**15, (tokens, 7168), dtype=torch.int16, device="cuda")
    ids = torch.tensor([[0, 1]] * tokens, device="cuda")
    wrong = torch.zeros(4, dtype=torch.int64, device="cuda")

    def body(group):
        count = tokens * (group.rank == 0)
        rows = dispatch(group.rank, x[:count], ids[:count])
        if group.rank < 2:
            wrong[group.rank] += (rows != x).sum()

    def step():
        x.add_(1)
        fanfold.run(groups, body)

    step()
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
            step()
    for _ in range(1000):
        graph.replay() if in_graph else step()
    assert wrong.tolist() == [0] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1024, 16], ids=["ring", "direct"])
@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
def test_a_thousand_transfers_of_new_values(tokens, in_graph):
    groups = fanfold.Group.local(4, "cuda", timeout=TIMEOUT)

    def dispatch(rank, x, ids):
        return groups[rank].dispatch(x, ids, 4, capacity=tokens)[0]

    check_a_thousand_transfers(groups, tokens, in_graph, dispatch)


@contextlib.contextmanager
def holding_most_sms():
    """All but four SMs are held by calls whose peers come only when the block's work is done."""
    sms = torch.cuda.get_device_properties().multi_processor_count // 2 - 2
    pairs = [fanfold.Group.local(2, "cuda", sms=sms, timeout=TIMEOUT) for _ in "ab"]
    x = torch.ones(4096, 256, device="cuda")
    ids = torch.zeros(4096, 1, dtype=torch.int64, device="cuda")
    plans = [fanfold.run(pair, lambda member: member.dispatch(x, ids, 2)[1]) for pair in pairs]
    streams = [torch.cuda.Stream() for _ in range(5)]

    def hold(rank):
        for index, pair in enumerate(pairs):
            with torch.cuda.stream(streams[2 * rank + index]):
                pair[rank].dispatch(x, plans[index][rank])

    # A first pass leaves memory with each stream, since allocating may wait for the device.
    hold(0), hold(1)
    torch.cuda.synchronize()
    hold(0)
    time.sleep(0.05)
    with torch.cuda.stream(streams[4]):
        yield
    streams[4].synchronize()
    hold(1)
    for group in (*pairs[0], *pairs[1]):
        group.check()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2000, 8], ids=["ring", "direct"])
def test_calls_run_on_whatever_sms_are_free(tokens):
    case = Case((tokens,), 256, capacity=3 * tokens + 20, weighted=True)
    (group,) = fanfold.Group.local(1, "cuda", sms=1000, timeout=TIMEOUT)
    trip = Replayable(group, case).capture()
    with holding_most_sms():
        trip.graph.replay()
    group.check()
    case.check(to_host([trip.results]))


LOADING_EARLY = """
import time, torch, fanfold
groups = fanfold.Group.local(2, "cuda", timeout=5)
ids = torch.tensor([[0, 1]], device="cuda")
class Slow(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        time.sleep(0.2 * (function is torch.Tensor.data_ptr))
        return function(*arguments, **options or {})
def body(group):
    with torch.no_grad() if group.rank else Slow():
        rows, _ = group.dispatch(ids, ids, 2, capacity=2 if group.rank else None)
    rows = rows.cumprod(0)
    group.check()
    return len(rows)
print(fanfold.run(groups, body))
"""
LAZY_LOADING = """
import time, torch, fanfold
groups = fanfold.Group.local(2, "cuda", timeout=5)
streams = [torch.cuda.Stream() for _ in groups]
for tokens in (4, 4000):
    ids = torch.tensor([[0, 1]] * tokens, device="cuda")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        x, ys = torch.ones(tokens, 64, dtype=dtype, device="cuda"), []
        torch.cuda.synchronize()
        for group, stream in zip(groups, streams):
            with torch.cuda.stream(stream):
                ys.append(group.combine(*group.dispatch(x, ids, 2, capacity=2 * tokens)))
            time.sleep(0.05)
        for group in groups:
            group.check()
        print(torch.stack(ys).unique().item())
"""


@pytest.mark.gpu
def test_a_lazy_load_after_a_fused_dispatch_stalls_no_slower_rank():
    assert (
        python("-c", LOADING_EARLY, env=os.environ | {"CUDA_MODULE_LOADING": "LAZY"}) == "[2, 2]\n"
    )


@pytest.mark.gpu
def test_a_first_call_loads_nothing_while_a_peer_waits():
    assert (
        python("-c", LAZY_LOADING, env=os.environ | {"CUDA_MODULE_LOADING": "LAZY"}).split()
        == ["2.0"] * 6
    )
