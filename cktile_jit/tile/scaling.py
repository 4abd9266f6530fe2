"""Conversions with a scale."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from cktile_jit import dtypes
from cktile_jit.dtypes import DType, as_dtype, bit_width, float32, float64, is_float
from cktile_jit.emit.registers import Registers, filling_words
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import call, describe
from cktile_jit.errors import TileError
from cktile_jit.intrinsics.casts import EXACT_IN_HALVES, scaled_cast
from cktile_jit.intrinsics.converters import converter
from cktile_jit.intrinsics.packed import has_pairs
from cktile_jit.tile.maths import cast, rint
from cktile_jit.tile.tensor import DistributedTensor, as_tile, spread


def dequantise(tile: DistributedTensor, scale: Any, dtype: Any) -> DistributedTensor:
    """`tile * scale`, computed in float32, as the float `dtype`.

    `scale` is a number, or a tile whose elements each stand for an equal block of `tile`.

    So an (m, k / 32) one scales runs of 32. gfx950 applies a float8_e8m0fnu scale at no cost as it
    widens fp8 or fp4, or as `quantise` rounds to fp4.
    """
    tile, dtype = as_tile(tile, "what is dequantised"), as_dtype(dtype)
    if not is_float(dtype) or bit_width(dtype) < 16:
        raise TileError(f"`dequantise` gives a float of 16 bits or more, not {dtype}")
    return _by_blocks(partial(_multiplied, dtype=dtype), tile, scale)


def quantise(tile: DistributedTensor, scale: Any, dtype: Any) -> DistributedTensor:
    """`tile / scale`, computed in float32, as the nearest finite value of `dtype`.

    `scale` is a number, or a tile whose elements each stand for an equal block of `tile`.
    """
    tile, dtype = as_tile(tile, "what is quantised"), as_dtype(dtype)
    if not 4 <= bit_width(dtype) <= 16:
        raise TileError(f"`quantise` gives a type of 4 to 16 bits, not {dtype}")
    return _by_blocks(partial(_divided, dtype=dtype), tile.astype(float32), scale)


def _by_blocks(
    function: Callable[[DistributedTensor, Any], DistributedTensor],
    tile: DistributedTensor,
    scale: Any,
) -> DistributedTensor:
    """Each dimension is split into blocks and their elements, along which the scale broadcasts."""
    if not isinstance(scale, DistributedTensor) or not scale.ndim:
        return function(tile, scale)
    lengths = list(zip(tile.lengths, scale.lengths, strict=False))
    if scale.ndim != tile.ndim or any(length % blocks for length, blocks in lengths):
        raise TileError(
            f"the scale of a {tile!r} must be a number, or a tile of {tile.ndim} dimensions whose "
            f"lengths divide {tile.lengths}, but it is {describe(scale)}"
        )
    split = tile.reshape([n for length, blocks in lengths for n in (blocks, length // blocks)])
    result = function(split, scale.reshape([n for blocks in scale.lengths for n in (blocks, 1)]))
    return result.reshape(tile.lengths)


def _is_power(scale: Any) -> bool:
    return bool(getattr(scale, "dtype", float32) == dtypes.float8_e8m0fnu)


def _multiplied(tile: DistributedTensor, scale: Any, dtype: DType) -> DistributedTensor:
    if (result := _in_hardware(tile, scale, dtype)) is not None:
        return result
    # Such a product is exact in float32, so the narrow multiplication rounds it alike.
    is_short = tile.dtype in EXACT_IN_HALVES and getattr(scale, "dtype", float64) == dtype
    work = dtype if is_short and has_pairs(dtype, current_trace().target) else float32
    product: DistributedTensor = tile.astype(work) * cast(scale, work)
    return product.astype(dtype)


def _divided(tile: DistributedTensor, scale: Any, dtype: DType) -> DistributedTensor:
    if (result := _in_hardware(tile, scale, dtype)) is not None:
        return result
    divisor = cast(scale, float32)
    # A power of two has an exact reciprocal, which saves a division for each element.
    quotient: DistributedTensor = tile * (1 / divisor) if _is_power(scale) else tile / divisor
    return (quotient if is_float(dtype) else rint(quotient)).astype(dtype, saturate=True)


def _in_hardware(tile: DistributedTensor, scale: Any, dtype: DType) -> DistributedTensor | None:
    """None unless an instruction takes this scale, and each pair of elements shares one."""
    trace = current_trace()
    if not _is_power(scale) or not converter(tile.dtype, dtype, trace.target, scaled=True):
        return None
    with trace.site():
        scales = spread(scale, tile.distribution, dtypes.float8_e8m0fnu)
        registers = filling_words(tile.registers, dtype)
        slots = [(id(pack), position) for pack, position in scales.slots]
        runs = [
            [*run] for each in registers.groups() for _, run in groupby(each, slots.__getitem__)
        ]
        if any(len(run) % 2 for run in runs):
            return None
        packs = [
            call(
                scaled_cast(tile.dtype, dtype, len(run)), registers.pack(run), scales.scalar(run[0])
            )
            for run in runs
        ]
    return DistributedTensor(tile.distribution, Registers.scattered(runs, packs))
