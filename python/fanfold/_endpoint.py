"""The core's calls on checked tensors: outputs, the current stream and tensor lifetimes."""

import functools
import math
from collections.abc import Sequence

import torch

from fanfold import _core
from fanfold.plan import Plan, PlanOptions

_ROUTING_KINDS = {torch.int32: 0, torch.int64: 1, torch.bool: 2}


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return _core.dtype_code(str(dtype).removeprefix("torch."))


def _row_format(array: torch.Tensor) -> tuple[int, int]:
    shape, dtype = array.shape, array.dtype
    width = shape[1] if len(shape) == 2 else math.prod(shape[1:])
    return _dtype_code(dtype), width * dtype.itemsize


def _address(array: torch.Tensor | None) -> int:
    return 0 if array is None else array.data_ptr()


class Endpoint:
    """One rank's core group."""

    def __init__(self, core: _core.Group, device: torch.device) -> None:
        self._core: _core.Group | None = core
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._gpu: int | None = device.index
        self.device = device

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
            self._core.reject(self.stream())

    def close(self) -> None:
        if self._core is not None:
            try:
                self._core.close(self.stream())
            except _core.Error:
                self._core = None
                raise
            self._core = None

    def plan(
        self,
        routing: torch.Tensor,
        num_experts: int,
        options: PlanOptions,
        arrays: Sequence[torch.Tensor],
    ) -> Plan:
        core, shape, kind = self.core, routing.shape, _ROUTING_KINDS[routing.dtype]
        described = (kind, routing.data_ptr(), shape[0], shape[1], num_experts)
        try:
            size = core.plan_bytes(described, options.layout)
            storage = torch.empty(size, dtype=torch.uint8, device=self.device)
        except Exception:
            self.reject()
            raise
        formats = [_row_format(array) for array in arrays]
        stream = self._hold(routing)
        made = core.plan(described, *options, formats, storage.data_ptr(), stream)
        return Plan(made, storage, shape, num_experts, options)

    def fan_out(
        self, plan: Plan, arrays: Sequence[torch.Tensor], values: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """The rows of each array, and then the rows' values if there are any."""
        try:
            inputs, outputs, payloads = zip(
                *[self._payload(array, plan.num_rows) for array in arrays], strict=True
            )
            values, delivered = self._values(values, (plan.num_rows,))
        except Exception:
            self.reject()
            raise
        stream = self._hold(plan._storage, values, *inputs)
        self.core.dispatch(plan._core, payloads, _address(values), _address(delivered), stream)
        return [*outputs] if delivered is None else [*outputs, delivered]

    def fold(
        self,
        plan: Plan,
        rows: torch.Tensor,
        weights: torch.Tensor | None,
        values: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        try:
            rows, tokens, payload = self._payload(rows, plan.num_tokens)
            values, returned = self._values(values, plan._routing_shape)
            weights = None if weights is None else weights.contiguous()
        except Exception:
            self.reject()
            raise
        stream = self._hold(plan._storage, rows, weights, values)
        self.core.combine(
            plan._core, payload, _address(weights), _address(values), _address(returned), stream
        )
        return tokens, returned

    def scale(
        self, plan: Plan, gradient: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The gradients of a weighted combine's rows and weights."""
        try:
            gradient, row_gradient, payload = self._payload(gradient, plan.num_rows)
            dense_weights, weight_gradient = self._values(weights, plan._routing_shape)
            rows = rows.contiguous()
        except Exception:
            self.reject()
            raise
        stream = self._hold(plan._storage, gradient, rows, dense_weights)
        addresses = _address(rows), _address(dense_weights), _address(weight_gradient)
        self.core.combine_backward(plan._core, payload, *addresses, stream)
        return row_gradient, weight_gradient

    def _payload(
        self, array: torch.Tensor, count: int
    ) -> tuple[torch.Tensor, torch.Tensor, tuple[int, int, int, int, int]]:
        """The array as the core can read it, its output with `count` rows, and both described."""
        code, row_bytes = _row_format(array)
        pitch = row_bytes
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        if not array.is_contiguous():
            if array[0].is_contiguous():
                pitch = array.stride(0) * array.element_size()
            else:
                array = array.contiguous()
        output = array.new_empty((count, *array.shape[1:]))
        return array, output, (code, row_bytes, array.data_ptr(), pitch, output.data_ptr())

    @staticmethod
    def _values(
        values: torch.Tensor | None, shape: tuple[int, ...]
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return (None, None) if values is None else (values.contiguous(), values.new_empty(shape))

    def _hold(self, *inputs: torch.Tensor | None) -> int:
        """Keeps the inputs' memory from reuse until the current stream has read it."""
        handle = self.stream()
        if self._gpu is not None:
            stream = self._streams.get(handle)
            if stream is None:
                stream = self._streams[handle] = torch.cuda.current_stream(self._gpu)
            for tensor in inputs:
                if tensor is not None:
                    tensor.record_stream(stream)
        return handle
