"""DeepEP's first interface. docs/migrating.md lists how it differs from the original."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

import fanfold
from deep_ep._groups import TOKEN_BITS, Groups, histogram, long_ids, require, require_ids, token_of
from deep_ep._streams import CommStream
from deep_ep.low_latency import LowLatencyCalls
from deep_ep.utils import Config, EventHandle, EventOverlap

Tensor = torch.Tensor

_RANKS_PER_NODE = 8


class _Handle(Sequence[Any]):
    """Upstream's six entries, of which the ring's own are None. The others are worked out when they
    are read, since no client needs them."""

    def __init__(self, plan: fanfold.Plan, sources: Tensor, in_rank: Tensor, rank: int) -> None:
        self.plan, self.tensors, self._rank = plan, (sources, in_rank), rank

    def __iter__(self) -> Iterator[Any]:
        sources, in_rank = self.tensors
        ranks = in_rank.shape[1]
        prefix = sources.new_zeros((ranks, ranks), dtype=torch.int32)
        owners = (sources >> TOKEN_BITS).where(_real_rows(self.plan), -1)
        prefix[:, self._rank] = histogram(owners, ranks).cumsum(0)
        return iter((prefix, None, None, token_of(sources), in_rank, None))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 6


def _real_rows(plan: fanfold.Plan) -> Tensor:
    count = plan.tokens_per_expert[0]
    return torch.arange(plan.num_rows, device=count.device) < count


class Buffer(LowLatencyCalls):
    """`group` may also be a `fanfold.Group`, such as one rank of a local group."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | fanfold.Group,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        require(group is not None, "pass a torch.distributed group: comm= is not supported")
        self.group, self.explicitly_destroy = group, explicitly_destroy
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self._comm, self._scratch = CommStream(), dict[bool, Tensor]()

        window = max(fanfold.DEFAULT_WINDOW_BYTES, num_rdma_bytes if low_latency_mode else 0)
        self._groups = groups = Groups(group, self._comm, sms=Buffer.num_sms, window_bytes=window)
        self.rank, self.group_size = groups.rank, groups.size
        if low_latency_mode and enable_shrink:
            # Only small batches can go on without a rank, and each rank needs its own share of the
            # inbox. Normal calls keep their own group.
            window = max(window, num_rdma_bytes * groups.size)
            groups = Groups(
                group,
                self._comm,
                sms=Buffer.num_sms,
                window_bytes=window,
                on_timeout="mask",
                timeout=100,
            )
        super().__init__(groups.connect(), self._comm, window)

    def destroy(self) -> None:
        self._groups.close()
        self._low_latency_groups.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """For buffers that are made afterwards."""
        require(new_num_sms > 0, f"the SM count is {new_num_sms}; it must be positive")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._comm.stream

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """Memory of the stated size that no call uses, so clearing it is always safe."""
        if use_rdma_buffer not in self._scratch:
            num_bytes = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
            device = self._low_latency_groups.default().device
            with torch.inference_mode(False):
                scratch = torch.zeros(num_bytes, dtype=torch.uint8, device=device)
            self._scratch[use_rdma_buffer] = scratch
        elements = self._scratch[use_rdma_buffer].view(dtype)[offset:]
        return elements if size is None else elements[: torch.Size(size).numel()].view(size)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns tokens per rank, per node and per expert, is_token_in_rank and an event."""
        ranks = self.group_size
        # The dispatch that was to follow will not, and the peers must not pair theirs with another.
        with self._groups.checking(topk_idx) as group:
            require_ids(topk_idx)
            _require_even(num_experts, ranks)

        def call() -> tuple[Any, ...]:
            ids = long_ids(topk_idx)
            servers = ids // (num_experts // ranks)
            in_rank = (servers[..., None] == torch.arange(ranks, device=servers.device)).any(1)
            per_node = None
            if ranks > _RANKS_PER_NODE:
                in_node = histogram(servers // _RANKS_PER_NODE, -(-ranks // _RANKS_PER_NODE)) > 0
                per_node = in_node.sum(0, dtype=torch.int32)
            per_expert = histogram(ids.flatten(), num_experts)
            return in_rank.sum(0, dtype=torch.int32), per_node, per_expert, in_rank

        return self._comm.run(call, group, [topk_idx], async_finish, previous_event)

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        handle: Sequence[Any] | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (rows, their indices, their weights, tokens per expert, handle, event)."""
        with self._groups.checking(x) as group:
            require(
                (topk_idx is None) == (topk_weights is None),
                "pass topk_idx and topk_weights, or neither",
            )
            require(expert_alignment >= 1, f"expert_alignment is {expert_alignment}")
            if handle is not None:
                require(topk_idx is None, "a dispatch with a handle takes no topk_idx")
                plan = _plan_of(handle)
            else:
                tokens = len(x[0] if isinstance(x, tuple) else x)
                _check_layout(
                    self.group_size, tokens, is_token_in_rank, num_tokens_per_expert, topk_idx
                )
                require(
                    topk_idx is not None or not num_worst_tokens, "num_worst_tokens needs topk_idx"
                )
                is_captured = (
                    group.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
                )
                require(
                    num_worst_tokens > 0 or not is_captured,
                    "a dispatch without num_worst_tokens waits for its counts, so a CUDA graph "
                    "cannot capture it",
                )

        def call() -> tuple[Any, ...]:
            if handle is not None:
                return group.dispatch(x, plan)[0], None, None, None, None
            assert is_token_in_rank is not None
            assert num_tokens_per_expert is not None
            topk = (
                ()
                if topk_idx is None or topk_weights is None
                else (long_ids(topk_idx), topk_weights)
            )
            counts = [] if num_worst_tokens else _receive_counts(group, num_tokens_per_expert)
            *arrays, new_handle = self._route(
                group,
                x,
                topk,
                is_token_in_rank,
                len(num_tokens_per_expert),
                num_worst_tokens or None,
            )
            return *arrays, [count + -count % expert_alignment for count in counts], new_handle

        inputs = x, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights
        return self._comm.run(call, group, inputs, async_finish, previous_event)

    def _route(
        self,
        group: fanfold.Group,
        x: Tensor | tuple[Tensor, Tensor],
        topk: tuple[Tensor, ...],
        in_rank: Tensor,
        num_experts: int,
        capacity: int | None,
    ) -> tuple[Any, ...]:
        """Returns (rows, their indices, their weights, handle)."""
        # Naming each rank's first expert gives one row per rank, and sums in rank order.
        each = num_experts // self.group_size
        ids = torch.arange(0, num_experts, each, device=group.device).where(in_rank.bool(), -1)
        if topk and topk[0].shape[1]:
            # Planning then finds an index that is out of range, and tells every rank.
            least, most = topk[0].aminmax(dim=1)
            ids[:, 0] = most.where(most >= num_experts, least.where(least < -1, ids[:, 0]))
        payloads = x if isinstance(x, tuple) else (x,)
        sources = self._groups.sources(len(ids), group.device)
        arrays, plan = group.dispatch(
            (*payloads, sources, *topk), ids, num_experts, capacity=capacity
        )
        rows, (sources, *topk_rows) = arrays[: len(payloads)], arrays[len(payloads) :]

        indices = weights = None
        if topk_rows:
            is_local = topk_rows[0] // each == self.rank
            if capacity is not None:
                is_local &= _real_rows(plan)[:, None]
            indices = (topk_rows[0] - self.rank * each).where(is_local, -1)
            weights = topk_rows[1].where(is_local, 0)
        handle = _Handle(plan, sources, in_rank, self.rank)
        return rows if isinstance(x, tuple) else rows[0], indices, weights, handle

    def combine(
        self,
        x: Tensor,
        handle: Sequence[Any],
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (tokens, their weights, event)."""
        with self._groups.checking(x) as group:
            plan = _plan_of(handle)

        def call() -> tuple[Any, ...]:
            tokens = group.combine(x, plan, addend=bias)
            return tokens, None if topk_weights is None else group.combine(topk_weights, plan)

        return self._comm.run(call, group, (), async_finish, previous_event)


def _plan_of(handle: object) -> fanfold.Plan:
    if not isinstance(handle, _Handle):
        raise ValueError("handle is not from Buffer.dispatch")
    return handle.plan


def _require_even(experts: int, ranks: int) -> None:
    require(
        experts > 0 and experts % ranks == 0, f"{experts} experts do not divide among {ranks} ranks"
    )


def _check_layout(
    ranks: int,
    tokens: int,
    in_rank: Tensor | None,
    per_expert: Tensor | None,
    topk_idx: Tensor | None,
) -> None:
    if in_rank is None or per_expert is None:
        raise ValueError("pass is_token_in_rank and num_tokens_per_expert, or a handle")
    require(in_rank.shape[1:] == (ranks,), f"is_token_in_rank must be [tokens, {ranks}]")
    require(len(in_rank) == tokens, f"x has {tokens} tokens, and is_token_in_rank {len(in_rank)}")
    _require_even(len(per_expert), ranks)
    if topk_idx is not None:
        require_ids(topk_idx, len(in_rank))


def _receive_counts(group: fanfold.Group, per_expert: Tensor) -> list[int]:
    """What all ranks send to each local expert."""
    ranks = group.num_ranks
    ids = torch.arange(ranks, device=group.device)[:, None] * (len(per_expert) // ranks)
    rows, _ = group.dispatch(
        per_expert.int().reshape(ranks, -1), ids, len(per_expert), capacity=ranks
    )
    counts: list[int] = rows.sum(0).tolist()
    return counts
