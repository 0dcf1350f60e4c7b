"""Expert placement, and sums that do not depend on it or on the ranks."""

import numpy as np
import pytest
import torch

import fanfold
from cases import Case, random_rows
from reference import assert_same_bits
from worlds import outcome_of


def test_replicas_share_an_expert_evenly_and_the_table_may_change(few):
    tables = [[0, 1], [0, 2], [0, -1]], [[2, 1], [1, -1], [-1, 0]]

    def body(group):
        ids = torch.tensor([[0, 1]] * 7 + [[2, -1]], device=group.device)
        results = []
        for table in tables:
            placement = fanfold.Placement(table, 3, group.device)
            rows, plan = group.dispatch(
                torch.ones(8, 1, device=group.device), ids, placement=placement
            )
            results.append(
                (plan.tokens_per_expert.tolist(), group.combine(rows, plan).flatten().tolist())
            )
        return results

    first, second = zip(*few.run(3, body), strict=True)
    assert [counts for counts, _ in first] == [[7, 21], [7, 3], [7, 0]]
    assert [counts for counts, _ in second] == [[3, 11], [10, 0], [0, 21]]
    assert all(sums == [2] * 7 + [1] for _, sums in first + second)


def test_ranks_need_not_divide_the_experts(few):
    def body(group):
        placement = fanfold.balance([1] * 8, 3, device=group.device)
        ids = torch.arange(8, device=group.device)[:, None]
        rows, plan = group.dispatch(ids.float(), ids, placement=placement)
        experts = [expert for expert in placement.slots[group.rank] if expert >= 0]
        assert rows.flatten().tolist() == [expert for expert in experts for _ in range(3)]
        return group.combine(rows, plan).flatten().tolist()

    assert few.run(3, body) == [list(range(8))] * 3


def test_ranks_with_different_tables(few):
    def body(group):
        ids = torch.zeros(1, 1, dtype=torch.int32, device=group.device)
        table = [[group.rank], [1 - group.rank]]
        group.dispatch(ids, ids, placement=fanfold.Placement(table, 2, group.device))

    for outcome in few.run(2, outcome_of(body)):
        assert isinstance(outcome, fanfold.MismatchError)
        assert "the placement" in str(outcome)


@pytest.mark.parametrize(
    ("slots", "pattern"),
    [
        ([[0, 0], [2, -1]], "expert 1 has no slot"),
        ([[0, 1], [2, 3]], "holds expert 3"),
        ([0, 1, 2], "shape"),
    ],
)
def test_a_wrong_table(slots, pattern):
    with pytest.raises(ValueError, match=pattern):
        fanfold.Placement(slots, 3, "cpu")


def imbalance(loads, placement):
    copies = np.bincount([e for rank in placement.slots for e in rank if e >= 0])
    totals = [sum(loads[e] / copies[e] for e in rank if e >= 0) for rank in placement.slots]
    return max(totals) / np.mean(totals)


def test_balance_copies_a_hot_expert_onto_different_ranks():
    loads = np.array([40, 4, 4, 4, 4, 0, 0, 0])
    placement = fanfold.balance(loads, 4, spare_slots=3, device="cpu")
    assert [rank.count(0) for rank in placement.slots] == [1] * 4
    assert imbalance(loads, placement) == 1


def test_balance_evens_out_recorded_loads(recording):
    layers = np.load(recording("deepseek-v3-prefill-loads.npz"))["tokens_per_expert"]
    ratios = [imbalance(loads, fanfold.balance(loads, 32, 32, "cpu")) for loads in layers]
    print(f"busiest rank over the mean: median {np.median(ratios):.3f}, worst {max(ratios):.3f}")
    assert np.median(ratios) <= 1.1


def test_an_invariant_sum_has_the_same_bits_on_any_ranks_and_in_any_batch(threads):
    whole = Case((144,), 72, 72, 8, weighted=True)
    factors = random_rows(72, 1, torch.bfloat16, 5)

    def sums_on(ranks, repeats):
        def body(group):
            mine = (
                array[0].chunk(ranks)[group.rank]
                for array in (whole.x, whole.routings, whole.numbers)
            )
            x, ids, weights = (array.repeat(repeats, 1).to(group.device) for array in mine)
            rows, plan = group.dispatch(x, ids, 72)
            local = factors.chunk(ranks)[group.rank].to(group.device)
            out = rows * local.repeat_interleave(plan.tokens_per_expert, 0)
            return group.combine(out, plan, weights, invariant=True)[: 144 // ranks]

        return torch.cat(threads.run(ranks, body, window_bytes=4 << 20))

    alone = sums_on(1, 1)
    for ranks, repeats in [(2, 1), (8, 1), (8, 20), (72, 1), (72, 12)]:
        assert_same_bits(sums_on(ranks, repeats), alone)
