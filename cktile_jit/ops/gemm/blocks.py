"""Which blocks of an operand the shape of its scales stands for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cktile_jit as ck
from cktile_jit.layout.arguments import is_power_of_two
from cktile_jit.ops.gemm.quantised import Stored
from cktile_jit.pipelines import SCALE_TYPES, WHOLE, Format
from cktile_jit.runtime.jobs import Shape

#: The blocks of MX and of DeepSeek-V3, which need not divide their axis.
_USUAL_LENGTHS = 32, 128
_SHORTEST_BLOCK = 16


def formats_of(
    op: str, left: Stored, right: Stored, a: Shape, b: Shape, a_scale: Any, b_scale: Any, zero: Any
) -> tuple[Format, Format] | None:
    """From the shapes of the arrays, and None for plain ones. A scale or `zero` may be a number."""
    if left.is_plain and right.is_plain:
        return None
    if isinstance(zero, tuple) and zero != b_scale:
        raise ck.TileError(
            f"the zero points of `b` of {op} have shape {zero}; make them one number, or give "
            f"them its scales' shape, which is {b_scale if isinstance(b_scale, tuple) else ()}"
        )
    return (
        _format_of(op, 0, left, left.unpacked(a, 0), a_scale),
        _format_of(op, 1, right, right.unpacked(b, 1), b_scale),
    )


def _format_of(op: str, side: int, stored: Stored, shape: Shape, scale: Any) -> Format:
    """Of an operand whose elements have `shape`, and whose scale is a shape, a number or None."""
    if not isinstance(scale, tuple):
        return Format(stored.dtype, stored.scale)
    block = _block_of(side, shape, scale, stored.block)
    if block is None or stored.scale not in SCALE_TYPES:
        raise ck.TileError(_misfit(op, side, shape, scale, stored))
    return Format(stored.dtype, stored.scale, block[::-1] if side else block)


def _block_of(side: int, shape: Shape, scale: Shape, stated: Any) -> tuple[int, int] | None:
    """The lengths of the blocks that a scale's shape means, if it means any."""
    if math.prod(scale) == 1 and len(scale) <= max(len(shape), 2):
        return WHOLE, WHOLE
    if len(scale) == 1 and len(shape) == 1 + side:  # Along the last axis, as in NumPy.
        scale = 1, *scale
    shape = _as_matrices(side, shape)
    batches = zip(scale[:-2], shape[:-2], strict=False)
    if len(scale) != len(shape) or any(x not in (1, y) for x, y in batches):
        return None
    rows, columns = map(_length_of, shape[-2:], scale[-2:], stated or (0, 0))
    return (
        (rows, columns) if rows and columns and (columns, rows)[side] >= _SHORTEST_BLOCK else None
    )


def _as_matrices(side: int, shape: Shape) -> Shape:
    return shape if len(shape) > 1 else (*shape, 1) if side else (1, *shape)


def _length_of(length: int, count: int, stated: int | None) -> int | None:
    """The power of two that cuts an axis into `count` blocks, of which the last may be short."""
    if count == 1 and (not stated or stated >= length):
        return WHOLE
    if not count or not length:
        return WHOLE if count == length else None
    block = stated or 1 << (-(-length // count) - 1).bit_length()
    even, rest = divmod(length, count)
    is_unclear = not rest and even % _SHORTEST_BLOCK == 0 and not is_power_of_two(even)
    if stated is None or (is_unclear and not stated and block not in _USUAL_LENGTHS):
        return None
    return block if -(-length // block) == count else None


def _misfit(op: str, side: int, shape: Shape, scale: Shape, stored: Stored) -> str:
    name = "ab"[side]
    *batches, rows, columns = _as_matrices(side, shape)

    def shape_for(block: Sequence[int | None]) -> Shape:
        lengths = [length or WHOLE for length in block]
        return *batches, -(-rows // lengths[0]), -(-columns // lengths[1])

    way = -1 if side else 1
    fitting = {
        "for the tensor": (1, 1),
        f"for each {('row', 'column')[side]}": shape_for((1, None)[::way]),
    }
    for block in [stored.block] if stored.block else [(1, 32)[::way], (1, 128)[::way], (128, 128)]:
        fitting[f"for blocks of {block[0]}x{block[1]}"] = shape_for(block)
    listed = ", ".join(f"{each} {what}" for what, each in fitting.items())
    return (
        f"`{name}_scale` of {op} is {stored.scale} of shape {scale}, which does not fit `{name}` "
        f"of {shape}; make it one of {', '.join(SCALE_TYPES.names)}, of shape {listed}, or "
        "likewise for other powers of two, which `Quantised(..., block=)` can state"
    )
