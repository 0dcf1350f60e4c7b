"""HybridEPBuffer in every mode, against the reference."""

import inspect

import pytest
import torch
import torch.distributed as dist

import deep_ep
import fanfold
import reference
from cases import Case, random_rows
from deep_ep import HybridEPBuffer
from deep_ep.hybrid_ep_buffer import indices_to_map
from reference import assert_same_bits
from worlds import in_processes, outcome_of


def buffer_for(group, case, **options):
    return HybridEPBuffer(group, case.width, 1, case.experts_per_rank, **options)


def map_case(tokens=(19, 0, 70), **options):
    return Case(tokens, 72, 3, 3, routing_kind="map", with_values=True, **options)


def inputs_of(group, case):
    arrays = {"hidden": case.x, "routing_map": case.routings, "probs": case.numbers}
    return {name: array[group.rank].to(group.device) for name, array in arrays.items()}


def combine(buffer, group, case, handle, **options):
    out, values = case.expert_output(group.rank), case.row_values(group.rank)
    return buffer.combine_with_unpermute(
        hidden=out.to(group.device), probs=values.to(group.device), handle=handle, **options
    )


@pytest.mark.parametrize(
    ("capacity", "non_blocking"), [(None, False), (200, False), (200, True), (40, True), (0, True)]
)
def test_forward_and_backward(world, capacity, non_blocking):
    fused = capacity in (None, 40)
    case = map_case(world.spread(19, 0, 70), pad_multiple=8, capacity=capacity)

    def body(group):
        buffer, inputs = buffer_for(group, case), inputs_of(group, case)
        options = {"pad_multiple": 8, "fuse_permute_dispatch": fused}
        rows, probs, scales, counts, handle = buffer.dispatch_with_permute(
            **inputs, **options, num_permuted_tokens=capacity, non_blocking=non_blocking
        )
        assert scales is None
        assert counts.device == (group.device if non_blocking else torch.device("cpu"))
        sums = combine(buffer, group, case, handle, fuse_unpermute_combine=fused)
        del inputs["routing_map"]
        *again, no_scales, no_counts, same_handle = buffer.dispatch_with_permute(
            **inputs, **options, handle=handle, num_permuted_tokens=torch.tensor(len(rows))
        )
        assert (no_scales, no_counts) == (None, None)
        assert same_handle is handle
        return (rows, probs), again, sums, counts, handle[7], handle[8], handle[-1]

    for rank, (rows, again, sums, counts, kept, tokens, flag) in enumerate(
        world.run(case.ranks, body)
    ):
        layout = case.layouts[rank]
        case.check_rows(rank, rows)
        case.check_rows(rank, again)
        case.check_sums(rank, sums)
        assert_same_bits(counts, torch.tensor([0, *layout.offsets]).diff())
        assert_same_bits(kept, torch.tensor(layout.tokens_per_expert, dtype=torch.int32))
        assert_same_bits(flag, torch.tensor([layout.num_dropped > 0], dtype=torch.int32))
        assert tokens == case.tokens[rank]


def test_an_overflow_sets_the_flag_and_the_next_call_is_whole(threads):
    def body(group):
        buffer = HybridEPBuffer(group, 16, 10, 3)
        routing = torch.eye(3, dtype=torch.bool, device=group.device)[[0] * 3 + [1] * 5 + [2] * 2]
        inputs = {"hidden": routing.bfloat16(), "routing_map": routing, "pad_multiple": 4}
        calls = (
            buffer.dispatch_with_permute(**inputs, num_permuted_tokens=8, non_blocking=True),
            buffer.dispatch_with_permute(**inputs),
        )
        return [(len(c[0]), c[3].tolist(), c[4][7].tolist(), c[4][-1].item()) for c in calls]

    assert threads.run(1, body) == [[(8, [4, 4, 0], [3, 4, 0], 1), (16, [4, 8, 4], [3, 5, 2], 0)]]


def test_a_blocking_call_with_too_few_rows_raises(few):
    case = map_case((30, 30))

    def body(group):
        with pytest.raises(fanfold.CapacityError):
            buffer_for(group, case).dispatch_with_permute(
                **inputs_of(group, case), num_permuted_tokens=2
            )
        return True

    assert few.run(2, body) == [True, True]


def test_arrays_may_have_any_size_that_holds_the_rows_in_use(world):
    case = map_case(world.spread(9, 5))

    def body(group):
        buffer, inputs = buffer_for(group, case), inputs_of(group, case)
        *_, counts, handle = buffer.dispatch_with_permute(**inputs, num_permuted_tokens=50)
        sums = combine(buffer, group, case, handle)
        sizes = [int(counts.sum()), 80]
        rows = [
            buffer.dispatch_with_permute(**inputs, handle=handle, num_permuted_tokens=n)
            for n in sizes
        ]
        assert [len(result[0]) for result in rows] == sizes
        return sums, [(result[0][: sizes[0]], result[1][: sizes[0]]) for result in rows]

    for rank, (sums, all_rows) in enumerate(world.run(case.ranks, body)):
        case.check_sums(rank, sums)
        for rows in all_rows:
            case.check_rows(rank, rows)


def test_fp8_goes_out_with_its_scales_and_its_handle_carries_a_bf16_gradient(world):
    case = Case(world.spread(11, 6), 256, routing_kind="map", pad_multiple=16)
    codes = [x.view(torch.uint8)[:, :256] for x in case.x]
    scales = [random_rows(n, 2, torch.float32, n) for n in case.tokens]

    def body(group):
        rank, device = group.rank, group.device
        buffer = buffer_for(group, case, use_fp8=True)
        rows, probs, row_scales, _, handle = buffer.dispatch_with_permute(
            hidden=codes[rank].to(device),
            scaling_factor=scales[rank].to(device).T.contiguous().T,
            routing_map=case.routings[rank].to(device),
            pad_multiple=16,
        )
        gradient = buffer.dispatch_with_permute(
            hidden=case.x[rank].to(device), handle=handle, num_permuted_tokens=len(rows)
        )
        assert (probs, gradient[2]) == (None, None)
        return rows, row_scales, gradient[0]

    for rank, (rows, row_scales, gradient) in enumerate(world.run(case.ranks, body)):
        assert_same_bits(rows, reference.dispatch(codes, case.layouts[rank]))
        assert_same_bits(row_scales, reference.dispatch(scales, case.layouts[rank]))
        case.check_rows(rank, gradient)


def test_indices_to_map():
    ids = torch.tensor([[2, 0], [-1, 3], [4, -7], [1, 1]], dtype=torch.int16)
    weights = torch.tensor([[1, 2], [torch.nan, 4], [5, 6], [0.25, 0.5]])
    routing, probs = indices_to_map(ids, weights, 4, 4)
    assert_same_bits(probs, torch.tensor([[2, 0, 1, 0], [0, 0, 0, 4], [0] * 4, [0, 0.75, 0, 0]]))
    assert torch.equal(routing, probs > 0)
    assert indices_to_map(ids, None, 4, 4)[1] is None
    with pytest.raises(TypeError, match="integers"):
        indices_to_map(ids.float(), None, 4, 4)


@pytest.mark.parametrize("dense", [False, True], ids=["topk_weights", "dense probs win"])
def test_routing_by_index(few, dense):
    ids = Case((12, 7), top_k=3, routing_kind="distinct").routings
    ids[0][3], ids[1][2, 1] = -1, 99
    case = Case(
        (12, 7), routings=[indices_to_map(i, None, len(i), 4)[0] for i in ids], with_values=True
    )

    def body(group):
        inputs, mine = inputs_of(group, case), ids[group.rank].to(group.device)
        weights = inputs["probs"].gather(1, mine.clamp(0, 3))
        return buffer_for(group, case).dispatch_with_permute(
            hidden=inputs["hidden"],
            topk_idx=mine.short(),
            topk_weights=weights + dense,
            probs=inputs["probs"] if dense else None,
            num_of_experts=4,
        )[:2]

    for rank, rows in enumerate(few.run(2, body)):
        case.check_rows(rank, rows)


@pytest.mark.parametrize("capacity", [None, 64])
def test_plain_dispatch_and_combine(world, capacity):
    case = Case(world.spread(19, 30), 40, 3, routing_kind="map", layout="token", capacity=capacity)

    def body(group):
        buffer, inputs = buffer_for(group, case), inputs_of(group, case)
        rows, probs, _, handle = buffer.dispatch(**inputs, num_dispatched_tokens=capacity)
        _, _, _, count, local_map, _, _ = handle
        own = torch.zeros_like(probs)
        columns = slice(3 * group.rank, 3 * group.rank + 3)
        own[:, columns] = probs[:, columns].where(local_map, 0)
        y, returned = buffer.combine(case.expert_output(group.rank).to(group.device), own, handle)
        again = buffer.dispatch(inputs["hidden"], handle=handle)[0]
        group.check()
        return rows, again, y, returned, count.item()

    for rank, (rows, again, y, returned, count) in enumerate(world.run(case.ranks, body)):
        case.check_rows(rank, rows)
        case.check_rows(rank, again)
        case.check_sums(rank, y)
        assert torch.equal(returned, case.numbers[rank] * case.routings[rank])
        assert count == case.layouts[rank].tokens_per_expert[0]


def test_a_rank_that_received_nothing_may_leave_out_probs(few):
    to_rank_0 = torch.tensor([[True, True, False, False]] * 4)
    case = Case((4, 4), routings=[to_rank_0] * 2, with_values=True)

    def body(group):
        buffer = buffer_for(group, case)
        rows, probs, _, counts, handle = buffer.dispatch_with_permute(**inputs_of(group, case))
        probs = probs if len(rows) else None
        return counts.tolist(), buffer.combine_with_unpermute(
            hidden=rows, probs=probs, handle=handle
        )[1]

    (counts_0, probs_0), (counts_1, probs_1) = few.run(2, body)
    assert (counts_0, counts_1, probs_1) == ([8, 8], [0, 0], None)
    assert torch.equal(probs_0, case.numbers[0] * to_rank_0)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"routing_map": None}, "pass routing_map"),
        ({"non_blocking": True}, "needs num_permuted_tokens"),
        ({"non_blocking": True, "num_permuted_tokens": 6, "pad_multiple": 4}, "multiple"),
        ({"num_of_experts": 5}, "hold 6 experts"),
        ({"num_of_experts_per_rank": 2}, "6 columns"),
        ({"handle": (1, 2)}, "matching dispatch"),
        ({"hidden": None}, "tensor"),
    ],
    ids=str,
)
def test_a_wrong_call_on_one_rank_is_an_error_on_both(threads, options, pattern):
    case = map_case((3, 3))

    def body(group):
        inputs = inputs_of(group, case) | (options if group.rank == 0 else {})
        buffer_for(group, case).dispatch_with_permute(**inputs)

    wrong, peer = threads.run(2, outcome_of(body))
    assert isinstance(wrong, ValueError)
    assert pattern in str(wrong)
    assert isinstance(peer, fanfold.MismatchError)


def test_what_clients_look_for(device):
    def task(rank):
        buffer = HybridEPBuffer(dist.group.WORLD, 64, 10, 2, num_sms_dispatch_api=2)
        sizes = buffer.configurer.buffer_config
        before = sizes.hidden_dim, sizes.max_num_of_tokens_per_rank, sizes.num_of_experts_per_rank
        routing = torch.ones(600, 4, dtype=torch.bool, device=device)
        with pytest.warns(UserWarning, match="use_host_meta"):
            rows = buffer.dispatch_with_permute(
                hidden=torch.ones(600, 80, device=device), routing_map=routing, use_host_meta=True
            )[0]
        assert (buffer.group, buffer.rank, buffer.group_size) == (dist.group.WORLD, rank, 2)
        return before, (sizes.hidden_dim, sizes.max_num_of_tokens_per_rank), rows.sum().item()

    assert in_processes(2, task) == [((64, 512, 2), (80, 640), 2400 * 80)] * 2
    assert (
        "fuse_permute_dispatch"
        in inspect.signature(HybridEPBuffer.dispatch_with_permute).parameters
    )


def test_events():
    calls = []
    overlap = deep_ep.EventOverlap(deep_ep.EventHandle())
    overlap.register_hook_after_wait(lambda: calls.append("hook"))
    overlap.current_stream_wait()
    with overlap(release_handle=True):
        calls.append("body")
    assert (calls, overlap.event) == (["hook", "body"], None)
    with pytest.raises(AssertionError):
        overlap.current_stream_wait()
    assert (deep_ep.utils.EventHandle, deep_ep.utils.EventOverlap) == (
        deep_ep.EventHandle,
        type(overlap),
    )


@pytest.mark.gpu
def test_a_graph_captures_a_non_blocking_forward_and_backward():
    cases = [map_case((16, 16), pad_multiple=8, capacity=80, seed=seed) for seed in range(3)]

    def task(rank):
        buffer = buffer_for(dist.group.WORLD, cases[0])
        group = buffer.runtime.default()
        inputs, graph = inputs_of(group, cases[0]), torch.cuda.CUDAGraph()
        out, values = cases[0].expert_output(rank).cuda(), cases[0].row_values(rank).cuda()
        options = {"pad_multiple": 8, "num_permuted_tokens": 80}
        with torch.cuda.graph(graph):
            handle = buffer.dispatch_with_permute(**inputs, **options, non_blocking=True)[-1]
            rows = buffer.dispatch_with_permute(**inputs, **options, handle=handle)[:2]
            sums = buffer.combine_with_unpermute(hidden=out, probs=values, handle=handle)
        for case in cases[1:]:
            for name, array in inputs_of(group, case).items():
                inputs[name].copy_(array)
            out.copy_(case.expert_output(rank))
            graph.replay()
            case.check_rows(rank, rows)
            case.check_sums(rank, sums)
        return True

    assert in_processes(2, task) == [True, True]
