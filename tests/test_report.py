"""A group's report names the load and the straggler."""

import time

import pytest
import torch

import fanfold
from cases import Case
from worlds import Domains, Processes


@pytest.mark.parametrize("tokens", [3, 2000], ids=["direct", "ring"])
def test_rows_per_expert_add_up_since_the_last_report(world, tokens):
    cases = [Case(world.spread(tokens, 1), 4, 3, seed=seed) for seed in range(2)]
    by_token = Case(world.spread(tokens, 1), layout="token")

    def body(group):
        group.report()
        for case in (*cases, by_token):
            case.dispatch(group)
        return group.report().rows_per_expert[:3], any(group.report().rows_per_expert)

    for rank, (rows, has_more) in enumerate(world.run(by_token.ranks, body)):
        assert rows == sum(torch.tensor(c.layouts[rank].tokens_per_expert) for c in cases).tolist()
        assert not has_more


@pytest.mark.parametrize("in_domains", [False, True], ids=["one domain", "two domains"])
def test_the_straggler_is_named(device, in_domains):
    case = Case((2,) * 4)

    def body(group):
        case.round_trip(group)
        group.report()
        time.sleep(1.0 * (group.rank == 3))
        case.round_trip(group)
        return group.report()

    world = Domains(device, 2, 2) if in_domains else Processes(device)
    for report in world.run(4, body)[:3]:
        assert report.straggler == 3
        assert report.waited_seconds[3] > 0.5
        assert str(report).endswith("s for rank 3")


def test_a_rank_alone_has_no_straggler():
    (group,) = fanfold.Group.local(1, "cpu")
    group.dispatch(torch.ones(2, 1), torch.tensor([[1], [1]]), 3)
    assert str(group.report()) == "rank 0: rows per expert [0, 2, 0]; longest wait: no waits"
