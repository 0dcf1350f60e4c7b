"""The plain PyTorch way: index_select, all-to-all, index_add_. Its indices are made beforehand."""

from collections.abc import Sequence

import torch

from fanfold.cli.ranks import Ranks
from fanfold.cli.traffic import Traffic


class Baseline:
    """It sends a row per choice, and does not pad."""

    def __init__(self, ranks: Ranks, mine: Sequence[int], traffic: Traffic) -> None:
        self._ranks = ranks
        self._num_tokens = int(traffic.num_tokens[0])
        count = traffic.num_ranks
        pairs = (
            (traffic.owner * count + traffic.server).bincount(minlength=count**2).view(count, -1)
        )
        self._splits, self._splits_back = pairs.tolist(), pairs.T.tolist()
        self._sent = [traffic.token[traffic.owner == rank] % self._num_tokens for rank in mine]
        self._arrival = [
            traffic.owner[traffic.server == rank].argsort(stable=True) for rank in mine
        ]
        self._by_expert = [order.argsort() for order in self._arrival]
        self._bags = [
            (order, torch.searchsorted(tokens, torch.arange(self._num_tokens, device=order.device)))
            for tokens, order in (sent.sort() for sent in self._sent)
        ]

    def dispatch(self, tokens: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        received = self._ranks.all_to_all(_select(tokens, self._sent), self._splits)
        return _select(received, self._by_expert)

    def combine(self, rows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        returned = self._ranks.all_to_all(_select(rows, self._arrival), self._splits_back)
        if self._ranks.device.type == "cuda":
            # index_add_ is made of atomic adds there, and takes twice as long as this gather.
            return [
                torch.nn.functional.embedding_bag(order, array, starts, mode="sum")
                for array, (order, starts) in zip(returned, self._bags, strict=True)
            ]
        return [
            array.new_zeros(self._num_tokens, array.shape[1]).index_add_(0, tokens, array)
            for array, tokens in zip(returned, self._sent, strict=True)
        ]


def _select(arrays: Sequence[torch.Tensor], indices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [array.index_select(0, index) for array, index in zip(arrays, indices, strict=True)]
