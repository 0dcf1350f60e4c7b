"""The examples run. Each checks its own result."""

import importlib.util
import os
import pathlib
import re

import pytest

from worlds import python, torchrun

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.gpu
def test_two_micro_batches():
    assert "bit for bit" in python(ROOT / "examples/two_micro_batches.py")


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("megatron") is None, reason="needs megatron-core")
def test_megatron_gpt():
    output = torchrun(2, ROOT / "examples/megatron_gpt.py")
    print(output)
    assert "The losses differ by at most" in output


def test_train_moe(device):
    output = python(ROOT / "examples/train_moe.py", device)
    print(output)
    assert "The losses differ by at most" in output


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md"])
def test_the_manual(page, device):
    """Blocks marked `python` run in order. Those marked `py` are fragments."""
    blocks = re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    assert python("-c", "\n".join([*blocks, "print('done')"]), env=os.environ | hidden) == "done\n"
