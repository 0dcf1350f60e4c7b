"""The ranks of an expert-parallel layer, and the calls that move tokens between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from fanfold import _arguments, _autograd, _core, _registered
from fanfold._endpoint import Endpoint
from fanfold._peers import Peers
from fanfold.plan import Plan, PlanOptions

Device = torch.device | str | int | None

_DEFAULT_TIMEOUT = 600.0
_LAYOUTS = ("expert", "token")
_BY_TOKEN = _LAYOUTS.index("token")
_UNSET_OPTIONS = (None, 1, None, "raise", "expert")


def _group_options(
    num_ranks: int,
    device: torch.device,
    sms: int | None,
    timeout: float,
    window_bytes: int,
    bulk_copies: bool,
) -> _core.Options:
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {type(timeout).__name__}")
    options = _core.Options(
        device.index,
        None if sms is None else _arguments.integer("sms", sms, bits=32),
        float(timeout),
        _arguments.integer("window_bytes", window_bytes),
        bool(bulk_copies),
    )
    _core.check_options(num_ranks, options)
    return options


class Group:
    """One rank's end of a group. All ranks make the same calls in the same order.

    A group knows no hidden size, token count or expert count, so one serves a whole model.

    Args:
        process_group: The ranks, by default all. It is used only to set up, so any back end will do.
        device: By default the current GPU, or the CPU where there is none.
        sms: The SMs (threads, on the CPU) that a call may use.
        timeout: Seconds that any one wait for a peer may last.
        window_bytes: The memory through which this rank's tokens pass.
        bulk_copies: False moves rows by vector access even on a GPU that has bulk copies.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        device: Device = None,
        sms: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        window_bytes: int = _core.DEFAULT_WINDOW_BYTES,
        bulk_copies: bool = True,
    ) -> None:
        chosen = _arguments.device(device)
        _refuse_capture(chosen)
        peers = Peers(process_group, chosen)
        options = peers.attempt(
            lambda: _group_options(peers.num_ranks, chosen, sms, timeout, window_bytes, bulk_copies)
        )
        peers.agree("the kind of device", chosen.type)
        peers.agree("window_bytes", window_bytes)
        window = peers.share(window_bytes)
        core = _core.connect(
            peers.rank, peers.num_ranks, peers.gather_bytes, window.addresses, window, options
        )
        self._attach(core, chosen)
        self._empty = _registered.SharedTensors(self._endpoint, peers).empty

    @classmethod
    def local(
        cls,
        ranks: int,
        device: Device = None,
        sms: int | None = None,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        window_bytes: int = _core.DEFAULT_WINDOW_BYTES,
        bulk_copies: bool = True,
    ) -> list["Group"]:
        """All ranks in this process, on one device. `fanfold.run` gives each a thread."""
        chosen = _arguments.device(device)
        _refuse_capture(chosen)
        count = _arguments.integer("ranks", ranks, bits=32)
        options = _group_options(count, chosen, sms, timeout, window_bytes, bulk_copies)
        groups = []
        family = object()
        for core in _core.local(count, options):
            group = cls.__new__(cls)
            group._attach(core, chosen)
            group._family = family
            groups.append(group)
        return groups

    def _attach(self, core: _core.Group, device: torch.device) -> None:
        self._endpoint = Endpoint(core, device)
        self._empty: Callable[[int | Sequence[int], torch.dtype], torch.Tensor] = functools.partial(
            _registered.local_empty, self._endpoint
        )
        # Shared by the ranks of a local group.
        self._family: object = None
        self._own_stream: torch.cuda.Stream | None = None
        self.device = device
        self.rank = core.rank
        self.num_ranks = core.num_ranks
        self.sms = core.sms

    def dispatch(
        self,
        x: torch.Tensor | Sequence[torch.Tensor],
        topk_ids: torch.Tensor | Plan,
        num_experts: int | None = None,
        pad_multiple: int = 1,
        capacity: int | None = None,
        on_overflow: Literal["raise", "drop"] = "raise",
        *,
        layout: Literal["expert", "token"] = "expert",
        values: torch.Tensor | None = None,
    ) -> tuple[Any, Plan]:
        """Gives each rank a row for every choice that names one of its experts.

        Args:
            x: [tokens, ...] of any type, or a tuple of such arrays.
            topk_ids: Integer [tokens, top-k] expert ids with -1 for none, a boolean
                [tokens, experts] map, or the plan of an earlier call.
            num_experts: Over all ranks. A map has its own.
            pad_multiple: Each expert's rows are padded with zero rows to a multiple of this.
            capacity: The rows to return. With it the call does not wait, and can be captured.
            on_overflow: What happens to rows beyond the capacity.
            layout: "token" gives one row per token and rank; see `Plan.local_experts`.
            values: A number per choice, shaped like the routing, that travels with the rows.

        Returns:
            The rows and the plan. The rows are a tuple if `x` is one or if there are `values`,
            which then come last, as float32 [rows].
        """
        endpoint, device = self._endpoint, self.device
        is_tuple = isinstance(x, tuple | list)
        try:
            if isinstance(topk_ids, Plan):
                given = (num_experts, pad_multiple, capacity, on_overflow, layout)
                if given != _UNSET_OPTIONS:
                    _check_repeated_options(topk_ids, *given)
                shape = topk_ids._routing_shape
            else:
                routing = _arguments.routing(topk_ids, device)
                shape = routing.shape
                experts = _expert_count(routing, num_experts)
                options = _plan_options(pad_multiple, capacity, on_overflow, layout)
            arrays = [
                _arguments.rows("x", array, device, shape[0], "tokens in the routing")
                for array in (x if is_tuple else (x,))
            ]
            if not arrays:
                raise ValueError("x is an empty tuple")
            values = _arguments.numbers("values", values, device, shape)
        except Exception:
            endpoint.reject()
            raise

        if isinstance(topk_ids, Plan):
            plan, rows = topk_ids, _autograd.fan_out(endpoint, topk_ids, arrays, values)
        elif options.layout == _BY_TOKEN:
            plan, rows = self._dispatch_by_token(arrays, routing, experts, options, values)
        else:
            plan = endpoint.plan(routing, experts, options, arrays)
            rows = _autograd.fan_out(endpoint, plan, arrays, values)
        return (tuple(rows) if is_tuple or values is not None else rows[0]), plan

    def _dispatch_by_token(
        self,
        arrays: list[torch.Tensor],
        routing: torch.Tensor,
        num_experts: int,
        options: PlanOptions,
        values: torch.Tensor | None,
    ) -> tuple[Plan, Sequence[torch.Tensor]]:
        """The routing travels as one more array, so that servers know what each row chose."""
        arrays = [*arrays, routing if routing.dtype == torch.bool else routing.long()]
        plan = self._endpoint.plan(routing, num_experts, options, arrays)
        *rows, plan._row_routing = _autograd.fan_out(self._endpoint, plan, arrays, values)
        each = num_experts // self.num_ranks
        plan._local_experts = range(self.rank * each, (self.rank + 1) * each)
        return plan, rows

    def combine(
        self,
        out: torch.Tensor,
        plan: Plan,
        weights: torch.Tensor | None = None,
        *,
        values: torch.Tensor | None = None,
    ) -> Any:
        """Sums each token's rows back onto its rank, in FP32 and in a fixed order.

        Args:
            out: [rows, ...] in bfloat16, float16 or float32, laid out as dispatch's rows.
            plan: From the dispatch that gave those rows.
            weights: A factor per choice, shaped like the routing.
            values: A number per row, which travels back to its choice.

        Returns:
            [tokens, ...]. With `values`, that and float32 values shaped like the routing.
        """
        endpoint, device = self._endpoint, self.device
        try:
            if not isinstance(plan, Plan):
                raise TypeError(f"plan must be a Plan, not {type(plan).__name__}")
            _arguments.rows("out", out, device, plan.num_rows, "rows in the plan")
            _arguments.summed("out", out)
            weights = _arguments.numbers("weights", weights, device, plan._routing_shape)
            values = _arguments.numbers("values", values, device, (plan.num_rows,))
        except Exception:
            endpoint.reject()
            raise
        tokens, returned = _autograd.fold(endpoint, plan, out, weights, values)
        return tokens if values is None else (tokens, returned)

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor that peers can read in place, which saves dispatch or combine a copy.

        Collective, and slow like any set-up. Shapes may differ between ranks.
        """
        _refuse_capture(self.device)
        return self._empty(shape, torch.get_default_dtype() if dtype is None else dtype)

    def reject(self) -> None:
        """Counts a call that this rank will not make, so that peers do not wait for it.

        For wrappers that check arguments themselves; fanfold's own checks already do it.
        """
        self._endpoint.reject()

    def check(self) -> None:
        """Waits for queued calls and for the current stream, and raises what they reported."""
        self._endpoint.core.check(self._endpoint.stream())

    def close(self) -> None:
        """Waits as `check` does, raises an error that no call has raised, and frees the window."""
        self._endpoint.close()
        self._empty = functools.partial(_registered.local_empty, self._endpoint)

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        # Queued calls may wait for peers that will never come, and their error would hide this one.
        try:
            self._endpoint.core.cancel()
            self.close()
        except _core.Error:
            pass

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, ranks={self.num_ranks}, device={self.device}, sms={self.sms})"


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise ValueError("a CUDA graph cannot capture set-up; do it before the capture")


def _expert_count(routing: torch.Tensor, num_experts: int | None) -> int:
    if num_experts is not None:
        return _arguments.integer("num_experts", num_experts)
    if routing.dtype != torch.bool:
        raise TypeError("dispatch needs num_experts along with expert ids")
    return routing.shape[1]


def _plan_options(
    pad_multiple: int, capacity: int | None, on_overflow: str, layout: str
) -> PlanOptions:
    return PlanOptions(
        _arguments.option("layout", layout, _LAYOUTS),
        _arguments.integer("pad_multiple", pad_multiple),
        None if capacity is None else _arguments.integer("capacity", capacity),
        bool(_arguments.option("on_overflow", on_overflow, ("raise", "drop"))),
    )


def _check_repeated_options(plan: Plan, *given: Any) -> None:
    """A plan fixes its options. Repeating them is harmless; changing them would go unnoticed."""
    layout, pad_multiple, capacity, drops = plan._options
    fixed = {
        "num_experts": plan.num_experts,
        "pad_multiple": pad_multiple,
        "capacity": capacity,
        "on_overflow": "drop" if drops else "raise",
        "layout": _LAYOUTS[layout],
    }
    for (name, value), passed, unset in zip(fixed.items(), given, _UNSET_OPTIONS, strict=True):
        if passed not in (unset, value):
            raise ValueError(f"{name} is {passed!r}, but the plan was made with {value!r}")
