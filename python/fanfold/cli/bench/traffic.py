"""Where every choice of every rank goes, worked out without fanfold."""

from dataclasses import dataclass

import torch

PAD_MULTIPLE = 32


@dataclass(frozen=True)
class Rows:
    """What a call reads and writes on each rank, in rows."""

    read: torch.Tensor
    written: torch.Tensor


class Traffic:
    def __init__(self, ids: torch.Tensor, num_experts: int) -> None:
        """`ids` is [ranks, tokens, top-k]."""
        self.num_ranks, self.num_tokens, top_k = ids.shape
        each = num_experts // self.num_ranks
        routed = (ids.flatten() >= 0).nonzero().flatten()
        # Every list below has an entry per row, in the order of the rows over all ranks.
        expert, order = ids.flatten()[routed].sort(stable=True)
        self.token = routed[order] // top_k
        self.owner = self.token // self.num_tokens
        self.server = expert // each

        self.loads = expert.bincount(minlength=num_experts)
        padded = (self.loads + -self.loads % PAD_MULTIPLE).view(self.num_ranks, each)
        first_rows = (padded.cumsum(1) - padded).flatten()
        within = torch.arange(len(expert), device=ids.device) - (self.loads.cumsum(0) - self.loads)[expert]
        self.row = first_rows[expert] + within
        self.num_rows: list[int] = padded.sum(1).tolist()

    def count(self, ranks: torch.Tensor) -> torch.Tensor:
        return ranks.bincount(minlength=self.num_ranks).cpu()

    def rows_moved(self, call: str, registered: bool) -> Rows:
        """By the protocol, with every token passing through the ring unless it is registered."""
        visits, sizes = (self.token * self.num_ranks + self.server).unique(return_counts=True)
        servers, owners = visits % self.num_ranks, visits // self.num_ranks // self.num_tokens
        rows, tokens = self.count(self.server), self.num_tokens
        if call in ("combine", "weighted"):
            in_place = self.count(servers[sizes == 1]) * registered
            return Rows(rows - in_place + self.count(owners), self.count(servers) - in_place + tokens)
        filled = 0 if registered else tokens
        forward_rows = rows * (call == "backward")
        return Rows(filled + self.count(servers) + forward_rows, filled + torch.tensor(self.num_rows))
