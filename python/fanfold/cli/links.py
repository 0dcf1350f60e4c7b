"""Which kinds of link lie between a group's ranks."""

import collections
import itertools
import socket
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Location(NamedTuple):
    host: str
    #: The UUID, since each process may see its own GPU as device 0. None on the CPU.
    gpu: str | None


def locate(device: torch.device) -> Location:
    on_gpu = device.type == "cuda"
    uuid = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
    return Location(socket.gethostname(), uuid)


def share_a_gpu(locations: Sequence[Location]) -> bool:
    gpus = [location.gpu for location in locations if location.gpu is not None]
    return len(set(gpus)) < len(gpus)


def _link(first: Location, second: Location, in_one_domain: bool) -> str | None:
    on_one_host = first.host == second.host
    if not in_one_domain:
        carrier = "gloo" if first.gpu is None else "NCCL"
        return f"{carrier} within a host" if on_one_host else f"{carrier} between hosts"
    if first.gpu == second.gpu:
        return None
    return "peer memory between GPUs of a host" if on_one_host else "NVLink fabric between hosts"


def describe_links(locations: Sequence[Location], domain_size: int) -> str:
    """Those that a call crosses: within each domain, and along each rail."""
    pairs = collections.Counter(
        _link(locations[a], locations[b], a // domain_size == b // domain_size)
        for a, b in itertools.combinations(range(len(locations)), 2)
        if a // domain_size == b // domain_size or a % domain_size == b % domain_size
    )
    crossed = [f"{link} ({count} of the pairs of ranks)" for link, count in pairs.items() if link]
    alone = (
        "all ranks share one host's memory"
        if locations[0].gpu is None
        else "all ranks share one GPU"
    )
    return ", ".join(crossed) or f"none, as {alone}"
