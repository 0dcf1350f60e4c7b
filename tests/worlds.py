"""Ways to run one function on every rank: as threads of this process, or a process each."""

import concurrent.futures
import itertools
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback

import cloudpickle
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import fanfold

TIMEOUT = float(os.environ.get("FANFOLD_TEST_TIMEOUT", 20))
#: Keeps a stream busy for longer than the host needs to queue a test's calls.
BUSY_CYCLES = 50_000_000
RANK_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    # CUDA's default, which users have. Only ranks that share a process need more.
    "CUDA_DEVICE_MAX_CONNECTIONS": "8",
}


def to_host(result):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


def outcome_of(body):
    """Turns a rank's exception into its result, so that a test can look at every rank's."""

    def catching(group):
        try:
            result = body(group)
            group.check()
        except (fanfold.Error, TypeError, ValueError) as error:
            # Its frames would keep a test's CUDA graphs alive after their group has closed.
            return error.with_traceback(None)
        return result

    return catching


def assert_raised(outcome, kind, *patterns):
    assert type(outcome) is kind, outcome
    for pattern in patterns:
        assert re.search(pattern, str(outcome)), outcome


def _options_for(rank, options):
    return {
        name: value[rank] if isinstance(value, list) else value for name, value in options.items()
    }


class World:
    #: None for one domain.
    domain_size = None

    def spread(self, *per_rank):
        """A value for each rank of a group: these, or as many in turn as the world has ranks."""
        return per_rank


class Threads(World):
    rank_counts = (1, 2, 3, 4, 5, 8)

    def __init__(self, device, **options):
        self.device = device
        self._options = {"timeout": TIMEOUT, **options}

    def run(self, ranks, body, **options):
        groups = fanfold.Group.local(ranks, self.device, **{**self._options, **options})
        results = fanfold.run(groups, body)
        for group in groups:
            group.close()
        return to_host(results)


def _serve(rank, ranks, store, connection):
    # NCCL takes several ranks on one GPU if each claims to be on a host of its own.
    os.environ.update(RANK_ENVIRONMENT, NCCL_HOSTID=f"rank-{rank}")
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    while task := connection.recv_bytes():
        try:
            reply = True, to_host(cloudpickle.loads(task)(rank))
        except BaseException:
            reply = False, traceback.format_exc()
        connection.send_bytes(cloudpickle.dumps(reply))
    dist.destroy_process_group()


class Pool:
    """Processes that share a gloo group. They take seconds to start, so tests share them."""

    def __init__(self, ranks):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "fanfold"])
        self._folder = tempfile.TemporaryDirectory()
        self._connections, self.processes = [], []
        for rank in range(ranks):
            mine, theirs = context.Pipe()
            arguments = rank, ranks, f"{self._folder.name}/store", theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._connections.append(mine)

    def start(self, task):
        for connection in self._connections:
            connection.send_bytes(cloudpickle.dumps(task))

    def result(self, rank):
        succeeded, result = cloudpickle.loads(self._connections[rank].recv_bytes())
        assert succeeded, f"rank {rank} failed:\n{result}"
        return result

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_pools = {}


def in_processes(ranks, task):
    """Calls `task(rank)` in each of `ranks` processes."""
    pool = _pools.pop(ranks, None) or Pool(ranks)
    try:
        pool.start(task)
        results = [pool.result(rank) for rank in range(ranks)]
    except BaseException:
        pool.close()
        raise
    _pools[ranks] = pool
    return results


def with_the_last_rank_killed(ranks, task):
    """The other ranks' results of `task(rank)`, in processes of their own. It calls `die`."""
    pool = Pool(ranks)
    try:
        pool.start(task)
        return [pool.result(rank) for rank in range(ranks - 1)]
    finally:
        pool.close()


DEATHS = ["before a call", "in mid-transfer"]


def die(when):
    if when == DEATHS[0]:
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def python(*arguments, **options):
    """What a Python command prints. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def torchrun(processes, *arguments):
    on_loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *on_loopback
    return python(*launcher, *arguments, env=os.environ | RANK_ENVIRONMENT)


def torchrun_on_nodes(nodes, processes, *arguments, **variables):
    """What each of several launchers prints. They stand for nodes, and meet on the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def launch(node):
        sizes = f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={processes}"
        place = "--master-addr=127.0.0.1", f"--master-port={port}"
        launcher = "-m", "torch.distributed.run", *sizes, *place
        host = {"NCCL_HOSTID": f"node-{node}"} if processes == 1 else {}
        return python(*launcher, *arguments, env=os.environ | RANK_ENVIRONMENT | host | variables)

    with concurrent.futures.ThreadPoolExecutor(nodes) as pool:
        return list(pool.map(launch, range(nodes)))


class Processes(World):
    rank_counts = (2, 3, 4)

    def __init__(self, device):
        self.device = device

    def run(self, ranks, body, **options):
        """An option that is a list has a value for each rank."""
        device, options = self.device, {"timeout": TIMEOUT, **options}

        def task(rank):
            with fanfold.Group(None, device, **_options_for(rank, options)) as group:
                return body(group)

        return in_processes(ranks, task)


#: In each process, the group that the last test left sound, by its options.
_kept = {}


def _in_kept_group(device, options, body):
    key = device, tuple(sorted(options.items()))
    group = _kept.pop(key, None) or fanfold.Group(None, device, **options)
    result = to_host(body(group))
    try:
        group.check()
        is_sound = True
    except fanfold.Error:
        is_sound = False
    verdicts = [None] * group.num_ranks
    dist.all_gather_object(verdicts, is_sound)
    if all(verdicts):
        _kept[key] = group
    else:
        group.close()
    if len(_kept) > 4:
        _kept.pop(next(iter(_kept))).close()
    return result


class Domains(World):
    """Processes in several domains. Without a `count`, there are as many as a test asks for."""

    def __init__(self, device, count=None, size=1):
        self.device, self.domain_size, self._ranks = device, size, count and count * size
        self.rank_counts = (self._ranks,) if count else (2, 3)

    def spread(self, *per_rank):
        return tuple(itertools.islice(itertools.cycle(per_rank), self._ranks or len(per_rank)))

    def run(self, ranks, body, **options):
        """NCCL takes seconds to connect, so tests share groups too."""
        assert ranks == (self._ranks or ranks)
        device = self.device
        options = {"timeout": TIMEOUT, "domain_size": self.domain_size, **options}
        return in_processes(
            ranks, lambda rank: _in_kept_group(device, _options_for(rank, options), body)
        )
