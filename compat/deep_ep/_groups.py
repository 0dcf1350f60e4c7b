"""The fanfold groups behind a buffer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import fanfold


class Groups:
    """A buffer is not told its device, so it has a group for each kind that its tensors are on."""

    def __init__(self, ranks: dist.ProcessGroup | fanfold.Group, **options: Any) -> None:
        self._ranks, self._options = ranks, options
        self._groups: dict[str, fanfold.Group] = {}
        if isinstance(ranks, fanfold.Group):
            self.rank, self.size = ranks.rank, ranks.num_ranks
            self._groups = {"cpu": ranks, "cuda": ranks}
            return
        self.rank, self.size = ranks.rank(), ranks.size()
        # Now, so that a CUDA graph can capture the first call. If the GPUs cannot form a group,
        # CPU tensors still work, and the first CUDA tensor meets the error again.
        with contextlib.suppress(fanfold.Error):
            self.default()

    def default(self) -> fanfold.Group:
        """The group that is in use, or else the one for this machine's default device."""
        latest = next(reversed(self._groups.values()), None)
        return latest or self._on("cuda" if torch.cuda.is_available() else "cpu")

    def _on(self, kind: str) -> fanfold.Group:
        if kind not in self._groups:
            assert isinstance(self._ranks, dist.ProcessGroup)
            self._groups[kind] = fanfold.Group(self._ranks, kind, **self._options)
        return self._groups[kind]

    @contextlib.contextmanager
    def checking(self, tensor: object) -> Iterator[fanfold.Group]:
        """The group for a call on `tensor`. If the block raises, the call counts as refused."""
        is_placed = isinstance(tensor, torch.Tensor) and tensor.device.type in ("cpu", "cuda")
        group = self._on(tensor.device.type) if is_placed else self.default()  # type: ignore[attr-defined]
        try:
            require(isinstance(tensor, torch.Tensor), f"expected a tensor, not {type(tensor)}")
            yield group
        except Exception:
            group.reject()
            raise

    def close(self) -> None:
        for group in self._groups.values():
            group.close()


def require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that is ready on return, pinned so that it can go back without blocking."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)
