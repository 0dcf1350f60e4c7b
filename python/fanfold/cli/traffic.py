"""Where every choice of every rank goes, worked out without fanfold."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

PAD_MULTIPLE = 32


@dataclass(frozen=True)
class Rows:
    """What a call reads and writes on each rank, in rows."""

    read: torch.Tensor
    written: torch.Tensor


class Traffic:
    def __init__(
        self, ids: Sequence[torch.Tensor], num_experts: int, pad_multiple: int = PAD_MULTIPLE
    ) -> None:
        """`ids` has each rank's [tokens, top-k]."""
        choices = torch.cat(list(ids))
        self.num_ranks, device = len(ids), choices.device
        self.num_tokens = torch.tensor([len(each) for each in ids])
        self.first_tokens = (self.num_tokens.cumsum(0) - self.num_tokens).to(device)
        self._owners = torch.repeat_interleave(self.num_tokens).to(device)
        each = num_experts // self.num_ranks
        routed = (choices.flatten() >= 0).nonzero().flatten()
        # Each of these has an entry per row, in the order of the rows over all ranks.
        expert, order = choices.flatten()[routed].sort(stable=True)
        self.token = routed[order] // choices.shape[1]
        self.owner = self._owners[self.token]
        self.server = expert // each

        self.loads = expert.bincount(minlength=num_experts)
        padded = (self.loads + -self.loads % pad_multiple).view(self.num_ranks, each)
        first_rows = (padded.cumsum(1) - padded).flatten()
        within = (
            torch.arange(len(expert), device=device) - (self.loads.cumsum(0) - self.loads)[expert]
        )
        self.row = first_rows[expert] + within
        self.num_rows: list[int] = padded.sum(1).tolist()

    def sources(self, rank: int) -> torch.Tensor:
        """The token of each of the rank's rows, counted over all ranks, or -1 for padding."""
        mine = self.server == rank
        sources = self.token.new_full((self.num_rows[rank],), -1)
        sources[self.row[mine]] = self.token[mine]
        return sources

    def count(self, ranks: torch.Tensor) -> torch.Tensor:
        return ranks.bincount(minlength=self.num_ranks).cpu()

    def rows_moved(self, call: str, registered: bool) -> Rows:
        """By the protocol, with every token passing through the ring unless it is registered."""
        visits, sizes = (self.token * self.num_ranks + self.server).unique(return_counts=True)
        servers, owners = visits % self.num_ranks, self._owners[visits // self.num_ranks]
        rows, tokens = self.count(self.server), self.num_tokens
        if call in ("combine", "weighted"):
            in_place = self.count(servers[sizes == 1]) * registered
            return Rows(
                rows - in_place + self.count(owners), self.count(servers) - in_place + tokens
            )
        filled = tokens * (not registered)
        forward_rows = rows * (call == "backward")
        return Rows(
            filled + self.count(servers) + forward_rows, filled + torch.tensor(self.num_rows)
        )
