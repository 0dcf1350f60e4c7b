"""Every MoE architecture of the installed transformers is sharded exactly, or refused whole."""

import contextlib
import copy
import pathlib
import re

import pytest
import torch

import fanfold

transformers = pytest.importorskip("transformers")

from transformers.models.auto import configuration_auto  # noqa: E402

from fanfold.transformers import _experts, shard_experts  # noqa: E402
from models import assert_near  # noqa: E402

pytestmark = pytest.mark.slow

#: A pattern for the name of a size, and its tiny value. The first that fits holds.
TINY = {
    r"(n|num)_(\w+_)?shared_experts?|n_group|topk_group|num_expert_groups": 1,
    r"(\w*_)?(per_tok(en)?|top_?k|selected_experts)|moe_k": 2,
    r"(\w*_)?(n|num)_(\w+_)?experts": 4,
    r"(\w*_)?(intermediate|ffn|ffn_hidden|expert_hidden)(_size|_dim)(_\w+)?|d_ff": 32,
    r"(\w*_)?hidden_size|d_model|emb_dim": 128,
    r"num_attention_heads|num_key_value_heads|n_heads": 2,
    r"(q|kv|o)_lora_rank": 32,
    r"\w*vocab_size\w*": 512,
}
MOST_WEIGHTS = 150e6
MOST_LAYERS = 6


def moe_types():
    def has_experts(name):
        folder = (
            pathlib.Path(transformers.__file__).parent
            / "models"
            / configuration_auto.model_type_to_module_name(name)
        )
        return any(
            re.search(r"^class \w*Experts\(", file.read_text(), re.M)
            for file in folder.glob("modeling_*.py")
        )

    return [
        name
        for name in transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
        if has_experts(name)
    ]


def shrink(config):
    layers = vars(config).get("num_hidden_layers")
    for name, value in list(vars(config).items()):
        tiny = next((size for pattern, size in TINY.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name.endswith("_token_id") and type(value) is int:
            setattr(config, name, 256 + value % 256)
        elif tiny and ((type(value) is int and value > 0) or (value is None and tiny <= 32)):
            setattr(config, name, tiny)
        elif re.fullmatch(r"(\w*_)?(layers|depth)", name) and type(value) is int:
            setattr(config, name, min(value, MOST_LAYERS))
        elif isinstance(value, list | tuple) and len(value) == layers:
            setattr(config, name, value[:MOST_LAYERS])
    return config


def tiny_model(model_type):
    try:
        config = shrink(transformers.AutoConfig.for_model(model_type))
        with torch.device("meta"):
            size = transformers.AutoModel.from_config(config).num_parameters()
        if size > MOST_WEIGHTS:
            pytest.skip(f"its shrunken configuration still has {size} weights")
        torch.manual_seed(0)
        return transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    except Exception as error:
        pytest.skip(f"transformers cannot build its shrunken configuration: {error!r:.100}")


@pytest.mark.parametrize("model_type", moe_types())
@torch.no_grad()
def test_an_architecture_is_exact_or_refused(model_type):
    whole = tiny_model(model_type)
    for name, weight in whole.named_parameters():
        if "expert" in name:
            weight.normal_(std=0.1)
    groups = fanfold.Group.local(2, "cpu", timeout=60)
    models = [copy.deepcopy(whole) for _ in groups]
    try:
        for model, group in zip(models, groups, strict=True):
            shard_experts(model, group)
    except ValueError as error:
        torch.testing.assert_close(
            models[0].state_dict(), whole.state_dict(), rtol=0, atol=0, equal_nan=True
        )
        print("refused:", error)
        return

    calls = []
    for name, module in models[0].named_modules():
        if layer := getattr(module, "fanfold_layer", None):
            count = len(next(iter(_experts.expert_weights(whole.get_submodule(name)).values())))
            routing = torch.rand(count, count).topk(2).indices, torch.rand(count, 2)
            calls.append((name, (torch.randn(count, layer.width), *routing * layer.is_routed)))
    expected = [whole.get_submodule(name)(*inputs) for name, inputs in calls]
    # Some need more than token ids, or sizes that shrinking has broken.
    with contextlib.suppress(Exception):
        ids = torch.randint(1, 64, (2, 9))
        expected.append(whole(input_ids=ids)[0])
        calls.append(("", (ids,)))

    def body(group):
        model = models[group.rank]
        return [
            model.get_submodule(name)(*inputs) if name else model(input_ids=inputs[0])[0]
            for name, inputs in calls
        ]

    for results in fanfold.run(groups, body):
        for actual, wanted in zip(results, expected, strict=True):
            assert_near(actual, wanted, 1e-3)
    print("exact:", "whole model" if calls[-1][0] == "" else "its experts")
