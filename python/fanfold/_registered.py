"""Tensors that peers read in place, and how long their memory stays mapped."""

import math
import weakref
from collections.abc import Sequence

import torch
from torch.utils.dlpack import from_dlpack

from fanfold import _core
from fanfold._peers import LocalPeers, Peers, SharedMemory

#: Shared memory, and the storage over it that the user was given.
Registered = list[tuple[SharedMemory, weakref.ref[torch.UntypedStorage]]]


def _describe(shape: int | Sequence[int], dtype: torch.dtype) -> tuple[list[int], int]:
    sizes = [_core.integer("shape", n) for n in (shape if isinstance(shape, Sequence) else [shape])]
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    return sizes, math.prod(sizes) * dtype.itemsize


class SharedTensors:
    """A rank reads its peers' tensors, so memory is released once all ranks have dropped it."""

    def __init__(self, core: _core.Group, peers: Peers | LocalPeers, held: Registered) -> None:
        self._core, self.peers, self.held = core, peers, held

    @torch.inference_mode(False)
    def empty(self, shape: int | Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        def prepare() -> tuple[list[int], int]:
            self._core.check()
            return _describe(shape, dtype)

        self.peers.begin("Group.empty")
        sizes, num_bytes = self.peers.attempt(prepare)
        self._release_dropped()
        core = self._core
        memory = self.peers.share(core.domain_size, max(num_bytes, dtype.itemsize))
        core.register_memory(memory.addresses, num_bytes)
        # A storage of its own over the same bytes, whose end shows that the user is done with them.
        storage = from_dlpack(memory.mine).untyped_storage()
        self.held.append((memory, weakref.ref(storage)))
        elements = torch.empty(0, dtype=dtype, device=memory.mine.device).set_(storage)
        return elements[: num_bytes // dtype.itemsize].view(sizes).detach()

    def _release_dropped(self) -> None:
        in_use = self.peers.gather([storage() is not None for _, storage in self.held])
        kept = []
        for held, users in zip(self.held, zip(*in_use, strict=True), strict=True):
            if any(users):
                kept.append(held)
            else:
                self._core.unregister_memory(held[0].mine.data_ptr())
        self.held[:] = kept
