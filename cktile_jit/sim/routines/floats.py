"""Conversions between float64 and the narrow formats, in integer arithmetic.

Hosts lack instructions for these, and LLVM would call helpers that the process may not have.
"""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import DType, bit_width, float32, float_limits
from cktile_jit.sim.native import Value, select

_MANTISSA, _BIAS = 52, 1023
_INFINITY = 0x7FF << _MANTISSA


def double_bits(number: float) -> int:
    return int.from_bytes(struct.pack(">d", number))


@cache
def value_table(dtype: DType) -> NDArray[np.float64]:
    """The value of each code of a type of at most 16 bits."""
    codes: NDArray[Any] = np.arange(1 << bit_width(dtype), dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float64)


def flush(bits: Value, dtype: DType) -> Value:
    """The bits of a float, or if it is subnormal, those of the zero of its sign."""
    info, top = float_limits(dtype), bit_width(dtype) - 1
    exponent = bits & ((1 << info.nexp) - 1 << info.nmant)
    return select(exponent == 0, bits >> top << top, bits)


def flush_float(number: Value) -> Value:
    return flush(number.cast("bitcast", "i32"), float32).cast("bitcast", "float")


def widen(code: Value, dtype: DType) -> Value:
    """The double that a float16 or bfloat16 `code` stands for."""
    info = float_limits(dtype)
    magnitude = code & 0x7FFF
    exponent, aligned = magnitude >> info.nmant, magnitude << _MANTISSA - info.nmant
    steps = magnitude.resized(32).cast("sitofp", "double")
    subnormal = steps.float_multiply(steps.like(float(info.smallest_subnormal))).cast(
        "bitcast", "i64"
    )
    normal = aligned + (_BIAS + info.minexp - 1 << _MANTISSA)
    bits = select(exponent == 0, subnormal, normal)
    bits = select(exponent == (1 << info.nexp) - 1, aligned | _INFINITY, bits)
    return (bits | code >> 15 << 63).cast("bitcast", "double")


def narrow(number: Value, dtype: DType) -> Value:
    """The code of a double, rounded to nearest even. What overflows becomes infinity, or NaN."""
    info, width = float_limits(dtype), bit_width(dtype)
    largest, overflow, nan, negative_zero = (
        np.array([info.max, np.inf, np.nan, -0.0]).astype(dtype).view(f"u{dtype.itemsize}").tolist()
    )
    bits = number.cast("bitcast", "i64")
    magnitude, dropped = bits & (1 << 63) - 1, _MANTISSA - info.nmant
    rebiased = magnitude - (_BIAS + info.minexp - 1 << _MANTISSA)
    normal = rebiased + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1) >> dropped
    # Adding a number whose last place is the smallest subnormal makes the host do the rounding.
    anchor = float(info.smallest_subnormal) * 2.0**_MANTISSA
    anchored = magnitude.cast("bitcast", "double").float_add(number.like(anchor))
    subnormal = anchored.cast("bitcast", "i64") - double_bits(anchor)
    code = select(magnitude < double_bits(float(info.smallest_normal)), subnormal, normal)
    code = select(magnitude > _INFINITY, nan, select(code > largest, overflow, code))
    signed = code | bits >> 63 << width - 1
    return signed if negative_zero else select(code == 0, code, signed)
