"""Between processes, PyTorch's tools train and store sharded experts as one process would."""

import contextlib
import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fanfold
from worlds import TIMEOUT, in_processes

transformers = pytest.importorskip("transformers")

from fanfold.transformers import shard_experts  # noqa: E402
from models import small_model  # noqa: E402

BATCH = torch.randint(1, 64, (12, 6), generator=torch.Generator().manual_seed(0))


def whole(tensor):
    if not tensor.is_cuda:
        return tensor.full_tensor()
    # These processes share a GPU over gloo, which lacks the collective that full_tensor uses.
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.to_local().cpu())
    return torch.cat(parts)


def whole_state(model):
    return {k: whole(v) if isinstance(v, DTensor) else v for k, v in model.state_dict().items()}


def step(model, ids, optimizer=None, clips=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    model(ids, labels=ids).loss.backward()
    if clips:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def my_batch():
    return BATCH.chunk(dist.get_world_size())[dist.get_rank()]


def sharded_model(ranks=None, family="Mixtral", **options):
    model = small_model(family, "cpu", **options)
    group = fanfold.Group(ranks, "cpu", timeout=TIMEOUT)
    shard_experts(model, group)
    return model, group


def experts_of(model):
    return {weight for weight in model.parameters() if isinstance(weight, DTensor)}


def assert_as_one_process(states, family="Mixtral", steps=1, clips=False, **options):
    model = small_model(family, "cpu", **options)
    for _ in range(steps):
        step(model, BATCH, clips=clips)
    for state in states:
        torch.testing.assert_close(state, dict(model.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("experts", [6, 4, 2], ids=["even", "uneven", "a rank with none"])
def test_under_ddp(experts):
    def task(_rank):
        model, _ = sharded_model(num_local_experts=experts)
        wrapped = DistributedDataParallel(model)
        for _ in range(2):
            step(wrapped, my_batch())
        return whole_state(model)

    assert_as_one_process(in_processes(3, task), steps=2, num_local_experts=experts)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_under_fsdp_with_clipping(family):
    def task(rank):
        model, group = sharded_model(family=family)
        fully_shard(model, mesh=group.mesh, ignored_params=experts_of(model))
        step(model, my_batch(), clips=True)
        state = whole_state(model)
        assert model.generate(BATCH[:1], max_new_tokens=1 + rank).shape[1] >= 7 + rank
        return state

    assert_as_one_process(in_processes(2, task), family, clips=True)


def test_under_fsdp_with_copies_of_each_expert():
    def task(_rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "experts"))
        model, _ = sharded_model(mesh["experts"], num_local_experts=8)
        for layer in model.model.layers:
            fully_shard(layer.mlp.experts, mesh=mesh["copies"])
        fully_shard(model, mesh=mesh._flatten())
        step(model, my_batch())
        return whole_state(model)

    assert_as_one_process(in_processes(4, task), num_local_experts=8)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **options))


def clip_beside_plain_weights(model, _):
    step(DistributedDataParallel(model), my_batch(), clips=True)


UNSUITED = {
    "DDP around a wrapper": lambda model, _: DistributedDataParallel(torch.nn.Sequential(model)),
    "FSDP on the experts' own ranks": lambda model, _: fully_shard(model),
    "clipping beside plain weights": clip_beside_plain_weights,
}


@pytest.mark.parametrize("name", UNSUITED)
def test_what_cannot_be_right_fails_before_an_expert_changes(name, tmp_path):
    def task(_rank):
        model, _ = sharded_model()
        before = {weight: weight.to_local().clone() for weight in experts_of(model)}
        with pytest.raises((RuntimeError, TypeError, ValueError, AssertionError)):
            UNSUITED[name](model, tmp_path)
        return all(torch.equal(weight.to_local(), old) for weight, old in before.items())

    assert in_processes(2, task) == [True, True]


@pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")
def test_lora_on_the_attention():
    def task(_rank):
        model, group = sharded_model()
        model = with_lora(model, target_modules=["q_proj"])
        fully_shard(model, mesh=group.mesh, ignored_params=experts_of(model))
        step(model, my_batch(), clips=True)
        return whole_state(model)

    expected = with_lora(small_model("Mixtral", "cpu"), target_modules=["q_proj"])
    step(expected, BATCH, clips=True)
    for state in in_processes(2, task):
        torch.testing.assert_close(state, dict(expected.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(importlib.util.find_spec("peft") is None, reason="needs peft")
@pytest.mark.parametrize("first", ["sharding", "peft"])
def test_lora_on_the_experts_is_refused(first):
    def task(_rank):
        model, group = small_model("Mixtral", "cpu"), fanfold.Group(None, "cpu", timeout=TIMEOUT)
        stages = [
            lambda: shard_experts(model, group),
            lambda: with_lora(model, target_modules=[], target_parameters=["experts.down_proj"]),
        ]
        with pytest.raises(
            (ValueError, RuntimeError), match=r"adapter|mixed torch.Tensor and DTensor"
        ):
            [
                stage()
                for stage in (
                    *(stages if first == "sharding" else stages[::-1]),
                    lambda: step(model, BATCH),
                )
            ]
        return True

    assert in_processes(2, task) == [True, True]


def test_an_optimiser_from_before_sharding_goes_on():
    def run(model, shards):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, foreach=True)
        step(model, BATCH, optimizer)
        if shards:
            shard_experts(model, fanfold.Group(None, "cpu", timeout=TIMEOUT))
        step(model, BATCH, optimizer)
        return whole_state(model)

    expected = run(small_model("Mixtral", "cpu"), False)
    for state in in_processes(2, lambda _: run(small_model("Mixtral", "cpu"), True)):
        torch.testing.assert_close(state, expected, rtol=1e-4, atol=1e-5)


def layer_on(group, seed=0, **options):
    torch.manual_seed(seed)
    return fanfold.nn.Experts(group, 5, 8, 8, **options)


def test_one_seed_gives_the_same_experts_on_any_ranks_and_from_the_meta_device():
    def task(_rank):
        group = fanfold.Group(None, "cpu")
        with torch.device("meta"):
            later = layer_on(group)
        assert all(weight.is_meta for weight in later.parameters())
        later.to_empty(device="cpu").reset_parameters()
        return whole_state(layer_on(group)), whole_state(later)

    expected = dict(layer_on(fanfold.Group.local(1, "cpu")[0]).state_dict())
    assert len(expected["down_proj"][:, 0, 0].unique()) == 5
    for ranks in (2, 4):
        torch.testing.assert_close(
            in_processes(ranks, task), [(expected,) * 2] * ranks, rtol=0, atol=0
        )


@pytest.mark.parametrize("averages", [None, False])
def test_a_layer_s_gradient_is_the_mean_over_the_ranks_unless_it_is_told_to_sum(averages):
    x, ids = torch.arange(64.0).view(8, 8) / 64, torch.arange(16).view(8, 2) % 5

    def gradient(layer, tokens):
        layer(x[tokens], ids[tokens], torch.ones(8, 2)[tokens]).sum().backward()
        return layer.down_proj.grad

    def task(rank):
        layer = layer_on(fanfold.Group(None, "cpu"), average_gradients=averages)
        return gradient(layer, slice(rank, None, 4)).full_tensor()

    total = gradient(layer_on(fanfold.Group.local(1, "cpu")[0]), slice(None))
    torch.testing.assert_close(in_processes(4, task), [total / (4 if averages is None else 1)] * 4)


def test_a_checkpoint_loads_on_other_ranks_into_a_model_from_the_meta_device(tmp_path):
    def save(_rank):
        dcp.save(sharded_model()[0].state_dict(), checkpoint_id=tmp_path)

    def load(_rank):
        with torch.device("meta"):
            model = small_model("Mixtral", "meta")
        shard_experts(model, fanfold.Group(None, "cpu", timeout=TIMEOUT))
        dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id=tmp_path)
        return whole_state(model)

    in_processes(2, save)
    assert_as_one_process(in_processes(4, load), steps=0)


def format_1(state, rank, ranks, is_expert):
    """What 0.1.0 saved: a rank's experts as plain tensors, with zeros up to an equal share."""

    def share(weight):
        each = -(-len(weight) // ranks)
        return torch.cat([weight, torch.zeros_like(weight)])[rank * each :][:each]

    return {key: share(value) if is_expert(key) else value for key, value in state.items()}


@pytest.mark.parametrize("assigns", [False, True])
@pytest.mark.parametrize("form", ["whole", "format 1", "per rank"])
def test_state_dicts_load(form, assigns, tmp_path):
    states = (
        dict(small_model("Mixtral", "cpu").state_dict()),
        dict(layer_on(fanfold.Group.local(1, "cpu")[0]).state_dict()),
    )

    def task(rank):
        model, group = sharded_model()
        results = []
        for module, state in zip((model, layer_on(group)), states, strict=True):
            if form == "format 1":
                state = format_1(state, rank, 4, lambda key: key.endswith("_proj"))
            torch.save(
                module.state_dict() if form == "per rank" else state, path := tmp_path / str(rank)
            )
            for weight in module.parameters():
                weight.detach().zero_()
            module.load_state_dict(torch.load(path), assign=assigns)
            results.append(whole_state(module))
        return tuple(results)

    torch.testing.assert_close(in_processes(4, task), [states] * 4, rtol=0, atol=0)


def test_a_model_goes_on_with_a_new_group_and_exports(tmp_path):
    def task(rank):
        model, group = sharded_model()
        layer, other = layer_on(group), copy.deepcopy(model)
        if rank == 0:
            group.reject()
        with pytest.raises(fanfold.MismatchError):
            model(BATCH)
        group.close()
        shard_experts(model, group := fanfold.Group(None, "cpu"))
        layer.set_group(group)
        assert layer(torch.ones(8), torch.tensor([4]), torch.ones(1)).isfinite().all()
        with pytest.raises(ValueError, match="same kind, size"):
            shard_experts(other, fanfold.Group.local(2, "cpu")[rank])
        model.save_pretrained(tmp_path, state_dict=whole_state(model))
        return model(BATCH).logits

    expected = small_model("Mixtral", "cpu")(BATCH).logits
    torch.testing.assert_close(in_processes(2, task), [expected] * 2)
    torch.testing.assert_close(
        transformers.MixtralForCausalLM.from_pretrained(tmp_path)(BATCH).logits, expected
    )


needs_expert_parallelism = pytest.mark.skipif(
    not importlib.util.find_spec("transformers.distributed.expert_parallel"),
    reason="needs a transformers with ep_implementation",
)


@contextlib.contextmanager
def as_under_torchrun(device="cpu"):
    """With each process on a node of its own."""
    place = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size(), "LOCAL_RANK": 0}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}).items():
            patch.setenv(name, str(value))
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device(device))
        yield


def load_in_parallel(folder, **sizes):
    config = transformers.distributed.DistributedConfig(**sizes, ep_implementation="fanfold")
    return transformers.Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=config)


def train_with_trainer(model, folder):
    pytest.importorskip("accelerate").state.AcceleratorState._reset_state(True)
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5}
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=len(BATCH) // dist.get_world_size(),
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        **options,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in BATCH]
    transformers.Trainer(model, arguments, train_dataset=data).train()


@needs_expert_parallelism
def test_the_trainer_with_transformers_own_expert_parallelism(tmp_path):
    small_model("Qwen3Moe", "cpu").save_pretrained(tmp_path / "before")

    def task(_rank):
        with as_under_torchrun():
            model = load_in_parallel(tmp_path / "before", fsdp_size=2, ep_size=2)
            train_with_trainer(model, tmp_path)
        return whole_state(model)

    assert_as_one_process(in_processes(2, task), "Qwen3Moe", clips=True)


def test_the_trainer_after_shard_experts_is_exact_or_fails_before_a_weight_changes(
    device, tmp_path
):
    """Which of the two depends on the device, and on the versions of its libraries."""

    def task(_rank):
        model = small_model("Mixtral", device)
        shard_experts(model, fanfold.Group(None, device, timeout=TIMEOUT))
        try:
            with as_under_torchrun(device):
                train_with_trainer(model, tmp_path)
        except (ValueError, RuntimeError) as error:
            return str(error), whole_state(model)
        return None, whole_state(model)

    for error, state in in_processes(2, task):
        print(error)
        assert error is None or "DTensor" in error
        assert_as_one_process([state], steps=int(error is None), clips=True)


@needs_expert_parallelism
@pytest.mark.parametrize(("fsdp", "tp", "ep"), [(4, 1, 4), (4, 1, 2), (2, 2, 4)])
def test_transformers_own_expert_parallelism(tmp_path, fsdp, tp, ep):
    small_model("Qwen3Moe", "cpu", num_experts=8).save_pretrained(tmp_path / "before")

    def task(rank):
        with as_under_torchrun():
            model = load_in_parallel(tmp_path / "before", fsdp_size=fsdp, tp_size=tp, ep_size=ep)
        step(model, BATCH.chunk(fsdp)[rank // tp])
        model.save_pretrained(tmp_path / "after")
        return sum(model.model.layers[0].mlp.experts.fanfold_shard.group.report().rows_per_expert)

    assert sum(in_processes(4, task)) == 2 * 2 * BATCH.numel()
    trained = transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path / "after")
    assert_as_one_process([dict(trained.state_dict())], "Qwen3Moe", num_experts=8)
