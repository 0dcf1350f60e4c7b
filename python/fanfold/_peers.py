"""Set-up between processes: agreeing on arguments, and memory that all ranks can reach."""

import functools
import pickle
import time
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fanfold import _core

T = TypeVar("T")

_FIRST_NAP_SECONDS = 1e-4
_LONGEST_NAP_SECONDS = 0.1
#: For a rank that has to tell its peers that its own timeout is wrong.
_FALLBACK_TIMEOUT = 600


class SharedMemory(NamedTuple):
    #: This rank's bytes. They keep those of its domain mapped too.
    mine: torch.Tensor
    #: Their address for each rank of the domain.
    addresses: list[int]


class LocalPeers:
    """Stands in for `Peers` where all ranks see memory at the same address."""

    mesh = None

    def __init__(self, rank: int, num_ranks: int, device: torch.device) -> None:
        self.rank, self.num_ranks, self.device = rank, num_ranks, device

    def begin(self, call: str) -> None:
        pass

    def gather(self, mine: T) -> list[T]:
        return [mine] * self.num_ranks

    def attempt(self, step: Callable[[], T]) -> T:
        return step()

    def share(self, domain_size: int, num_bytes: int) -> SharedMemory:
        mine = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        return SharedMemory(mine, [mine.data_ptr()] * domain_size)


class Peers:
    """The ranks of a process group. Every method is collective.

    They talk through the process group's store. Unlike a collective, a wait on that can give up,
    name the rank that is missing, and leave the process group as it was.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | DeviceMesh | None,
        device: torch.device,
        timeout: Any,
    ) -> None:
        self._mesh = None
        if isinstance(process_group, DeviceMesh):
            self._mesh = process_group
            if (self._mesh.ndim, self._mesh.device_type) != (1, device.type):
                raise ValueError(
                    f"the mesh has {self._mesh.ndim} dimensions on {self._mesh.device_type}; pass "
                    f'one on {device.type}, such as mesh["ep"]'
                )
            process_group = self._mesh.get_group()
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
        self._timeout = (
            float(timeout)
            if isinstance(timeout, Real) and float(timeout) > 0
            else _FALLBACK_TIMEOUT
        )
        #: None with the MPI back end, which has no store.
        self.store: Any = None
        if dist.get_backend(process_group) != "mpi":
            self.store = dist.PrefixStore("fanfold", process_group.get_group_store())  # type: ignore[attr-defined]

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """Alone among these, it is not collective."""
        return self._mesh or DeviceMesh.from_group(self.process_group, self.device.type)

    def begin(self, call: str) -> None:
        """Fails on all ranks unless all are at the start of the same set-up call."""
        self.agree({"the set-up call": call}, "begin")

    def gather(self, mine: T, topic: str = "") -> list[T]:
        if self.store is None:
            gathered: list[Any] = [None] * self.num_ranks
            dist.all_gather_object(gathered, (topic, mine), group=self.process_group)
        else:
            try:
                gathered = self._gather_in_store(self.store, pickle.dumps((topic, mine)))
            except dist.DistError as error:
                raise _core.PeerTimeout(f"set-up lost the process group's store: {error}") from None
        if any(theirs != topic for theirs, _ in gathered):
            raise _core.MismatchError("ranks are at different steps of set-up")
        return [value for _, value in gathered]

    def _gather_in_store(self, store: Any, mine: bytes) -> list[Any]:
        step = store.add(f"steps/{self.rank}", 1)
        keys = [f"{step}/{rank}" for rank in range(self.num_ranks)]
        store.set(keys[self.rank], mine)
        if store.add(f"{step}/arrived", 1) == self.num_ranks:
            store.set(f"{step}/all", pickle.dumps(store.multi_get(keys)))
            # Every rank has read the step before, or it would not be here.
            store.delete_key(f"{step - 1}/all")
            store.delete_key(f"{step}/arrived")

        deadline, nap = time.monotonic() + self._timeout, _FIRST_NAP_SECONDS
        while not store.check([f"{step}/all"]):
            if time.monotonic() > deadline:
                missing = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
                # Taking this step back lets the ranks try again.
                store.add(f"{step}/arrived", -1)
                store.add(f"steps/{self.rank}", -1)
                raise _core.PeerTimeout(
                    f"rank {', '.join(missing) or 'unknown'} did not join set-up in time "
                    f"(the timeout on rank {self.rank} is {self._timeout} s)"
                )
            time.sleep(nap)
            nap = min(1.5 * nap, _LONGEST_NAP_SECONDS)
        everyone = [pickle.loads(each) for each in pickle.loads(store.get(f"{step}/all"))]
        store.delete_key(keys[self.rank])
        return everyone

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

    def agree(self, mine: dict[str, object], topic: str = "") -> None:
        for rank, theirs in enumerate(self.gather(mine, topic)):
            for name in (name for name in mine if theirs[name] != mine[name]):
                raise _core.MismatchError(
                    f"ranks disagree on {name}: rank {self.rank} has {mine[name]} "
                    f"and rank {rank} has {theirs[name]}"
                )

    def share(self, domain_size: int, num_bytes: int) -> SharedMemory:
        return SharedMemory(
            *_core.share_memory(self.bootstrap(), domain_size, self.device.index, num_bytes)
        )
