"""Expert placement, and sums that do not depend on it or on the ranks."""

import itertools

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


def slots_moved(old, new):
    return np.mean(np.array(old.slots) != np.array(new.slots))


@pytest.mark.parametrize("grouping", [{}, {"domain_size": 8, "num_groups": 8}], ids=str)
@pytest.mark.parametrize(("ranks", "spare"), [(32, 32), (32, 0), (64, 64), (16, 16)])
def test_noise_moves_few_slots_and_a_new_load_is_balanced_all_the_same(ranks, spare, grouping):
    random = np.random.default_rng(ranks + spare)
    for _ in range(5):
        loads, unrelated = random.lognormal(0, 1, (2, 256))
        previous = fanfold.balance(loads, ranks, spare, "cpu", **grouping)
        for now, most_moved in (loads * random.normal(1, 0.01, 256), 0.1), (unrelated, 1):
            fresh = fanfold.balance(now, ranks, spare, "cpu", **grouping)
            new = fanfold.balance(now, ranks, spare, "cpu", previous=previous, **grouping)
            assert slots_moved(previous, new) <= most_moved
            assert imbalance(now, new) <= 1.03 * imbalance(now, fresh)


@pytest.mark.parametrize("without", [(), (1,), (4, 5, 6, 7)], ids=str)
def test_routing_groups_stay_in_one_domain_and_dead_ranks_get_nothing(without):
    loads, options = np.arange(48) % 7 + 1, {"domain_size": 4, "num_groups": 6, "without": without}
    whole = fanfold.balance(loads, 12, 12, "cpu", domain_size=4, num_groups=6)
    for previous in None, whole:
        table = np.array(fanfold.balance(loads, 12, 12, "cpu", previous=previous, **options).slots)
        assert (table[list(without)] == -1).all()
        for group in range(6):
            assert len(set(np.nonzero(table // 8 == group)[0] // 4)) == 1


def test_a_dead_rank_s_experts_take_spare_slots_and_leave_the_rest():
    loads = np.random.default_rng(0).lognormal(0, 0.5, 64)
    previous = fanfold.balance(loads, 8, 16, "cpu")
    new = fanfold.balance(loads, 8, 16, "cpu", previous=previous, without=[3])
    assert set(new.slots[3]) == {-1}
    assert slots_moved(previous, new) <= 0.4


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"without": range(4)}, "not all"),
        ({"without": [4]}, "some of 4"),
        ({"num_groups": 2}, "both"),
        ({"domain_size": 3, "num_groups": 2}, "divide 4 ranks"),
        ({"domain_size": 2, "num_groups": 3}, "divide 8 experts"),
    ],
    ids=str,
)
def test_wrong_options_of_balance(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        fanfold.balance([1] * 8, 4, device="cpu", **options)


TABLES = (
    [[0, 1, 0], [2, 3, 0]],
    [[3, 3, -1], [2, 1, 0]],
    [[1, 0, 2, 0], [3, 2, -1, 0]],
    [[0, 1], [3, 2]],
)


def test_weights_and_optimiser_state_follow_their_experts(few):
    def body(group):
        placements = [fanfold.Placement(table, 4, group.device) for table in TABLES]
        held = torch.tensor(TABLES[0][group.rank], device=group.device)
        weight = torch.nn.Parameter((held[:, None] + 1.0).repeat(1, 5))
        optimizer = torch.optim.Adam([weight], lr=0, betas=(0.5, 0.5))
        weight.grad = 20 * weight.detach()
        optimizer.step()
        seen = []
        for old, new in itertools.pairwise(placements):
            fanfold.move_experts(group, [weight], old, new, optimizer)
            moved = weight, weight.grad / 20, optimizer.state[weight]["exp_avg"] / 10
            seen.append([(tensor[:, 4] - 1).tolist() for tensor in moved])
        weight.sum().backward()
        optimizer.step()
        return seen, sum(group.report().rows_per_expert)

    assert few.run(2, body) == [
        ([[table[rank]] * 3 for table in TABLES[1:]], 0) for rank in range(2)
    ]


def test_replicas_get_the_sum_of_their_gradients(few):
    def body(group):
        weight = torch.nn.Parameter(torch.zeros(4, 2, 3, device=group.device))
        parts = 2.0 ** torch.arange(8, device=group.device).view(2, 4)[group.rank]
        weight.grad = parts[:, None, None].expand_as(weight).clone()
        fanfold.sum_replica_gradients(
            group, [weight], fanfold.Placement(TABLES[2], 4, group.device)
        )
        return weight.grad[:, 1, 2].tolist()

    assert few.run(2, body) == [[1, 138, 36, 138], [16, 36, 64, 138]]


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
