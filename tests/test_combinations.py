"""Random combinations of options, in which each rank also makes its own choices."""

import os
import random
from dataclasses import dataclass

import pytest
import torch

import fanfold
import reference
from cases import Case
from reference import QUANTISATIONS
from worlds import Threads

SEEDS = int(os.environ.get("FANFOLD_TEST_SEEDS", 40))
VIEWS = [
    lambda a: a,
    lambda a: torch.stack([a, a], -1)[..., 0],
    lambda a: a.transpose(0, -1).contiguous().transpose(0, -1),
    lambda a: torch.cat([a, a], -1)[..., : a.shape[-1]],
]


@dataclass
class Choices:
    """What ranks need not share."""

    waits: bool
    defers: bool
    view: int
    id_type: torch.dtype


class Combination:
    """All numbers are small integers, so that gradients and quantised rows are exact too."""

    def __init__(self, seed, ranks):
        draw, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        layout = draw.choice(["expert", "expert", "token", "strided"])
        by_choice, each = layout != "token", draw.choice([1, 3])
        self.quantise = draw.choice([None, None, *QUANTISATIONS])
        self.trains, self.reuses_plan = draw.random() < 0.7, draw.random() < 0.3
        id_types = torch.int64, torch.int32, torch.int8
        self.choices = [
            Choices(
                layout != "strided" and draw.random() < 0.5,
                draw.random() < 0.4,
                draw.randrange(len(VIEWS)),
                draw.choice(id_types),
            )
            for _ in range(ranks)
        ]
        shares_top_k = not by_choice and not all(mine.waits for mine in self.choices)
        top_ks = [draw.choice([1, 2, 5, 33]) for _ in range(ranks)]
        tokens = [draw.choice([0, 1, 5, 22, 150]) for _ in range(ranks)]
        routings = [
            torch.randint(
                -1,
                ranks * each,
                (count, top_ks[0 if shares_top_k else rank]),
                generator=self._generator,
            )
            for rank, count in enumerate(tokens)
        ]
        if draw.random() < 0.3:
            routings = [(ids[..., None] == torch.arange(ranks * each)).any(1) for ids in routings]
        self.case = case = Case(
            tuple(tokens),
            draw.choice([16, 144] if self.quantise else [1, 7, 72]),
            each,
            dtype=torch.bfloat16 if self.quantise else draw.choice([torch.float16, torch.float32]),
            pad_multiple=draw.choice([1, 8]),
            layout=layout,
            weighted=by_choice and draw.random() < 0.6,
            with_values=by_choice and draw.random() < 0.4,
            invariant=by_choice and draw.random() < 0.3,
            spare_slots_per_rank=draw.choice([0, 0, 1]) if by_choice else 0,
            capacity=draw.choice([3, 64]) if layout == "strided" else None,
            routings=routings,
            seed=seed,
        )
        self.x, self.gradients = (self._draw((n, case.width) for n in tokens) for _ in range(2))
        self.numbers = [a.float() for a in self._draw(ids.shape for ids in routings)]
        self.outputs, self.row_gradients = (
            self._draw((len(each.sources), case.width) for each in case.layouts) for _ in range(2)
        )

    def _draw(self, shapes):
        drawn = [torch.randint(-1, 2, tuple(shape), generator=self._generator) for shape in shapes]
        return [array.to(self.case.dtype) for array in drawn]

    def play(self, group):
        case, rank, mine = self.case, group.rank, self.choices[group.rank]
        sources = case.layouts[rank].sources
        capacity = None if mine.waits else case.capacity or len(sources) + 5

        def put(array, trains=False):
            array = VIEWS[mine.view](array.to(group.device, copy=True))
            return array.detach().requires_grad_(trains and self.trains)

        def as_rows(array):
            """With NaN wherever nothing may be read."""
            rows = array.new_full((plan.num_rows, case.width), torch.nan)
            owned = [row for row, source in enumerate(sources) if source is not None]
            rows[owned] = array[owned]
            return rows.view(*plan.row_shape, case.width)

        routing = case.routings[rank]
        x, weights = put(self.x[rank], True), put(self.numbers[rank], True)
        sent = {
            "values": weights.detach() if case.with_values else None,
            "quantise": self.quantise,
            "global_scale": 3.0 if self.quantise == "nvfp4" else None,
        }
        rows, plan = group.dispatch(
            x,
            put(routing if routing.dtype == torch.bool else routing.to(mine.id_type)),
            case.num_experts,
            case.pad_multiple,
            capacity,
            "drop",
            layout=case.layout,
            placement=case.slots and fanfold.Placement(case.slots, case.num_experts, group.device),
            defer=mine.defers and not mine.waits,
            **sent,
        )
        if self.reuses_plan:
            rows, _ = group.dispatch(x, plan, defer=mine.defers, **sent)
        out = put(as_rows(self.outputs[rank]), True)
        factors = weights if case.weighted else None
        y = group.combine(out, plan, factors, invariant=case.invariant, defer=mine.defers)
        group.receive()

        results = {"y": y}
        if case.with_values:
            rows, results["values"] = rows
        results["rows"] = rows = rows.dequantise() if self.quantise else rows
        if self.trains:
            y.backward(put(self.gradients[rank]))
            rows.backward(put(as_rows(self.row_gradients[rank])))
            results |= {"x.grad": x.grad, "out.grad": out.grad, "weights.grad": weights.grad}
        return results

    def expected(self, rank):
        case, layout = self.case, self.case.layouts[rank]
        how = case.layouts, rank, case.tokens[rank]
        gradients = [reference.dispatch(self.gradients, each) for each in case.layouts]
        values = reference.dispatch_values(self.numbers, layout)
        dots = [(g.float() * out).sum(1) for g, out in zip(gradients, self.outputs, strict=True)]
        returned = reference.combine_values(dots, case.layouts, rank, case.routings[rank].shape)
        return {
            "rows": reference.dispatch(self.x, layout),
            "values": values,
            "y": reference.combine(
                self.outputs, *how, self.numbers[rank] if case.weighted else None
            ),
            "x.grad": reference.combine(self.row_gradients, *how),
            "out.grad": gradients[rank] * (values[:, None] if case.weighted else 1),
            "weights.grad": returned if case.weighted else None,
        }

    def check(self, rank, results):
        expected = self.expected(rank)
        for name, actual in results.items():
            wanted = expected[name]
            if name in ("rows", "values", "out.grad"):
                actual = actual.flatten(0, int(self.case.layout == "strided"))
                # Grad mode is on, so the rows past the last are zero.
                assert not actual[len(wanted) :].any(), name
                actual = actual[: len(wanted)]
            assert (actual is wanted is None) or torch.equal(actual.float(), wanted.float()), name


@pytest.mark.parametrize("window_bytes", [2 << 20, fanfold.DEFAULT_WINDOW_BYTES])
def test_random_combinations_are_exact(few, window_bytes):
    in_one_process = isinstance(few, Threads)
    for seed in range(SEEDS if in_one_process else SEEDS // 8):
        ranks = random.Random(seed).choice(few.rank_counts if in_one_process else (2, 3))
        combination = Combination(seed + window_bytes, ranks)
        assert combination.case.layouts  # worked out once, not by every rank
        for rank, results in enumerate(few.run(ranks, combination.play, window_bytes=window_bytes)):
            combination.check(rank, results)
