"""A buffer's own stream, on which its asynchronous calls run."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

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
    @functools.cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)

    @torch.no_grad()
    def run(
        self,
        call: Callable[[], tuple[Any, ...]],
        device: torch.device,
        inputs: Sequence[object],
        asynchronous: bool,
        previous: Event = None,
    ) -> tuple[Any, ...]:
        """The call's results, and then its event."""
        if isinstance(previous, EventOverlap):
            previous = previous.event
        if not asynchronous or device.type != "cuda":
            # The caller waits for the call anyway, so it may as well run on the caller's stream.
            if previous is not None:
                previous.current_stream_wait()
            return *call(), EventOverlap(EventHandle() if asynchronous else None)

        caller = torch.cuda.current_stream()
        previous = previous or EventHandle()
        with torch.cuda.stream(self.stream):
            previous.current_stream_wait()
            try:
                results = call()
            except Exception:
                # The caller gets no event, and a capture must not be left with a loose stream.
                caller.wait_stream(self.stream)
                raise
            event = EventHandle()
        for tensor in _tensors(inputs):
            tensor.record_stream(self.stream)
        for tensor in _tensors(results):
            tensor.record_stream(caller)
        return *results, EventOverlap(event)
