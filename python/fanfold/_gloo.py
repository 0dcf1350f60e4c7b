"""Carries a CPU group's messages between domains."""

import collections
import contextlib
import datetime
import threading
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fanfold._peers import Peers

#: The peer, and the bytes.
Message = tuple[int, memoryview]

_BRIEFLY_SECONDS = 0.02
#: The core has the deadline. gloo's own must come after it, and also covers connecting.
_SPARE_SECONDS = 60
_LINGER_SECONDS = 0.05
_MESSAGES, _NEVER_SENT = range(2)


class _Batch(threading.Thread):
    """Waits on a thread, since a wait that gloo cuts short closes every connection.

    It is a daemon, since nothing but gloo's deadline ends the wait for a half-received message.
    """

    def __init__(self) -> None:
        super().__init__(name="fanfold-gloo", daemon=True)
        self.works: list[Any] = []
        self.has_failed = False

    def run(self) -> None:
        if self.has_failed:
            return
        try:
            for work in self.works:
                work.wait()
        except RuntimeError:
            self.has_failed = True


class GlooTransport:
    """The core's Transport. It has connections of its own, since giving up closes them."""

    _busy_until = 0.0

    def __init__(self, peers: Peers, timeout: float) -> None:
        name = f"fanfold/{peers.gather(uuid.uuid4().hex)[0]}"
        store = dist.PrefixStore(name, peers.process_group.get_group_store())  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(
            store,
            peers.rank,
            peers.num_ranks,
            datetime.timedelta(seconds=timeout + _SPARE_SECONDS),
        )
        self._others = [rank for rank in range(peers.num_ranks) if rank != peers.rank]
        self._batches: collections.deque[_Batch] = collections.deque()
        self._abandoned: list[Any] = []

    def __del__(self) -> None:
        # gloo resets its connections as it goes, which drops what the kernel has yet to send.
        time.sleep(max(self._busy_until - time.monotonic(), 0))

    def start(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        batch = _Batch()
        try:
            for post, messages in ((self._gloo.recv, receives), (self._gloo.send, sends)):
                for peer, data in messages:
                    tensor = torch.frombuffer(data, dtype=torch.uint8)
                    batch.works.append(post([tensor], peer, _MESSAGES))
        except RuntimeError:
            batch.has_failed = True
        batch.start()
        self._batches.append(batch)

    def wait_briefly(self) -> bool | None:
        """Whether the oldest batch has succeeded, or None while it is on its way."""
        self._batches[0].join(_BRIEFLY_SECONDS)
        if self._batches[0].is_alive():
            return None
        batch = self._batches.popleft()
        if batch.has_failed:
            self._abandoned += batch.works
        self._busy_until = time.monotonic() + _LINGER_SECONDS
        return not batch.has_failed

    def has_lost(self, peer: int) -> bool:
        try:
            self._abandoned.append(self._gloo.recv([torch.empty(1)], peer, _NEVER_SENT))
        except RuntimeError:
            return True
        return False

    def abort(self) -> None:
        open_ = next((peer for peer in self._others if not self.has_lost(peer)), None)
        if open_ is not None:
            with contextlib.suppress(RuntimeError):
                self._abandoned[-1].wait(datetime.timedelta(milliseconds=1))
        for batch in self._batches:
            batch.join(_LINGER_SECONDS)
