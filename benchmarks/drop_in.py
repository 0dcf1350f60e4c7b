"""SM cost through HybridEPBuffer, with a map and probabilities, beside the native calls."""

from collections.abc import Callable

from common import RANKS, prepare

import fanfold
from deep_ep import HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from fanfold.cli.bench.shapes import SHAPES, Shape
from fanfold.cli.bench.timing import time_call
from fanfold.cli.traffic import PAD_MULTIPLE

SMS = 2


def compare(shape: Shape) -> None:
    groups, inputs = prepare(shape, SMS)

    def calls_of(group: fanfold.Group) -> dict[str, tuple[Callable[[], object], ...]]:
        mine = inputs[group.rank]
        buffer = HybridEPBuffer(group, shape.hidden, shape.tokens, shape.experts // shape.ranks)
        routing, probs = indices_to_map(mine.ids, mine.weights, shape.tokens, shape.experts)
        options = {
            "probs": probs,
            "pad_multiple": PAD_MULTIPLE,
            "num_permuted_tokens": mine.capacity,
        }

        def native() -> tuple[object, fanfold.Plan]:
            return group.dispatch(mine.x, mine.ids, shape.experts, PAD_MULTIPLE, mine.capacity)

        def drop_in() -> tuple[object, ...]:
            return buffer.dispatch_with_permute(
                hidden=mine.x, routing_map=routing, non_blocking=True, **options
            )

        plan = native()[1]
        rows, row_probs, _, _, handle = drop_in()
        return {
            "dispatch with planning": (native, drop_in),
            "dispatch with a handle": (
                lambda: group.dispatch(mine.x, plan),
                lambda: buffer.dispatch_with_permute(hidden=mine.x, handle=handle, **options),
            ),
            "combine": (
                lambda: group.combine(rows, plan),
                lambda: buffer.combine_with_unpermute(hidden=rows, probs=row_probs, handle=handle),
            ),
        }

    calls = fanfold.run(groups, calls_of)

    def cost(name: str, way: int) -> float:
        return SMS / 1e3 * time_call(RANKS, groups, lambda g: calls[g.rank][name][way](), 4, True)

    for name in calls[0]:
        native, drop_in = cost(name, 0), cost(name, 1)
        print(
            f"{shape.name:8}{name:24}{native:6.2f} native, {drop_in:6.2f} SM·ms through the "
            f"drop-in ({drop_in / native - 1:+.1%})"
        )


if __name__ == "__main__":
    compare(SHAPES["hybrid"])
    compare(SHAPES["qwen3"])
