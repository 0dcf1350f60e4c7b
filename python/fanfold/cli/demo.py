"""Run a SwiGLU MoE layer forward and backward, and compare it with a single-process reference."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fanfold
from fanfold.cli import ranks as ranks_module
from fanfold.cli import routing as routing_module
from fanfold.cli.ranks import positive

# Roundings to bfloat16 stay well below this in any one token, and a lost row is well above it.
_TOLERANCE = 5e-2
_PAD_MULTIPLE = 8
_TOKENS_PER_RANK = 256


@dataclass
class Layer:
    """A layer's inputs and weights, or one rank's share of them."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    output_gradient: torch.Tensor

    def share(self, tokens: slice, experts: slice, dtype: torch.dtype) -> "Layer":
        def leaf(array: torch.Tensor, as_type: torch.dtype = dtype) -> torch.Tensor:
            return array.to(as_type, copy=True).requires_grad_()

        return Layer(
            leaf(self.x[tokens]),
            self.ids[tokens],
            leaf(self.weights[tokens], torch.float32),
            leaf(self.gate_up[experts]),
            leaf(self.down[experts]),
            self.output_gradient[tokens].to(dtype),
        )

    def experts(self, segments: Sequence[torch.Tensor]) -> torch.Tensor:
        """Applies each expert to its segment of rows."""
        outputs = []
        for rows, gate_up, down in zip(segments, self.gate_up, self.down, strict=True):
            gate, up = (rows @ gate_up).chunk(2, dim=1)
            outputs.append((F.silu(gate) * up) @ down)
        return torch.cat(outputs)

    def results(self, y: torch.Tensor) -> dict[str, torch.Tensor]:
        leaves = {
            "token gradient": self.x,
            "router weight gradient": self.weights,
            "gate and up gradient": self.gate_up,
            "down gradient": self.down,
        }
        gradients = torch.autograd.grad(y, list(leaves.values()), self.output_gradient)
        return {"output": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks_module.add_arguments(parser)
    routing_module.add_arguments(parser)
    parser.add_argument("--tokens", type=positive, help="per rank (default: 256, or all recorded)")
    parser.add_argument("--hidden", type=positive, default=256)
    parser.add_argument("--experts", type=positive, help="default: 8 per rank")
    parser.add_argument("--topk", type=positive, help="default: 4")


def _make_layer(
    routing: routing_module.Routing, tokens: int, hidden: int, device: torch.device
) -> Layer:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, scale: float = 1) -> torch.Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, torch.bfloat16)

    ids, weights = routing.take(0, tokens, torch.device("cpu"))
    inner = max(hidden // 2, 1)
    return Layer(
        normal(tokens, hidden),
        ids.to(device),
        weights.to(device),
        normal(routing.num_experts, hidden, 2 * inner, scale=hidden**-0.5),
        normal(routing.num_experts, inner, hidden, scale=inner**-0.5),
        normal(tokens, hidden),
    )


def _in_one_process(layer: Layer) -> dict[str, torch.Tensor]:
    experts = torch.arange(len(layer.down), device=layer.ids.device)
    expert, token, k = (layer.ids == experts[:, None, None]).nonzero(as_tuple=True)
    out = layer.experts(layer.x[token].split(expert.bincount(minlength=len(experts)).tolist()))
    y = torch.zeros_like(layer.x).index_add(0, token, out * layer.weights[token, k, None])
    return layer.results(y)


def _through_fanfold(
    group: fanfold.Group, layer: Layer, num_experts: int
) -> dict[str, torch.Tensor]:
    rows, plan = group.dispatch(layer.x, layer.ids, num_experts, _PAD_MULTIPLE)
    out = layer.experts(rows.split(plan.offsets.diff(prepend=plan.offsets.new_zeros(1)).tolist()))
    results = layer.results(group.combine(out, plan, layer.weights))
    group.check()
    return results


def _relative_error(actual: torch.Tensor, expected: torch.Tensor, place: slice) -> float:
    """That of the worst token or expert. One that is near zero counts as of average size."""
    sizes = expected.flatten(1).norm(dim=1)
    scales = sizes[place].clamp(min=max(float(sizes.mean()), 1e-30))
    errors = (actual - expected[place]).flatten(1).norm(dim=1) / scales
    return max(errors.nan_to_num(torch.inf).tolist(), default=0.0)


def main(options: argparse.Namespace) -> bool:
    with ranks_module.start(options) as ranks:
        count = ranks.count(options.ranks or 4)
        routing = routing_module.choose(options, options.experts or 8 * count, options.topk or 4)
        total = (options.tokens or _TOKENS_PER_RANK) * count
        if options.tokens is None and isinstance(routing, routing_module.Recording):
            total = len(routing.ids)
        layer = _make_layer(routing, total, options.hidden, ranks.device)
        expected = _in_one_process(layer.share(slice(None), slice(None), torch.float32))

        def shares(size: int) -> list[slice]:
            return [
                slice(*ends)
                for ends in itertools.pairwise(size * r // count for r in range(count + 1))
            ]

        tokens, experts = shares(total), shares(routing.num_experts)

        def errors_on(group: fanfold.Group) -> dict[str, float]:
            mine = layer.share(tokens[group.rank], experts[group.rank], torch.bfloat16)
            places = [tokens[group.rank]] * 3 + [experts[group.rank]] * 2
            results = _through_fanfold(group, mine, routing.num_experts)
            return {
                name: _relative_error(actual, expected[name], place)
                for (name, actual), place in zip(results.items(), places, strict=True)
            }

        errors = ranks.gather(ranks.run(ranks.make_groups(count), errors_on))
        worst = {name: max(rank[name] for rank in errors) for name in expected}
        matches = max(worst.values()) <= _TOLERANCE
        if ranks.leads:
            loads = layer.ids[layer.ids >= 0].bincount(minlength=routing.num_experts).float()
            print(f"SwiGLU MoE layer in bfloat16, {count} {ranks.describe()}")
            print(
                f"{total} tokens, hidden {options.hidden}, {routing.num_experts} experts, "
                f"top-{routing.top_k}; the busiest expert has {loads.max() / loads.mean():.1f} "
                "times the mean load"
            )
            print("\nRelative error against one process in float32, for the worst token or expert:")
            for name, error in worst.items():
                print(f"  {name:<24}{error:.1e}")
            verdict = "matches" if matches else "DOES NOT MATCH"
            print(f"\nfanfold {verdict} the reference (tolerance {_TOLERANCE:.1e})")
        return matches
