"""Fine-tunes a transformers MoE with sharded experts, FSDP2, clipping and accumulation.

torchrun --nproc-per-node 4 examples/finetune.py --steps 3 --checkpoint /tmp/run
torchrun --nproc-per-node 2 examples/finetune.py --steps 6 --checkpoint /tmp/run    # resumes
python examples/finetune.py --steps 6    # one process without fanfold, for comparison
"""

import argparse
import contextlib
import os
import pathlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fanfold
from fanfold.transformers import shard_experts

SEQUENCES, LENGTH, MICRO_BATCHES = 8, 32, 2
TEXT = (pathlib.Path(__file__).parents[1] / "LICENSE").read_text()


def load(name: str | None) -> tuple[transformers.PreTrainedModel, torch.Tensor]:
    """The model and the text's tokens. Without a name it is a tiny model that reads bytes."""
    text = " ".join(TEXT.split())
    if name is not None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text))
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config), torch.tensor(list(text.encode()))


def distribute(model: transformers.PreTrainedModel, group: fanfold.Group) -> None:
    shard_experts(model, group)
    # The experts are DTensors already. FSDP shards the rest over the same ranks.
    experts = {weight for weight in model.parameters() if hasattr(weight, "device_mesh")}
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=group.mesh, ignored_params=experts)


def train(options: argparse.Namespace, group: fanfold.Group | None) -> None:
    rank, ranks = (group.rank, group.num_ranks) if group else (0, 1)
    model, tokens = load(options.model)
    if group:
        distribute(model, group)
    else:
        model.to(options.device)
    optimizer = getattr(torch.optim, options.optimizer)(model.parameters(), lr=options.rate)

    def state(step: int) -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if options.checkpoint and options.checkpoint.exists():
        dcp.load(saved := state(0), checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    batches = tokens.unfold(0, SEQUENCES * LENGTH, SEQUENCES * LENGTH).to(options.device)
    for step in range(first, options.steps):
        mine = batches[step % len(batches)].view(ranks, MICRO_BATCHES, -1, LENGTH)[rank]
        total = torch.zeros((), device=options.device)
        for ids in mine:
            loss = model(ids, labels=ids).loss / MICRO_BATCHES
            loss.backward()
            total += loss.detach() / ranks
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if group:
            dist.all_reduce(total)
            norm = norm.full_tensor()
        if rank == 0:
            print(f"step {step + 1}: loss {total:.5f}, gradient norm {norm:.5f}", flush=True)
    if options.checkpoint:
        dcp.save(state(options.steps), checkpoint_id=options.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="such as ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--checkpoint", type=pathlib.Path)
    parser.add_argument("--optimizer", choices=["AdamW", "SGD"], default="AdamW")
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--device", default=fanfold.default_device().type)
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        return train(options, None)
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if options.device == "cpu" else "cpu:gloo,cuda:nccl")
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        mesh = init_device_mesh(options.device, (dist.get_world_size(),))
        return train(options, stack.enter_context(fanfold.Group(mesh)))


if __name__ == "__main__":
    main()
