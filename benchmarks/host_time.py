"""Host time of the Python calls that do not wait."""

import timeit

import torch
from common import prepare

from fanfold.cli.bench.shapes import Shape

# Few enough calls that the GPU's queue never fills.
CALLS = 100


def main() -> None:
    for tokens in (16, 2048):
        (group,), (mine,) = prepare(Shape("one rank", 1, tokens, 1024, 64, 8), sms=16)
        x, ids, capacity = mine.x, mine.ids, mine.capacity
        rows, plan = group.dispatch(x, ids, 64, 32, capacity)
        names = {"group": group, "x": x, "ids": ids, "capacity": capacity, "rows": rows}
        names |= {"plan": plan, "weights": mine.weights, "leaf": rows.clone().requires_grad_()}
        names["tracked"] = x.clone().requires_grad_()
        for call in (
            "group.dispatch(x, ids, 64, 32, capacity)",
            "group.dispatch(x, plan)",
            "group.combine(rows, plan)",
            "group.combine(rows, plan, weights)",
            "group.combine(leaf, plan)",
            "group.dispatch(tracked, plan)",
        ):
            times = timeit.repeat(
                call, torch.cuda.synchronize, repeat=9, number=CALLS, globals=names
            )
            print(f"{tokens:5} tokens  {call:44}{sorted(times)[4] / CALLS * 1e6:6.1f} µs")


if __name__ == "__main__":
    main()
