"""Tiny transformers models, and comparing them with their sharded forms."""

import torch
import transformers

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": None,
}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 16, "head_dim": 8},
    "Olmoe": {"num_experts": 8},
    "Mixtral": {"num_local_experts": 6},
    "GptOss": {"num_local_experts": 4, "head_dim": 8},
    "Llama4Text": {"num_local_experts": 4, "intermediate_size_mlp": 16, "head_dim": 8},
    "NemotronH": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "head_dim": 8,
    },
}


def small_model(family, device, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**_SIZES | FAMILIES[family] | options)
    model = getattr(transformers, f"{family.removesuffix('Text')}ForCausalLM")(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "experts" in name and name.endswith("bias"):
                weight.normal_(std=0.3)
    return model.to(device).eval()


def prompts(rank, device):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 64, (rank + 1, 7 - 2 * rank), generator=generator).to(device)


def assert_near(actual, expected, tolerance):
    actual, expected = actual.cpu().float(), expected.cpu().float()
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm()
