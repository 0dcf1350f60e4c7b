"""Runs a transformers experts module's own code on the rows that its rank is sent."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from fanfold.plan import Plan
from fanfold.sharding import Shard

Tensor = torch.Tensor
#: A module's own forward pass, on this rank's experts.
Forward = Callable[..., Tensor]

_PROBED_EXPERTS = 8
#: Elements between the made-up weights of one expert and the next.
_PROBE_STEP = 16


def expert_weights(module: torch.nn.Module) -> dict[str, Any]:
    """The parameters that have an entry for each expert."""
    own = dict(module.named_parameters(recurse=False))
    count = next((len(weight) for weight in own.values() if weight.dim() == 3), None)
    return {name: weight for name, weight in own.items() if weight.shape[:1] == (count,)}


def takes_routing(module: torch.nn.Module) -> bool:
    """Most take tokens, ids and weights. Llama 4's take a copy of all tokens for each expert, which
    is zero where the token did not choose it."""
    return len(inspect.signature(type(module).forward).parameters) > 2


def run_routed(module: Any, forward: Forward, rows: Tensor, experts: Tensor, count: int) -> Tensor:
    """`experts` has each row's local expert, or `count` for a row that no token owns."""
    # transformers' own kernels skip that id, and a model's plain loop may not.
    skips = getattr(module, "_is_expert_parallel", False) and (
        getattr(module.config, "_experts_implementation", None) not in (None, "eager")
    )
    ids = (experts if skips else experts.clamp(max=count - 1))[:, None]
    return forward(rows, ids, torch.ones_like(ids, dtype=rows.dtype))


def run_dense(forward: Forward, rows: Tensor, experts: Tensor, count: int, most: int) -> Tensor:
    """Gives each of `count` experts `most` rows, with zeros after its own."""
    experts = experts.clamp(max=count - 1)
    places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(experts, experts)
    places = places + experts * most
    return forward(rows.new_zeros(count * most, rows.shape[1]).index_copy(0, places, rows))[places]


def dense_routing(x: Tensor, num_experts: int) -> Tensor:
    ids = torch.arange(num_experts, device=x.device).repeat_interleave(len(x) // num_experts)
    return ids.where(x.ne(0).any(1), -1)[:, None]


def exchange(
    module: Any,
    forward: Forward,
    weights: list[Tensor],
    tokens: tuple[Tensor, Tensor, Tensor | None],
    layer: Tensor,
) -> Tensor:
    """The whole layer's output. `tokens` has no routing weights if the module takes no routing."""
    shard: Shard = module.fanfold_shard

    def compute(rows: Tensor, plan: Plan) -> Tensor:
        order = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        experts = torch.searchsorted(plan.offsets[: shard.count], order, right=True)
        if tokens[2] is not None:
            return run_routed(module, forward, rows, experts, shard.count)
        most = shard.capacity or int(plan.tokens_per_expert.max())
        return run_dense(forward, rows, experts, shard.count, most)

    return shard.apply(tokens, compute, weights, layer=layer)


def restrict(module: Any, count: int) -> None:
    """Tells a module that it has `count` experts, as transformers' own sharding does."""
    if hasattr(module, "num_experts"):
        module.num_experts = count
    if hasattr(module, "_is_expert_parallel"):
        module._is_expert_parallel = True


@torch.inference_mode(False)
@torch.enable_grad()
@torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
def probe(module: Any) -> int:
    """The width of the module's tokens. Raises ValueError unless, on made-up weights, running its
    experts one by one gives its own output and gradient."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    # Experts overlap in memory, so that a large model costs no more than one of its experts.
    names, memo = (
        expert_weights(module),
        {id(getattr(module, "config", None)): getattr(module, "config", None)},
    )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in names:
            one = torch.empty(tensor.shape[1:], device="meta")
            values = (
                draw(one.numel() + _PROBE_STEP * len(tensor)) / max(one.shape, default=1) ** 0.5
            )
            memo[id(tensor)] = values.as_strided(tensor.shape, (_PROBE_STEP, *one.stride()))
        else:
            memo[id(tensor)] = draw(*tensor.shape).to(
                torch.float32 if tensor.is_floating_point() else tensor.dtype
            )
    whole = copy.deepcopy(module, memo).eval()
    if hasattr(whole, "config"):
        whole.config = copy.copy(whole.config)
        whole.config._experts_implementation_internal = "eager"

    failure = "its weights fit no width of tokens"
    for width in sorted(
        {size for weight in names.values() if weight.dim() == 3 for size in weight.shape[1:]}
    ):
        try:
            with torch.device("cpu"):
                if _splits(whole, [*names], draw, width):
                    return int(width)
            failure = "its output is not the weighted sum of its experts' outputs"
            break
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            continue
    raise ValueError(f"{type(module).__name__} cannot be sharded: {failure}")


def _splits(whole: Any, names: list[str], draw: Callable[..., Tensor], width: int) -> bool:
    count = len(getattr(whole, names[0]))
    chosen = torch.linspace(0, count - 1, _PROBED_EXPERTS).long()
    routed = takes_routing(whole)
    x = draw(len(chosen) // 2 if routed else count, width).requires_grad_()
    ids, factors = chosen.view(-1, 2), draw(len(chosen) // 2, 2)
    if routed:
        expected = whole.forward(x, ids, factors)
    else:
        ids, factors = dense_routing(x, count), torch.ones(count, 1)
        # A row of zeros stands for a token that is not sent, so it must come to nothing.
        x.data[0], ids[0] = 0, -1
        expected = whole.forward(x)
    try:
        actual = torch.zeros_like(x)
        for token, k in (ids >= 0).nonzero().tolist():
            expert = int(ids[token, k])
            part = copy.copy(whole)
            part._parameters = whole._parameters | (
                {name: getattr(whole, name)[expert : expert + 1] for name in names}
            )
            restrict(part, 1)
            row, first = x[token, None], torch.zeros(1, dtype=torch.int64)
            out = (
                run_routed(part, part.forward, row, first, 1)
                if routed
                else run_dense(part.forward, row, first, 1, 1)
            )
            actual = actual.index_add(0, torch.tensor([token]), factors[token, k] * out)
        direction = draw(*x.shape)
        pairs = [(y, *torch.autograd.grad(y, x, direction)) for y in (actual, expected)]
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return False
    return all((a - b).norm() <= 1e-3 * b.norm() for a, b in zip(*pairs, strict=True))
