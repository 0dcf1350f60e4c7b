"""Rows that dispatch has quantised, and the shapes of their arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_TILE_ROWS = 128
_WORD_BYTES = 4
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class _Format(NamedTuple):
    block: int
    elements: torch.dtype
    elements_per_byte: int
    scales: torch.dtype
    scales_per_entry: int


FORMATS = {
    "fp8": _Format(128, torch.float8_e4m3fn, 1, torch.float32, 1),
    "fp8-pow2": _Format(128, torch.float8_e4m3fn, 1, torch.float32, 1),
    "fp8-ue8m0": _Format(128, torch.float8_e4m3fn, 1, torch.int32, 4),
    "mxfp8": _Format(32, torch.float8_e4m3fn, 1, torch.float8_e8m0fnu, 1),
    "nvfp4": _Format(16, torch.float4_e2m1fn_x2, 2, torch.float8_e4m3fn, 1),
}


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def empty_scales(
    like: torch.Tensor, row_shape: tuple[int, ...], width: int, dtype: torch.dtype, layout: str
) -> torch.Tensor:
    if layout == "rows":
        return like.new_empty((*row_shape, width), dtype=dtype)
    *experts, rows = row_shape
    if layout == "columns":
        pitch = rows if experts else _round_up(rows, _WORD_BYTES)
        return like.new_empty((*experts, width, pitch), dtype=dtype)[..., :rows].mT
    shape = (*experts, _round_up(rows, _TILE_ROWS), _round_up(width, _WORD_BYTES))
    scales = like.new_empty(shape, dtype=torch.uint8)
    if rows % _TILE_ROWS:
        scales[-_TILE_ROWS:] = 0
    return scales.view(dtype)


def empty_rows(
    tokens: torch.Tensor, row_shape: tuple[int, ...], name: str, scale_layout: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements and the scales."""
    form, hidden = FORMATS[name], tokens.shape[1]
    width = -(-hidden // (form.block * form.scales_per_entry))
    return (
        tokens.new_empty((*row_shape, hidden // form.elements_per_byte), dtype=form.elements),
        empty_scales(tokens, row_shape, width, form.scales, scale_layout),
    )


def stand_in_for(
    tokens: torch.Tensor, row_shape: tuple[int, ...], nan: torch.Tensor | None = None
) -> torch.Tensor:
    nan = tokens.new_full((), torch.nan) if nan is None else nan
    return nan.expand(row_shape + tokens.shape[1:]).detach()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: torch.Tensor, decoded: torch.Tensor) -> torch.Tensor:
        return decoded.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


@dataclass
class QuantisedRows:
    """Unpacks as `elements, scales`."""

    elements: torch.Tensor
    scales: torch.Tensor
    #: Stands for the rows in autograd, since a gradient takes the type of its tensor: bfloat16 of
    #: their shape, all NaN, and without memory. A gradient for it goes straight to the tokens.
    stand_in: torch.Tensor
    _format: str
    _scale_layout: str
    _global_scale: torch.Tensor | None

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.elements, self.scales))

    def dequantise(self, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """The rows' values, by plain PyTorch operations, with the straight-through gradient."""
        form, hidden = FORMATS[self._format], self.stand_in.shape[-1]
        if form.elements_per_byte == 1:
            elements = self.elements.float()
        else:
            codes = self.elements.view(torch.uint8).long()
            values = torch.tensor([*_E2M1, *(-float(v) for v in _E2M1)], device=codes.device)
            elements = values[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]
        decoded = elements * self._plain_scales().repeat_interleave(form.block, -1)[..., :hidden]
        if self._global_scale is not None:
            decoded = decoded / self._global_scale
        result: torch.Tensor = _StraightThrough.apply(self.stand_in, decoded.to(dtype))
        return result

    def _plain_scales(self) -> torch.Tensor:
        scales = self.scales
        if scales.dtype == torch.int32:
            scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float8_e8m0fnu)
        if self._scale_layout != "swizzled":
            return scales.float()
        tiles = scales.float().view(-1, scales.shape[-1] // _WORD_BYTES, 32, 4, _WORD_BYTES)
        return tiles.permute(0, 3, 2, 1, 4).reshape(scales.shape)[..., : self.elements.shape[-2], :]
