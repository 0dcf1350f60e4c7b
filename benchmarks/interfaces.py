"""Microseconds for a round trip that plans, from a CUDA graph, through each Python interface.

The shapes are ones that nothing was tuned to. sweep.cpp times the same from C and C++.
"""

from collections.abc import Callable

import torch
from common import RANKS, Inputs, prepare

import fanfold
from deep_ep import Buffer, ElasticBuffer, HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from fanfold.cli.bench.shapes import Shape
from fanfold.cli.bench.timing import time_call
from fanfold.cli.traffic import PAD_MULTIPLE

SMALL, LARGE = Shape("small", 8, 24, 2880, 128, 4), Shape("large", 8, 3000, 5120, 160, 6)
FEATURES = ("plain", "weights", "fp8")
RoundTrip = Callable[[str], object]


class Rank:
    """Each method gives a round trip with one of the features, as that interface offers it."""

    def __init__(self, group: fanfold.Group, shape: Shape, mine: Inputs) -> None:
        self.group, self.shape, self.mine = group, shape, mine
        scales = mine.weights.new_ones(shape.tokens, -(-shape.hidden // 128))
        self.narrow = mine.x.to(torch.float8_e4m3fn), scales
        self.most_rows = shape.ranks * shape.tokens
        self.out = mine.x.new_ones(max(mine.capacity, self.most_rows), shape.hidden)

    def payload(self, feature: str) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        return self.narrow if feature == "fp8" else self.mine.x

    def native(self) -> RoundTrip:
        _, ids, weights, capacity = self.mine
        group, experts, out = self.group, self.shape.experts, self.out[:capacity]

        def round_trip(feature: str) -> object:
            rows, plan = group.dispatch(self.payload(feature), ids, experts, PAD_MULTIPLE, capacity)
            return rows, group.combine(out, plan, weights if feature == "weights" else None)

        return round_trip

    def compiled(self) -> RoundTrip:
        return torch.compile(self.native(), fullgraph=True)

    def hybrid(self) -> RoundTrip:
        shape, (_, ids, weights, capacity) = self.shape, self.mine
        buffer = HybridEPBuffer(self.group, shape.hidden, 1, shape.experts // shape.ranks)
        routing, probs = indices_to_map(ids, weights, shape.tokens, shape.experts)

        def round_trip(feature: str) -> object:
            hidden, scales = self.narrow if feature == "fp8" else (self.mine.x, None)
            _, row_probs, _, _, handle = buffer.dispatch_with_permute(
                hidden=hidden,
                scaling_factor=scales,
                use_fp8=feature == "fp8",
                routing_map=routing,
                probs=probs if feature == "weights" else None,
                pad_multiple=PAD_MULTIPLE,
                num_permuted_tokens=capacity,
                non_blocking=True,
            )
            out = self.out[:capacity]
            return buffer.combine_with_unpermute(hidden=out, probs=row_probs, handle=handle)

        return round_trip

    def by_token(self) -> RoundTrip:
        """The native calls in the layout of the next two."""

        def round_trip(feature: str) -> object:
            x, ids, experts = self.payload(feature), self.mine.ids, self.shape.experts
            _, plan = self.group.dispatch(x, ids, experts, capacity=self.most_rows, layout="token")
            return self.group.combine(self.out[: self.most_rows], plan)

        return round_trip

    def buffer(self) -> RoundTrip:
        buffer, (_, ids, weights, _) = Buffer(self.group), self.mine

        def round_trip(feature: str) -> object:
            *counts, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, self.shape.experts)
            _, _, row_weights, _, handle, _ = buffer.dispatch(
                *(self.payload(feature), None, *counts, in_rank, per_expert, ids, weights),
                num_worst_tokens=self.most_rows,
            )
            returned = row_weights if feature == "weights" else None
            return buffer.combine(self.out[: self.most_rows], handle, returned)

        return round_trip

    def elastic(self) -> RoundTrip:
        buffer, (_, ids, weights, _) = ElasticBuffer(self.group), self.mine

        def round_trip(feature: str) -> object:
            _, _, row_weights, handle, _ = buffer.dispatch(
                *(self.payload(feature), ids, weights if feature == "weights" else None),
                num_experts=self.shape.experts,
                num_max_tokens_per_rank=self.shape.tokens,
                do_cpu_sync=False,
            )
            return buffer.combine(self.out[: self.most_rows], handle, row_weights)

        return round_trip


def compare(shape: Shape, sms: int, repeats: int) -> None:
    groups, inputs = prepare(shape, sms)
    ranks = [Rank(group, shape, mine) for group, mine in zip(groups, inputs, strict=True)]
    print(f"{shape.name:12}", *(f"{feature:>9}" for feature in FEATURES))
    for way in (Rank.native, Rank.compiled, Rank.hybrid, Rank.by_token, Rank.buffer, Rank.elastic):
        trips = [way(rank) for rank in ranks]
        times = [
            time_call(RANKS, groups, lambda g, t=trips, f=feature: t[g.rank](f), repeats, True)
            for feature in FEATURES
        ]
        print(f"{way.__name__:12}", *(f"{time:9.0f}" for time in times))


if __name__ == "__main__":
    # Inductor sets itself up on first use, which a capture cannot hold.
    torch.compile(lambda x: (x @ x).relu())(torch.ones(8, 8, device="cuda"))
    with torch._dynamo.config.patch(recompile_limit=64):
        compare(SMALL, sms=16, repeats=20)
        compare(LARGE, sms=2, repeats=4)
