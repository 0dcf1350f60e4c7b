"""The core's calls on checked tensors: outputs, the current stream and tensor lifetimes."""

import functools
import math
import warnings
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


def _readable(array: Tensor, alignment: int = 1) -> tuple[Tensor, int, int]:
    """The array in a form that the core reads, with the bytes of a row and from one to the next."""
    shape, size = array.shape, array.element_size()
    row_bytes = pitch = size * (shape[1] if len(shape) == 2 else math.prod(shape[1:]))
    if array.is_neg() or array.is_conj():
        array = array.resolve_conj().resolve_neg()
    if not array.is_contiguous():
        if array[0].is_contiguous():
            pitch = array.stride(0) * size
        else:
            array = array.contiguous()
    if alignment > 1 and (array.data_ptr() | pitch) % alignment:
        return array.clone(memory_format=torch.contiguous_format), row_bytes, row_bytes
    return array, row_bytes, pitch


def _dense(array: Tensor | None) -> Tensor | None:
    return None if array is None else array.resolve_neg().contiguous()


def empty_outputs(
    row_shape: tuple[int, ...], arrays: Sequence[Tensor], narrowing: Narrowing
) -> list[Tensor]:
    """An output for each array. A quantised one has two."""
    first, layout = arrays[0], narrowing.scale_layout
    if narrowing.format:
        outputs = [*quantised.empty_rows(first, row_shape, narrowing)]
    else:
        outputs = [first.new_empty(row_shape + first.shape[1:])]
    for index, array in enumerate(arrays[1:], len(outputs)):
        if index == 1 and layout:
            outputs.append(quantised.empty_scales(array, row_shape, array.shape[1], array.dtype, layout))
        else:
            outputs.append(array.new_empty(row_shape + array.shape[1:]))
    return outputs


class Endpoint:
    """One rank's core group. Whatever fails before the core has the call counts as refusing it."""

    def __init__(self, core: _core.Group, device: torch.device, masks: bool) -> None:
        self._core: _core.Group | None = core
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._gpu: int | None = device.index
        self._masks = masks
        # The tensors of a deferred call.
        self._deferred: Sequence[Tensor | None] = ()
        self.device = device
        self.num_ranks = core.num_ranks

    @property
    def core(self) -> _core.Group:
        if self._core is None:
            raise _core.Error("the group is closed")
        return self._core

    def stream(self) -> int:
        # A tenth of the time of torch.cuda.current_stream, and what compiled PyTorch code calls.
        return 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)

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
        core = self.core
        if storage is None:
            try:
                storage = routing.new_empty(core.plan_bytes((spec, 0, _address(table), 0)), dtype=torch.uint8)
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
            (_dtype_code(a.dtype), a.element_size() * math.prod(a.shape[1:]), 0, 0, 0, 0) for a in arrays
        ]
        quantise = (narrowing.format, 0, 0, _address(narrowing.global_scale))
        stream = self._hold(routing, plan._table, narrowing.global_scale)
        plan._core = self.core.plan(_planning(plan, routing), False, formats, 0, 0, quantise, False, stream)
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
        try:
            outputs = empty_outputs(plan.row_shape, arrays, narrowing)
            inputs, payloads = _describe(arrays, outputs, narrowing)
            quantise = _NOT_QUANTISED
            if narrowing.format:
                inputs.append(narrowing.global_scale)
                quantise = narrowing.format, _address(outputs[1]), narrowing.scale_layout, _address(inputs[-1])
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
            stream = self._hold(plan._storage, plan._table, *inputs)
            self.core.dispatch(self._core_plan(plan), payloads, source, to, quantise, defer, stream)
        else:
            stream = self._hold(routing, plan._table, *inputs)
            planning = _planning(plan, routing)
            plan._core = self.core.plan(planning, True, payloads, source, to, quantise, defer, stream)
        self._done((routing, plan._storage, plan._table, *inputs, *outputs) if defer else ())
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
            rows, row_bytes, pitch = _readable(rows if len(plan.row_shape) == 1 else rows.flatten(0, 1))
            tokens = rows.new_empty((plan._spec.num_tokens, *rows.shape[1:])) if into is None else into
            returned = None if values is None else values.new_empty(plan._routing_shape)
            weights, values = _dense(weights), _dense(values)
            first, second = (*map(_dense, addends), None, None)[:2]
        except Exception:
            self.reject()
            raise
        inputs = plan._storage, plan._table, rows, weights, values, first, second, into
        self.core.combine(
            self._core_plan(plan),
            (_dtype_code(rows.dtype), row_bytes, rows.data_ptr(), pitch, tokens.data_ptr(), 0),
            _address(weights),
            _address(values),
            _address(returned),
            _address(first),
            _address(second),
            invariant,
            defer,
            self._hold(*inputs),
        )
        self._done((*inputs, tokens, returned) if defer else ())
        return tokens, returned

    def scale(self, plan: Plan, gradient: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of a weighted combine's rows and weights."""
        try:
            outputs = empty_outputs(plan.row_shape, [gradient], PLAIN)
            inputs, (payload,) = _describe([gradient], outputs, PLAIN)
            weight_gradient = weights.new_empty(plan._routing_shape)
            forward = _dense(rows), _dense(weights)
        except Exception:
            self.reject()
            raise
        stream = self._hold(plan._storage, plan._table, *inputs, *forward)
        addresses = _address(forward[0]), _address(forward[1]), _address(weight_gradient)
        self.core.combine_backward(self._core_plan(plan), payload, *addresses, stream)
        self._done()
        return outputs[0], weight_gradient

    def _core_plan(self, plan: Plan) -> _core.Plan:
        if plan._core is None:
            plan._core = self.core.adopt(_planning(plan, None))
        return plan._core

    def _hold(self, *inputs: Tensor | None) -> int:
        """Keeps memory from reuse until the current stream has read it, and gives that stream."""
        handle = self.stream()
        if self._gpu is not None:
            stream = self._streams.get(handle)
            if stream is None:
                stream = self._streams[handle] = torch.cuda.current_stream(self._gpu)
            for tensor in (*inputs, *self._deferred):
                if tensor is not None:
                    tensor.record_stream(stream)
        return handle

    def _done(self, deferred: Sequence[Tensor | None] = ()) -> None:
        self._deferred = deferred
        if self._masks and (ranks := self.core.take_timeouts()):
            message = f"rank {self.core.rank} goes on without ranks {ranks}, which timed out"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _planning(plan: Plan, routing: Tensor | None) -> tuple[PlanSpec, int, int, int]:
    return plan._spec, _address(routing), _address(plan._table), plan._storage.data_ptr()


def _describe(
    arrays: Sequence[Tensor], outputs: Sequence[Tensor], narrowing: Narrowing
) -> tuple[list[Tensor | None], list[_Payload]]:
    """The inputs as the core will read them, and each with its output as a payload."""
    inputs: list[Tensor | None] = []
    payloads = []
    made = 1 if narrowing.format else 0
    for index, given in enumerate(arrays):
        layout = narrowing.scale_layout if index == 1 and not made else 0
        array, row_bytes, pitch = _readable(given, 16 if index < made else 4 if layout else 1)
        to = outputs[index and index + made].data_ptr()
        inputs.append(array)
        payloads.append((_dtype_code(array.dtype), row_bytes, array.data_ptr(), pitch, to, layout))
    return inputs, payloads
