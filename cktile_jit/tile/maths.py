"""Elementwise functions of tiles, run-time scalars and JIT-time numbers. They follow NumPy.

`+ - * /`, `sqrt` and `fma` round as IEEE 754 says. Arithmetic on bfloat16, fp8 and fp4 is done in
float32 and rounded, as in `ml_dtypes`; `fma` still rounds once.

`exp`, `exp2`, `log`, `log2`, `tanh`, `sin`, `cos`, `erf`, `rsqrt` and `**`, and NumPy's `expm1`,
`log10`, `log1p` and `tan`, are within 4 units in the last place for float32 and float64, and within
1 for 16-bit floats. Subnormals, infinities and NaN are as in NumPy, and a whole power is exact if
the type can hold it. The tests check these bounds on the CPU, for about 100,000 inputs a function.
They take the `fast_` instructions as exact, so in float32 the hardware's own error of a unit or two
comes on top. Apart from that, a function of JIT-time numbers has the same type and bits as at run
time.

Elements that were loaded together are computed two to an instruction where the target can:

- float16: `+ - *`, `fma`, `fmin`, `fmax`, `minimum` and `maximum`. The last two also test each
  element on AMD targets before gfx950 and RDNA4.
- bfloat16: the same, on NVIDIA targets only.
- 16-bit integers: `+ - *`, `fma`, `abs`, shifts, `minimum` and `maximum`, on AMD targets only.
- Changes of a 16-bit float's sign, and bitwise operations on 8- and 16-bit integers, take a whole
  register at once.
"""

from __future__ import annotations

import math
from typing import Any

from cktile_jit.dtypes import as_dtype, is_integer
from cktile_jit.emit.debugging import assertion
from cktile_jit.emit.facts import Facts
from cktile_jit.emit.folding import folded
from cktile_jit.emit.operators import Operand, apply
from cktile_jit.emit.values import Scalar, as_python_int, as_scalar, describe, facts_of, kind_of
from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, is_power_of_two


def _elementwise(name: str, *operands: Any) -> Any:
    if any(isinstance(operand, Operand) for operand in operands):
        return apply(name, *operands)
    for operand in operands:
        kind_of(operand)
    return folded(name, *operands)


def add(a: Any, b: Any) -> Any:
    """`a + b`, as an operator for `block_tile_reduce`."""
    return _elementwise("add", a, b)


def multiply(a: Any, b: Any) -> Any:
    """`a * b`, as an operator for `block_tile_reduce`."""
    return _elementwise("multiply", a, b)


def maximum(a: Any, b: Any) -> Any:
    """The greater of `a` and `b`, or NaN if either is NaN."""
    return _elementwise("maximum", a, b)


def minimum(a: Any, b: Any) -> Any:
    """The lesser of `a` and `b`, or NaN if either is NaN."""
    return _elementwise("minimum", a, b)


def fmax(a: Any, b: Any) -> Any:
    """The greater of `a` and `b`, ignoring a NaN. It is one instruction on every target."""
    return _elementwise("fmax", a, b)


def fmin(a: Any, b: Any) -> Any:
    """The lesser of `a` and `b`, ignoring a NaN. It is one instruction on every target."""
    return _elementwise("fmin", a, b)


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once. Python's operators are never fused."""
    return _elementwise("fma", a, b, c)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, and `b` elsewhere."""
    return _elementwise("where", condition, a, b)


def copysign(a: Any, b: Any) -> Any:
    """The magnitude of `a` with the sign of `b`."""
    return _elementwise("copysign", a, b)


def sqrt(x: Any) -> Any:
    """The square root, correctly rounded."""
    return _elementwise("sqrt", x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return _elementwise("rsqrt", x)


def exp(x: Any) -> Any:
    """e to the power of `x`."""
    return _elementwise("exp", x)


def exp2(x: Any) -> Any:
    """2 to the power of `x`."""
    return _elementwise("exp2", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return _elementwise("log", x)


def log2(x: Any) -> Any:
    """The logarithm to base 2."""
    return _elementwise("log2", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return _elementwise("tanh", x)


def sin(x: Any) -> Any:
    """The sine."""
    return _elementwise("sin", x)


def cos(x: Any) -> Any:
    """The cosine."""
    return _elementwise("cos", x)


def erf(x: Any) -> Any:
    """The error function."""
    return _elementwise("erf", x)


def floor(x: Any) -> Any:
    """`x` rounded down, in its own type."""
    return _elementwise("floor", x)


def ceil(x: Any) -> Any:
    """`x` rounded up, in its own type."""
    return _elementwise("ceil", x)


def trunc(x: Any) -> Any:
    """`x` rounded towards zero, in its own type."""
    return _elementwise("trunc", x)


def rint(x: Any) -> Any:
    """`x` rounded to the nearest integer, ties to even, in its own type."""
    return _elementwise("rint", x)


def isnan(x: Any) -> Any:
    """Whether `x` is a NaN."""
    return _elementwise("isnan", x)


def isinf(x: Any) -> Any:
    """Whether `x` is infinite."""
    return _elementwise("isinf", x)


def isfinite(x: Any) -> Any:
    """Whether `x` is neither infinite nor a NaN."""
    return _elementwise("isfinite", x)


def fast_exp2(x: Any) -> Any:
    """`exp2(x)` in one instruction: good to about 1 ulp in float32, and flushes subnormals."""
    return _elementwise("fast_exp2", x)


def fast_log2(x: Any) -> Any:
    """`log2(x)` in one instruction: good to about 1 ulp in float32, and flushes subnormals."""
    return _elementwise("fast_log2", x)


def fast_rsqrt(x: Any) -> Any:
    """`rsqrt(x)` in one instruction: good to about 1 ulp in float32, and flushes subnormals."""
    return _elementwise("fast_rsqrt", x)


def fast_reciprocal(x: Any) -> Any:
    """`1 / x` in one instruction: good to about 1 ulp in float32, and flushes subnormals."""
    return _elementwise("fast_reciprocal", x)


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. It works on the host too."""
    if (
        isinstance(a, Scalar)
        and is_integer(a.dtype)
        and isinstance(b, int)
        and b > 0
        and a.facts.in_type(a.dtype).plus(Facts.of(b)).fits(a.dtype)
    ):
        return (a + (b - 1)) // b
    quotient, remainder = divmod(a, b)
    result = quotient + (remainder != 0)
    if isinstance(result, Scalar) and result.weak and is_integer(result.dtype):
        low, high, _ = facts_of(a).in_type(kind_of(a).dtype)
        if facts_of(b).low >= 0:  # Rounding up never takes it past `a`, or 1 if `b` is zero.
            return as_python_int(result.but(facts=result.facts.within(min(low, 0), max(high, 1))))
    return result


def cast(value: Any, dtype: Any, *, saturate: bool = False) -> Any:
    """`value.astype(dtype)`, for a Python number too, which then has that type of its own."""
    value = value if isinstance(value, Operand) else as_scalar(value)
    return value.astype(as_dtype(dtype), saturate=saturate)


def assume(
    value: Any, *, multiple: int = 1, low: int | None = None, high: int | None = None
) -> Any:
    """`value`, with the promise that `multiple` divides it and that `low <= value <= high`.

    `value` is an integer, and `multiple` a power of two. Accesses at that index can then be wider,
    or unchecked. Use the result, since the argument is unchanged. The simulator checks the promise,
    and a GPU does not.
    """
    if not is_integer(kind_of(value).dtype) or not is_power_of_two(as_int(multiple, "multiple")):
        raise TileError(
            f"`assume` takes an integer and a power of two, not {describe(value)} and {multiple}"
        )
    least = -math.inf if low is None else as_int(low, "low")
    greatest = math.inf if high is None else as_int(high, "high")
    holds = value % multiple == 0
    holds = holds if low is None else holds & (value >= least)
    holds = holds if high is None else holds & (value <= greatest)
    assertion(holds, lambda: f"the value breaks assume({multiple=}, {low=}, {high=})")
    if not isinstance(value, Scalar):
        return value
    known = value.facts.in_type(value.dtype)
    facts = known.within(least, greatest)._replace(multiple=max(known.multiple, multiple))
    return as_python_int(value.but(facts=facts)) if value.weak else value.but(facts=facts)
