"""Runs the ranks of a local group, a thread each."""

import concurrent.futures
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from fanfold._core import Error
from fanfold.group import Group

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]

#: How long ranks get to leave their calls, once those have timed out or been cancelled.
_LEAVING_SECONDS = 2


class _RankThread:
    """Kept between runs: starting a thread costs as much as several calls, and with the same stream
    the allocator can reuse the rank's memory. It is a daemon, so a stuck rank cannot block exit."""

    def __init__(self, group: Group) -> None:
        self.stream = torch.cuda.Stream(group.device) if group.device.type == "cuda" else None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        name = f"fanfold-rank-{group.rank}"
        threading.Thread(target=_serve, args=(self._jobs,), name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, job))
        return future


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        future, action = job
        try:
            result = [action()]
            # The caller may drop the groups as soon as it has the result.
            del job, action
            future.set_result(result.pop())
        except BaseException as error:
            future.set_exception(error)
            job = action = None  # type: ignore[assignment]
            if isinstance(error, SystemExit) and not threading.main_thread().is_alive():
                return
        del future


_threads: "weakref.WeakKeyDictionary[Group, _RankThread]" = weakref.WeakKeyDictionary()


def run(groups: Sequence[Group], function: Callable[[Group], T]) -> list[T]:
    """Calls `function(group)` for every rank of a local group at once, and returns the results.

    The caller's grad mode, inference mode, autocast and default device hold on every rank. On a GPU
    each rank gets a stream, ordered after the caller's current one; the caller's stream then waits
    for them all. A CUDA graph can capture the whole run. Backward passes run on the rank's own
    thread.

    If ranks fail, the error that caused the others is raised. Unless that is a `fanfold.Error`, the
    groups can run again.
    """
    _check_family(groups)
    futures = _run_all(groups, function)
    errors = [error for each in futures if each.done() and (error := each.exception())]
    if not errors:
        return [future.result() for future in futures]
    cause = min(errors, key=lambda error: isinstance(error, Error))
    if not isinstance(cause, Error) and all(future.done() for future in futures):
        _restart(groups)
    raise cause


def _check_family(groups: Sequence[Group]) -> None:
    whole = (
        len(groups) > 0
        and all(isinstance(group, Group) for group in groups)
        and groups[0]._family is not None
        and all(group._family is groups[0]._family for group in groups)
        and [group.rank for group in groups] == list(range(groups[0].num_ranks))
    )
    if not whole:
        raise ValueError("run takes the list that Group.local returned")
    if not all(group._core.is_open for group in groups):
        raise Error("the group is closed")
    if any(group._core.is_in_run for group in groups):
        raise ValueError("these groups are still in another run")


def _caller_modes() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context that gives another thread this one's modes."""
    infers, tracks = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    caches, device = torch.is_autocast_cache_enabled(), torch.get_default_device()
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with (
            torch.inference_mode(infers),
            torch.set_grad_enabled(tracks),
            # PyTorch's one backward thread per GPU would make the ranks wait in line.
            torch.autograd.set_multithreading_enabled(False),
            contextlib.nullcontext() if device.type == "cpu" else device,
            contextlib.ExitStack() as stack,
        ):
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches))
            yield

    return modes


def _run_all(groups: Sequence[Group], function: Callable[[Group], T]) -> list[Future[T]]:
    """Once one rank has failed, the others get the timeout to finish, and are then left behind."""
    device, modes = groups[0].device, _caller_modes()
    caller = torch.cuda.current_stream(device) if device.type == "cuda" else None
    threads = [_threads.get(g) or _threads.setdefault(g, _RankThread(g)) for g in groups]

    def start(group: Group, thread: _RankThread) -> Future[T]:
        def run_rank() -> T:
            try:
                if thread.stream is not None:
                    torch.cuda.set_stream(thread.stream)
                with modes():
                    return function(group)
            except BaseException:
                # Ranks that go on must not wait for this one.
                group.reject()
                raise
            finally:
                group._core.leave_thread()

        if caller is not None and thread.stream is not None:
            thread.stream.wait_stream(caller)
        return thread.submit(run_rank)

    for group in groups:
        group._core.enter_threads()
    futures: list[Future[T]] = []
    try:
        futures.extend(map(start, groups, threads))
        concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_EXCEPTION)
        concurrent.futures.wait(futures, groups[0]._timeout + _LEAVING_SECONDS)
    except BaseException:
        for group in groups:
            group._core.cancel()
        concurrent.futures.wait(futures, _LEAVING_SECONDS)
        raise
    for thread in threads:
        if caller is not None and thread.stream is not None:
            caller.wait_stream(thread.stream)
    return futures


def _restart(groups: Sequence[Group]) -> None:
    """Puts the ranks back in step, unless more than a rank's exception has gone wrong."""
    is_captured = groups[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_captured or not all(group._core.is_open for group in groups):
        return

    def settle(group: Group) -> bool:
        with contextlib.suppress(Error):
            group.check()
        return group._core.can_restart

    if all(future.result() for future in _run_all(groups, settle)):
        for group in groups:
            group._core.restart()
