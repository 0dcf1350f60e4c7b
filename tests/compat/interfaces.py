"""The four ways through deep_ep behind one face, so that one test serves them all."""

import torch

import deep_ep
import reference
from compat.buffers import full_dispatch
from reference import assert_same_bits


class Interface:
    layout = "expert"

    def round_trip(self, x, ids, experts, **options):
        rows, handle = self.dispatch(x, ids, experts, **options)
        return rows, self.combine(rows, handle)

    @classmethod
    def layouts(cls, case, most):
        return reference.layouts(case.routings, case.num_experts, kind=cls.layout)

    @classmethod
    def check(cls, case, results, most=None):
        """Tokens are small integers, so that with no experts in between each sum is exact."""
        layouts = cls.layouts(case, most or max(case.tokens))
        for rank, (rows, y) in enumerate(results):
            layout = layouts[rank]
            rows = rows.cpu().flatten(0, -2)[: len(layout.sources)]
            found = rows.index_fill(0, torch.tensor(layout.gaps).long(), 0)
            assert_same_bits(found, reference.dispatch(case.x, layout))
            sources = [s[1] for each in layouts for s in each.sources if s and s[0] == rank]
            copies = torch.tensor(sources).long().bincount(minlength=case.tokens[rank])
            assert torch.equal(y.cpu(), case.x[rank] * copies[:, None])


class Hybrid(Interface):
    def __init__(self, group):
        self.buffer = deep_ep.HybridEPBuffer(group, 1, 1, 1)

    def dispatch(self, x, ids, experts, most=None, waits=True):
        ranks = self.buffer.group_size
        rows, *_, handle = self.buffer.dispatch_with_permute(
            hidden=x,
            topk_idx=ids,
            num_of_experts=experts,
            num_of_experts_per_rank=experts // ranks,
            non_blocking=not waits,
            num_permuted_tokens=None if waits else ranks * most * ids.shape[1],
        )
        return rows, handle

    def again(self, x, handle):
        return self.buffer.dispatch_with_permute(hidden=x, handle=handle)[0]

    def combine(self, rows, handle):
        return self.buffer.combine_with_unpermute(hidden=rows, handle=handle)[0]


class Normal(Interface):
    layout = "token"

    def __init__(self, group):
        self.buffer = deep_ep.Buffer(group)

    def dispatch(self, x, ids, experts, most=None, waits=True):
        worst = 0 if waits else self.buffer.group_size * most
        weights = torch.ones_like(ids, dtype=torch.float32)
        rows, *_, handle = full_dispatch(
            self.buffer, x, ids, weights, experts, True, num_worst_tokens=worst
        )
        return rows, handle

    def again(self, x, handle):
        return self.buffer.dispatch(x, handle)[0]

    def combine(self, rows, handle):
        y, _, event = self.buffer.combine(rows, handle, async_finish=True)
        with event:
            return y


class LowLatency(Interface):
    layout = "strided"

    def __init__(self, group):
        self.buffer = deep_ep.Buffer(group, low_latency_mode=True)

    @classmethod
    def layouts(cls, case, most):
        capacity = case.ranks * max(most, 1)
        return reference.layouts(case.routings, case.num_experts, 1, capacity, cls.layout)

    def dispatch(self, x, ids, experts, most, waits=False):
        rows, _, handle, _, hook = self.buffer.low_latency_dispatch(
            x, ids, max(most, 1), experts, use_fp8=False, return_recv_hook=True
        )
        hook()
        return rows, (handle, ids)

    def combine(self, rows, handle):
        handle, ids = handle
        weights = torch.ones_like(ids, dtype=torch.float32)
        return self.buffer.low_latency_combine(rows, ids, weights, handle)[0]


class Elastic(Interface):
    def __init__(self, group):
        self.buffer = deep_ep.ElasticBuffer(group)

    def dispatch(self, x, ids, experts, most=None, waits=True):
        rows, _, _, handle, _ = self.buffer.dispatch(
            x,
            ids,
            num_experts=experts,
            num_max_tokens_per_rank=most,
            do_expand=True,
            do_cpu_sync=waits,
        )
        return rows, handle

    def again(self, x, handle):
        return self.buffer.dispatch(x, handle=handle, do_expand=True)[0]

    def combine(self, rows, handle):
        return self.buffer.combine(rows, handle)[0]


INTERFACES = [Hybrid, Normal, LowLatency, Elastic]
