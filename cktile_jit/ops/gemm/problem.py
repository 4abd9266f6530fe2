"""What a call of `matmul` asks for, from its arrays' shapes, strides and types alone."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.runtime.arguments import specialise, stepping_strides
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.jobs import Shape
from cktile_jit.signature import ArraySpec

VECTOR_BYTES = 16
_FP8 = ck.float8_e4m3fn, ck.float8_e5m2, ck.float8_e4m3fnuz, ck.float8_e5m2fnuz
_BYTES = ck.int8, ck.uint8
FLOATS = ck.float16, ck.bfloat16, ck.float32, ck.float64, *_FP8
OPERANDS = (*FLOATS, *_BYTES)
INTEGERS = ck.int32, ck.int64
BIASES = (*OPERANDS, *INTEGERS)


class Source(NamedTuple):
    """What matters about one operand's memory."""

    dtype: DType
    along_k: bool
    #: Whether it can be loaded 16 bytes at a time.
    is_wide: bool
    #: Whether it spans 2 GiB, so that its offsets need 64 bits.
    is_large: bool = False


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    a: Source
    b: Source


class Axes(NamedTuple):
    """How the result and the bias differ from stacks of (m, n) matrices."""

    #: Those of (-2, -1) that 1-D operands leave out of the result.
    missing: tuple[int, ...] = ()
    #: Whether the bias varies along m, and along n. None if there is no bias.
    bias_varies: tuple[bool, bool] | None = None


def is_fp8(dtype: DType) -> bool:
    return dtype in _FP8


def accumulator_for(dtype: DType) -> DType:
    return ck.int32 if dtype.kind in "iu" else ck.float64 if dtype == ck.float64 else ck.float32


def read_sizes(a: Shape, b: Shape, bias: Shape | None) -> tuple[Shape, Shape, Axes]:
    """The number of batches, m, n and k; the result's shape; and its axes."""
    batches, m, n, k = _sizes(a, b)
    a_is_vector, b_is_vector = len(a) == 1, len(b) == 1
    shape = batches + (m,) * (not a_is_vector) + (n,) * (not b_is_vector)
    missing = (-2,) * a_is_vector + (-1,) * b_is_vector
    axes = axes_of(missing, None if bias is None else _bias_varies(bias, shape, missing))
    return (math.prod(batches), m, n, k), shape, axes


#: One object each time, which a launch recognises faster than an equal one.
axes_of = cache(Axes)


def read_source(array: Array, k_axis: int) -> Source:
    """Where a matrix has an axis of unit stride, this follows from how it is specialised."""
    spec, strides = specialise(array), stepping_strides(array)
    assert isinstance(spec, ArraySpec)
    moving = [axis for axis in (-1, -2)[: array.ndim] if strides[axis]]
    inner = min(moving, key=lambda axis: abs(strides[axis]), default=k_axis)
    row_bytes = spec.length_multiple * array.dtype.itemsize
    is_wide = strides[inner] == array.dtype.itemsize and spec.alignment == row_bytes == VECTOR_BYTES
    return Source(array.dtype, inner == k_axis, is_wide and not spec.backwards, spec.large)


def check_types(a: DType, b: DType) -> None:
    if a != b and not any(a in kind and b in kind for kind in (_FP8, _BYTES)):
        raise ck.TileError(
            f"matmul got {a} for `a` and {b} for `b`; convert one to the other's type "
            "(only 8-bit floats mix with each other, and int8 with uint8)"
        )


def _sizes(a: Shape, b: Shape) -> tuple[Shape, int, int, int]:
    """The batch shape, m, n and k."""

    def shapes() -> str:
        return f"matmul got shapes {a} and {b}"

    if not a or not b:
        raise ck.TileError(f"{shapes()}; each needs at least one axis")
    m, k = a[-2:] if len(a) > 1 else (1, *a)
    depth, n = b[-2:] if len(b) > 1 else (*b, 1)
    if k != depth:
        raise ck.TileError(f"{shapes()}; `a` has {k} columns, so `b` needs {k} rows, not {depth}")
    if b[:-2] in ((), a[:-2]):  # NumPy would take as long as a launch.
        return a[:-2], m, n, k
    try:
        return np.broadcast_shapes(a[:-2], b[:-2]), m, n, k
    except ValueError:
        raise ck.TileError(
            f"{shapes()}, whose leading axes do not broadcast; each pair must match, or one be 1"
        ) from None


def _bias_varies(
    bias: tuple[int, ...], shape: tuple[int, ...], missing_axes: tuple[int, ...]
) -> tuple[bool, bool]:
    pairs = zip(reversed(bias), reversed(shape), strict=False)
    if len(bias) > len(shape) or any(own not in (1, length) for own, length in pairs):
        raise ck.TileError(
            f"the bias of matmul has shape {bias}, which does not broadcast to the result's {shape}"
        )
    lengths = iter((*reversed(bias), 1, 1))
    columns, rows = (1 if axis in missing_axes else next(lengths) for axis in (-1, -2))
    return rows > 1, columns > 1
