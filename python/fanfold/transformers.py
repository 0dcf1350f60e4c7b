"""Shards the experts of a Hugging Face transformers model over a group."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fanfold.group import Group
from fanfold.nn import Shard, check_sizes

Tensor = torch.Tensor

_NAME = "fanfold"
_PLAIN_LAYOUT = {
    "has_gate": True,
    "is_concatenated": True,
    "has_bias": False,
    "is_transposed": False,
}


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    shard = getattr(module, "fanfold_shard", None)
    if not isinstance(shard, Shard):
        raise ValueError(
            f"these experts are not sharded, but their config says {_NAME}; call shard_experts"
        )
    tokens = hidden_states, top_k_index, top_k_weights
    return shard.apply(tokens, module.gate_up_proj, module.down_proj, module._apply_gate)


ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)


def _experts_of(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "_apply_gate")]


def shard_experts(model: Any, group: Group) -> None:
    """Keeps only this rank's experts, and sends tokens to the others through `group`.

    Every rank passes the same model, and then runs as many forward passes as the others, on batches
    of its own. `generate` and `uneven_steps` lift that rule. The gradients of experts cover all
    ranks' tokens; those of other parameters are for the caller to sum, as in data parallelism.
    """
    modules = _experts_of(model)
    if not modules:
        raise ValueError(
            f"{type(model).__name__} has no experts that use transformers' experts hook"
        )
    for module in modules:
        if hasattr(module, "fanfold_shard"):
            raise ValueError("the model's experts are already sharded")
        for name, wanted in _PLAIN_LAYOUT.items():
            if getattr(module, name) != wanted:
                raise ValueError(f"experts with {name}={getattr(module, name)} are not supported")
        check_sizes(module.gate_up_proj)
        check_sizes(module.down_proj)
    # Only now, so that a model that is refused stays whole.
    for module in modules:
        shard = Shard(group, len(module.gate_up_proj))
        module.gate_up_proj = shard.take(module.gate_up_proj)
        module.down_proj = shard.take(module.down_proj)
        module.fanfold_shard = shard
    model.set_experts_implementation(_NAME)
    model.generate = functools.partial(_generate, model)
    model.save_pretrained = _refuse_saving


def _generate(model: Any, *arguments: Any, **options: Any) -> Any:
    with uneven_steps(model):
        return type(model).generate(model, *arguments, **options)


def _refuse_saving(*arguments: Any, **options: Any) -> None:
    raise ValueError("each rank holds only its own experts: save a state_dict per rank")


@contextlib.contextmanager
def uneven_steps(model: torch.nn.Module) -> Iterator[None]:
    """Lets ranks run different numbers of forward passes, without gradients.

    A rank that leaves the block goes on serving its experts until all have left.
    """
    modules = _experts_of(model)
    group: Group = modules[0].fanfold_shard.group
    everyone = torch.arange(group.num_ranks, device=group.device)[None]

    def anyone_goes_on(this_rank_does: bool) -> bool:
        ids = everyone[: int(this_rank_does)]
        return group.dispatch(ids, ids, group.num_ranks)[1].num_rows > 0

    def announce(*_: object) -> None:
        anyone_goes_on(True)

    with torch.no_grad():
        with modules[0].register_forward_pre_hook(announce):
            yield
        while anyone_goes_on(False):
            for module in modules:
                x = module.down_proj.new_empty((0, module.down_proj.shape[1]))
                _forward(module, x, everyone[:0], everyone[:0])
