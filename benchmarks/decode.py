"""Microseconds for planning, dispatch and combine of decoding's small batches, from a CUDA graph.

python benchmarks/decode.py          # a few sizes, in each layout and through the drop-in
python benchmarks/decode.py RANKS    # every size from 1 to 512, and the largest step
"""

import dataclasses
import sys
from collections.abc import Callable

import torch
from common import RANKS, Inputs, prepare

import fanfold
from deep_ep import Buffer
from fanfold.cli.bench.shapes import SHAPES
from fanfold.cli.bench.timing import time_call
from fanfold.cli.traffic import PAD_MULTIPLE

SHAPE, ALL_SMS, REPEATS = SHAPES["deepseek"], 128, 20
RoundTrip = Callable[[fanfold.Group, Inputs], torch.Tensor]


def by_expert(group: fanfold.Group, mine: Inputs) -> torch.Tensor:
    return group.combine(
        *group.dispatch(mine.x, mine.ids, SHAPE.experts, PAD_MULTIPLE, mine.capacity)
    )


def by_token(group: fanfold.Group, mine: Inputs) -> torch.Tensor:
    capacity = group.num_ranks * len(mine.x)
    return group.combine(
        *group.dispatch(mine.x, mine.ids, SHAPE.experts, capacity=capacity, layout="token")
    )


def strided(group: fanfold.Group, mine: Inputs) -> torch.Tensor:
    capacity = group.num_ranks * len(mine.x)
    rows, plan = group.dispatch(
        mine.x, mine.ids, SHAPE.experts, capacity=capacity, layout="strided"
    )
    return group.combine(rows, plan, mine.weights, invariant=True)


def low_latency(groups: list[fanfold.Group]) -> RoundTrip:
    """The same calls as `strided`, through deep_ep."""
    buffers = [Buffer(group, low_latency_mode=True) for group in groups]

    def round_trip(group: fanfold.Group, mine: Inputs) -> torch.Tensor:
        buffer = buffers[group.rank]
        rows, _, handle, _, _ = buffer.low_latency_dispatch(
            mine.x, mine.ids, len(mine.x), SHAPE.experts, use_fp8=False
        )
        return buffer.low_latency_combine(rows, mine.ids, mine.weights, handle)[0]

    return round_trip


def measure(
    groups: list[fanfold.Group], inputs: list[Inputs], round_trip: RoundTrip, repeats: int = REPEATS
) -> float:
    return time_call(
        RANKS, groups, lambda group: round_trip(group, inputs[group.rank]), repeats, True
    )


def verify(groups: list[fanfold.Group], inputs: list[Inputs], round_trip: RoundTrip) -> None:
    """With no experts in between, each token comes back as a multiple of itself."""
    for mine, y in zip(
        inputs, fanfold.run(groups, lambda g: round_trip(g, inputs[g.rank])), strict=True
    ):
        assert torch.cosine_similarity(mine.x.float(), y.float()).min() > 0.9999


def compare_layouts() -> None:
    print("tokens  by expert  by token  strided  drop-in")
    for tokens in (1, 16, 32, 128):
        groups, inputs = prepare(dataclasses.replace(SHAPE, tokens=tokens), ALL_SMS // SHAPE.ranks)
        times = []
        for round_trip in (by_expert, by_token, strided, low_latency(groups)):
            verify(groups, inputs, round_trip)
            times.append(measure(groups, inputs, round_trip))
        print(
            "{:6}{:11.1f}{:10.1f}{:9.1f}{:9.1f}".format(tokens, *times),
            f"({times[3] / times[2] - 1:+.0%})",
        )


def time_every_size(ranks: int) -> None:
    groups, whole = prepare(dataclasses.replace(SHAPE, ranks=ranks, tokens=512), ALL_SMS // ranks)
    times = {}
    for tokens in range(1, 513):
        inputs = [
            Inputs(a.x[:tokens], a.ids[:tokens], a.weights[:tokens], a.capacity) for a in whole
        ]
        times[tokens] = measure(groups, inputs, by_expert, 4)
    print(*(f"{n}: {times[n]:.0f}" for n in times if n & (n - 1) == 0), sep=", ")
    ratio, size = max((times[n] / times[n - 1] / (n / (n - 1)), n) for n in range(2, 513))
    print(f"largest step in time per token: {ratio - 1:+.1%}, at {size} tokens")


if __name__ == "__main__":
    time_every_size(int(sys.argv[1])) if sys.argv[1:] else compare_layouts()
