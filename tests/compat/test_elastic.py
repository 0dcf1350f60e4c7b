"""deep_ep.ElasticBuffer in all four modes, as DeepEP's tests and its clients use it."""

import itertools

import pytest
import torch
import torch.distributed as dist

import deep_ep
import reference
from cases import copy_all, random_rows
from compat.buffers import local_topk, mine, topk_case
from deep_ep import ElasticBuffer
from reference import assert_same_bits
from worlds import in_processes

TOKENS, MOST = (24, 0, 17), 24


def elastic_case(expands, syncs, alignment, tokens=TOKENS, **options):
    rows = len(tokens) * MOST
    if not expands:
        return topk_case(tokens, 256, layout="token", capacity=None if syncs else rows, **options)
    rows = rows * 3 + 3 * (alignment - 1)
    capacity = None if syncs else rows + -rows % alignment
    return topk_case(tokens, 256, pad_multiple=alignment, capacity=capacity, **options)


def check_handle(handle, case, rank, alignment, syncs):
    by_token, by_expert = (
        elastic_case(expands, True, alignment).layouts[rank] for expands in (False, True)
    )
    counts = by_expert.tokens_per_expert
    aligned = [n + -n % alignment for n in counts]
    ends = list(itertools.accumulate(aligned))
    assert handle.num_recv_tokens_per_expert_list == (aligned if syncs else [])
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == counts
    assert handle.psum_num_recv_tokens_per_expert.tolist() == (
        [end - a + n for end, a, n in zip(ends, aligned, counts, strict=True)]
        if handle.do_expand
        else ends
    )
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [
        sum(source[0] <= owner for source in by_token.sources) for owner in range(3)
    ]
    assert handle.num_recv_tokens == (len(by_token.sources) if syncs else 3 * MOST)
    assert handle.num_expanded_tokens == elastic_case(True, syncs, alignment).num_rows(rank)

    metadata = handle.recv_src_metadata[: len(by_token.sources)].tolist()
    assert [row[0] for row in metadata] == [
        owner * MOST + token for owner, token, _ in by_token.sources
    ]
    if handle.do_expand:
        rows = {source: row for row, source in enumerate(by_expert.sources)}
        assert [row[2:] for row in metadata] == [
            [rows.get((owner, token, k), -1) for k in range(case.top_k)]
            for owner, token, _ in by_token.sources
        ]


@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.parametrize("expands", [False, True])
@pytest.mark.parametrize(("alignment", "asynchronous", "biases"), [(1, False, 0), (8, True, 2)])
def test_every_mode(few, expands, syncs, alignment, asynchronous, biases):
    case = elastic_case(expands, syncs, alignment, num_addends=biases)
    scales = [random_rows(n, 2, torch.float32, n) for n in case.tokens]

    def body(group):
        buffer, rank = ElasticBuffer(group, num_max_tokens_per_rank=MOST), group.rank
        x, ids, weights, x_scales = mine(group, case.x, case.routings, case.numbers, scales)
        stats = torch.ones(3, dtype=torch.int32, device=x.device)
        flags = {"async_with_compute_stream": asynchronous, "allocate_on_comm_stream": asynchronous}
        (rows, row_scales), row_ids, row_weights, handle, event = buffer.dispatch(
            (x, x_scales),
            ids,
            weights,
            stats,
            num_experts=9,
            expert_alignment=alignment,
            previous_event=buffer.capture() if asynchronous else None,
            do_handle_copy=asynchronous,
            do_cpu_sync=syncs,
            do_expand=expands,
            use_tma_aligned_col_major_sf=asynchronous,
            **flags,
        )
        with event:
            assert (handle.topk_idx is ids) != asynchronous
            assert row_scales.stride() == (
                (1, len(rows) + -len(rows) % 4) if asynchronous else (2, 1)
            )
        check_handle(handle, case, rank, alignment, syncs)
        assert torch.equal(stats - 1, handle.num_unaligned_recv_tokens_per_expert)
        *again, same_handle, _ = buffer.dispatch(
            x, topk_weights=weights, handle=handle, do_expand=expands
        )
        assert same_handle is handle

        bias = tuple(addend.to(x.device) for addend in case.addends(rank)) or None
        out = case.expert_output(rank).to(x.device)
        y, y_weights, event = buffer.combine(out, handle, row_weights, bias, **flags)
        with event:
            buffer.barrier()
        return [(rows, row_ids, row_weights), again], row_scales, y, y_weights

    for rank, (dispatches, row_scales, y, y_weights) in enumerate(few.run(3, body)):
        layout = case.layouts[rank]
        for rows, ids, weights in dispatches:
            case.check_rows(rank, rows)
            if expands:
                assert ids is None
                assert_same_bits(
                    case.specified(rank, weights), reference.dispatch_values(case.numbers, layout)
                )
            else:
                assert_same_bits(case.specified(rank, ids), local_topk(case, rank)[0])
                assert_same_bits(
                    case.specified(rank, weights), reference.dispatch(case.numbers, layout)
                )
        assert_same_bits(case.specified(rank, row_scales), reference.dispatch(scales, layout))
        case.check_sums(rank, y)
        assert torch.equal(y_weights, case.numbers[rank] * (case.routings[rank] >= 0))


def test_a_single_reduction_adds_in_slot_order(world):
    case = topk_case(world.spread(20, 11), 256, invariant=True)

    def body(group):
        buffer = ElasticBuffer(group, allow_multiple_reduction=False)
        handle = buffer.dispatch(
            *mine(group, case.x, case.routings), num_experts=case.num_experts, do_expand=True
        )[3]
        return buffer.combine(case.expert_output(group.rank).to(group.device), handle)[0]

    for rank, y in enumerate(world.run(case.ranks, body)):
        case.check_sums(rank, y)


def test_the_forward_and_backward_steps_of_torchtitan_and_megatron(device):
    case = elastic_case(False, True, 1, (24, 9))

    def task(rank):
        world = dist.group.WORLD
        size = ElasticBuffer.get_buffer_size_hint(
            world, MOST, 256, num_topk=4, use_fp8_dispatch=False
        )
        buffer = ElasticBuffer(
            world, size, 0, MOST, 256, 4, deterministic=True, explicitly_destroy=True
        )
        assert (buffer.group, buffer.num_bytes, buffer.num_max_tokens_per_rank) == (
            world,
            size,
            MOST,
        )
        assert buffer.get_logical_domain_size() == deep_ep.get_physical_domain_size(world) == (1, 2)
        x, ids, weights = (
            array[rank].to(device) for array in (case.x, case.routings, case.numbers)
        )
        sms = buffer.get_theoretical_num_sms(num_experts=6, num_topk=4)
        rows, _, row_weights, handle, _ = buffer.dispatch(
            x, topk_idx=ids, topk_weights=weights, num_experts=6, num_sms=sms
        )
        y, _, event = buffer.combine(
            case.expert_output(rank).to(device), handle=handle, async_with_compute_stream=True
        )
        event.current_stream_wait()
        gradient = buffer.dispatch(x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)[0]
        returned = buffer.combine(gradient, handle=handle, topk_weights=row_weights)[1]
        buffer.destroy()
        return rows, gradient, y, returned

    for rank, (rows, gradient, y, returned) in enumerate(in_processes(2, task)):
        case.check_rows(rank, rows)
        case.check_rows(rank, gradient)
        case.check_sums(rank, y)
        assert torch.equal(returned, case.numbers[rank] * (case.routings[rank] >= 0))


@pytest.mark.gpu
@pytest.mark.parametrize("expands", [False, True], ids=["vLLM", "SGLang and torchtitan"])
def test_a_graph_replays_decode(expands):
    cases = [elastic_case(expands, False, 4, (8, 8), seed=s) for s in range(3)]

    def task(rank):
        buffer, graph = (
            ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=MOST),
            torch.cuda.CUDAGraph(),
        )

        def inputs_of(case):
            return [a.cuda() for a in (case.x[rank], case.routings[rank], case.expert_output(rank))]

        x, ids, out = inputs = inputs_of(cases[0])
        with torch.cuda.graph(graph):
            rows, _, _, handle, _ = buffer.dispatch(
                x, ids, num_experts=6, expert_alignment=4, do_expand=expands, do_cpu_sync=False
            )
            totals = (
                handle.psum_num_recv_tokens_per_expert
                if expands
                else handle.psum_num_recv_tokens_per_scaleup_rank
            )
            y = buffer.combine(out, handle)[0]
        for case in cases[1:]:
            copy_all(inputs, inputs_of(case))
            graph.replay()
            case.check_rows(rank, rows)
            case.check_sums(rank, y)
            layout = case.layouts[rank]
            assert totals[-1].item() == [0, *layout.offsets][-2] + layout.tokens_per_expert[-1]
        return True

    assert in_processes(2, task) == [True, True]
