"""How calls are timed: the slowest rank's time per call, as the median of five trials."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

import fanfold
from fanfold.cli.ranks import Ranks

Action = Callable[[], object]

_TRIALS = 5
#: More ranks than this would not reliably get a hardware queue each, so they share a grid.
_MOST_STREAMS = 16


def _on_streams(actions: Sequence[Action], streams: Sequence[torch.cuda.Stream]) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in streams]
    torch.cuda.synchronize()
    # The first pass lines the ranks up.
    for turn in range(2):
        for action, stream, pair in zip(actions, streams, events, strict=True):
            with torch.cuda.stream(stream):
                action()
                pair[turn].record()
    torch.cuda.synchronize()
    return 1e3 * max(float(start.elapsed_time(end)) for start, end in events)


def _on_host(action: Action) -> float:
    start = time.perf_counter()
    action()
    return 1e6 * (time.perf_counter() - start)


def _median(ranks: Ranks, trial: Callable[[], float]) -> float:
    trial()
    return statistics.median(max(ranks.gather([trial()])) for _ in range(_TRIALS))


def time_action(ranks: Ranks, action: Action) -> float:
    """Microseconds for one action that covers all of this process's ranks."""
    if ranks.device.type == "cpu":
        return _median(ranks, lambda: _on_host(action))
    return _median(ranks, lambda: _on_streams([action], [torch.cuda.current_stream()]))


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    graph.capture_begin(capture_error_mode="relaxed")
    try:
        yield
    finally:
        graph.capture_end()


def time_call(
    ranks: Ranks,
    groups: list[fanfold.Group],
    call: Callable[[fanfold.Group], object],
    repeats: int,
    in_graph: bool,
) -> float:
    """Microseconds for a call that does not wait."""

    def repeat(group: fanfold.Group) -> None:
        # As inference and backward passes run. Grad mode also zeroes the rows that no token owns.
        with torch.no_grad():
            for _ in range(repeats):
                call(group)

    if ranks.device.type == "cpu":
        return time_action(ranks, lambda: ranks.run(groups, repeat)) / repeats
    actions: list[Action] = [lambda: ranks.run(groups, repeat)]
    if len(groups) <= _MOST_STREAMS:
        actions = [functools.partial(repeat, group) for group in groups]
    streams = [torch.cuda.Stream() for _ in actions]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    if in_graph:
        graphs = [torch.cuda.CUDAGraph() for _ in actions]
        for graph, action, stream in zip(graphs, actions, streams, strict=True):
            with torch.cuda.stream(stream), _capture(graph):
                action()
        actions = [graph.replay for graph in graphs]
    microseconds = _median(ranks, lambda: _on_streams(actions, streams)) / repeats
    for group in groups:
        group.check()
    return microseconds
