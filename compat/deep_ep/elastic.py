"""DeepEP's second interface. docs/migrating.md lists how it differs from the original."""

from typing import Any, Literal

import torch
import torch.distributed as dist

import fanfold
from deep_ep._groups import Groups, barrier, long_ids, require, require_ids
from deep_ep._streams import CommStream
from deep_ep.elastic_handle import EPHandle, most_expanded_rows
from deep_ep.utils import EventHandle

Tensor = torch.Tensor
Ranks = dist.ProcessGroup | fanfold.Group


def get_physical_domain_size(group: Ranks) -> tuple[int, int]:
    """Domains, and ranks in each."""
    groups = Groups(group)
    size = groups.domain_size
    return groups.size // size, size


def get_logical_domain_size(group: Ranks, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    return get_physical_domain_size(group)


class ElasticBuffer:
    """`group` may also be a `fanfold.Group`, such as one rank of a local group."""

    def __init__(
        self,
        group: Ranks,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        require(
            num_cpu_bytes == 0, "num_cpu_bytes is for the engram calls, which are not supported"
        )
        timeout = max(num_cpu_timeout_secs, num_gpu_timeout_secs)
        self._comm = CommStream()
        self._groups = Groups(group, self._comm, timeout=timeout).connect()
        self._sums_once = not allow_multiple_reduction
        self.group, self.num_bytes = group, num_bytes or fanfold.DEFAULT_WINDOW_BYTES
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.num_allocated_qps = num_allocated_qps
        self.rank_idx, self.num_ranks = self._groups.rank, self._groups.size
        self.num_scaleup_ranks = size = self._groups.domain_size
        self.num_scaleout_ranks = self.num_ranks // size
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(self.rank_idx, size)

    @staticmethod
    def get_buffer_size_hint(
        group: Ranks,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return fanfold.DEFAULT_WINDOW_BYTES

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        return self._comm.stream

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    get_logical_domain_size = get_physical_domain_size

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *tuning: Any, **more: Any
    ) -> int:
        sms = self._groups.default().sms
        return max(sms + sms % 2, 4)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return 0

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        group = self._groups.default()
        barrier(group)
        if with_cpu_sync:
            group.check()

    def destroy(self) -> None:
        self._groups.close()

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (rows, their indices, their weights, handle, event)."""
        payloads = x if isinstance(x, tuple) else (x,)
        with self._groups.checking(x) as group:
            most = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            alignment, experts = expert_alignment or 1, num_experts or 0
            syncs = do_cpu_sync is not False
            if handle is not None:
                require(isinstance(handle, EPHandle), "handle is not from ElasticBuffer.dispatch")
                require(
                    topk_idx is None and not do_cpu_sync,
                    "a handle excludes topk_idx and do_cpu_sync",
                )
                require(
                    do_expand == handle.do_expand, f"the handle has do_expand={handle.do_expand}"
                )
            elif topk_idx is None or num_experts is None:
                raise ValueError("pass topk_idx and num_experts, or a handle")
            else:
                require_ids(topk_idx, len(payloads[0]))
                require(
                    syncs or len(topk_idx) <= most, f"{len(topk_idx)} tokens are more than {most}"
                )
        in_columns = use_tma_aligned_col_major_sf and len(payloads) > 1
        scale_layout: Literal["columns", "rows"] = "columns" if in_columns else "rows"
        # The expanded layout has a weight per row. The other has all of a token's weights.
        sent = payloads if do_expand or topk_weights is None else (*payloads, topk_weights)
        values = topk_weights if do_expand else None

        def plan_and_dispatch(ids: Tensor) -> tuple[tuple[Tensor, ...], EPHandle]:
            rows = self.num_ranks * most
            if do_expand:
                rows = most_expanded_rows(rows, ids.shape[1], experts // self.num_ranks, alignment)
            records = [self._groups.sources(len(ids), group.device)]
            if do_expand:
                records.append(long_ids(ids))
            arrays, plan = group.dispatch(
                (*sent, *records),
                ids,
                experts,
                pad_multiple=alignment if do_expand else 1,
                capacity=None if syncs else rows,
                layout="expert" if do_expand else "token",
                values=values,
                scale_layout=scale_layout,
            )
            end = len(sent) + len(records)
            made = EPHandle(
                plan,
                tensors=arrays[len(sent) : end],
                rank=self.rank_idx,
                num_ranks=self.num_ranks,
                did_sync=syncs,
                topk_idx=ids.clone() if do_handle_copy else ids,
                do_expand=do_expand,
                num_experts=experts,
                expert_alignment=alignment,
                num_max_tokens_per_rank=most,
                num_sms=num_sms or self.get_theoretical_num_sms(experts, ids.shape[1]),
            )
            if syncs:
                counts = made.num_unaligned_recv_tokens_per_expert.tolist()
                made.num_recv_tokens_per_expert_list = [n + -n % alignment for n in counts]
            return (*arrays[: len(sent)], *arrays[end:]), made

        def call() -> tuple[Any, ...]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            if handle is not None:
                used = handle
                arrays, _ = group.dispatch(
                    sent, used.plan, values=values, scale_layout=scale_layout
                )
            else:
                assert topk_idx is not None
                arrays, used = plan_and_dispatch(topk_idx)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(used.num_unaligned_recv_tokens_per_expert)
            rows = arrays[: len(payloads)] if isinstance(x, tuple) else arrays[0]
            indices = None if do_expand else used.plan.local_experts
            return rows, indices, None if topk_weights is None else arrays[-1], used

        inputs = topk_idx, topk_weights, handle
        return self._comm.run(call, group, inputs, async_with_compute_stream, previous_event)

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, ...]:
        """Returns (tokens, their weights, event)."""
        with self._groups.checking(x) as group:
            require(isinstance(handle, EPHandle), "handle is not from ElasticBuffer.dispatch")
            shape = handle.plan.row_shape + (() if handle.do_expand else handle.topk_idx.shape[1:])
            require(
                topk_weights is None or topk_weights.shape == shape,
                f"topk_weights must be {list(shape)}",
            )

        def call() -> tuple[Any, ...]:
            if previous_event_before_epilogue is not None:
                previous_event_before_epilogue.current_stream_wait()
            plan, expands = handle.plan, handle.do_expand
            values = topk_weights if expands else None
            result = group.combine(
                x, plan, addend=bias, invariant=expands and self._sums_once, values=values
            )
            if values is not None:
                return tuple(result)
            if topk_weights is None:
                return result, None
            # Only the rank that holds a slot's expert has its weight, so the sum selects it.
            return result, group.combine(topk_weights.where(plan.local_experts >= 0, 0), plan)

        inputs = topk_weights, handle
        return self._comm.run(call, group, inputs, async_with_compute_stream, previous_event)
