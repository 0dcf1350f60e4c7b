"""Cases and calls that the tests of Buffer and ElasticBuffer share."""

import dataclasses

import torch

import fanfold
import reference
from cases import Case
from deep_ep import Buffer


def topk_case(tokens, width, top_k=4, **options):
    """Distinct choices, of which some are -1."""
    ids = Case(
        tokens, width, 3, top_k, routing_kind="distinct", seed=options.get("seed", 0)
    ).routings
    ids = [r.where(torch.arange(r.numel()).view_as(r) % 7 != 3, -1) for r in ids]
    return Case(tokens, width, 3, top_k, routings=ids, **options)


def as_map(case):
    """The same batch, with sums that go in the order of the ranks, as Buffer's do."""
    maps = [(ids[:, :, None] == torch.arange(case.num_experts)).any(1) for ids in case.routings]
    return dataclasses.replace(case, routings=maps)


def mine(group, *per_rank):
    return [arrays[group.rank].to(group.device, copy=True) for arrays in per_rank]


def routed(buffer, x, layout, ids, weights, **options):
    """A dispatch with what get_dispatch_layout gave."""
    per_rank, per_node, per_expert, in_rank = layout
    topk = {} if weights is None else {"topk_idx": ids, "topk_weights": weights}
    return buffer.dispatch(x, None, per_rank, per_node, in_rank, per_expert, **topk, **options)


def full_dispatch(buffer, x, ids, weights, experts, asynchronous=False, **options):
    flags = {"async_finish": asynchronous, "allocate_on_comm_stream": asynchronous}
    previous = Buffer.capture() if asynchronous else None
    *layout, event = buffer.get_dispatch_layout(ids, experts, previous, **flags)
    *results, event = routed(
        buffer, x, layout, ids, weights, previous_event=event, **flags, **options
    )
    assert (event.event is not None) == asynchronous
    with event:
        return results


def local_topk(case, rank):
    """The indices and weights of each row in the layout by token."""
    ids, weights = (
        reference.dispatch(a, case.layouts[rank]) for a in (case.routings, case.numbers)
    )
    is_local = ids // 3 == rank
    return (ids % 3).where(is_local, -1), weights.where(is_local, 0)


def low_latency_buffer(group, **options):
    return Buffer(group, 0, fanfold.DEFAULT_WINDOW_BYTES, low_latency_mode=True, **options)


def strided_case(tokens=(16, 0, 5), **options):
    return topk_case(
        tokens,
        512,
        layout="strided",
        capacity=16 * len(tokens),
        weighted=True,
        invariant=True,
        **options,
    )


def expert_output(case, group):
    return case.expert_output(group.rank).view(3, -1, 512).to(group.device)
