"""Shards the experts of a Hugging Face transformers model over a group.

Importing it also registers `ep_implementation="fanfold"`, where transformers has that option.
"""

import contextlib
import importlib.util
import inspect
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.stateless import _reparametrize_module

from fanfold.group import Group
from fanfold.sharding import Shard, is_distributed
from fanfold.transformers import _experts, _optimizers
from fanfold.transformers._steps import Steps

if importlib.util.find_spec("transformers.distributed.expert_parallel"):
    import fanfold.transformers._expert_parallel  # noqa: F401

__all__ = ["shard_experts", "uneven_steps"]

Tensor = torch.Tensor

_ADAPTED = "sharded experts take no adapter or parametrisation; merge it, or adapt other layers"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class _Layer:
    """What a sharded module needs besides its shard."""

    def __init__(self, index: int, module: Any, width: int, device: torch.device) -> None:
        self.index, self.width = index, width
        self.names, self.is_routed = (
            [*_experts.expert_weights(module)],
            _experts.takes_routing(module),
        )
        with torch.inference_mode(False):
            #: Ranks compare it, so that one layer's tokens never reach another's experts.
            self.number = torch.tensor(index + 1, device=device)
        self.steps: Steps | None = None


def shard_experts(
    model: Any, group: Group, capacity: int | None = None, *, average_gradients: bool | None = None
) -> None:
    """Keeps only this rank's experts, and sends tokens to the others through `group`.

    Every rank passes the same model, which may be on the meta device, and then runs as many forward
    passes as the others, on batches of its own. `generate` and `uneven_steps` lift that rule. A
    model that cannot be sharded is refused, and stays whole. A sharded one moves to `group`, which
    must have the same ranks as its old one.

    `capacity` and `average_gradients` are as for `fanfold.nn.Experts`.
    """
    sharded = _sharded_modules(model)
    if sharded:
        if sharded[0].fanfold_shard.group is group and capacity is None:
            raise ValueError("the model's experts are already sharded over this group")
        shards = [module.fanfold_shard.on(group, capacity) for module in sharded]
        for module, shard in zip(sharded, shards, strict=True):
            module.fanfold_shard = shard
        return

    modules = [module for module in model.modules() if _holds_experts(module)]
    widths = _check(model, modules)
    weights = {w: None for module in modules for w in _experts.expert_weights(module).values()}
    optimizers = _optimizers.find_optimizers(weights)
    counts = [len(next(iter(_experts.expert_weights(module).values()))) for module in modules]
    shards = [Shard(group, count, capacity, average_gradients) for count in counts]

    # Only now, so that a model that is refused stays whole.
    for index, (module, shard, width) in enumerate(zip(modules, shards, widths, strict=True)):
        module.fanfold_layer = layer = _Layer(index, module, width, group.device)
        for name in layer.names:
            whole = getattr(module, name)
            # A weight that layers share is split once.
            if weights[whole] is None:
                weights[whole] = _split(whole, shard, optimizers)
            setattr(module, name, weights[whole])
        module.fanfold_shard = shard
        _experts.restrict(module, shard.count)
        module.forward = types.MethodType(_forward, module)
        module.register_load_state_dict_pre_hook(_adapt_state)
    _patch_model(model, group)


def _split(whole: torch.nn.Parameter, shard: Shard, optimizers: list[torch.optim.Optimizer]) -> Any:
    mine = shard.take(whole)
    if whole.grad is not None:
        mine.grad = shard.wrap(whole.grad[shard.first :])
    for optimizer in optimizers:
        _optimizers.replace(optimizer, whole, mine, shard)
    return mine


def _sharded_modules(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "fanfold_shard")]


def _holds_experts(module: torch.nn.Module) -> bool:
    name = type(module).__name__
    # Every token takes the shared experts, so they stay on every rank.
    is_named = name.endswith("Experts") and not name.endswith("SharedExperts")
    return hasattr(module, "_apply_gate") or (is_named and bool(_experts.expert_weights(module)))


def _check(model: torch.nn.Module, modules: list[Any]) -> list[int]:
    """The width of each module's tokens. Raises ValueError unless all can be sharded."""
    if not modules:
        raise ValueError(f"{type(model).__name__} has no experts that are stacked in one weight")
    for name, parent in model.named_modules():
        # This is how peft wraps a module whose weights it adapts.
        if getattr(parent, "base_layer", None) in modules or (
            parent in modules and is_parametrized(parent)
        ):
            raise ValueError(f"{name}: {_ADAPTED}")
    uses = Counter(w for module in model.modules() for w in module.parameters(recurse=False))
    uses.subtract(w for module in modules for w in _experts.expert_weights(module).values())
    probed: dict[str, int] = {}
    widths = []
    for module in modules:
        name, weights = type(module).__name__, _experts.expert_weights(module)
        if any(is_distributed(weight) for weight in module.parameters()):
            raise ValueError(f"{name} is already split; shard the experts before FSDP is applied")
        is_plain = all(
            type(w) is torch.nn.Parameter and w.dtype in _FLOATS for w in module.parameters()
        )
        if not weights or not is_plain:
            raise ValueError(f"{name} has weights that are quantised or not floats")
        if any(uses[weight] for weight in weights.values()):
            raise ValueError(f"{name} has a weight that is tied to one outside the experts")
        if "forward" in vars(module) or module._forward_pre_hooks or module._forward_hooks:
            raise ValueError(
                f"{name} has hooks or a replaced forward, which may expect all experts"
            )
        # Layers that differ in nothing but their weights' values behave alike.
        settings = {
            key: value
            for key, value in vars(module).items()
            if isinstance(value, int | float | str)
        }
        key = repr((type(module), module, settings, [w.shape for w in weights.values()]))
        if key not in probed:
            probed[key] = _experts.probe(module)
        widths.append(probed[key])
    return widths


def _forward(module: Any, *arguments: Any, **named: Any) -> Tensor:
    layer: _Layer = module.fanfold_layer
    if named:
        arguments = (
            inspect.signature(type(module).forward).bind(module, *arguments, **named).args[1:]
        )
    if layer.steps is not None:
        torch.compiler.disable(layer.steps.wait_for_turn)(layer.index)
    return _run_layer(module, *arguments)


def _run_layer(module: Any, x: Tensor, *routing: Tensor) -> Tensor:
    layer: _Layer = module.fanfold_layer
    shard: Shard = module.fanfold_shard
    if len(routing) != 2 * layer.is_routed or x.shape[-1] != layer.width:
        shard.group._refuse(
            ValueError, f"{type(module).__name__} got other arguments than it was sharded for"
        )
    rows = x.reshape(-1, layer.width)
    tokens: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
    if layer.is_routed:
        tokens = rows, routing[0].flatten(0, -2), routing[1].flatten(0, -2)
    else:
        tokens = rows, _experts.dense_routing(rows, shard.num_experts), None
    if any(name not in module._parameters for name in layer.names):
        shard.group._refuse(ValueError, _ADAPTED)
    weights = {name: shard.use(getattr(module, name)) for name in layer.names}

    def forward(*arguments: Tensor) -> Tensor:
        # What torch.func.functional_call does, without the module's hooks and this forward pass.
        with _reparametrize_module(module, weights):
            out: Tensor = type(module).forward(module, *arguments)
        return out

    return _experts.exchange(module, forward, [*weights.values()], tokens, layer.number).view(
        x.shape
    )


def _adapt_state(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    module.fanfold_shard.adapt_state(state, [prefix + name for name in module.fanfold_layer.names])


def _expert_keys(model: torch.nn.Module) -> dict[str, int]:
    """The state dict's keys of expert weights, with the number of experts that each stands for."""
    return {
        f"{prefix}.{name}".lstrip("."): module.fanfold_shard.num_experts
        for prefix, module in model.named_modules(remove_duplicate=False)
        if hasattr(module, "fanfold_layer")
        for name in module.fanfold_layer.names
    }


def _patch_model(model: Any, group: Group) -> None:
    if hasattr(type(model), "generate"):
        model.generate = types.MethodType(_generate, model)
    if hasattr(type(model), "save_pretrained"):
        model.save_pretrained = types.MethodType(_save_pretrained, model)
    # With copies of the experts in other groups DDP would have to average those, and it refuses.
    if group.mesh is not None and group.num_ranks == dist.get_world_size():
        ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        model._ddp_params_and_buffers_to_ignore = [*ignored, *_expert_keys(model)]


def _generate(model: Any, *arguments: Any, **options: Any) -> Any:
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        # FSDP needs every rank in every step anyway.
        return type(model).generate(model, *arguments, **{"synced_gpus": True, **options})
    with uneven_steps(model):
        return type(model).generate(model, *arguments, **options)


def _save_pretrained(model: Any, *arguments: Any, state_dict: Any = None, **options: Any) -> Any:
    for key, count in _expert_keys(model).items():
        weight = (state_dict or {}).get(key)
        if weight is None or is_distributed(weight) or len(weight) != count:
            raise ValueError(
                "each rank holds only its own experts: save a distributed checkpoint, or pass a "
                "state_dict with all of them"
            )
    return type(model).save_pretrained(model, *arguments, state_dict=state_dict, **options)


@contextlib.contextmanager
def uneven_steps(model: torch.nn.Module) -> Iterator[None]:
    """Lets ranks run different layers, and different numbers of forward passes, without gradients.

    A rank that leaves the block goes on serving its experts until all have left.
    """
    layers = {
        m.fanfold_layer.index: m for m in _sharded_modules(model) if hasattr(m, "fanfold_layer")
    }
    if not layers:
        raise ValueError("uneven_steps needs a model that shard_experts has sharded")
    first = next(iter(layers.values()))
    if first.fanfold_layer.steps is not None:
        yield
        return
    group: Group = first.fanfold_shard.group

    def serve(index: int) -> None:
        module = layers[index]
        x = torch.empty((0, module.fanfold_layer.width), device=group.device)
        _run_layer(module, x, *[x[:, :1].long(), x[:, :1]] * module.fanfold_layer.is_routed)

    steps = Steps(group, serve)
    try:
        for module in layers.values():
            module.fanfold_layer.steps = steps
        with torch.no_grad():
            yield
            steps.serve_until_all_finish()
    except BaseException:
        # Ranks that go on must not wait for this one.
        group.reject()
        raise
    finally:
        for module in layers.values():
            module.fanfold_layer.steps = None
