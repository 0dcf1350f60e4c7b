"""The examples run. Each checks its own result."""

import importlib.util
import pathlib
import re

import pytest

from worlds import python, torchrun, torchrun_on_nodes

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


def test_finetuning_resumes_on_other_ranks_and_follows_one_process(device, tmp_path):
    def figures(output):
        print(output)
        return [float(number) for number in re.findall(r"\d+\.\d{5}", output)]

    script = ROOT / "examples/finetune.py", "--device", device
    saving = *script, "--checkpoint", tmp_path / "run"
    sharded = [
        torchrun_on_nodes(n, 1, *saving, "--steps", steps)[0] for n, steps in ((2, 3), (4, 6))
    ]
    expected = figures(python(*script, "--steps", 6))
    assert len(expected) == 12
    assert figures("".join(sharded)) == pytest.approx(expected, rel=1e-3)


def blocks_of(page, language):
    text = (ROOT / page).read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", text, re.M | re.S)
    assert blocks
    return "\n".join([*blocks, "print('done')"])


@pytest.fixture
def on_device(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("page", ["README.md", "docs/interface.md", "docs/training.md"])
def test_the_manual(page):
    """Blocks marked `python` run in order, in one process."""
    assert python("-c", blocks_of(page, "python")) == "done\n"


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(
    "page", ["docs/interface.md", "docs/multi-node.md", "docs/migrating.md", "docs/training.md"]
)
def test_the_manual_under_torchrun(page, tmp_path):
    """Those marked `py` run in a process for each rank."""
    script = tmp_path / "example.py"
    script.write_text(blocks_of(page, "py"))
    assert all("done" in output for output in torchrun_on_nodes(2, 1, script))


@pytest.mark.parametrize(
    "page", sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_the_manual_chooses_a_gpu_for_each_process(page):
    text = page.read_text()
    if "init_process_group()" in text or "fanfold.Group()" in text:
        assert "torch.cuda.set_device(" in text


def test_the_manual_has_the_network_models_table():
    assert python(ROOT / "benchmarks/network_model.py") in (ROOT / "docs/multi-node.md").read_text()
