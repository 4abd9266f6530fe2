"""Quantised weights, from the arrays in which checkpoints hold them. Each gives a product's `b`.

These run once for a model, and use only what NumPy, torch and CuPy arrays all offer.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import bit_width
from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm import Quantised
from cktile_jit.ops.gemm.quantised import read_operand, viewed, with_scale
from cktile_jit.ops.transposition import transpose
from cktile_jit.pipelines import SCALE_TYPES
from cktile_jit.runtime import empty_like, zeros_like

#: For each of eight neighbouring columns, which nibble of their word holds it.
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7
_MX_GROUP = 32


def from_gptq(
    qweight: Any, qzeros: Any, scales: Any, g_idx: Any = None, *, version: int = 1
) -> Quantised:
    """GPTQ's 4- or 8-bit weights. `qweight` is used as it is, unless `g_idx` is out of order.

    In `version` 1, the format "gptq", each zero point is stored less one; in "gptq_v2" it is not.
    """
    (words, n), (groups, zero_words), _ = shapes = _read("from_gptq", qweight, qzeros, scales)
    count = n // max(zero_words, 1)
    if shapes[2] != (groups, n) or count not in (4, 8) or count * zero_words != n:
        raise ck.TileError(
            "from_gptq got `qweight` of {}, `qzeros` of {} and `scales` of {}; for 4 bits they are "
            "(k / 8, n), (groups, n / 8) and (groups, n), and for 8 bits likewise with 4".format(
                *shapes
            )
        )
    if version not in (1, 2):
        raise ck.TileError(f"`version` of from_gptq must be 1 or 2, not {version!r}")
    bits, zero = 32 // count, empty_like(scales, (groups, n), ck.uint8)
    if version == 1:  # The ones were taken from whole words, so a zero has borrowed.
        qzeros = qzeros + (2**32 - 1) // (2**bits - 1)
    for place in range(count):
        zero[:, place::count] = _field(qzeros, place, bits)
    weights = Quantised(qweight, scales, zero, ck.uint4 if bits == 4 else ck.uint8)
    return weights if g_idx is None else _sorted_by_group(weights, g_idx, words * count, bits)


def _sorted_by_group(weights: Quantised, g_idx: Any, k: int, bits: int) -> Quantised:
    """With act-order, a group's rows lie all over K."""
    groups, count = weights.scale.shape[0], 32 // bits
    shape = read("from_gptq", "g_idx", g_idx, (ck.int32, ck.int64)).shape
    numbers = g_idx.tolist() if shape == (k,) else []
    size = max(numbers.count(0), 1)
    wanted = [row // size for row in range(k)]
    if sorted(numbers) != wanted or -(-k // size) != groups:
        raise ck.TileError(
            f"`g_idx` of from_gptq must give each of the {k} rows one of the {groups} groups, of "
            "which only the last may be smaller than the first"
        )
    weights = weights._replace(block=(size if groups > 1 else None, 1))
    if numbers == wanted:
        return weights
    order, old = empty_like(g_idx, (k,), ck.int32), weights.elements
    order[:] = g_idx.argsort()
    words = zeros_like(old, old.shape, ck.int32)
    for place in range(count):
        rows = order[place::count]
        words |= _field(old[rows // count], rows[:, None] % count, bits) << bits * place
    return weights._replace(elements=words, order=order)


def from_awq(qweight: Any, qzeros: Any, scales: Any) -> Quantised:
    """AWQ's 4-bit weights in its "gemm" layout. They are packed along n, so they are repacked."""
    (k, words), (groups, zero_words), _ = shapes = _read("from_awq", qweight, qzeros, scales)
    if shapes[2] != (groups, 8 * words) or zero_words != words or k % math.lcm(8, groups or 1):
        raise ck.TileError(
            "from_awq got `qweight` of {}, `qzeros` of {} and `scales` of {}; they must be "
            "(k, n / 8), (groups, n / 8) and (groups, n), where 8 and the groups both "
            "divide k".format(*shapes)
        )
    elements = zeros_like(qweight, (k // 8, 8 * words), ck.int32)
    zero = empty_like(scales, shapes[2], ck.uint8)
    for column, nibble in enumerate(_AWQ_NIBBLES):
        zero[:, column::8] = _field(qzeros, nibble, 4)
        for row in range(8):
            elements[:, column::8] |= _field(qweight[row::8], nibble, 4) << 4 * row
    return Quantised(elements, scales, zero, ck.uint4, (k // groups if groups > 1 else None, 1))


def from_mxfp4(blocks: Any, scales: Any) -> Quantised:
    """MXFP4 weights: uint8 `blocks` of (..., n, k / 32, 16), and `scales` of (..., n, k / 32).

    The last two axes of `blocks` may be one. Nothing is copied.
    """
    shape = read("from_mxfp4", "blocks", blocks, (ck.uint8,)).shape
    *rows, groups = read("from_mxfp4", "scales", scales, (ck.uint8, ck.float8_e8m0fnu)).shape or (
        0,
    )
    size = _MX_GROUP // 2
    if not rows or shape not in ((*rows, groups, size), (*rows, groups * size)):
        raise ck.TileError(
            f"from_mxfp4 got `blocks` of {shape} and `scales` of {tuple(scales.shape)}; they must "
            f"be (..., n, k / 32, {size}) or (..., n, k / 2), and (..., n, k / 32)"
        )
    elements, scale = blocks.reshape(*rows, groups * size), viewed(scales, ck.float8_e8m0fnu)
    return Quantised(elements, scale, None, ck.float4_e2m1fn, (1, _MX_GROUP)).T


def as_fnuz(operand: Quantised) -> Quantised:
    """A copy of a float8_e4m3fn operand in float8_e4m3fnuz, which gfx942 multiplies twice as fast.

    The same bits are worth half as much there, so the scales are doubled, and nothing is rounded.
    """
    if type(operand) is not Quantised:
        raise ck.TileError(f"as_fnuz takes a `Quantised`, not {type(operand).__name__}")
    read("as_fnuz", "operand.elements", operand.elements, (ck.float8_e4m3fn,))
    scale = 1.0 if operand.scale is None else operand.scale
    if not isinstance(scale, Real):
        read("as_fnuz", "operand.scale", scale, (ck.float32, ck.bfloat16))
    codes = viewed(operand.elements, ck.uint8)
    # The bits of negative zero are fnuz's only NaN.
    moved = codes * (codes != 0x80)
    moved[(codes & 0x7F) == 0x7F] = 0x80
    elements = viewed(moved, ck.float8_e4m3fnuz)
    return operand._replace(elements=elements, scale=scale + scale, dtype=None)


def repack(weights: Quantised) -> Quantised:
    """A copy of a product's `b` in the layout that a few rows of 16-bit activations read fastest.

    That is GPTQ's: words of neighbouring k, with the words and scales of neighbouring n together.
    """
    if type(weights) is not Quantised:
        raise ck.TileError(f"repack takes a `Quantised`, not {type(weights).__name__}")
    own = with_scale("repack", "b", weights, None)
    found, _, stored = read_operand("repack", 1, own.elements, own.scale, own.dtype, own.block)
    is_dense = stored.packing * bit_width(stored.dtype) == 8 * found.dtype.itemsize
    if found.ndim < 2 or not is_dense or found.shape[-2] * found.dtype.itemsize % 4:
        raise ck.TileError(
            "repack takes matrices of packed or 8-bit elements whose k fills whole 32-bit words, "
            f"but these are {found.dtype} of shape {found.shape}"
        )
    words = viewed(transpose(own.elements), ck.int32)
    elements, scale, zero = (
        transpose(x) if getattr(x, "ndim", 0) > 1 else x for x in (words, *own.T[1:3])
    )
    return own._replace(elements=elements, scale=scale, zero=zero, dtype=stored.dtype)


def _read(op: str, qweight: Any, qzeros: Any, scales: Any) -> list[tuple[int, ...]]:
    given = (
        ("qweight", qweight, [ck.int32]),
        ("qzeros", qzeros, [ck.int32]),
        ("scales", scales, SCALE_TYPES),
    )
    shapes = [read(op, *each).shape for each in given]
    if any(len(shape) != 2 for shape in shapes):
        raise ck.TileError(f"{op} takes one layer's matrices, but got the shapes {shapes}")
    return shapes


def _field(words: Any, place: Any, bits: int) -> Any:
    return (words >> bits * place) & (2**bits - 1)
