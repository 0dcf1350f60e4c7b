"""What a rank has seen of the load and of its peers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    rank: int
    #: The rows that plans gave each local expert, or each slot. The layout by token is left out.
    rows_per_expert: list[int]
    #: The time spent waiting for each rank to join a call.
    waited_seconds: list[float]

    @property
    def straggler(self) -> int | None:
        """The rank that this one has waited for longest, if it has waited at all."""
        others = [
            (wait, rank) for rank, wait in enumerate(self.waited_seconds) if rank != self.rank
        ]
        longest, rank = max(others, default=(0.0, None))
        return rank if longest > 0 else None

    def __str__(self) -> str:
        rank = self.straggler
        waits = "no waits" if rank is None else f"{self.waited_seconds[rank]:.3g} s for rank {rank}"
        return f"rank {self.rank}: rows per expert {self.rows_per_expert}; longest wait: {waits}"
