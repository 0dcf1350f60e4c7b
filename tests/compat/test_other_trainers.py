"""torchtitan's and NeMo Automodel's own Hybrid-EP modules, forward and backward.

Only those modules are needed: `pip install --no-deps torchtitan torch_remat nemo-automodel`.
"""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from cases import Case
from deep_ep.hybrid_ep_buffer import indices_to_map
from test_autograd import expected_gradients, expert, loss_of
from worlds import in_processes

pytestmark = pytest.mark.gpu


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def check(layer):
    case = Case((24, 9), 64, 4, 3, routing_kind="distinct", with_values=True)

    def task(rank):
        x, weights = (array[rank].cuda().requires_grad_() for array in (case.x, case.numbers))
        y = layer(x, case.routings[rank].cuda(), weights, lambda rows: expert(rows, rank))
        return torch.autograd.grad(loss_of(y, rank), [x, weights])

    for actual, expected in zip(in_processes(2, task), expected_gradients(case), strict=True):
        for got, wanted in zip(actual, expected, strict=True):
            assert (got - wanted).norm() <= 2e-2 * wanted.norm()


@needs("torchtitan")
@pytest.mark.parametrize("capacity_factor", [None, 4.0], ids=["blocking", "non-blocking"])
def test_torchtitan(capacity_factor):
    def layer(x, ids, weights, experts):
        from torchtitan.distributed.deepep import hybridep

        hybridep.get_buffer(dist.group.WORLD, x.shape[1], len(x), 4)
        rows, _, scores, state = hybridep.dispatch_tokens(
            x,
            ids,
            weights,
            4,
            8,
            dist.group.WORLD,
            remat_region_name="dispatch",
            recompute=False,
            non_blocking_expert_capacity_factor=capacity_factor,
            pad_multiple=8,
        )
        out = experts(rows) * scores[:, None].bfloat16()
        return hybridep.combine_tokens(out, state, remat_region_name="combine", pad_multiple=8)

    check(layer)


@needs("nemo_automodel")
@pytest.mark.parametrize("by_index", [False, True], ids=["map", "indices"])
def test_automodel(by_index):
    def layer(x, ids, weights, experts):
        from nemo_automodel.components.moe.megatron import fused_a2a

        fused_a2a.reset_hybrid_ep_buffer()
        routing, probs = indices_to_map(ids, weights, len(x), 8)
        options = {"topk_idx": ids, "num_experts": 8} if by_index else {}
        rows, scores, _, counts, handle = fused_a2a.hybrid_ep_dispatch(
            x, None if by_index else routing, probs, dist.group.WORLD, 4, **options
        )
        out = (experts(rows) * scores[:, None]).bfloat16()
        return fused_a2a.hybrid_ep_combine(out, handle, counts.sum())

    check(layer)
