"""The low-latency calls of `Buffer`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import fanfold
from deep_ep._groups import TOKEN_BITS, Groups, barrier, histogram, require, require_ids, token_of
from deep_ep._streams import CommStream

Tensor = torch.Tensor
Hook = Callable[[], None]

#: The size hint is not told top-k, and this is the most that DeepEP allows.
_HINTED_TOP_K = 11
#: Each row carries its source along.
_SOURCE_BYTES = 16


@functools.cache
def _window_for(tokens: int, hidden: int, ranks: int, experts: int, top_k: int) -> int | None:
    """None if no window takes such a batch in one piece."""
    with contextlib.suppress(ValueError):
        return fanfold.window_bytes_for(ranks, tokens, top_k, experts, 2 * hidden + _SOURCE_BYTES)
    return None


class _Once:
    """A hook that lets go of its call's tensors when it has run."""

    def __init__(self, action: Hook) -> None:
        self._action: Hook | None = action

    def __call__(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()


class LowLatencyHandle:
    """Unpacks as (src_info, layout_range, most tokens, hidden, experts). The first two are worked
    out when they are read, since no client needs them."""

    def __init__(
        self, plan: fanfold.Plan, sources: Tensor, sizes: tuple[int, int, int], ranks: int
    ) -> None:
        self.plan, self.tensors, self.sizes, self._ranks = plan, (sources,), sizes, ranks

    def __iter__(self) -> Iterator[Any]:
        (sources,) = self.tensors
        real = (
            torch.arange(sources.shape[1], device=sources.device)
            < self.plan.tokens_per_expert[:, None]
        )
        counts = histogram((sources >> TOKEN_BITS).where(real, -1), self._ranks).long()
        layout_range = (counts.cumsum(1) - counts) << 32 | counts
        return iter((token_of(sources), layout_range, *self.sizes))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 5


class LowLatencyCalls:
    low_latency_mode: bool

    def __init__(self, groups: Groups, comm: CommStream, window_bytes: int) -> None:
        self._low_latency_groups, self._comm, self._window_bytes = groups, comm, window_bytes
        self._pending: Hook | None = None
        self._combine_buffers: dict[tuple[int, ...], Tensor] = {}

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        sizes = num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts
        return max(_window_for(*sizes, _HINTED_TOP_K) or 0, fanfold.DEFAULT_WINDOW_BYTES)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Nothing needs cleaning, so only the barrier is left."""
        self._finish_pending()
        barrier(self._low_latency_groups.default())

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (rows, rows per expert, handle, event, hook)."""
        groups, most = self._low_latency_groups, num_max_dispatch_tokens_per_rank
        with groups.checking(x) as group:
            self._begin(async_finish, return_recv_hook)
            require_ids(topk_idx, len(x))
            require(
                x.dim() == 2 and len(x) <= most,
                f"x has shape {list(x.shape)}; the most tokens are {most}",
            )
            require(round_scale or not use_ue8m0, "use_ue8m0 needs round_scale")
        sizes = most, x.shape[1], num_experts
        quantise = "fp8-ue8m0" if use_ue8m0 else "fp8-pow2" if round_scale else "fp8"

        def send() -> tuple[tuple[Any, ...], Hook]:
            (rows, sources), plan = group.dispatch(
                (x, groups.sources(len(x), group.device)),
                topk_idx,
                num_experts,
                capacity=groups.size * most,
                layout="strided",
                quantise=quantise if use_fp8 else None,
                scale_layout="columns" if use_fp8 else "rows",
                defer=return_recv_hook and self._fits(sizes, topk_idx),
            )
            counts = sources.new_empty(len(sources), dtype=torch.int32)

            def count() -> None:
                counts.copy_(plan.tokens_per_expert)
                if cumulative_local_expert_recv_stats is not None:
                    cumulative_local_expert_recv_stats.add_(counts)

            handle = LowLatencyHandle(plan, sources, sizes, groups.size)
            return (tuple(rows) if use_fp8 else rows, counts, handle), count

        return self._call(
            group, send, dispatch_wait_recv_cost_stats, async_finish, return_recv_hook
        )

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Any, ...]:
        """Returns (tokens, event, hook). `topk_idx` must be what the dispatch was given."""
        with self._low_latency_groups.checking(x) as group:
            self._begin(async_finish, return_recv_hook)
            require(isinstance(handle, LowLatencyHandle), "handle is not from low_latency_dispatch")
            require_ids(topk_idx, handle.plan.num_tokens)
            require(not (use_logfmt and zero_copy), "use_logfmt excludes zero_copy")
            rows = self.get_next_low_latency_combine_buffer(handle) if zero_copy else x

        def send() -> tuple[tuple[Any, ...], Hook]:
            defer = return_recv_hook and self._fits(handle.sizes, topk_idx)
            tokens = group.combine(
                rows, handle.plan, topk_weights, invariant=True, into=out, defer=defer
            )
            return (tokens,), lambda: None

        return self._call(group, send, combine_wait_recv_cost_stats, async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        shape = (*handle.plan.row_shape, handle.sizes[1])
        if shape not in self._combine_buffers:
            with torch.inference_mode(False):
                rows = handle.tensors[0].new_empty(shape, dtype=torch.bfloat16)
            self._combine_buffers[shape] = rows
        return self._combine_buffers[shape]

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        self._mask()[rank_to_mask].fill_(mask)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        mask_status.copy_(self._mask())

    def low_latency_clean_mask_buffer(self) -> None:
        self._mask().zero_()

    def _mask(self) -> Tensor:
        mask = self._low_latency_groups.default().mask
        if mask is None:
            raise ValueError("masks need a buffer made with enable_shrink=True")
        return mask

    def _fits(self, sizes: tuple[int, int, int], topk_idx: Tensor) -> bool:
        """Whether every rank's send is sure to take its input along, so the caller may reuse it."""
        most, hidden, experts = sizes
        groups = self._low_latency_groups
        needed = _window_for(most, hidden, groups.size, experts, topk_idx.shape[1])
        in_one_domain = groups.domain_size == groups.size
        return in_one_domain and needed is not None and needed <= self._window_bytes

    def _begin(self, async_finish: bool, return_recv_hook: bool) -> None:
        require(self.low_latency_mode, "this call needs a buffer made with low_latency_mode=True")
        require(not (async_finish and return_recv_hook), "return_recv_hook excludes async_finish")
        self._finish_pending()

    def _finish_pending(self) -> None:
        if self._pending is not None:
            self._pending()

    def _call(
        self,
        group: fanfold.Group,
        send: Callable[[], tuple[tuple[Any, ...], Hook]],
        wait_stats: Tensor | None,
        async_finish: bool,
        return_recv_hook: bool,
    ) -> tuple[Any, ...]:
        """`send` gives the results, and what is left to do once they have been received."""

        def call() -> tuple[Any, ...]:
            if wait_stats is not None:
                wait_stats.sub_(group.waited_ns)
            results, finish = send()
            stream = torch.cuda.current_stream() if group.device.type == "cuda" else None

            def receive() -> None:
                with torch.cuda.stream(stream):
                    group.receive()
                    finish()
                    if wait_stats is not None:
                        wait_stats.add_(group.waited_ns)

            self._pending = _Once(receive)
            if not return_recv_hook:
                self._pending()
            return results

        results = self._comm.run(call, group, (), async_finish)
        return *results, self._pending if return_recv_hook else None
