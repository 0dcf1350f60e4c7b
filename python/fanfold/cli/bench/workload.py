"""One rank's inputs for a shape, the calls on them, and the check of their results."""

from collections.abc import Callable

import torch

import fanfold
from fanfold._gradients import FORWARD
from fanfold.cli.traffic import PAD_MULTIPLE, Traffic

DTYPES = ("bfloat16", "float16", "float32", "fp8")
CALLS = ("plan", "dispatch", "combine", "weighted", "backward", "round-trip")

#: Tokens repeat after this many, so that any rank can tell what any row must hold.
_DISTINCT_TOKENS = 1021
_SCALE_BLOCK = 128
_CHECKED_ROWS = 4096


def make_tokens(hidden: int, dtype: str, device: torch.device) -> tuple[torch.Tensor, ...]:
    """The distinct tokens: one array, or FP8 values and their scales."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_DISTINCT_TOKENS, hidden, generator=generator).to(device)
    if dtype != "fp8":
        return (values.to(getattr(torch, dtype)),)
    scales = torch.rand(_DISTINCT_TOKENS, -(-hidden // _SCALE_BLOCK), generator=generator)
    return values.to(torch.float8_e4m3fn).view(torch.uint8), scales.to(device)


class Workload:
    def __init__(
        self,
        group: fanfold.Group,
        tokens: tuple[torch.Tensor, ...],
        routing: tuple[torch.Tensor, torch.Tensor],
        traffic: Traffic,
        registered: bool,
    ) -> None:
        self._group, self._tokens, self._traffic = group, tokens, traffic
        self.ids, self.weights = routing
        first = group.rank * len(self.ids)
        index = torch.arange(first, first + len(self.ids), device=group.device) % _DISTINCT_TOKENS

        def place(array: torch.Tensor) -> torch.Tensor:
            return group.empty(array.shape, array.dtype).copy_(array) if registered else array

        self.x = (place(tokens[0][index]), *(scales[index] for scales in tokens[1:]))
        rows, self.plan = self._plan_and_dispatch(self.x)
        self._check_rows(rows)
        # FP8 goes out and bfloat16 comes back.
        self.summed = self.x[0] if len(tokens) == 1 else self.x[0].bfloat16()
        self.out = place(rows[0] if len(tokens) == 1 else rows[0].bfloat16())
        del rows
        routed = (self.ids >= 0).float()
        self._check_sums(group.combine(self.out, self.plan), routed)
        self._check_sums(group.combine(self.out, self.plan, self.weights), routed * self.weights)
        group.check()

    def call(self, name: str) -> Callable[[], object]:
        group, plan = self._group, self.plan
        calls: dict[str, Callable[[], object]] = {
            "plan": lambda: group._core.plan_again(self.ids, plan),
            "dispatch": lambda: group.dispatch(self.x, plan),
            "combine": lambda: group.combine(self.out, plan),
            "weighted": lambda: group.combine(self.out, plan, self.weights),
            # What autograd runs for a weighted combine.
            "backward": lambda: group._eager.combine_backward(
                self.summed, plan, self.out, self.weights, FORWARD
            ),
            "round-trip": lambda: group.combine(self.out, self._plan_and_dispatch(self.x)[1]),
        }
        return calls[name]

    def _plan_and_dispatch(
        self, x: tuple[torch.Tensor, ...]
    ) -> tuple[tuple[torch.Tensor, ...], fanfold.Plan]:
        capacity = self._traffic.num_rows[self._group.rank]
        return self._group.dispatch(x, self.ids, len(self._traffic.loads), PAD_MULTIPLE, capacity)

    def _check_rows(self, arrays: tuple[torch.Tensor, ...]) -> None:
        sources = self._traffic.sources(self._group.rank).fmod(_DISTINCT_TOKENS)
        for array, tokens in zip(arrays, self._tokens, strict=True):
            with_padding = torch.cat([tokens, torch.zeros_like(tokens[:1])])
            for rows, index in zip(
                array.split(_CHECKED_ROWS), sources.split(_CHECKED_ROWS), strict=True
            ):
                self._require(torch.equal(rows, with_padding[index]), "dispatch")

    def _check_sums(self, y: torch.Tensor, weights: torch.Tensor) -> None:
        x = self.summed.float()
        # The server rounds, and the owner, and between domains the forwarder; on top of FP32's own.
        roundings = 2 if self._group.domain_size == self._group.num_ranks else 3
        allowed = (
            (roundings * torch.finfo(y.dtype).eps / 2 + 1e-5)
            * x.abs()
            * weights.abs().sum(1, keepdim=True)
        )
        error = (y - x * weights.sum(1, keepdim=True)).abs()
        self._require(bool((error <= allowed + torch.finfo(y.dtype).tiny).all()), "combine")

    def _require(self, holds: bool, call: str) -> None:
        if not holds:
            self._group.check()
            raise fanfold.Error(f"{call} gave a wrong result on rank {self._group.rank}")
