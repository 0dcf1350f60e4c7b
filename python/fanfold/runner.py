"""Runs the ranks of a local group, a thread each."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from fanfold._core import Error
from fanfold.group import Group

T = TypeVar("T")


def run(groups: Sequence[Group], function: Callable[[Group], T]) -> list[T]:
    """Calls `function(group)` for every rank of a local group at once, and returns the results.

    On a GPU each rank gets a stream, ordered after the caller's current one; the caller's stream
    then waits for them all. A CUDA graph can capture the whole run. Backward passes run on the
    rank's own thread. If ranks fail, the error that caused the others is raised.
    """
    _check_family(groups)
    device = groups[0].device
    caller = torch.cuda.current_stream(device) if device.type == "cuda" else None
    streams = [_fork(group, caller) for group in groups]
    cores = [group._endpoint.core for group in groups]
    infers, tracks = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run_rank(group: Group, stream: torch.cuda.Stream | None) -> T:
        if stream is not None:
            torch.cuda.set_stream(stream)
        try:
            # PyTorch's one backward thread per GPU would make the ranks wait in line.
            with (
                torch.inference_mode(infers),
                torch.set_grad_enabled(tracks),
                torch.autograd.set_multithreading_enabled(False),
            ):
                return function(group)
        except BaseException:
            # Ranks that go on must not wait for this one.
            group.reject()
            raise
        finally:
            cores[group.rank].leave_thread()

    cores[0].enter_threads()
    futures = []
    try:
        for group, stream in zip(groups, streams, strict=True):
            futures.append(_thread_of(group).submit(run_rank, group, stream))
        concurrent.futures.wait(futures)
    except KeyboardInterrupt:
        for core in cores:
            core.cancel()
        concurrent.futures.wait(futures)
        raise
    for stream in streams:
        if caller is not None and stream is not None:
            caller.wait_stream(stream)

    errors = [error for future in futures if (error := future.exception()) is not None]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Error))
    return [future.result() for future in futures]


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


def _thread_of(group: Group) -> concurrent.futures.Executor:
    # The same thread each time, since starting one costs as much as several calls.
    if group._own_thread is None:
        group._own_thread = concurrent.futures.ThreadPoolExecutor(1, f"fanfold-rank-{group.rank}")
    return group._own_thread


def _fork(group: Group, caller: torch.cuda.Stream | None) -> torch.cuda.Stream | None:
    if caller is None:
        return None
    # The same stream each time, so that the allocator can reuse the rank's memory.
    if group._own_stream is None:
        group._own_stream = torch.cuda.Stream(group.device)
    group._own_stream.wait_stream(caller)
    return group._own_stream
