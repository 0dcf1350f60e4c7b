"""The commands, as a user runs them."""

import argparse
import json

import numpy as np
import pytest

import fanfold
from fanfold.cli import main, routing
from worlds import torchrun, torchrun_on_nodes

SMALL = ["--tokens", "40", "--hidden", "136", "--experts", "8", "--topk", "3"]


def test_info_names_the_versions_and_the_devices(device, capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"fanfold {fanfold.__version__}, PyTorch" in output
    assert ("CPU back end" if device == "cpu" else "GPU 0: NVIDIA") in output


def test_demo_matches_the_reference(device, capsys):
    assert main(["demo", "--device", device, "--ranks", "3"]) == 0
    assert "matches the reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ranks", "name"),
    [(8, "olmoe-layer0.npz"), (4, "qwen1.5-moe-layer12.npz"), (2, "deepseek-v3-prefill-loads.npz")],
)
def test_demo_with_recorded_routing(device, recording, ranks, name):
    arguments = ["--device", device, "--ranks", str(ranks), "--routing", str(recording(name))]
    assert main(["demo", *arguments]) == 0


def test_demo_under_torchrun(device):
    output = torchrun(2, "-m", "fanfold", "demo", "--device", device)
    assert output.count("matches the reference") == 1


@pytest.mark.parametrize("flags", [[], ["--dtype", "fp8", "--registered", "--eager"]], ids=str)
def test_bench_reports_every_call(device, capsys, tmp_path, flags):
    calls = ["plan", "dispatch", "combine", "weighted", "backward", "round-trip"]
    arguments = ["--device", device, "--ranks", "2", *SMALL, "--calls", *calls, *flags]
    assert main(["bench", *arguments, "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    figures = json.loads(capsys.readouterr().out)["figures"]
    assert [figure["call"] for figure in figures] == calls
    assert [bool(f["pytorch_microseconds"]) for f in figures] == [False, True, True] + [False] * 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_under_torchrun(device):
    output = torchrun(2, "-m", "fanfold", "bench", "--device", device, *SMALL, "--json")
    assert [figure["ranks"] for figure in json.loads(output)["figures"]] == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        (["demo"], "matches the reference"),
        (["bench", *SMALL], "custom    combine"),
        (["selftest", "--round-trips", "20"], "selftest passed"),
    ],
    ids=["demo", "bench", "selftest"],
)
def test_commands_on_two_nodes(device, arguments, verdict):
    options = "--device", device, "--domain-size", "2"
    first, second = torchrun_on_nodes(2, 2, "-m", "fanfold", *arguments, *options)
    assert verdict in first
    assert verdict not in second


@pytest.mark.gpu
def test_one_hardware_queue_is_enough():
    """Megatron-Core asks for that setting for sequence parallelism."""
    arguments = "-m", "fanfold", "selftest", "--round-trips", "100", "--domain-size", "2"
    first, _ = torchrun_on_nodes(2, 2, *arguments, CUDA_DEVICE_MAX_CONNECTIONS="1")
    assert "selftest passed" in first


IDS = np.array([[0, 1], [2, -1], [3, 3]])


def test_a_routing_file_of_any_integer_type_and_byte_order(tmp_path):
    path = tmp_path / "routing.npz"
    np.savez_compressed(path, topk_ids=np.asfortranarray(IDS.astype(">i2")), num_experts=[4])
    assert main(["demo", "--device", "cpu", "--routing", str(path)]) == 0


def read_routing(path, experts=None, layer=None):
    options = argparse.Namespace(routing=path, experts=experts, topk=None, layer=layer)
    return routing.choose(options, 64, 2)


@pytest.mark.parametrize("dense", [0, -1])
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_ids_of_every_layer_with_dense_ones_among_them(tmp_path, suffix, dense):
    path, ids = tmp_path / f"routing{suffix}", np.stack([0 * IDS + dense] * 3 + [IDS], 1)
    np.save(path, ids) if suffix == ".npy" else np.savez(path, topk_ids=ids)
    assert (
        read_routing(path, 4).ids.tolist() == read_routing(path, 4, 3).ids.tolist() == IDS.tolist()
    )
    with pytest.raises(ValueError, match="layer 1 is dense; the first with experts is 3"):
        read_routing(path, 4, 1)
    with pytest.raises(ValueError, match="--experts"):
        read_routing(path)


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_loads_with_dense_layers(tmp_path, suffix):
    path, loads = tmp_path / f"loads{suffix}", np.array([[0, 0, 0, 0]] * 3 + [[1, 2, 3, 4]])
    np.save(path, loads) if suffix == ".npy" else np.savez(path, tokens_per_expert=loads)
    assert read_routing(path, 4).loads.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": IDS}, "neither topk_ids nor tokens_per_expert"),
        ({"topk_ids": IDS}, "num_experts"),
        ({"topk_ids": IDS[0], "num_experts": 4}, "shape [2]"),
        ({"topk_ids": IDS[:0], "num_experts": 4}, "shape [0, 2]"),
        ({"topk_ids": IDS / 2, "num_experts": 4}, "integers"),
        ({"topk_ids": IDS + 1, "num_experts": 4}, "token 2 has id 4"),
        ({"topk_ids": IDS.astype(object), "num_experts": 4}, "allow_pickle=False"),
        ({"topk_ids": IDS, "num_experts": 4, "topk_weights": IDS.T}, "topk_weights has shape"),
        ({"topk_ids": IDS, "num_experts": 6}, "6 experts"),
        ({"tokens_per_expert": -np.ones(8)}, "negative"),
        ({"tokens_per_expert": np.ones((2, 2, 2))}, "shape [2, 2, 2]"),
        (b"PK\x03\x04 and no more", "truncated"),
        (b"token,expert\n0,1\n", "not an .npz"),
        (None, "No such file"),
    ],
)
@pytest.mark.parametrize("command", ["demo", "bench"])
def test_a_bad_routing_file_gets_one_line(tmp_path, capsys, command, arrays, cause):
    path = tmp_path / "routing.npz"
    if isinstance(arrays, dict):
        np.savez(path, **arrays)
    elif arrays is not None:
        path.write_bytes(arrays)
    assert main([command, "--device", "cpu", "--ranks", "4", "--routing", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_selftest_passes(device, capsys):
    assert main(["selftest", "--device", device, "--ranks", "3", "--round-trips", "620"]) == 0
    assert "soak: 620 round trips" in capsys.readouterr().out


def test_selftest_under_torchrun(device):
    output = torchrun(2, "-m", "fanfold", "selftest", "--device", device, "--round-trips", "50")
    assert output.count("selftest passed") == 1


def test_selftest_reports_a_wrong_element(capsys, monkeypatch):
    combine = fanfold.Group.combine

    def spoiling(group, *arguments, **options):
        y = combine(group, *arguments, **options)
        y[:1, :1] += len(arguments) > 2
        return y

    monkeypatch.setattr(fanfold.Group, "combine", spoiling)
    assert main(["selftest", "--device", "cpu"]) == 1
    assert "wrong elements on each rank" in capsys.readouterr().out
