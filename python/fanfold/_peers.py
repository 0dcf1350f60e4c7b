"""Set-up between processes: agreeing on arguments, and memory that all ranks can reach."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fanfold import _core

T = TypeVar("T")


class SharedMemory(NamedTuple):
    #: This rank's bytes. They keep those of its domain mapped too.
    mine: torch.Tensor
    #: Their address for each rank of the domain.
    addresses: list[int]


class LocalPeers:
    """Stands in for `Peers` where all ranks see memory at the same address."""

    def __init__(self, rank: int, num_ranks: int, device: torch.device) -> None:
        self.rank, self.num_ranks, self.device = rank, num_ranks, device

    def gather(self, mine: T) -> list[T]:
        return [mine] * self.num_ranks

    def attempt(self, step: Callable[[], T]) -> T:
        return step()

    def share(self, domain_size: int, num_bytes: int) -> SharedMemory:
        mine = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        return SharedMemory(mine, [mine.data_ptr()] * domain_size)


class Peers:
    """The ranks of a process group. Every method is collective."""

    def __init__(self, process_group: dist.ProcessGroup | None, device: torch.device) -> None:
        if process_group is None:
            if not dist.is_initialized():
                raise ValueError(
                    "there is no process group: call torch.distributed.init_process_group first, "
                    "or use Group.local for ranks in one process"
                )
            process_group = dist.group.WORLD
        if not isinstance(process_group, dist.ProcessGroup):
            if process_group == dist.GroupMember.NON_GROUP_MEMBER:
                raise ValueError("this process is not a member of process_group")
            raise TypeError(f"process_group must be a ProcessGroup, not {process_group!r}")
        self.process_group = process_group
        self.device = device
        self.rank = process_group.rank()
        self.num_ranks = process_group.size()

    def gather(self, mine: T) -> list[T]:
        gathered: list[Any] = [None] * self.num_ranks
        on_gpu = self.device.type == "cuda"
        with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
            dist.all_gather_object(gathered, mine, group=self.process_group)
        return gathered

    def bootstrap(self) -> _core.Bootstrap:
        return _core.Bootstrap(self.rank, self.num_ranks, lambda mine: b"".join(self.gather(mine)))

    def attempt(self, step: Callable[[], T]) -> T:
        """Runs a step that may fail on one rank alone, and fails on all if it does."""
        try:
            result = step()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, problem in enumerate(self.gather("")):
            if problem:
                raise _core.MismatchError(f"rank {rank} failed to set up: {problem}")
        return result

    def agree(self, mine: dict[str, object]) -> None:
        for rank, theirs in enumerate(self.gather(mine)):
            for name in (name for name in mine if theirs[name] != mine[name]):
                raise _core.MismatchError(
                    f"ranks disagree on {name}: rank {self.rank} has {mine[name]} "
                    f"and rank {rank} has {theirs[name]}"
                )

    def share(self, domain_size: int, num_bytes: int) -> SharedMemory:
        return SharedMemory(
            *_core.share_memory(self.bootstrap(), domain_size, self.device.index, num_bytes)
        )
