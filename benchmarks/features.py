"""What each option costs, beside the plain call in the same run."""

import dataclasses
from collections.abc import Callable

import torch
from common import RANKS, prepare

import fanfold
from fanfold._gradients import FORWARD
from fanfold.cli.bench.shapes import SHAPES, Shape
from fanfold.cli.bench.timing import time_call
from fanfold.cli.traffic import PAD_MULTIPLE


def compare(shape: Shape, sms: int, repeats: int) -> None:
    groups, inputs = prepare(shape, sms)
    placement = fanfold.balance(torch.ones(shape.experts), shape.ranks, spare_slots=shape.ranks)
    one = torch.ones((), device="cuda")

    def calls_of(group: fanfold.Group) -> dict[str, dict[str, Callable[[], object]]]:
        x, ids, weights, capacity = inputs[group.rank]

        def planned(factor: int = 1, **options: object) -> tuple[torch.Tensor, fanfold.Plan]:
            return group.dispatch(x, ids, shape.experts, PAD_MULTIPLE, factor * capacity, **options)

        rows, plan = planned()
        placed = planned(2, placement=placement)[1]
        compiled = torch.compile(
            lambda: group.combine(*planned()), fullgraph=True, backend="aot_eager"
        )
        return {
            "dispatch": {
                "plain": lambda: group.dispatch(x, plan),
                "fp8": lambda: group.dispatch(x, plan, quantise="fp8"),
                "fp8, scales in columns": lambda: group.dispatch(
                    x, plan, quantise="fp8", scale_layout="columns"
                ),
                "mxfp8, swizzled": lambda: group.dispatch(
                    x, plan, quantise="mxfp8", scale_layout="swizzled"
                ),
                "nvfp4, swizzled": lambda: group.dispatch(
                    x, plan, quantise="nvfp4", scale_layout="swizzled", global_scale=one
                ),
                "with a placement": lambda: group.dispatch(x, placed),
                # What autograd runs for a weighted combine.
                "weighted backward": lambda: group._eager.combine_backward(
                    x, plan, rows, weights, FORWARD
                ),
            },
            "combine": {
                "plain": lambda: group.combine(rows, plan),
                "weighted": lambda: group.combine(rows, plan, weights),
                "with an addend": lambda: group.combine(rows, plan, addend=x),
                "invariant, weighted": lambda: group.combine(rows, plan, weights, invariant=True),
            },
            "round trip": {"plain": lambda: group.combine(*planned()), "compiled": compiled},
        }

    calls = fanfold.run(groups, calls_of)
    with torch._dynamo.config.patch(recompile_limit=64):
        for operation, options in calls[0].items():
            times: dict[str, float] = {}
            for name in options:
                ranks_calls = [each[operation][name] for each in calls]
                times[name] = time_call(
                    RANKS, groups, lambda g, c=ranks_calls: c[g.rank](), repeats, True
                )
                print(
                    f"{shape.tokens:5} tokens  {operation:12}{name:24}{times[name]:8.1f} µs"
                    f"{sms * times[name] / 1e3:7.2f} SM·ms{times[name] / times['plain']:6.2f}x"
                )


if __name__ == "__main__":
    compare(SHAPES["deepseek"], sms=2, repeats=4)
    compare(dataclasses.replace(SHAPES["deepseek"], tokens=24, hidden=2880), sms=16, repeats=20)
