"""Print versions, back ends, devices, and the domains that a group would form."""

import argparse
import os
import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import fanfold
from fanfold import _core
from fanfold._peers import Peers
from fanfold.cli import ranks
from fanfold.cli.launchers import find_job

_TIMEOUT = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def versions() -> str:
    return (
        f"fanfold {fanfold.__version__}, PyTorch {torch.__version__} (CUDA {torch.version.cuda}), "
        f"Python {platform.python_version()}, {platform.platform()}"
    )


def _describe_gpus() -> None:
    gpus = range(torch.cuda.device_count())
    if not gpus:
        print("GPUs: PyTorch sees none")
        return
    print(f"NCCL: {'.'.join(map(str, torch.cuda.nccl.version()))}")
    for gpu in gpus:
        found = torch.cuda.get_device_properties(gpu)
        print(
            f"GPU {gpu}: {found.name}, sm_{found.major}{found.minor}, "
            f"{found.multi_processor_count} SMs, {found.total_memory / 2**30:.0f} GiB"
        )
        if _core.BUILT_WITH_CUDA:
            peers = [str(peer) for peer in gpus if peer != gpu and _core.can_share(gpu, peer)]
            print(f"  peer access with native atomics: {', '.join(peers) or 'no other GPU'}")


def _domains_of(devices: list[torch.device]) -> _core.Domains:
    """With a thread in place of each process."""
    offered, barrier = [b""] * len(devices), threading.Barrier(len(devices), timeout=_TIMEOUT)

    def find(rank: int) -> _core.Domains:
        def all_gather(mine: bytes) -> bytes:
            offered[rank] = mine
            barrier.wait()
            gathered = b"".join(offered)
            barrier.wait()
            return gathered

        bootstrap = _core.Bootstrap(rank, len(devices), all_gather)
        return _core.find_domains(bootstrap, devices[rank].index)

    with ThreadPoolExecutor(len(devices)) as pool:
        return next(pool.map(find, range(len(devices))))


def _explain(num_ranks: int, domains: _core.Domains) -> str:
    text = f"{num_ranks // domains.size} of size {domains.size}, since {domains.reason}"
    return f"{text}\n  warning: {domains.warning}" if domains.warning else text


def _describe_host() -> None:
    print(versions())
    print(f"CPU back end: {len(os.sched_getaffinity(0))} threads of {platform.machine()}")
    built = f"built for {_core.CUDA_ARCHITECTURES}" if _core.BUILT_WITH_CUDA else "not built"
    print(f"CUDA back end: {built}")
    _describe_gpus()


def main(options: argparse.Namespace) -> bool:
    job = find_job(os.environ)
    if job is None or job.rank == 0:
        _describe_host()
    if job is not None:
        with ranks.start(argparse.Namespace(device=None, ranks=None, domain_size=1)) as launched:
            peers = Peers(None, launched.device, _TIMEOUT)
            domains = _core.find_domains(peers.bootstrap(), launched.device.index)
            launched.say(f"domains of this job's {job.size} ranks: {_explain(job.size, domains)}")
        return True
    devices, which = [torch.device("cpu")] * 2, "two ranks on this host's CPU"
    if fanfold.default_device().type == "cuda":
        devices = [torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count())]
        which = "a rank on each of these GPUs"
    print(f"domains of {which}: {_explain(len(devices), _domains_of(devices))}")
    return True
