"""Lets ranks run different layers, and different numbers of them."""

from collections.abc import Callable

import torch

from fanfold.group import Group

_FINISHED = -1


class Steps:
    """Before each layer the ranks say which they want, and all serve the first of those.

    `serve(layer)` runs one with no tokens of this rank's own.
    """

    def __init__(self, group: Group, serve: Callable[[int], object]) -> None:
        self._group, self._serve = group, serve
        self._everyone = torch.arange(group.num_ranks, device=group.device)[None]

    def wait_for_turn(self, layer: int) -> None:
        while (chosen := self._choose(layer)) != layer:
            self._serve(chosen)

    def serve_until_all_finish(self) -> None:
        self.wait_for_turn(_FINISHED)

    def _choose(self, mine: int) -> int:
        ranks, wish = self._group.num_ranks, self._everyone.new_full((1,), mine)
        # By token, which `Group.report` does not count as an expert's load.
        wishes, _ = self._group.dispatch(
            wish, self._everyone, ranks, capacity=ranks, layout="token"
        )
        self._group.check()
        return min((int(each) for each in wishes.tolist() if each != _FINISHED), default=_FINISHED)
