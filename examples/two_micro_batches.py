"""Hides each micro-batch's transfers behind the other's GEMMs, with a side stream.

    python examples/two_micro_batches.py

It needs a GPU, on which it runs four ranks.
"""

import torch
import torch.nn.functional as F

import fanfold

RANKS, EXPERTS, TOP_K, TOKENS, HIDDEN = 4, 16, 2, 1024, 1024
CAPACITY = 2 * TOKENS * TOP_K

Batch = tuple[torch.Tensor, torch.Tensor]


def one_after_another(
    group: fanfold.Group, batches: list[Batch], w: torch.Tensor
) -> list[torch.Tensor]:
    results = []
    for x, ids in batches:
        rows, plan = group.dispatch(x, ids, EXPERTS, pad_multiple=8, capacity=CAPACITY)
        results.append(group.combine(F.grouped_mm(rows, w, offs=plan.offsets), plan))
    return results


def overlapped(group: fanfold.Group, batches: list[Batch], w: torch.Tensor) -> list[torch.Tensor]:
    """Inputs may be dropped right after a call: fanfold holds their memory for the side stream."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    arrivals, results = [], []
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for x, ids in batches:
            rows, plan = group.dispatch(x, ids, EXPERTS, pad_multiple=8, capacity=CAPACITY)
            arrivals.append((rows, plan, side.record_event()))

    for rows, plan, arrived in arrivals:
        # The first GEMM runs beside the second dispatch, and the second beside the first combine.
        main.wait_event(arrived)
        out = F.grouped_mm(rows, w, offs=plan.offsets)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            results.append(group.combine(out, plan))
    main.wait_stream(side)
    return results


def run_rank(group: fanfold.Group) -> bool:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    batches = [
        (normal(TOKENS, HIDDEN), normal(TOKENS, EXPERTS).topk(TOP_K).indices) for _ in range(2)
    ]
    w = normal(EXPERTS // RANKS, HIDDEN, HIDDEN).transpose(1, 2)
    results = overlapped(group, batches, w), one_after_another(group, batches, w)
    group.check()
    return all(map(torch.equal, *results))


if __name__ == "__main__":
    assert all(fanfold.run(fanfold.Group.local(RANKS, "cuda", sms=4), run_rank))
    print("The overlapped results equal the plain ones, bit for bit.")
