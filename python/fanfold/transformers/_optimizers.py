"""Keeps optimisers that were made before sharding in charge of the experts."""

import gc
from collections.abc import Collection
from typing import Any

import torch

from fanfold.sharding import Shard, is_distributed

Parameter = torch.nn.Parameter


def find_optimizers(weights: Collection[Parameter]) -> list[torch.optim.Optimizer]:
    """Those that hold any of `weights`. Raises ValueError if one has state that cannot be split."""
    wanted = set(weights)
    classes = [torch.optim.Optimizer]
    for known in classes:
        classes.extend(known.__subclasses__())
    # PyTorch keeps no list of them, but each refers to its class. Listing all objects would also
    # take hold of tuples that other threads are still building, which makes those fail.
    every = [each for each in gc.get_referrers(*classes) if type(each) in classes]
    found = [
        each
        for each in every
        if any(wanted.intersection(g["params"]) for g in vars(each).get("param_groups", ()))
    ]
    for optimizer in found:
        for weight in wanted.intersection(optimizer.state):
            for name, value in optimizer.state[weight].items():
                if isinstance(value, torch.Tensor) and value.shape[:1] not in (
                    (),
                    weight.shape[:1],
                ):
                    raise ValueError(
                        f"a {type(optimizer).__name__} has state {name!r} that cannot be split by "
                        "expert; make the optimiser after sharding"
                    )
    return found


def replace(optimizer: torch.optim.Optimizer, old: Parameter, new: Parameter, shard: Shard) -> None:
    def split(value: Any) -> Any:
        is_per_expert = isinstance(value, torch.Tensor) and value.dim() > 0
        return shard.wrap(value[shard.first :]) if is_per_expert else value

    if old in optimizer.state:
        optimizer.state[new] = {
            name: split(value) for name, value in optimizer.state.pop(old).items()
        }
    for group in optimizer.param_groups:
        group["params"][:] = [new if weight is old else weight for weight in group["params"]]
        # PyTorch's multi-tensor kernels refuse a mix of DTensors and plain ones.
        if len({is_distributed(weight) for weight in group["params"]}) > 1:
            group.update({name: False for name in ("foreach", "fused") if name in group})
