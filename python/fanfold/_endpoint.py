"""The core's calls on checked tensors: outputs, the current stream and tensor lifetimes."""

import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fanfold import _core, quantised
from fanfold.plan import Plan, PlanSpec
from fanfold.quantised import Narrowing

Tensor = torch.Tensor
_Payload = tuple[int, int, int, int, int, int]

PLAIN = Narrowing()
_NOT_QUANTISED = (0, 0, 0, 0)
#: An empty tensor has no address, and yet passing one differs from passing none.
_SOMEWHERE = 16

#: By number, which is how compiled code names them.
ENDPOINTS: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Summing(NamedTuple):
    """What a combine does besides adding rows."""

    weights: Tensor | None = None
    values: Tensor | None = None
    addends: Sequence[Tensor] = ()
    invariant: bool = False


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return _core.dtype_code(str(dtype).removeprefix("torch."))


def _address(array: Tensor | None) -> int:
    return 0 if array is None else array.data_ptr() or _SOMEWHERE


def _payload(
    array: Tensor, output: Tensor, layout: int = 0, alignment: int = 1
) -> tuple[Tensor, _Payload]:
    """The input in a form that the core reads, and the two arrays as a payload."""
    dtype, (_, *widths) = array.dtype, array.shape
    row_bytes = pitch = dtype.itemsize * math.prod(widths)
    if array.is_neg() or dtype.is_complex:
        array = array.resolve_conj().resolve_neg()
    if not array.is_contiguous():
        if array[0].is_contiguous():
            pitch = array.stride(0) * dtype.itemsize
        else:
            array = array.contiguous()
    address = array.data_ptr()
    if (address | pitch) % alignment:
        array = array.clone(memory_format=torch.contiguous_format)
        address, pitch = array.data_ptr(), row_bytes
    return array, (_dtype_code(dtype), row_bytes, address, pitch, output.data_ptr(), layout)


def _dense(array: Tensor | None) -> Tensor | None:
    return None if array is None else array.resolve_neg().contiguous()


def _empty_like(array: Tensor, leading: tuple[int, ...]) -> Tensor:
    _, *widths = array.shape
    return array.new_empty(*leading, *widths)


def _empty_output(
    row_shape: tuple[int, ...], array: Tensor, index: int, narrowing: Narrowing
) -> tuple[Tensor, ...]:
    if index == 0 and narrowing.format:
        return quantised.empty_rows(array, row_shape, narrowing)
    if index == 1 and narrowing.scale_layout and not narrowing.format:
        return (
            quantised.empty_scales(
                array, row_shape, array.shape[1], array.dtype, narrowing.scale_layout
            ),
        )
    return (_empty_like(array, row_shape),)


def empty_outputs(
    row_shape: tuple[int, ...], arrays: Sequence[Tensor], narrowing: Narrowing
) -> list[Tensor]:
    """An output for each array. A quantised one has two."""
    return [
        out
        for i, array in enumerate(arrays)
        for out in _empty_output(row_shape, array, i, narrowing)
    ]


class Endpoint:
    """One rank's core group. Whatever fails before the core has the call counts as refusing it."""

    def __init__(self, core: _core.Group, device: torch.device, masks: bool) -> None:
        self._core: _core.Group | None = core
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._gpu: int | None = device.index
        self._masks = masks
        # The tensors of a deferred call.
        self._deferred: tuple[Tensor | None, ...] = ()
        # Layers repeat their spec, and every microsecond of a call counts.
        self._sized: tuple[PlanSpec | None, int] = None, 0
        self._no_bytes = torch.empty(0, dtype=torch.uint8, device=device)
        self.device = device
        self.num_ranks = core.num_ranks
        self.number = next(_numbers)
        ENDPOINTS[self.number] = self

    @property
    def core(self) -> _core.Group:
        if self._core is None:
            raise _core.Error("the group is closed")
        return self._core

    def reject(self) -> None:
        if self._core is not None:
            self._core.reject(self._hold())
            self._done()

    def receive(self) -> None:
        self.core.receive(self._hold())
        self._done()

    def check(self) -> None:
        self.core.check(self._hold())
        self._done()

    def close(self) -> None:
        if self._core is not None:
            try:
                self._core.close(self._hold())
            except _core.Error:
                self._core = None
                raise
            self._done()
            self._core = None

    def new_plan(
        self, spec: PlanSpec, routing: Tensor, table: Tensor | None, storage: Tensor | None = None
    ) -> Plan:
        """A plan that `make_plan` or its first `fan_out` will make."""
        if storage is None:
            try:
                if spec != self._sized[0]:
                    self._sized = spec, self.core.plan_bytes((spec, 0, 0, 0))
                storage = self._no_bytes.new_empty(self._sized[1])
            except Exception:
                self.reject()
                raise
        plan = Plan(spec, storage, table, self.num_ranks)
        plan._routing = routing
        return plan

    def make_plan(self, plan: Plan, arrays: Sequence[Tensor], narrowing: Narrowing = PLAIN) -> None:
        """Plans alone. Ranks compare the arrays that will follow."""
        routing, plan._routing = plan._routing, None
        formats = [
            (_dtype_code(a.dtype), a.element_size() * math.prod(a.shape[1:]), 0, 0, 0, 0)
            for a in arrays
        ]
        quantise = (narrowing.format, 0, 0, _address(narrowing.global_scale))
        stream = self._hold(routing, plan._table, narrowing.global_scale)
        plan._core = self.core.plan(
            _planning(plan, routing), False, formats, 0, 0, quantise, False, stream
        )
        self._done()
        if plan._spec.capacity is None:
            plan.row_shape = (plan._core.num_rows,)

    def fan_out(
        self,
        plan: Plan,
        arrays: Sequence[Tensor],
        values: Tensor | None,
        narrowing: Narrowing = PLAIN,
        defer: bool = False,
    ) -> list[Tensor]:
        """`empty_outputs`, filled, and then the rows' values if there are any."""
        inputs: list[Tensor | None] = [plan._table]
        outputs: list[Tensor] = []
        payloads, quantise = [], _NOT_QUANTISED
        try:
            for index, array in enumerate(arrays):
                layout, alignment = 0, 1
                if narrowing is PLAIN:
                    outputs.append(output := _empty_like(array, plan.row_shape))
                else:
                    output, *scales = _empty_output(plan.row_shape, array, index, narrowing)
                    outputs += output, *scales
                    if scales:
                        inputs.append(narrowing.global_scale)
                        quantise = (
                            narrowing.format,
                            _address(scales[0]),
                            narrowing.scale_layout,
                            _address(inputs[-1]),
                        )
                        alignment = 16
                    elif index == 1 and not narrowing.format:
                        layout, alignment = narrowing.scale_layout, 4
                readable, payload = _payload(array, output, layout, alignment)
                inputs.append(readable)
                payloads.append(payload)
            source = to = 0
            if values is not None:
                inputs.append(_dense(values))
                outputs.append(values.new_empty(plan.row_shape))
                source, to = _address(inputs[-1]), _address(outputs[-1])
        except Exception:
            self.reject()
            raise
        routing, plan._routing = plan._routing, None
        if routing is None:
            stream = self._hold(plan._storage, *inputs)
            self.core.dispatch(self._core_plan(plan), payloads, source, to, quantise, defer, stream)
        else:
            stream = self._hold(routing, *inputs)
            planning = _planning(plan, routing)
            plan._core = self.core.plan(
                planning, True, payloads, source, to, quantise, defer, stream
            )
        self._done((routing, plan._storage, *inputs, *outputs) if defer else ())
        return outputs

    def fold(
        self,
        plan: Plan,
        rows: Tensor,
        summing: Summing,
        into: Tensor | None = None,
        defer: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The sums, and the values that came back if any were given."""
        weights, values, addends, invariant = summing
        try:
            if len(plan.row_shape) > 1:
                rows = rows.flatten(0, 1)
            tokens = _empty_like(rows, (plan._spec.num_tokens,)) if into is None else into
            rows, payload = _payload(rows, tokens)
            inputs = [plan._storage, plan._table, rows, into]
            returned = None if values is None else values.new_empty(plan._routing_shape)
            # Weights, values, the values that come back, and two addends.
            addresses = [0, 0, 0 if returned is None else _address(returned), 0, 0]
            for place, array in enumerate((weights, values, None, *addends)):
                if array is not None:
                    inputs.append(_dense(array))
                    addresses[place] = _address(inputs[-1])
        except Exception:
            self.reject()
            raise
        stream = self._hold(*inputs)
        self.core.combine(self._core_plan(plan), payload, addresses, invariant, defer, stream)
        self._done((*inputs, tokens, returned) if defer else ())
        return tokens, returned

    def scale(
        self, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of a weighted combine's rows and weights."""
        try:
            row_gradient = _empty_like(gradient, plan.row_shape)
            gradient, payload = _payload(gradient, row_gradient)
            weight_gradient = weights.new_empty(plan._routing_shape)
            forward = _dense(rows), _dense(weights)
        except Exception:
            self.reject()
            raise
        stream = self._hold(plan._storage, plan._table, gradient, *forward)
        addresses = _address(forward[0]), _address(forward[1]), _address(weight_gradient)
        self.core.combine_backward(self._core_plan(plan), payload, *addresses, stream)
        self._done()
        return row_gradient, weight_gradient

    def _core_plan(self, plan: Plan) -> _core.Plan:
        if plan._core is None:
            plan._core = self.core.adopt(_planning(plan, None))
        return plan._core

    def _hold(self, *inputs: Tensor | None) -> int:
        """Keeps memory from reuse until the current stream has read it, and gives that stream."""
        if self._gpu is None:
            return 0
        # A tenth of the time of torch.cuda.current_stream, and what compiled PyTorch code calls.
        handle: int = torch._C._cuda_getCurrentRawStream(self._gpu)
        stream = self._streams.get(handle)
        if stream is None:
            stream = self._streams[handle] = torch.cuda.current_stream(self._gpu)
        for tensor in inputs + self._deferred:
            if tensor is not None:
                tensor.record_stream(stream)
        return handle

    def _done(self, deferred: tuple[Tensor | None, ...] = ()) -> None:
        self._deferred = deferred
        if self._masks and (ranks := self.core.take_timeouts()):
            message = f"rank {self.core.rank} goes on without ranks {ranks}, which timed out"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _planning(plan: Plan, routing: Tensor | None) -> tuple[PlanSpec, int, int, int]:
    table = 0 if plan._table is None else plan._table.data_ptr()
    return plan._spec, 0 if routing is None else routing.data_ptr(), table, plan._storage.data_ptr()
