"""Quantised operands on the host: what holds them, and which blocks their scales' shapes mean."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType, DTypes, is_integer
from cktile_jit.layout.arguments import is_power_of_two
from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm.arguments import read_dtype
from cktile_jit.ops.gemm.problem import Source, read_source
from cktile_jit.pipelines.scales import ELEMENT_TYPES, HALVES, SCALE_TYPES, WHOLE, WORDS, Format
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.jobs import Shape

#: The blocks of MX and of DeepSeek-V3, which need not divide their axis.
_USUAL_LENGTHS = 32, 128
_SHORTEST_GROUP = 16
_ZERO_TYPES = DTypes("uint8", "int8", "int16", "int32", *HALVES.names, "float32")


class Quantised(NamedTuple):
    """A matrix, or a stack of them, that stands for `(elements - zero) * scale`.

    `scale` has a value for each block of elements, and `zero` is a number or has the same shape.
    """

    elements: Any
    scale: Any = None
    zero: Any = None
    #: The elements' type, if they are packed along k in uint8 or int32 with the first lowest.
    dtype: Any = None
    #: The lengths of a block, or None for a whole axis. By default they follow from the shapes.
    block: tuple[int | None, ...] | None = None
    #: For weights whose rows were sorted by group: the column of `a` that each row meets.
    order: Any = None

    @property
    def T(self) -> Quantised:
        """With the last two axes swapped."""
        elements, scale, zero = (
            x.swapaxes(-1, -2) if getattr(x, "ndim", 0) > 1 else x for x in self[:3]
        )
        return Quantised(
            elements, scale, zero, self.dtype, self.block and self.block[::-1], self.order
        )


class Stored(NamedTuple):
    """What matters about a quantised operand, whatever its sizes."""

    source: Source
    dtype: DType
    #: The elements in an item of its array.
    packing: int
    scale: DType | None
    block: tuple[int | None, ...] | None

    def unpacked(self, shape: Shape, side: int) -> Shape:
        """The shape of its elements, given that of its array. A is side 0."""
        k = -2 if side and len(shape) > 1 else -1
        return (*shape[:k], shape[k] * self.packing, *shape[k:][1:]) if shape else shape


def with_scale(op: str, name: str, operand: Any, scale: Any) -> Quantised:
    """Any way of giving an operand, as a `Quantised` whose numbers are floats."""
    if type(operand) is not Quantised:
        operand = Quantised(operand, scale)
    elif scale is not None:
        if operand.scale is not None:
            raise ck.TileError(f"{op} got `{name}_scale`, but `{name}` has a scale of its own")
        operand = operand._replace(scale=scale)
    elements, scale, zero, dtype, block, order = operand
    if isinstance(scale, Real) or isinstance(zero, Real):
        scale, zero = (float(x) if isinstance(x, Real) else x for x in (scale, zero))
    if str(getattr(elements, "dtype", None)) == "torch.float4_e2m1fn_x2":
        elements, dtype = viewed(elements, ck.uint8), ck.float4_e2m1fn
    return Quantised(elements, scale, zero, dtype, block, order)


def viewed(array: Any, dtype: DType) -> Any:
    """An array of any library, as another type."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(array, torch.Tensor)
    return array.view(getattr(torch, dtype.name) if is_torch else dtype)


def read_operand(
    op: str, side: int, elements: Any, scale: Any, dtype: Any, block: Any
) -> tuple[Array, Any, Stored]:
    """The elements, the scale and the facts. Bytes with 8-bit scales are pairs of fp4."""
    name = "ab"[side]
    array = read(op, name, elements, None if dtype is not None or scale is None else ELEMENT_TYPES)
    if not isinstance(scale, float | None):
        scale = read(op, f"{name}_scale", scale)
    scale_type = scale.dtype if isinstance(scale, Array) else None if scale is None else ck.float32
    if dtype is not None:
        dtype = read_dtype(dtype)
    elif array.dtype == ck.uint8 and scale_type is not None and scale_type.itemsize == 1:
        dtype = ck.float4_e2m1fn
    else:
        dtype = array.dtype
    packing = 1 if dtype == array.dtype else Format(dtype).packing(array.dtype)
    if not packing:
        raise ck.TileError(
            f"`{name}` of {op} is {array.dtype}, which cannot hold its elements of {dtype}; "
            f"pack them in one of {', '.join(WORDS.names)}"
        )
    if block is not None:
        Format(dtype, None, block)
    source = read_source(array, -2 if side and array.ndim > 1 else -1)
    return array, scale, Stored(source, dtype, packing, scale_type, block and tuple(block))


def read_zero(op: str, a: Stored, b: Stored, zero: Any) -> Any:
    """The zero points of `b`."""
    if zero is None:
        return None
    if not is_integer(b.dtype) or a.dtype not in HALVES:
        raise ck.TileError(
            f"{op} takes zero points for integer weights that meet float16 or bfloat16, "
            f"but `a` holds {a.dtype} and `b` {b.dtype}"
        )
    return zero if isinstance(zero, float) else read(op, "b.zero", zero, _ZERO_TYPES)


def format_of(op: str, side: int, stored: Stored, shape: Shape, scale: Any) -> Format:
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
        shape, scale = (1, *shape)[-2:], (1, *scale)
    batches = zip(scale[:-2], shape[:-2], strict=False)
    if len(scale) != len(shape) or len(shape) < 2 or any(x not in (1, y) for x, y in batches):
        return None
    rows, columns = map(_length_of, shape[-2:], scale[-2:], stated or (0, 0))
    return (
        (rows, columns) if rows and columns and (columns, rows)[side] >= _SHORTEST_GROUP else None
    )


def _length_of(length: int, count: int, stated: int | None) -> int | None:
    """The power of two that cuts an axis into `count` blocks, of which the last may be short."""
    if count == 1 and (not stated or stated >= length):
        return WHOLE
    if not count or not length:
        return WHOLE if count == length else None
    block = stated or 1 << (-(-length // count) - 1).bit_length()
    even, rest = divmod(length, count)
    is_unclear = not rest and even % _SHORTEST_GROUP == 0 and not is_power_of_two(even)
    if stated is None or (is_unclear and not stated and block not in _USUAL_LENGTHS):
        return None
    return block if -(-length // block) == count else None


def _misfit(op: str, side: int, shape: Shape, scale: Shape, stored: Stored) -> str:
    name = "ab"[side]
    *batches, rows, columns = shape if len(shape) > 1 else (*shape, 1) if side else (1, *shape)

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
        "likewise for other powers of two"
    )
