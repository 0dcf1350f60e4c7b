"""Trains a small MoE on four ranks, and the same model in one process for comparison.

python examples/train_moe.py [cpu|cuda]
"""

import copy
import sys

import torch
import torch.nn.functional as F

import fanfold

RANKS, STEPS, TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 4, 200, 64, 32, 32, 8, 2


class PlainExperts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 6)
        self.down_proj = torch.nn.Parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / 6)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        every_output = fanfold.nn.swiglu(x @ self.gate_up_proj.mT) @ self.down_proj.mT
        shares = x.new_zeros(len(x), EXPERTS).scatter(1, ids, weights)
        return torch.einsum("eth,te->th", every_output, shares)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = torch.nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts: torch.nn.Module = PlainExperts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.router(x).softmax(1).topk(TOP_K)
        return self.experts(x, ids, weights)


def sum_over_ranks(group: fanfold.Group, array: torch.Tensor) -> torch.Tensor:
    """Stands in for torch.distributed.all_reduce, since these ranks are threads."""
    everyone = torch.arange(group.num_ranks, device=group.device)[None]
    return group.dispatch(array[None], everyone, group.num_ranks)[0].sum(0)


def train(model: Model, x: torch.Tensor, group: fanfold.Group | None = None) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for batch in x:
        loss = F.mse_loss(model(batch), batch.roll(1, 1).abs(), reduction="sum") / (
            RANKS * TOKENS * HIDDEN
        )
        optimizer.zero_grad()
        loss.backward()
        if group is not None:
            # The router is replicated. The experts' gradients already cover every rank's tokens.
            model.router.weight.grad = sum_over_ranks(group, model.router.weight.grad)
            loss = sum_over_ranks(group, loss.detach())
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    torch.manual_seed(0)
    groups = fanfold.Group.local(RANKS, sys.argv[1] if sys.argv[1:] else None)
    whole = Model().to(groups[0].device)
    x = torch.randn(STEPS, RANKS * TOKENS, HIDDEN, device=groups[0].device)

    def train_rank(group: fanfold.Group) -> list[float]:
        model = copy.deepcopy(whole)
        model.experts = experts = fanfold.nn.Experts(group, EXPERTS, HIDDEN, INTERMEDIATE)
        experts.load_state_dict(
            {name: experts.shard.take(w) for name, w in whole.experts.named_parameters()}
        )
        return train(model, x.chunk(RANKS, dim=1)[group.rank], group)

    sharded, plain = fanfold.run(groups, train_rank)[0], train(whole, x)
    print("step  4 ranks  1 process")
    for step in [*range(0, STEPS, 40), STEPS - 1]:
        print(f"{step + 1:4}  {sharded[step]:7.4f}  {plain[step]:9.4f}")
    gap = max(abs(a - b) / b for a, b in zip(sharded, plain, strict=True))
    print(f"The losses differ by at most {gap:.2%}.")
    assert gap < 0.05, "the runs drifted apart"
    assert sharded[-1] < sharded[0] / 2, "the model did not learn"


if __name__ == "__main__":
    main()
