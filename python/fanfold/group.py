"""The ranks of an expert-parallel layer, and the calls that move tokens between them."""

import concurrent.futures
import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist

from fanfold import _arguments, _core, _eager, _registered, _requests, _setup
from fanfold._endpoint import Endpoint
from fanfold._peers import LocalPeers, Peers
from fanfold.placement import Placement
from fanfold.plan import BY_TOKEN, Plan
from fanfold.quantised import QuantisedRows
from fanfold.report import Report

if TYPE_CHECKING:
    from fanfold._compiled import Compiled

Tensor = torch.Tensor
Device = torch.device | str | int | None

_DEFAULT_TIMEOUT = 600.0


def window_bytes_for(
    ranks: int, tokens: int, top_k: int, num_experts: int, row_bytes: int, masking: bool = False
) -> int:
    """The least window in which batches of up to `tokens` per rank travel in one piece.

    That is what lets a deferred call send at once, and what a group that masks needs.
    """
    return _core.window_bytes_for(ranks, tokens, top_k, num_experts, row_bytes, masking)


def find_domain_size(process_group: dist.ProcessGroup | None = None, device: Device = None) -> int:
    """How many consecutive ranks can share memory: a group's default `domain_size`. Collective."""
    peers = Peers(process_group, _arguments.device(device))
    return _core.find_domain_size(peers.bootstrap(), peers.device.index)


class Group:
    """One rank's end of a group. All ranks make the same calls in the same order.

    A group knows no hidden size, token count or expert count, so one serves a whole model.

    Args:
        process_group: The ranks, by default all. It only sets up, so any back end will do.
        device: By default the current GPU, or the CPU where there is none.
        sms: The SMs (threads, on the CPU) that a call may use.
        timeout: Seconds that any one wait for a peer may last.
        window_bytes: The memory through which this rank's tokens pass.
        on_timeout: "mask" goes on without a rank that times out, and warns; see `mask`.
        bulk_copies: False moves rows by vector access even on a GPU that has bulk copies.
        domain_size: So many consecutive ranks share memory, and NCCL (gloo on the CPU) joins such
            domains. By default, as many as can.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        device: Device = None,
        sms: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        window_bytes: int = _core.DEFAULT_WINDOW_BYTES,
        on_timeout: Literal["raise", "mask"] = "raise",
        bulk_copies: bool = True,
        domain_size: int | None = None,
    ) -> None:
        chosen = _arguments.device(device)
        _setup.refuse_capture(chosen)
        peers = Peers(process_group, chosen)
        settings = _setup.Settings(sms, timeout, window_bytes, on_timeout, bulk_copies, domain_size)
        self._attach(*_setup.connect(peers, settings), peers, window_bytes, None)

    @classmethod
    def local(
        cls,
        ranks: int,
        device: Device = None,
        sms: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        window_bytes: int = _core.DEFAULT_WINDOW_BYTES,
        on_timeout: Literal["raise", "mask"] = "raise",
        bulk_copies: bool = True,
    ) -> list["Group"]:
        """All ranks in this process, on one device. `fanfold.run` gives each a thread."""
        chosen = _arguments.device(device)
        _setup.refuse_capture(chosen)
        settings = _setup.Settings(sms, timeout, window_bytes, on_timeout, bulk_copies)
        groups, family = [], list[object]()
        for core, counters in _setup.local(ranks, chosen, settings):
            peers = LocalPeers(core.rank, core.num_ranks, chosen)
            groups.append(cls.__new__(cls))
            groups[-1]._attach(core, counters, peers, window_bytes, family)
        return groups

    def _attach(
        self,
        core: _core.Group,
        counters: _setup.Counters,
        peers: Peers | LocalPeers,
        window_bytes: int,
        family: list[object] | None,
    ) -> None:
        device = peers.device
        self._endpoint = Endpoint(core, device, counters.mask is not None)
        self._eager = _eager.Eager(self._endpoint)
        self._window_bytes = int(window_bytes)
        shared = _registered.SharedTensors(self._endpoint, peers)
        self._shared: _registered.SharedTensors | None = shared
        # Shared by the ranks of a local group. A late one may read the tensors of one that failed.
        self._family = family
        if family is not None:
            family.append(shared.held)
        self._own_thread: concurrent.futures.Executor | None = None
        self._own_stream: torch.cuda.Stream | None = None
        self.device = device
        self.rank = core.rank
        self.num_ranks = core.num_ranks
        self.domain_size = core.domain_size
        self.sms = core.sms
        #: With on_timeout="mask", int32 [ranks]. This rank leaves out those that are not zero.
        self.mask = counters.mask
        #: int64 [ranks]: nanoseconds that this rank has waited for each to join its calls.
        self.waited_ns = counters.waited_ns
        self._rows_per_expert = counters.rows_per_expert
        self._reported = torch.zeros(
            core.num_ranks + _core.MAX_EXPERTS, dtype=torch.int64, device="cpu"
        )

    @property
    def network_bytes(self) -> int:
        """Bytes that this rank has queued for other domains, leaving out a graph's replays."""
        return self._endpoint.core.network_bytes

    def _compiled(self) -> "Compiled":
        # Imported late, since it brings in PyTorch's compiler, which takes a second.
        from fanfold._compiled import Compiled

        return Compiled(self._endpoint.number, self.num_ranks, self.domain_size, self._window_bytes)

    def dispatch(
        self,
        x: Tensor | Sequence[Tensor],
        topk_ids: Tensor | Plan,
        num_experts: int | None = None,
        pad_multiple: int = 1,
        capacity: int | None = None,
        on_overflow: Literal["raise", "drop"] = "raise",
        *,
        layout: Literal["expert", "token", "strided"] = "expert",
        placement: Placement | None = None,
        values: Tensor | None = None,
        quantise: str | None = None,
        scale_layout: Literal["rows", "columns", "swizzled"] = "rows",
        global_scale: float | Tensor | None = None,
        defer: bool = False,
    ) -> tuple[Any, Plan]:
        """Gives each rank a row for every choice that names one of its experts.

        Args:
            x: [tokens, ...] of any type, or a tuple of such arrays.
            topk_ids: Integer [tokens, top-k] expert ids with -1 for none, a boolean
                [tokens, experts] map, or the plan of an earlier call.
            num_experts: Over all ranks. A map or a placement has its own.
            pad_multiple: Each expert's rows are padded with zero rows to a multiple of this.
            capacity: The rows to return. With it the call does not wait, and can be captured.
            on_overflow: What happens to rows beyond the capacity.
            layout: "token" gives one row per token and rank; see `Plan.local_experts`. "strided"
                gives [local experts, capacity, ...].
            placement: Which rank holds which experts, in place of equal consecutive runs.
            values: A number per choice, shaped like the routing, that travels with the rows.
            quantise: "fp8", "fp8-pow2", "fp8-ue8m0", "mxfp8" or "nvfp4" turns the first array's
                rows into `QuantisedRows`.
            scale_layout: For the scales of quantised rows, or else for the second array.
            global_scale: For "nvfp4"; the same on all ranks.
            defer: Only send. The results are ready, and the inputs free, after `receive`.

        Returns:
            The rows and the plan. The rows are a tuple if `x` is one or if there are `values`,
            which then come last, as float32.
        """
        device, is_tuple = self.device, isinstance(x, (tuple, list))
        options = num_experts, pad_multiple, capacity, on_overflow, layout, placement
        is_planned, compiles = isinstance(topk_ids, Plan), torch.compiler.is_compiling()
        try:
            if isinstance(topk_ids, Plan):
                plan, spec = topk_ids, topk_ids._spec
                if options != _requests.UNSET_PLAN_OPTIONS:
                    _requests.check_repeated_options(plan, options)
            else:
                routing = _arguments.routing(topk_ids, device)
                spec, table = _requests.plan_spec(routing, self.num_ranks, options)
            arrays: list[Any] = [*x] if is_tuple else [x]
            for array in arrays:
                _arguments.rows("x", array, device, (spec.num_tokens,), "tokens in the routing")
            if not arrays:
                raise ValueError("x is an empty tuple")
            if values is not None:
                values = _arguments.numbers(
                    "values", values, device, (spec.num_tokens, spec.num_columns)
                )
            narrowing = _requests.narrowing(arrays, quantise, scale_layout, global_scale)
            if defer and (compiles or (spec.capacity is None and not is_planned)):
                raise ValueError("defer needs a capacity or a plan, and cannot be compiled")
        except Exception:
            self.reject()
            raise

        count = len(arrays)
        calls = self._compiled() if compiles else self._eager
        if not is_planned:
            if spec.layout == BY_TOKEN:
                # The routing travels as one more array, so that servers know what each row chose.
                arrays.append(routing if routing.dtype == torch.bool else routing.long())
            plan = calls.plan(spec, routing, table, arrays, narrowing)
        rows: list[Any] = [*calls.fan_out(plan, arrays, values, narrowing, bool(defer))]
        if len(arrays) > count:
            plan._row_routing = rows.pop(count)
            plan._first_expert = self.rank * (spec.num_experts // self.num_ranks)
        if narrowing.format:
            rows = [QuantisedRows(rows[-2], rows[-1], rows[0], narrowing), *rows[1:-2]]
        return (tuple(rows) if is_tuple or values is not None else rows[0]), plan

    def combine(
        self,
        out: Tensor,
        plan: Plan,
        weights: Tensor | None = None,
        *,
        addend: Tensor | Sequence[Tensor] | None = None,
        invariant: bool = False,
        values: Tensor | None = None,
        into: Tensor | None = None,
        defer: bool = False,
    ) -> Any:
        """Sums each token's rows back onto its rank, in FP32 and in a fixed order.

        Args:
            out: bfloat16, float16 or float32, laid out as dispatch's rows.
            plan: From the dispatch that gave those rows.
            weights: A factor per choice, shaped like the routing.
            addend: One or two arrays like the result, with which each sum begins.
            invariant: Add all rows on the owner, so that no bit depends on the ranks or the batch.
            values: A number per row, which travels back to its choice.
            into: A contiguous array to hold the result, outside autograd.
            defer: Only send. The results are ready, and the inputs free, after `receive`.

        Returns:
            [tokens, ...]. With `values`, that and float32 values shaped like the routing.
        """
        compiles = torch.compiler.is_compiling()
        try:
            if not isinstance(plan, Plan):
                raise TypeError(f"plan must be a Plan, not {type(plan).__name__}")
            _arguments.rows("out", out, self.device, plan.row_shape, "rows in the plan")
            _arguments.summed("out", out)
            summing = _requests.summing(out, plan, weights, values, addend, invariant)
            if into is not None:
                _requests.like_the_sums("into", into, out, plan)
                if not into.is_contiguous() or _eager.tracks(
                    into, out, *summing[:2], *summing.addends
                ):
                    raise ValueError("into must be contiguous, and no input may need a gradient")
            if compiles and (defer or into is not None):
                raise ValueError("defer and into cannot be compiled")
        except Exception:
            self.reject()
            raise
        if compiles:
            tokens, returned = self._compiled().fold(plan, out, summing)
        else:
            tokens, returned = self._eager.fold(plan, out, summing, into, bool(defer))
        return tokens if values is None else (tokens, returned)

    def receive(self) -> None:
        """Finishes the deferred call, if there is one. Any other call does so first."""
        self._endpoint.receive()

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that peers can read in place, which saves dispatch or combine a copy.

        Collective, and slow like any set-up. Shapes may differ between ranks.
        """
        _setup.refuse_capture(self.device)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if self._shared is None:
            raise _core.Error("the group is closed")
        return self._shared.empty(shape, dtype)

    def reject(self) -> None:
        """Counts a call that this rank will not make, so that peers do not wait for it.

        For wrappers that check arguments themselves; fanfold's own checks already do it.
        """
        if not torch.compiler.is_compiling():
            self._endpoint.reject()

    def check(self) -> None:
        """Waits for queued calls and for the current stream, and raises what they reported."""
        self._endpoint.check()

    def report(self) -> Report:
        """The load and the waits since the last report. It waits as `check` does."""
        self.check()
        totals = torch.cat([self.waited_ns, self._rows_per_expert]).cpu()
        news, self._reported = totals - self._reported, totals
        rows = news[self.num_ranks :][: self._endpoint.core.most_segments]
        return Report(self.rank, rows.tolist(), (news[: self.num_ranks].double() / 1e9).tolist())

    def close(self) -> None:
        """Waits as `check` does, raises an error that no call has raised, and frees the window."""
        self._endpoint.close()
        self._shared = None

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        # Queued calls may wait for peers that will never come, and their error would hide this one.
        with contextlib.suppress(_core.Error):
            self._endpoint.core.cancel()
            self.close()

    def __repr__(self) -> str:
        return (
            f"Group(rank={self.rank}, ranks={self.num_ranks}, device={self.device}, sms={self.sms})"
        )
