"""Megatron-Core, unmodified, gives the same layer on the drop-in as on its own all-to-all."""

import importlib.util

import pytest

from compat import megatron_layers
from worlds import close_pools, in_processes

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("megatron") is None, reason="needs megatron-core, and so Python 3.12"
)

BF16_ROUNDING = 1e-2
TO_CAPACITY = {"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": 1.0}


@pytest.fixture(scope="module", autouse=True)
def _leave_no_patched_process():
    """Importing Megatron-Core changes how PyTorch unpickles tensors."""
    yield
    close_pools()


def check(device, tokens, expert_tensor_parallel=1, shared=None, backend="hybridep", **flex):
    flex["moe_flex_dispatcher_backend"] = backend

    def task(rank):
        return megatron_layers.compare(
            device, tokens[rank], expert_tensor_parallel, shared or {}, flex
        )

    for differences in in_processes(len(tokens), task):
        assert len(differences) > 8
        assert all(value <= BF16_ROUNDING for value in differences.values()), differences


@pytest.mark.parametrize("fusion", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_matches_alltoall(device, ranks, fusion):
    check(device, [48] * ranks, moe_permute_fusion_into_hybridep=fusion)


def test_expert_tensor_parallelism(device):
    check(device, [48] * 4, expert_tensor_parallel=2)


def test_padding_to_capacity(device):
    check(device, [48] * 2, shared=TO_CAPACITY)


@pytest.mark.parametrize("padded", [False, True])
def test_uneven_tokens(device, padded):
    check(device, [48, 21, 130, 7], moe_hybridep_pad_uneven_dispatch_inputs=padded)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_deepep_back_end(device, ranks):
    check(device, [48, 21, 130, 7][:ranks], backend="deepep")
