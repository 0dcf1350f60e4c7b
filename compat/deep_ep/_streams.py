"""A buffer's own stream, on which its asynchronous calls run."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import fanfold
from deep_ep.utils import EventHandle, EventOverlap

Event = EventHandle | EventOverlap | None


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.is_cuda:
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "tensors"):
        yield from _tensors(value.tensors)


class CommStream:
    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    @property
    def stream(self) -> torch.cuda.Stream:
        if self._stream is None:
            self._stream = torch.cuda.Stream(priority=-1)
        return self._stream

    @contextlib.contextmanager
    def rejoining(self) -> Iterator[None]:
        """A failed call gives no event, and a capture must not end with a loose stream."""
        try:
            yield
        except BaseException:
            if self._stream is not None:
                with torch.cuda.stream(self._stream):
                    is_captured = torch.cuda.is_current_stream_capturing()
                # A capture cannot wait for work outside it.
                if is_captured == torch.cuda.is_current_stream_capturing():
                    torch.cuda.current_stream().wait_stream(self._stream)
            raise

    @torch.no_grad()
    def run(
        self,
        call: Callable[[], tuple[Any, ...]],
        group: fanfold.Group,
        inputs: Sequence[object],
        asynchronous: bool,
        previous: Event = None,
    ) -> tuple[Any, ...]:
        """The call's results, and then its event. If it raises, it counts as refused."""
        with group.rejecting(), self.rejoining():
            if isinstance(previous, EventOverlap):
                previous = previous.event
            if asynchronous and group.device.type == "cuda":
                return self._run_beside(call, inputs, previous or EventHandle())
            # The caller waits for the call anyway, so it may as well run on the caller's stream.
            if previous is not None:
                previous.current_stream_wait()
            return *call(), EventOverlap(EventHandle() if asynchronous else None)

    def _run_beside(
        self, call: Callable[[], tuple[Any, ...]], inputs: Sequence[object], previous: EventHandle
    ) -> tuple[Any, ...]:
        caller = torch.cuda.current_stream()
        with torch.cuda.stream(self.stream):
            previous.current_stream_wait()
            results = call()
            event = EventHandle()
        for tensor in _tensors(inputs):
            tensor.record_stream(self.stream)
        for tensor in _tensors(results):
            tensor.record_stream(caller)
        return *results, EventOverlap(event)
