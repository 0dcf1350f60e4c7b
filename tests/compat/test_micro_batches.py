"""How vLLM and SGLang drive one Buffer with two micro-batches."""

import concurrent.futures
import threading

import torch

import deep_ep
from cases import copy_all
from compat.buffers import (
    as_map,
    expert_output,
    local_topk,
    low_latency_buffer,
    mine,
    routed,
    strided_case,
    topk_case,
)
from deep_ep import Buffer
from reference import assert_same_bits
from worlds import to_host


def test_two_micro_batches_run_each_others_hooks_from_two_threads(processes):
    cases = [strided_case((9, 16), seed=seed) for seed in range(2)]

    def body(group):
        buffer, hooks, results = low_latency_buffer(group), [], [{}, {}]

        def step(batch, combines):
            case = cases[batch]
            x, ids, weights = mine(group, case.x, case.routings, case.numbers)
            while hooks:
                hooks.pop()()
            state = results[batch]
            if combines:
                state["y"], _, hook = buffer.low_latency_combine(
                    expert_output(case, group),
                    ids,
                    weights,
                    state.pop("handle"),
                    return_recv_hook=True,
                )
            else:
                state["rows"], _, state["handle"], _, hook = buffer.low_latency_dispatch(
                    x, ids, 16, 6, use_fp8=False, return_recv_hook=True
                )
            hooks.append(hook)

        for arguments in ((0, False), (1, False), (0, True), (1, True)):
            thread = threading.Thread(target=step, args=arguments)
            thread.start()
            thread.join()
        hooks.pop()()
        return results

    for rank, results in enumerate(processes.run(2, body)):
        for case, state in zip(cases, results, strict=True):
            case.check_rows(rank, state["rows"])
            case.check_sums(rank, state["y"])


def two_batches():
    counts = (90, 3), (0, 41)
    return [topk_case(tokens, 256, layout="token", seed=seed) for seed, tokens in enumerate(counts)]


def busy(group):
    """Keeps the stream at work, so that a call that does not wait for it reads stale data."""
    if group.device.type == "cuda":
        torch.cuda._sleep(5_000_000)


def made_late(group, *arrays):
    """Copies of the arrays, which hold zeros until the current stream has done some work."""
    copies = [torch.zeros_like(array) for array in arrays]
    busy(group)
    copy_all(copies, arrays)
    return copies


def check_micro_batches(batches, results):
    for rank, mine_ in enumerate(results):
        for case, (rows, ids, y) in zip(batches, mine_, strict=True):
            case.check_rows(rank, rows)
            assert_same_bits(ids, local_topk(case, rank)[0])
            as_map(case).check_sums(rank, y)


def test_sglang_prefills_two_micro_batches(few):
    """Dispatch a, dispatch b, combine a, combine b, each awaited after the next is queued."""
    batches = two_batches()
    flags = {"async_finish": True, "allocate_on_comm_stream": True}

    def body(group):
        buffer, dispatched, combined = Buffer(group), [], []
        for case in batches:
            x, ids, weights = made_late(group, *mine(group, case.x, case.routings, case.numbers))
            *layout, event = buffer.get_dispatch_layout(ids, 6, Buffer.capture(), **flags)
            config = Buffer.get_dispatch_config(2)
            dispatched.append(
                routed(
                    buffer, x, layout, ids, weights, config=config, previous_event=event, **flags
                )
            )
        for case, (rows, ids, _, _, handle, event) in zip(batches, dispatched, strict=True):
            event.current_stream_wait()
            (out,) = made_late(group, case.expert_output(group.rank).to(group.device))
            y, _, event = buffer.combine(out, handle, previous_event=Buffer.capture(), **flags)
            combined.append((rows.clone(), ids.clone(), y, event))
        for *_, event in combined:
            event.current_stream_wait()
        return [(rows, ids, y.clone()) for rows, ids, y, _ in combined]

    check_micro_batches(batches, few.run(2, body))


def test_vllm_prefills_two_micro_batches_from_two_threads_and_a_side_stream(processes):
    batches = two_batches()

    def body(group):
        buffer, on_gpu = Buffer(group), group.device.type == "cuda"
        compute, side = (torch.cuda.Stream() if on_gpu else None for _ in range(2))
        turns, results = [threading.Semaphore(1), threading.Semaphore(0)], [None] * 2

        def micro_batch(index):
            def yield_to_the_other():
                turns[1 - index].release()
                turns[index].acquire()

            def communicate(call):
                """Only the event orders the call after the compute stream."""
                previous = Buffer.capture()
                yield_to_the_other()
                with torch.cuda.stream(side):
                    outputs = call(previous)
                    done = deep_ep.EventHandle()
                done.current_stream_wait()
                return outputs

            def dispatch(previous):
                *layout, _ = buffer.get_dispatch_layout(ids, 6, previous)
                return routed(buffer, x, layout, ids, weights, previous_event=previous)

            case = batches[index]
            turns[index].acquire()
            with torch.cuda.stream(compute):
                x, ids, weights = made_late(
                    group, *mine(group, case.x, case.routings, case.numbers)
                )
                rows, row_ids, _, _, handle, event = communicate(dispatch)
                assert event.event is None
                (out,) = made_late(group, case.expert_output(group.rank).to(group.device))
                y = communicate(
                    lambda previous: buffer.combine(out, handle, previous_event=previous)
                )
                results[index] = to_host((rows, row_ids, y[0]))
            turns[1 - index].release()

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(micro_batch, range(2)))
        return results

    check_micro_batches(batches, processes.run(2, body))
