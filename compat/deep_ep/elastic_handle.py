"""The handle of `ElasticBuffer`. Its tensors are worked out when they are read."""

from dataclasses import dataclass, field

import torch

import fanfold
from deep_ep._groups import TOKEN_BITS, histogram, token_of

Tensor = torch.Tensor


@dataclass
class EPHandle:
    plan: fanfold.Plan
    #: Each row's source, and in the expanded layout its token's indices.
    tensors: tuple[Tensor, ...]
    rank: int
    num_ranks: int
    did_sync: bool
    topk_idx: Tensor
    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    num_recv_tokens_per_expert_list: list[int] = field(default_factory=list)

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        if self.do_expand:
            return self.plan.tokens_per_expert.int()
        return histogram(self.plan.local_experts.flatten(), self.num_experts // self.num_ranks)

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        counts = self.num_unaligned_recv_tokens_per_expert
        aligned = counts + -counts % self.expert_alignment
        ends = aligned.cumsum(0, dtype=torch.int32)
        return ends - aligned + counts if self.do_expand else ends

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        owners = (self.tensors[0] >> TOKEN_BITS).where(self._leads_its_token(), -1)
        return histogram(owners, self.num_ranks).cumsum(0, dtype=torch.int32)

    @property
    def num_recv_tokens(self) -> int:
        if not self.do_expand:
            return self.plan.num_rows
        if self.did_sync:
            return int(self._leads_its_token().sum())
        return self.num_ranks * self.num_max_tokens_per_rank

    @property
    def num_expanded_tokens(self) -> int:
        if self.did_sync:
            return sum(self.num_recv_tokens_per_expert_list)
        return most_expanded_rows(
            self.num_ranks * self.num_max_tokens_per_rank,
            self.topk_idx.shape[1],
            self.num_experts // self.num_ranks,
            self.expert_alignment,
        )

    @property
    def recv_src_metadata(self) -> Tensor:
        """[tokens, 2 + top-k]. Reading it waits for the device."""
        sources = self.tensors[0]
        metadata = sources.new_full(
            (self.num_recv_tokens, 2 + self.topk_idx.shape[1]), -1, dtype=torch.int32
        )
        tokens = sources[self._leads_its_token()].sort().values
        owners, indices = tokens >> TOKEN_BITS, token_of(tokens)
        metadata[: len(tokens), 0] = owners * self.num_max_tokens_per_rank + indices
        if self.do_expand:
            rows, slots = self._slots().nonzero(as_tuple=True)
            metadata[torch.searchsorted(tokens, sources[rows]), 2 + slots] = rows.int()
        return metadata

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """Upstream's routing record. Here that is the plan, which these indices made."""
        return self.topk_idx

    def _rows(self) -> Tensor:
        return torch.arange(self.plan.num_rows, dtype=torch.int32, device=self.topk_idx.device)

    def _slots(self) -> Tensor:
        """In the expanded layout, bool [rows, top-k]: which choice of its token each row is."""
        rows, each = self._rows(), self.num_experts // self.num_ranks
        experts = torch.searchsorted(self.plan.offsets, rows, right=True).clamp(max=each - 1)
        real = rows < self.psum_num_recv_tokens_per_expert[experts]
        return (self.tensors[1] == (experts + self.rank * each)[:, None]) & real[:, None]

    def _leads_its_token(self) -> Tensor:
        """True for one row of each token that this rank received."""
        if not self.do_expand:
            return self._rows() < self.plan.tokens_per_expert
        is_local = self.tensors[1] // (self.num_experts // self.num_ranks) == self.rank
        return (self._slots() & (is_local.cumsum(1) == 1)).any(1)


def most_expanded_rows(tokens: int, top_k: int, local_experts: int, alignment: int) -> int:
    rows = tokens * min(top_k, local_experts) + (alignment - 1) * local_experts
    return rows + -rows % alignment
