"""Quantised operands on the host: what holds them, and what the kernels must know of them."""

from __future__ import annotations

import sys
from numbers import Real
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType, DTypes, is_integer
from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm.arguments import read_dtype
from cktile_jit.ops.gemm.problem import OPERANDS, Source, read_source
from cktile_jit.ops.gemm.types import sums_type
from cktile_jit.pipelines import ELEMENT_TYPES, HALVES, WORDS, Format, check_types
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.jobs import Shape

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
    """What matters about an operand, whatever its sizes."""

    source: Source
    dtype: DType
    #: The elements in an item of its array.
    packing: int
    scale: DType | None
    block: tuple[int | None, ...] | None
    #: Whether it came as an array and nothing else.
    is_plain: bool

    def unpacked(self, shape: Shape, side: int) -> Shape:
        """The shape of its elements, given that of its array. A is side 0."""
        if self.packing == 1 or not shape:
            return shape
        k = -2 if side and len(shape) > 1 else -1
        return *shape[:k], shape[k] * self.packing, *shape[k:][1:]


def paired(op: str, a: Any, b: Any, a_scale: Any, b_scale: Any) -> tuple[Any, ...]:
    """The operands as `read_operands` takes them, with the columns of `a` in the order of `b`."""
    a, b = with_scale(op, "a", a, a_scale), with_scale(op, "b", b, b_scale)
    if a.zero is not None or a.order is not None:
        raise ck.TileError(
            f"only `b` of {op} may have zero points or an order; put the weights there"
        )
    rest = b.elements, a.scale, b.scale, b.zero, a.dtype, b.dtype, a.block, b.block
    if b.order is None:
        return a.elements, *rest
    shape, order = (tuple(getattr(x, "shape", ())) for x in (a.elements, b.order))
    if a.scale is not None or a.dtype is not None or not order or shape[-1:] != order:
        raise ck.TileError(
            f"`b` of {op} has an order of {order}, so `a` must be a plain array "
            f"with that many columns, but its shape is {shape}"
        )
    return a.elements[..., b.order], *rest


def with_scale(op: str, name: str, operand: Any, scale: Any) -> Quantised:
    """Any way of giving an operand, as a `Quantised` whose numbers are floats."""
    if type(operand) is not Quantised:
        operand = Quantised(operand, scale)
    elif scale is not None:
        if operand.scale is not None:
            raise ck.TileError(f"{op} got `{name}_scale`, but `{name}` has a scale of its own")
        operand = operand._replace(scale=scale)
    elif operand.scale is operand.dtype is None:  # Stating its type keeps it from passing as plain.
        operand = operand._replace(dtype=getattr(operand.elements, "dtype", None))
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


def read_operands(
    op: str, a: Any, b: Any, a_scale: Any, b_scale: Any, zero: Any, *forms: Any
) -> tuple[dict[str, Any], Stored, Stored]:
    """By the names of the kernels' parameters. `forms` are both dtypes, and then both blocks."""
    a, a_scale, left = read_operand(op, 0, a, a_scale, *forms[0::2])
    b, b_scale, right = read_operand(op, 1, b, b_scale, *forms[1::2])
    is_plain = left.is_plain and right.is_plain
    for name, array, stored in ("a", a, left), ("b", b, right):
        if stored.is_plain:
            read(op, name, array, OPERANDS if is_plain else ELEMENT_TYPES)
    if is_plain:
        check_types(op, left.dtype, right.dtype)
    zero = _read_zero(op, left, right, zero)
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "b_zero": zero}, left, right


def sums_of(a: Stored, b: Stored, k: int) -> DType:
    """The type of their product."""
    return sums_type(a.dtype, b.dtype, k) if a.is_plain and b.is_plain else ck.float32


def read_operand(
    op: str, side: int, elements: Any, scale: Any, dtype: Any, block: Any
) -> tuple[Array, Any, Stored]:
    """The elements, the scale and the facts. Bytes with 8-bit scales are pairs of fp4."""
    name, is_plain = "ab"[side], scale is dtype is None
    array = read(op, name, elements, None if dtype is not None or is_plain else ELEMENT_TYPES)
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
    return (
        array,
        scale,
        Stored(source, dtype, packing, scale_type, block and tuple(block), is_plain),
    )


def _read_zero(op: str, a: Stored, b: Stored, zero: Any) -> Any:
    """The zero points of `b`."""
    if zero is None:
        return None
    if not is_integer(b.dtype) or a.dtype not in HALVES:
        raise ck.TileError(
            f"{op} takes zero points for integer weights that meet float16 or bfloat16, "
            f"but `a` holds {a.dtype} and `b` {b.dtype}"
        )
    return zero if isinstance(zero, float) else read(op, "b.zero", zero, _ZERO_TYPES)
