"""Hybrid-EP's interface. docs/migrating.md lists how it differs from the original."""

import dataclasses
import operator
import types
import warnings
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import fanfold
from deep_ep._groups import Groups, histogram, long_ids, on_host, require, require_ids

_LEAST_TOKENS = 512
_TOKEN_MULTIPLE = 64


@dataclasses.dataclass
class HybridEpConfigInstance:
    """Sizes that clients read back. None of them limits a call."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    num_of_ranks_per_node: int = 1
    num_of_nodes: int = 1
    pad_multiple: int = 0
    topk: int = 0


class _Route(NamedTuple):
    """The first entry of a handle."""

    plan: fanfold.Plan
    #: The rows in use, or all of them if the host has not waited to find out.
    used_rows: int


def indices_to_map(
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor | None,
    num_of_tokens: int,
    num_of_experts: int,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An index out of range means no expert. The weights of a repeated index add up."""
    require_ids(topk_idx, num_of_tokens)
    topk_idx = long_ids(topk_idx)
    routing_map = histogram(topk_idx, num_of_experts) > 0
    if topk_weights is None:
        return routing_map, None
    require(topk_weights.shape == topk_idx.shape, "topk_weights must have the shape of topk_idx")
    columns = topk_idx.clamp(0, num_of_experts - 1)
    weights = topk_weights.float().where(columns == topk_idx, 0)
    return routing_map, weights.new_zeros(routing_map.shape).scatter_add_(1, columns, weights)


def _with_rows(array: torch.Tensor, count: int, used_rows: int) -> torch.Tensor:
    """Clients may size their arrays differently from the plan, as long as the rows in use fit."""
    fewest = min(len(array), count)
    require(fewest >= used_rows, f"{fewest} rows are too few: the handle has {used_rows} rows")
    if len(array) >= count:
        return array[:count]
    return torch.cat([array, array.new_empty((count - len(array), *array.shape[1:]))])


def _route_of(handle: Any, length: int) -> _Route:
    is_ours = isinstance(handle, tuple | list) and len(handle) == length
    require(is_ours and isinstance(handle[0], _Route), "handle is not from the matching dispatch")
    route: _Route = handle[0]
    return route


def _warn_if_given(**deprecated: object) -> None:
    for name, value in deprecated.items():
        if value is not None:
            warnings.warn(f"{name} is deprecated", UserWarning, stacklevel=4)


class HybridEPBuffer:
    """`group` may also be a `fanfold.Group`, such as one rank of a local group."""

    _SHORT_HANDLE = 7
    _LONG_HANDLE = 11

    def __init__(
        self,
        group: dist.ProcessGroup | fanfold.Group,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
        num_of_hybrid_ep_ranks_per_nvlink_domain: int | None = None,
        use_mnnvl: bool | None = None,
    ) -> None:
        sms = max(num_sms_dispatch_api or 0, num_sms_combine_api or 0) or None
        self.runtime = Groups(group, sms=sms).connect()
        self.group = group
        self.rank, self.group_size = self.runtime.rank, self.runtime.size
        self.num_of_hybrid_ep_ranks_per_nvlink_domain = size = self.runtime.domain_size
        self.num_of_nodes = self.group_size // size
        self.node_rank, self.local_rank = divmod(self.rank, size)
        self._num_local_experts, self._use_fp8 = num_local_experts, use_fp8
        self.configurer = types.SimpleNamespace(
            buffer_config=HybridEpConfigInstance(
                num_of_ranks_per_node=size, num_of_nodes=self.num_of_nodes
            )
        )
        self.update_template_config(hidden_dim, max_num_of_tokens_per_rank, num_local_experts)

    def empty_jit_cache(self) -> None:
        """Nothing is compiled at run time, so there is no cache."""

    def update_template_config(
        self,
        hidden_dim: int | None = None,
        num_of_tokens_per_rank: int | None = None,
        num_local_experts: int | None = None,
        pad_multiple: int | None = None,
        use_fp8: bool | None = None,
        fuse_permute_dispatch: bool = False,
        **kwargs: Any,
    ) -> HybridEpConfigInstance:
        sizes = self.configurer.buffer_config
        tokens = max(num_of_tokens_per_rank or 0, _LEAST_TOKENS, sizes.max_num_of_tokens_per_rank)
        sizes.max_num_of_tokens_per_rank = tokens + -tokens % _TOKEN_MULTIPLE
        sizes.hidden_dim = max(sizes.hidden_dim, hidden_dim or 0)
        sizes.num_of_experts_per_rank = max(sizes.num_of_experts_per_rank, num_local_experts or 0)
        return HybridEpConfigInstance(
            hidden_dim or sizes.hidden_dim,
            sizes.max_num_of_tokens_per_rank,
            num_local_experts or self._num_local_experts,
            sizes.num_of_ranks_per_node,
            sizes.num_of_nodes,
            pad_multiple or 0,
        )

    def _routing(
        self,
        hidden: torch.Tensor,
        routing_map: torch.Tensor | None,
        probs: torch.Tensor | None,
        topk: tuple[torch.Tensor | None, torch.Tensor | None],
        experts: tuple[int | None, int],
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The map and the dense probabilities, from whichever form the caller gave."""
        (topk_idx, topk_weights), (stated, num_experts) = topk, experts
        require(
            stated in (None, num_experts),
            f"num_of_experts is {stated}, but the ranks hold {num_experts} experts",
        )
        if routing_map is not None:
            return routing_map.bool(), probs
        if topk_idx is None:
            return None, probs
        weights = topk_weights if probs is None else None
        routing_map, made = indices_to_map(topk_idx, weights, len(hidden), num_experts)
        return routing_map, made if probs is None else probs

    @staticmethod
    def _payloads(
        hidden: torch.Tensor, scaling_factor: torch.Tensor | None, use_fp8: bool
    ) -> tuple[torch.Tensor, ...]:
        if not use_fp8 or hidden.element_size() != 1:
            return (hidden,)
        if scaling_factor is None:
            raise ValueError("FP8 tokens need their scaling_factor")
        return hidden, scaling_factor

    @torch.no_grad()
    def dispatch_with_permute(
        self,
        *,
        hidden: torch.Tensor,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        use_fp8: bool | None = None,
        routing_map: torch.Tensor | None = None,
        probs: torch.Tensor | None = None,
        scaling_factor: torch.Tensor | None = None,
        num_permuted_tokens: int | torch.Tensor | None = None,
        pad_multiple: int | None = None,
        handle: tuple[Any, ...] | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
        num_dispatched_tokens: int | None = None,
        use_host_meta: bool | None = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Any, ...]:
        """Returns (tokens, probs, scales, tokens_per_expert, handle)."""
        with self.runtime.checking(hidden) as group:
            _warn_if_given(num_dispatched_tokens=num_dispatched_tokens, use_host_meta=use_host_meta)
            non_blocking = non_blocking if use_host_meta is None else not use_host_meta
            route = None if handle is None else _route_of(handle, self._LONG_HANDLE)
            local_experts = num_of_experts_per_rank or self._num_local_experts
            experts = route.plan.num_experts if route else local_experts * self.group_size
            routing_map, probs = self._routing(
                hidden, routing_map, probs, (topk_idx, topk_weights), (num_of_experts, experts)
            )
            fp8 = route is not None or (self._use_fp8 if use_fp8 is None else use_fp8)
            payloads = self._payloads(hidden, scaling_factor, fp8)
            count = None if num_permuted_tokens is None else operator.index(num_permuted_tokens)
            if route is not None:
                count = route.plan.num_rows if count is None else count
                require(count >= route.used_rows, f"num_permuted_tokens is below {route.used_rows}")
            else:
                require(routing_map is not None, "pass routing_map, topk_idx or handle")
                require(
                    count is not None or not non_blocking, "non_blocking needs num_permuted_tokens"
                )
                require(
                    not non_blocking or (count or 0) % (pad_multiple or 1) == 0,
                    f"num_permuted_tokens is {count}, not a multiple of "
                    f"pad_multiple {pad_multiple}",
                )

            tokens_per_expert = None
            if route is not None:
                arrays, _ = group.dispatch(payloads, route.plan, values=probs)
                if count is not None and count != route.plan.num_rows:
                    arrays = [_with_rows(array, count, route.used_rows) for array in arrays]
            else:
                assert routing_map is not None
                arrays, plan = group.dispatch(
                    payloads,
                    routing_map,
                    experts,
                    pad_multiple or 1,
                    count,
                    on_overflow="drop" if non_blocking else "raise",
                    values=probs,
                )
                tokens_per_expert = plan.offsets.long()
                tokens_per_expert[1:] -= plan.offsets[:-1]
                used_rows = plan.num_rows
                if not non_blocking:
                    group.check()
                    tokens_per_expert = on_host(tokens_per_expert)
                    used_rows = int(tokens_per_expert.sum())
                config = self.update_template_config(
                    hidden.shape[-1], len(hidden), local_experts, pad_multiple
                )
                overflow = (plan.num_dropped > 0).int().reshape(1)
                counts = plan.tokens_per_expert.int()
                handle = (
                    _Route(plan, used_rows),
                    *[None] * 6,
                    counts,
                    len(hidden),
                    config,
                    overflow,
                )
        scales = arrays[1] if len(payloads) > 1 else None
        return arrays[0], None if probs is None else arrays[-1], scales, tokens_per_expert, handle

    @torch.no_grad()
    def combine_with_unpermute(
        self,
        *,
        hidden: torch.Tensor,
        probs: torch.Tensor | None = None,
        handle: tuple[Any, ...] | None = None,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
        num_dispatched_tokens: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        with self.runtime.checking(hidden) as group:
            _warn_if_given(num_dispatched_tokens=num_dispatched_tokens)
            plan, used_rows = _route_of(handle, self._LONG_HANDLE)
            hidden = _with_rows(hidden, plan.num_rows, used_rows)
            probs = None if probs is None else _with_rows(probs, plan.num_rows, used_rows)
            result = group.combine(hidden, plan, values=probs)
        return (result, None) if probs is None else result

    @torch.no_grad()
    def dispatch(
        self,
        hidden: torch.Tensor,
        scaling_factor: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        num_of_experts: int | None = None,
        probs: torch.Tensor | None = None,
        routing_map: torch.Tensor | None = None,
        num_dispatched_tokens_tensor: torch.Tensor | None = None,
        num_dispatched_tokens: int | None = None,
        handle: tuple[Any, ...] | None = None,
        num_of_tokens_per_rank: int | None = None,
    ) -> tuple[Any, ...]:
        """One row per token and rank. Returns (tokens, probs, scales, handle)."""
        experts = self._num_local_experts * self.group_size
        with self.runtime.checking(hidden) as group:
            route = None if handle is None else _route_of(handle, self._SHORT_HANDLE)
            routing_map, probs = self._routing(
                hidden, routing_map, probs, (topk_idx, topk_weights), (num_of_experts, experts)
            )
            require(route or routing_map is not None, "pass routing_map, topk_idx or handle")
            payloads = self._payloads(hidden, scaling_factor, self._use_fp8 or route is not None)
            sent = payloads if probs is None else (*payloads, probs.float())

            if route is not None:
                arrays, _ = group.dispatch(sent, route.plan)
            else:
                assert routing_map is not None
                arrays, plan = group.dispatch(
                    sent, routing_map, experts, capacity=num_dispatched_tokens, layout="token"
                )
                count = torch.empty(1, dtype=torch.int32, pin_memory=hidden.is_cuda)
                count.copy_(plan.offsets, non_blocking=num_dispatched_tokens is not None)
                config = self.update_template_config(hidden.shape[-1], len(hidden))
                route = _Route(plan, plan.num_rows)
                handle = (route, None, None, count, plan.local_experts, len(hidden), config)
        scales = arrays[1] if len(payloads) > 1 else None
        return arrays[0], None if probs is None else arrays[-1], scales, handle

    @torch.no_grad()
    def combine(
        self,
        hidden: torch.Tensor,
        probs: torch.Tensor | None = None,
        handle: tuple[Any, ...] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        with self.runtime.checking(hidden) as group:
            plan, used_rows = _route_of(handle, self._SHORT_HANDLE)
            hidden = _with_rows(hidden, plan.num_rows, used_rows)
            probs = None if probs is None else _with_rows(probs.float(), plan.num_rows, used_rows)
            return group.combine(hidden, plan), None if probs is None else group.combine(
                probs, plan
            )
