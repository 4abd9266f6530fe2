"""Elementwise functions of tiles, run-time scalars and JIT-time numbers. They follow NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cktile_jit.dtypes import as_dtype, is_integer
from cktile_jit.emit.debugging import assertion
from cktile_jit.emit.facts import Facts
from cktile_jit.emit.folding import folded
from cktile_jit.emit.operators import Operand, apply
from cktile_jit.emit.values import Scalar, as_python_int, as_scalar, describe, facts_of, kind_of
from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, is_power_of_two


def _function(name: str, summary: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        if any(isinstance(operand, Operand) for operand in operands):
            return apply(name, *operands)
        for operand in operands:
            kind_of(operand)
        return folded(name, *operands)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


add = _function("add", "`a + b`, as an operator for `block_tile_reduce`.")
multiply = _function("multiply", "`a * b`, as an operator for `block_tile_reduce`.")
maximum = _function("maximum", "The greater of two; NaN if either is.")
minimum = _function("minimum", "The lesser of two; NaN if either is.")
fmax = _function("fmax", "The greater of two, ignoring a NaN. One instruction on every target.")
fmin = _function("fmin", "The lesser of two, ignoring a NaN. One instruction on every target.")
fma = _function("fma", "`a * b + c`, rounded once. Operators are never fused.")
where = _function("where", "`where(condition, a, b)`: `a` where the condition holds, else `b`.")
copysign = _function("copysign", "The first's magnitude with the second's sign.")
sqrt = _function("sqrt", "The square root.")
rsqrt = _function("rsqrt", "One over the square root.")
exp = _function("exp", "e to the power of.")
exp2 = _function("exp2", "2 to the power of.")
log = _function("log", "The natural logarithm.")
log2 = _function("log2", "The logarithm to base 2.")
tanh = _function("tanh", "The hyperbolic tangent.")
sin = _function("sin", "The sine.")
cos = _function("cos", "The cosine.")
erf = _function("erf", "The error function.")
floor = _function("floor", "Rounded down, in the same type.")
ceil = _function("ceil", "Rounded up, in the same type.")
trunc = _function("trunc", "Rounded towards zero, in the same type.")
rint = _function("rint", "Rounded to the nearest integer, ties to even, in the same type.")
isnan = _function("isnan", "Whether it is a NaN.")
isinf = _function("isinf", "Whether it is infinite.")
isfinite = _function("isfinite", "Whether it is neither infinite nor a NaN.")

_BARE = "as one instruction: about 1 ulp in float32, with subnormals flushed to zero."
fast_exp2 = _function("fast_exp2", f"`exp2` {_BARE}")
fast_log2 = _function("fast_log2", f"`log2` {_BARE}")
fast_rsqrt = _function("fast_rsqrt", f"`rsqrt` {_BARE}")
fast_reciprocal = _function("fast_reciprocal", f"`1 / x` {_BARE}")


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
    """`value.astype(dtype)`, for a Python number too: `cast(0, float32)` is no longer weak."""
    value = value if isinstance(value, Operand) else as_scalar(value)
    return value.astype(as_dtype(dtype), saturate=saturate)


def assume(
    value: Any, *, multiple: int = 1, low: int | None = None, high: int | None = None
) -> Any:
    """An integer, with the promise that a power of two divides it and `low <= value <= high`.

    Accesses at that index can then be wider, or unchecked. The simulator holds you to it.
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
