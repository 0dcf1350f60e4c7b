"""The ranks of an expert-parallel layer, and the calls that move tokens between them."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.distributed.device_mesh import DeviceMesh

from fanfold import _core, _registered, _setup
from fanfold._devices import Device, choose_device
from fanfold._eager import Eager
from fanfold._gradients import FORWARD, NOT_QUANTISED, Options, Origin, Quantising
from fanfold._peers import LocalPeers, Peers
from fanfold._registry import CORES
from fanfold.placement import Placement
from fanfold.plan import Plan
from fanfold.report import Report

Tensor = torch.Tensor

_DEFAULT_TIMEOUT = 600.0


def _compiled() -> ModuleType:
    # Imported late, since it brings in PyTorch's compiler, which takes a second.
    from fanfold import _compiled

    return _compiled


def window_bytes_for(
    ranks: int, tokens: int, top_k: int, num_experts: int, row_bytes: int, masking: bool = False
) -> int:
    """The least window in which batches of up to `tokens` per rank travel in one piece.

    That is what lets a deferred call send at once, and what a group that masks needs.
    """
    return _core.window_bytes_for(ranks, tokens, top_k, num_experts, row_bytes, masking)


def find_domain_size(
    process_group: dist.ProcessGroup | None = None,
    device: Device = None,
    timeout: float = _DEFAULT_TIMEOUT,
) -> int:
    """How many consecutive ranks can share memory: a group's default `domain_size`. Collective."""
    peers = Peers(process_group, choose_device(device), timeout)
    peers.begin("find_domain_size")
    return _core.find_domains(peers.bootstrap(), peers.device.index).size


class Group:
    """One rank's end of a group. All ranks make the same calls in the same order.

    A group knows no hidden size, token count or expert count, so one serves a whole model.

    Args:
        process_group: The ranks, by default all, or a mesh of one dimension. It only sets up, so
            any back end will do.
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
        process_group: dist.ProcessGroup | DeviceMesh | None = None,
        device: Device = None,
        sms: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        window_bytes: int = _core.DEFAULT_WINDOW_BYTES,
        on_timeout: Literal["raise", "mask"] = "raise",
        bulk_copies: bool = True,
        domain_size: int | None = None,
    ) -> None:
        is_mesh = isinstance(process_group, DeviceMesh) and device is None
        chosen = choose_device(process_group.device_type if is_mesh else device)  # type: ignore[union-attr]
        _setup.refuse_capture(chosen)
        peers = Peers(process_group, chosen, timeout)
        settings = _setup.Settings(sms, timeout, window_bytes, on_timeout, bulk_copies, domain_size)
        self._attach(*_setup.connect(peers, settings), peers, settings, None)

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
        chosen = choose_device(device)
        _setup.refuse_capture(chosen)
        settings = _setup.Settings(sms, timeout, window_bytes, on_timeout, bulk_copies)
        groups, family = [], object()
        for core, state in _setup.local(ranks, chosen, settings):
            peers = LocalPeers(core.rank, core.num_ranks, chosen)
            groups.append(cls.__new__(cls))
            groups[-1]._attach(core, state, peers, settings, family)
        return groups

    def _attach(
        self,
        core: _core.Group,
        state: _setup.State,
        peers: Peers | LocalPeers,
        settings: _setup.Settings,
        family: object,
    ) -> None:
        device = peers.device
        self._core = CORES[core.number] = core
        self._number = core.number
        self._eager = Eager(core, device)
        self._window_bytes, self._timeout = int(settings.window_bytes), float(settings.timeout)
        self._shared: _registered.SharedTensors | None = _registered.SharedTensors(
            core, peers, state.registered
        )
        #: What the ranks of a local group have in common, or None.
        self._family = family
        self.device = device
        self.rank = core.rank
        self.num_ranks = core.num_ranks
        self.domain_size = core.domain_size
        self.sms = core.sms
        #: With on_timeout="mask", int32 [ranks]. This rank leaves out those that are not zero.
        self.mask = state.mask
        #: int64 [ranks]: nanoseconds that this rank has waited for each to join its calls.
        self.waited_ns = state.waited_ns
        self._rows_per_expert = state.rows_per_expert
        self._reported = torch.zeros(
            core.num_ranks + _core.MAX_EXPERTS, dtype=torch.int64, device="cpu"
        )

    @property
    def mesh(self) -> DeviceMesh | None:
        """The ranks as DTensors know them, or None in a local group."""
        if self._shared is None:
            raise _core.Error("the group is closed")
        return self._shared.peers.mesh

    @property
    def network_bytes(self) -> int:
        """Bytes that this rank has queued for other domains, leaving out a graph's replays."""
        return self._core.network_bytes

    def dispatch(
        self,
        x: Tensor | Sequence[Tensor],
        topk_ids: Tensor | Plan,
        num_experts: int | None = None,
        pad_multiple: int | None = None,
        capacity: int | None = None,
        on_overflow: Literal["raise", "drop"] | None = None,
        *,
        layout: Literal["expert", "token", "strided"] | None = None,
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
                [tokens, experts] map, or the plan of an earlier call. A plan fixes the next five
                options and the placement.
            num_experts: Over all ranks. A map or a placement has its own.
            pad_multiple: Each expert's rows are padded with zero rows to a multiple of this.
            capacity: The rows to return. With it the call does not wait, and can be captured.
            on_overflow: What happens to rows beyond the capacity; "raise" by default.
            layout: "expert" by default. "token" gives one row per token and rank; see
                `Plan.local_experts`. "strided" gives [local experts, capacity, ...].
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
        is_tuple = isinstance(x, (tuple, list))
        arrays = [*x] if is_tuple else [x]
        table = placement._table if isinstance(placement, Placement) else placement
        options = num_experts, pad_multiple, capacity, on_overflow, layout, table
        quantising = quantise, scale_layout, global_scale
        rows, plan = self._dispatch(arrays, topk_ids, options, values, quantising, defer)
        return (tuple(rows) if is_tuple or values is not None else rows[0]), plan

    def _dispatch(
        self,
        arrays: list[Any],
        route: Any,
        options: Options,
        values: Any = None,
        quantising: Quantising = NOT_QUANTISED,
        defer: Any = False,
        origin: Origin = FORWARD,
    ) -> Any:
        if is_dynamo_compiling() or is_exporting():
            return _compiled().dispatch(
                self, arrays, route, options, values, quantising, defer, origin
            )
        return self._eager.dispatch(arrays, route, options, values, quantising, defer, origin)

    def _plan_uncounted(self, ids: Tensor, num_experts: int) -> Plan:
        """A plan for fanfold's own traffic, which `report` does not count as experts' load."""
        counted = self._rows_per_expert.clone()
        plan: Plan = self.dispatch(ids[:, :0], ids, num_experts)[1]
        self._rows_per_expert.copy_(counted)
        return plan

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
        addends = (
            () if addend is None else addend if isinstance(addend, (tuple, list)) else [addend]
        )
        arguments = out, plan, weights, values, addends, invariant, into, defer
        if is_dynamo_compiling() or is_exporting():
            results = _compiled().combine(self, *arguments)
        else:
            results = self._eager.combine(*arguments)
        return results[0] if values is None else results

    def receive(self) -> None:
        """Finishes the deferred call, if there is one, and makes the current stream wait for it.

        Any other call does so first.
        """
        self._core.receive()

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
        if is_dynamo_compiling() or is_exporting():
            _compiled().reject(self)
        else:
            self._core.reject()

    @contextlib.contextmanager
    def rejecting(self) -> Iterator[None]:
        """For a wrapper's whole call: if the block raises, that counts as one refused call."""
        refused = self._core.num_refused
        try:
            yield
        except BaseException:
            if self._core.num_refused == refused:
                self._core.reject()
            raise

    def _refuse(self, kind: type[Exception], message: str) -> NoReturn:
        """Counts a call that a module refuses, in compiled code too, and raises."""
        if is_dynamo_compiling() or is_exporting():
            _compiled().leave_graph(self, message)
            _compiled().eagerly(self._core, "reject")
        else:
            self._core.reject()
        raise kind(message)

    def check(self) -> None:
        """Waits for queued calls and for the current stream, and raises what they reported."""
        self._core.check()

    def report(self) -> Report:
        """The load and the waits since the last report. It waits as `check` does."""
        self.check()
        totals = torch.cat([self.waited_ns, self._rows_per_expert]).cpu()
        news, self._reported = totals - self._reported, totals
        rows = news[self.num_ranks :][: self._core.most_segments]
        return Report(self.rank, rows.tolist(), (news[: self.num_ranks].double() / 1e9).tolist())

    def close(self) -> None:
        """Waits as `check` does, raises an error that no call has raised, and frees the window."""
        try:
            self._core.close()
        finally:
            if not self._core.is_open:
                self._shared = None

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        # Queued calls may wait for peers that will never come, and their error would hide this one.
        with contextlib.suppress(_core.Error):
            self._core.cancel()
            self.close()

    def __repr__(self) -> str:
        return (
            f"Group(rank={self.rank}, ranks={self.num_ranks}, device={self.device}, sms={self.sms})"
        )
