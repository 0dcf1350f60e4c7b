"""Trains a small Megatron GPT with experts, on fanfold and on Megatron's own all-to-all.

    torchrun --nproc-per-node 2 examples/megatron_gpt.py

It needs a GPU, megatron-core and fanfold-deep-ep. The processes may share one GPU.
"""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

STEPS, EXPERTS, VOCABULARY, BATCH, LENGTH = 50, 8, 128, 8, 32

# All that it takes to use fanfold, once fanfold-deep-ep is installed.
FANFOLD = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "hybridep"}
ALL_TO_ALL = {"moe_token_dispatcher_type": "alltoall"}


def build_model(dispatcher: dict[str, str]) -> GPTModel:
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=128,
        moe_router_topk=2,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        expert_model_parallel_size=dist.get_world_size(),
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        **dispatcher,
    )
    layers = get_gpt_layer_local_spec(num_experts=EXPERTS)
    return GPTModel(config, layers, VOCABULARY, LENGTH).to("cuda", torch.bfloat16)


def train(dispatcher: dict[str, str]) -> list[float]:
    model = build_model(dispatcher)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    # Experts belong to one rank each. All else is replicated.
    replicated = [p for name, p in model.named_parameters() if ".experts." not in name]
    generator = torch.Generator().manual_seed(dist.get_rank())
    positions = torch.arange(LENGTH).expand(BATCH, -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    losses = []
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator).cuda()
        loss = model(tokens, positions, future, labels=(5 * tokens + 3) % VOCABULARY).mean()
        optimizer.zero_grad()
        loss.backward()
        sums = torch.cat([parameter.grad.flatten() for parameter in replicated]).float()
        dist.all_reduce(sums)
        for parameter, part in zip(
            replicated, sums.split([p.numel() for p in replicated]), strict=True
        ):
            parameter.grad.copy_(part.view_as(parameter))
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    shares_gpus = int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo" if shares_gpus else "nccl")
    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())

    ours, theirs = train(FANFOLD), train(ALL_TO_ALL)
    gap = max(abs(a - b) / b for a, b in zip(ours, theirs, strict=True))
    if dist.get_rank() == 0:
        print("step  fanfold  alltoall")
        for step in [*range(0, STEPS, 10), STEPS - 1]:
            print(f"{step + 1:4}  {ours[step]:7.4f}  {theirs[step]:8.4f}")
        print(f"The losses differ by at most {gap:.2%}.")
    assert gap < 0.02, "the runs drifted apart"
    assert ours[-1] < ours[0] / 2, "the model did not learn"
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
