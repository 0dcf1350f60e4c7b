"""deep_ep.Buffer: the properties that DeepEP's tests assert, and its clients' call sequences."""

import warnings

import pytest
import torch
import torch.distributed as dist

import deep_ep
import fanfold
import reference
from cases import copy_all, random_rows
from compat.buffers import (
    as_map,
    expert_output,
    full_dispatch,
    local_topk,
    low_latency_buffer,
    mine,
    strided_case,
    topk_case,
)
from deep_ep import Buffer
from reference import assert_same_bits
from worlds import in_processes, outcome_of


def test_the_layout_equals_a_direct_count(threads):
    case = topk_case((20,) * 16, 8)
    ids = case.routings[0]
    layout = threads.run(
        16, lambda g: Buffer(g).get_dispatch_layout(ids.to(g.device), 48)[:4], window_bytes=1 << 20
    )[0]
    in_rank = torch.stack([(ids // 3 == rank).any(1) for rank in range(16)], 1)
    expected = (
        in_rank.sum(0),
        in_rank.view(20, 2, 8).any(2).sum(0),
        ids[ids >= 0].bincount(minlength=48),
    )
    for actual, wanted in zip(
        layout, (*(counts.int() for counts in expected), in_rank), strict=True
    ):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["vLLM", "SGLang prefill"])
@pytest.mark.parametrize("with_topk", [True, False])
def test_dispatch_and_combine(few, asynchronous, with_topk):
    case = topk_case((40, 0, 23), 256, layout="token", num_addends=2)
    scales = [random_rows(n, 2, torch.float32, n) for n in case.tokens]

    def body(group):
        buffer, rank = Buffer(group), group.rank
        x, ids, weights, x_scales = mine(group, case.x, case.routings, case.numbers, scales)
        (rows, row_scales), row_ids, row_weights, counts, handle = full_dispatch(
            buffer,
            (x, x_scales.T.contiguous().T),
            ids,
            weights if with_topk else None,
            9,
            asynchronous,
            expert_alignment=8,
        )
        again, *nothing, _ = buffer.dispatch(x, handle=handle)
        assert nothing == [None] * 4
        bias = tuple(addend.to(group.device) for addend in case.addends(rank))
        y, y_weights, event = buffer.combine(
            case.expert_output(rank).to(group.device),
            handle,
            row_weights,
            bias,
            async_finish=asynchronous,
        )
        with event:
            return (
                rows,
                again,
                row_scales,
                row_ids,
                row_weights,
                counts,
                handle[0][:, rank],
                y,
                y_weights,
            )

    by_rank = as_map(case)
    for rank, (rows, again, row_scales, ids, weights, counts, prefix, y, y_weights) in enumerate(
        few.run(3, body)
    ):
        case.check_rows(rank, rows)
        case.check_rows(rank, again)
        by_rank.check_sums(rank, y)
        assert_same_bits(row_scales, reference.dispatch(scales, case.layouts[rank]))
        expected_ids, expected_weights = local_topk(case, rank)
        assert counts == [
            n + -n % 8 for n in expected_ids[expected_ids >= 0].bincount(minlength=3).tolist()
        ]
        assert prefix.tolist() == [
            sum(s[0] <= r for s in case.layouts[rank].sources) for r in range(3)
        ]
        if with_topk:
            assert_same_bits(ids, expected_ids)
            assert_same_bits(weights, expected_weights)
            assert torch.equal(y_weights, case.numbers[rank] * (case.routings[rank] >= 0))
        else:
            assert (ids, weights, y_weights) == (None, None, None)


def test_worst_case_rows(world):
    case = topk_case(world.spread(12, 9), 64, layout="token", capacity=96)

    def body(group):
        inputs = mine(group, case.x, case.routings, case.numbers)
        return full_dispatch(Buffer(group), *inputs, case.num_experts, num_worst_tokens=96)[:4]

    for rank, (rows, ids, _, counts) in enumerate(world.run(case.ranks, body)):
        case.check_rows(rank, rows)
        expected = local_topk(case, rank)[0]
        assert_same_bits(ids, torch.cat([expected, torch.full((96 - len(expected), 4), -1)]))
        assert counts == []


@pytest.mark.parametrize(
    "finish", [{}, {"async_finish": True}, {"return_recv_hook": True}], ids=str
)
@pytest.mark.parametrize("quantise", [None, "fp8", "fp8-pow2", "fp8-ue8m0"])
def test_low_latency(few, quantise, finish):
    case = strided_case()
    scaling = {
        "use_fp8": bool(quantise),
        "round_scale": quantise in ("fp8-pow2", "fp8-ue8m0"),
        "use_ue8m0": quantise == "fp8-ue8m0",
    }

    def wait(event, hook):
        assert (hook is not None, event.event is not None) == (
            "return_recv_hook" in finish,
            "async_finish" in finish,
        )
        with event:
            return hook and hook()

    def body(group):
        buffer, rank = low_latency_buffer(group), group.rank
        x, ids, weights = mine(group, case.x, case.routings, case.numbers)
        stats, waits = (
            torch.ones(3, dtype=torch.int32, device=x.device),
            torch.zeros_like(group.waited_ns),
        )
        buffer.clean_low_latency_buffer(16, 512, 9)
        for _ in range(2):
            sent = x.clone()
            rows, counts, handle, *done = buffer.low_latency_dispatch(
                sent, ids, 16, 9, stats, waits, **scaling, **finish
            )
            if "return_recv_hook" in finish:
                sent.fill_(torch.nan)
            wait(*done)
        y, *done = buffer.low_latency_combine(
            expert_output(case, group), ids, weights, handle, **finish
        )
        wait(*done)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(expert_output(case, group))
        out, ignored = torch.empty_like(x), torch.zeros_like(expert_output(case, group))
        same, *done = buffer.low_latency_combine(
            ignored, ids, weights, handle, zero_copy=True, out=out, **finish
        )
        wait(*done)

        if quantise:
            assert rows[1].stride() == (48 * rows[1].shape[2], 1, 48)
            made = zip(*(reference.quantise(x, quantise) for x in case.x), strict=True)
            for array, sent in zip(rows, made, strict=True):
                expected = reference.dispatch(
                    [a.view(torch.uint8) for a in sent], case.layouts[rank]
                )
                assert_same_bits(case.specified(rank, reference.row_bytes(array)), expected)
        else:
            case.check_rows(rank, rows)
        assert same is out
        assert (waits >= 0).all()
        return counts, stats, tuple(handle), y, out

    for rank, (counts, stats, (src_info, layout_range, *sizes), y, out) in enumerate(
        few.run(3, body)
    ):
        layout = case.layouts[rank]
        case.check_sums(rank, y)
        case.check_sums(rank, out)
        assert_same_bits(counts, torch.tensor(layout.tokens_per_expert, dtype=torch.int32))
        assert torch.equal(stats, 2 * counts + 1)
        assert sizes == [16, 512, 9]
        found = [
            (owner, src_info[expert, row].item())
            for expert, ranges in enumerate(layout_range.tolist())
            for owner, packed in enumerate(ranges)
            for row in range(packed >> 32, (packed >> 32) + (packed & 0xFFFFFFFF))
        ]
        assert found == [source[:2] for source in layout.sources if source]


@pytest.mark.parametrize("silent_from", ["dispatch", "combine", "clean"])
def test_a_rank_that_falls_silent_is_the_masked_one(threads, silent_from):
    case = strided_case((4, 4, 4))

    def body(group):
        buffer = low_latency_buffer(group, enable_shrink=True)
        x, ids, weights = mine(group, case.x, case.routings, case.numbers)
        for call in ("dispatch", "combine", "clean"):
            if group.rank == 2 and call == silent_from:
                return None
            if call == "dispatch":
                rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 16, 9, use_fp8=False)
            elif call == "combine":
                y = buffer.low_latency_combine(rows, ids, weights, handle)[0]
            else:
                buffer.clean_low_latency_buffer(16, 512, 9)
        masks = torch.empty(3, 3, dtype=torch.int32, device=x.device)
        buffer.low_latency_query_mask_buffer(masks[0])
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.low_latency_query_mask_buffer(masks[1])
        buffer.low_latency_update_mask_buffer(1, True)
        buffer.low_latency_query_mask_buffer(masks[2])
        return y, masks.tolist()

    with warnings.catch_warnings(action="ignore"):
        results = threads.run(3, body, on_timeout="mask", timeout=0.4)
    for rank, (y, masks) in enumerate(results[:2]):
        live = (case.routings[rank] >= 0) & (
            case.routings[rank] < (9 if silent_from == "clean" else 6)
        )
        expected = case.x[rank] * (case.numbers[rank] * live).sum(1, keepdim=True)
        torch.testing.assert_close(y.float(), expected, rtol=1e-2, atol=1e-5)
        assert masks == [[0, 0, 1], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("mode", ["normal", "low latency", "elastic"])
def test_an_index_out_of_range_is_an_error_on_every_rank(few, mode):
    def body(group):
        ids = torch.tensor([[0, 1], [2, 3], [1, 4 if group.rank else 0]], device=group.device)
        x = torch.ones(3, 128, dtype=torch.bfloat16, device=group.device)
        if mode == "normal":
            full_dispatch(Buffer(group), x, ids, ids.float(), 4)
        elif mode == "elastic":
            deep_ep.ElasticBuffer(group).dispatch(x, ids, num_experts=4)
        else:
            low_latency_buffer(group).low_latency_dispatch(x, ids, 4, 4)

    for outcome in few.run(2, outcome_of(body)):
        assert isinstance(outcome, fanfold.RoutingError)
        assert "rank 1, token 2 has expert id 4" in str(outcome)


def test_a_keyword_that_is_not_supported(device):
    buffer = low_latency_buffer(fanfold.Group.local(1, device)[0])
    with pytest.raises(TypeError, match="use_nvfp4"):
        buffer.low_latency_dispatch(None, None, 1, 1, use_nvfp4=True)
    with pytest.raises(ValueError, match="comm= is not supported"):
        Buffer(None, comm=object())


@pytest.mark.parametrize("enable_shrink", [False, True])
def test_one_buffer_from_the_hints_serves_prefill_and_decode(device, enable_shrink):
    prefill, decode = topk_case((300, 170), 512, layout="token"), strided_case((16, 3))

    def task(rank):
        config = Buffer.get_dispatch_config(2)
        sizes = (
            config.get_nvl_buffer_size_hint(1024, 2),
            Buffer.get_low_latency_rdma_size_hint(16, 512, 2, 6),
        )
        buffer = Buffer(
            dist.group.WORLD, *sizes, True, 3, allow_mnnvl=True, enable_shrink=enable_shrink
        )
        for case in (prefill, decode, prefill):
            x, ids, weights = (a[rank].to(device) for a in (case.x, case.routings, case.numbers))
            if case is prefill:
                rows = full_dispatch(buffer, x, ids, weights, 6, True)[0]
            else:
                rows, _, _, _, hook = buffer.low_latency_dispatch(
                    x, ids, 16, 6, use_fp8=False, return_recv_hook=True
                )
                hook()
            case.check_rows(rank, rows)
        buffer.destroy()
        return sizes

    assert in_processes(2, task) == [(64 << 20, 64 << 20)] * 2


@pytest.mark.gpu
def test_a_graph_replays_decode_with_hooks_and_worst_case_rows():
    steps = [
        (
            strided_case((16, 16), seed=s),
            topk_case((16, 16), 512, layout="token", capacity=32, seed=s),
        )
        for s in range(3)
    ]

    def task(rank):
        buffer, graph = low_latency_buffer(dist.group.WORLD), torch.cuda.CUDAGraph()

        def inputs_of(case):
            arrays = case.x[rank], case.routings[rank], case.numbers[rank], case.expert_output(rank)
            return [array.cuda() for array in arrays]

        x, ids, weights, out = inputs = inputs_of(steps[0][0])
        y = torch.empty_like(x)
        with torch.cuda.graph(graph):
            rows, counts, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, 16, 6, use_fp8=False, return_recv_hook=True
            )
            hook()
            buffer.low_latency_combine(
                out.view(3, -1, 512), ids, weights, handle, return_recv_hook=True, out=y
            )[2]()
            worst = full_dispatch(buffer, x, ids, weights, 6, num_worst_tokens=32)[0]
        for case, by_token in steps[1:]:
            copy_all(inputs, inputs_of(case))
            graph.replay()
            case.check_rows(rank, rows)
            case.check_sums(rank, y)
            by_token.check_rows(rank, worst)
            assert counts.tolist() == case.layouts[rank].tokens_per_expert
        return True

    assert in_processes(2, task) == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("forks", [False, True], ids=["stream unused", "stream loose"])
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("wrong", ["handle", "rows"])
def test_a_refusal_ends_a_capture_with_its_own_error(wrong, asynchronous, forks):
    buffer = Buffer(fanfold.Group.local(1, "cuda")[0])
    x, ids = torch.ones(3, 8, device="cuda"), torch.tensor([[0, 1]] * 3, device="cuda")
    rows, *_, handle = full_dispatch(buffer, x, ids, ids.float(), 2, asynchronous=True)
    arguments = (rows, None) if wrong == "handle" else (rows[:1], handle)

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            if forks:
                buffer.get_dispatch_layout(ids, 2, async_finish=True)
            buffer.combine(*arguments, async_finish=asynchronous)

    with pytest.raises(ValueError, match=wrong):
        capture()
    assert torch.equal(buffer.combine(rows, handle)[0], x)
