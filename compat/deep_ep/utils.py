"""Events and configurations.

Without a GPU every call has finished when it returns, so events have nothing to wait for.
"""

from collections.abc import Callable, Sequence

import torch

import fanfold


class EventHandle:
    """Marks the work that is now queued on the current stream."""

    def __init__(self) -> None:
        self._event = (
            torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None
        )

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], object] | None = None
        self._releases_on_exit = False

    def register_hook_after_wait(self, hook: Callable[[], object]) -> None:
        self._hook = hook

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *_: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._releases_on_exit)
        self._releases_on_exit = False


class Config:
    """Accepted and not used: fanfold tunes itself, and its window fits any batch."""

    def __init__(
        self,
        num_sms: int = 20,
        num_max_nvl_chunked_send_tokens: int = 6,
        num_max_nvl_chunked_recv_tokens: int = 256,
        num_max_rdma_chunked_send_tokens: int = 6,
        num_max_rdma_chunked_recv_tokens: int = 256,
    ) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return fanfold.DEFAULT_WINDOW_BYTES

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0


def check_nvlink_connections(group: object) -> None:
    """Has nothing to check: ranks that cannot share memory are joined by NCCL."""
