"""Set-up between processes: agreeing on arguments, and memory that all ranks can reach."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fanfold import _core

T = TypeVar("T")


@dataclass
class SharedMemory:
    #: This rank's bytes.
    mine: torch.Tensor
    #: This process's address of each rank's bytes.
    addresses: list[int]
    #: What keeps those addresses mapped.
    mappings: object


class LocalPeers:
    """Stands in for `Peers` where all ranks see memory at the same address."""

    def __init__(self, rank: int, num_ranks: int, device: torch.device) -> None:
        self.rank, self.num_ranks, self.device = rank, num_ranks, device

    def gather(self, mine: T) -> list[T]:
        return [mine] * self.num_ranks

    def attempt(self, step: Callable[[], T]) -> T:
        return step()

    def share(self, num_bytes: int) -> SharedMemory:
        mine = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        return SharedMemory(mine, self.gather(mine.data_ptr()), None)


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

    def gather_bytes(self, mine: bytes) -> bytes:
        return b"".join(self.gather(mine))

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

    def share(self, num_bytes: int) -> SharedMemory:
        """Gives each rank at least the bytes that it asks for."""
        # Symmetric memory needs one size. Host pages that nobody touches cost nothing.
        size = max(*self.gather(num_bytes), 1)
        if self.device.type == "cpu":
            views = _core.share_host_memory(self.rank, self.num_ranks, self.gather_bytes, size)
            return SharedMemory(views[self.rank], [view.data_ptr() for view in views], views)
        if self.num_ranks == 1:
            alone = torch.empty(size, dtype=torch.uint8, device=self.device)
            # The allocator may hand out memory that queued work still uses.
            torch.cuda.current_stream(self.device).synchronize()
            return SharedMemory(alone, [alone.data_ptr()], None)
        return self._share_on_gpu(size)

    def _share_on_gpu(self, size: int) -> SharedMemory:
        symmetric = importlib.import_module("torch.distributed._symmetric_memory")
        with torch.cuda.device(self.device):
            mine = self.attempt(
                lambda: symmetric.empty(size, dtype=torch.uint8, device=self.device)
            )
            try:
                handle = symmetric.rendezvous(mine, self.process_group)
            except RuntimeError as error:
                raise _core.Error(
                    f"the ranks cannot map each other's GPU memory: {error}"
                ) from error
            torch.cuda.current_stream().synchronize()
        # The handle gives the start of each rank's block, and a pool may put the tensor further in.
        offsets = self.gather(mine.data_ptr() - handle.buffer_ptrs[self.rank])
        blocks = zip(handle.buffer_ptrs, offsets, strict=True)
        return SharedMemory(mine, [block + offset for block, offset in blocks], handle)
