"""Softmax, RMSNorm and LayerNorm. Each passes over a row for its statistics, and then to scale.

A row that fits in registers is one chunk: the loops over `columns` unroll to one step each, and the
second pass uses the `chunk` that the first left behind.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops import checks
from cktile_jit.ops.rows import FLOATS, LIMITS, RowConfig, Rows, configure, read_rows
from cktile_jit.ops.scalars import read_real
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job, Schedule, Shape, Step


@ck.tile_kernel
def softmax_kernel(x: Any, out: Any, *, config: RowConfig) -> None:
    rows = Rows(x, out, config)
    columns = [0] if config.resident else range(0, rows.length, config.width)

    def exp(tile: ck.DistributedTensor) -> Any:
        # The bare instruction errs by far less than a 16-bit result's rounding.
        return ck.fast_exp2(tile * math.log2(math.e)) if x.dtype.itemsize == 2 else ck.exp(tile)

    # The maximum starts finite, so that a chunk that is all -inf weighs 0 and not NaN.
    top, total = rows.full(np.finfo(rows.dtype).min), rows.full(0)
    for column in columns:
        chunk = rows.load(column, fill=-math.inf)
        new_top = ck.fmax(top, rows.reduce(chunk, ck.fmax))
        weights = exp(chunk - new_top)
        top, total = new_top, total * exp(top - new_top) + rows.reduce(weights, ck.add)

    scale = 1 / total
    for column in columns:
        rows.store(column, (weights if config.resident else exp(rows.load(column) - top)) * scale)


@ck.tile_kernel
def rmsnorm_kernel(x: Any, out: Any, weight: Any, eps: Any, *, config: RowConfig) -> None:
    rows = Rows(x, out, config)
    columns = [0] if config.resident else range(0, rows.length, config.width)

    # Beside the squares go those of a shrunken copy, which take over if the first overflow.
    shrink = 2.0 ** (np.finfo(rows.dtype).maxexp * -5 // 8)
    squares, shrunken = rows.full(0), rows.full(0)
    for column in columns:
        chunk = rows.load(column)
        if rows.may_overflow:
            own, own_shrunken = rows.sums(chunk**2, (chunk * shrink) ** 2)
            squares, shrunken = squares + own, shrunken + own_shrunken
        else:
            squares += rows.reduce(chunk**2, ck.add)

    overflows = ck.isinf(squares) & rows.may_overflow
    unit, squares = (
        ck.where(overflows, shrink, rows.full(1)),
        ck.where(overflows, shrunken, squares),
    )
    scale = ck.rsqrt(squares / rows.length + eps * unit * unit) * unit
    for column in columns:
        normed = (chunk if config.resident else rows.load(column)) * scale
        rows.store(column, normed, weight)


@ck.tile_kernel
def layernorm_kernel(
    x: Any, out: Any, weight: Any, bias: Any, eps: Any, *, config: RowConfig
) -> None:
    rows = Rows(x, out, config)
    columns = [0] if config.resident else range(0, rows.length, config.width)

    # The row is measured from a `pivot` near its mean, so a large mean cancels no digits, and what
    # rounding the pivot lost shows in `total`. All is scaled by `unit`, so no square overflows.
    pivot, total, squares, unit = rows.full(0), rows.full(0), rows.full(0), rows.full(1)
    for column in columns:
        chunk, count = rows.load(column), min(rows.length - column, config.width)
        old_unit = unit
        if rows.may_overflow:
            shares = chunk * (1 / config.width)
            own, size = rows.sums(shares, abs(shares))
            unit = ck.fmin(unit, _unit_for(size))
            guess = own * unit * config.width / count
        else:
            guess = rows.reduce(chunk, ck.add) / count
        if config.resident:
            pivot = guess
        else:  # Bring the chunks so far to the new unit and pivot.
            ratio = unit / old_unit
            old, total, squares = pivot * ratio, total * ratio, squares * ratio * ratio
            pivot = old + (guess - old) * (ck.cast(count, rows.dtype) / (column + count))
            shift = old - pivot
            total, squares = total + shift * column, squares + shift * (2 * total + shift * column)
        centred = ck.where(rows.is_before(count), ck.fma(chunk, unit, -pivot), 0)
        own_total, own_squares = rows.sums(centred, centred * centred)
        total, squares = total + own_total, squares + own_squares

    mean, least = total / rows.length, np.finfo(rows.dtype).smallest_normal
    variance = ck.maximum(squares / rows.length - mean * mean, 0)
    eps = ck.cast(eps, rows.dtype)
    # Scaled, `eps` must not vanish: it is all that a constant row has.
    scale = ck.rsqrt(variance + ck.maximum(eps * unit * unit, ck.minimum(eps, least)))
    for column in columns:
        centred = centred if config.resident else ck.fma(rows.load(column), unit, -pivot)
        rows.store(column, (centred - mean) * scale, weight, bias)


def _unit_for(size: ck.DistributedTensor) -> Any:
    """The power of two that scales `size` to between 1 and 2, or else the least normal one."""
    limits = np.finfo(size.dtype)
    bits = ck.fmin(size, 1 / limits.smallest_normal).view(f"i{size.dtype.itemsize}")
    twice_the_bias = 2 * (limits.maxexp - 1)
    return (twice_the_bias - (bits >> limits.nmant) << limits.nmant).view(size.dtype)


def softmax(x: Any, *, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along the last axis. `out` may be `x`."""
    return _softmax(x, out)


def rmsnorm(x: Any, weight: Any, eps: float = 1e-6, *, out: Any = None) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last axis.

    `weight` may be None, and `out` may be `x`.
    """
    return _rmsnorm(x, weight, eps, out)


def layernorm(x: Any, weight: Any, bias: Any, eps: float = 1e-5, *, out: Any = None) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias` along the last axis.

    `weight` and `bias` may be None, and `out` may be `x`.
    """
    return _layernorm(x, weight, bias, eps, out)


@planned
def _softmax(x: Any, out: Any) -> Job:
    return _job("softmax", softmax_kernel, x, out)


@planned
def _rmsnorm(x: Any, weight: Any, eps: Any, out: Any) -> Job:
    return _job("rmsnorm", rmsnorm_kernel, x, out, weight, None, read_real("rmsnorm", "eps", eps))


@planned
def _layernorm(x: Any, weight: Any, bias: Any, eps: Any, out: Any) -> Job:
    eps = read_real("layernorm", "eps", eps)
    return _job("layernorm", layernorm_kernel, x, out, weight, bias, eps)


def _job(
    op: str,
    kernel: ck.Kernel,
    x: Any,
    out: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float | None = None,
) -> Job:
    found, given = read_rows(op, x), {"weight": weight, "bias": bias}
    vectors = {name: checks.read(op, name, v, FLOATS) for name, v in given.items() if v is not None}
    for name, vector in vectors.items():
        _check_columns(op, name, vector.shape, found.shape)
    inputs = {**vectors, "x": found}
    out = checks.result(op, out, found, found.shape, found.dtype, inputs, in_place=("x",))
    operands = {"x": found, **dict.fromkeys(given), **vectors, "eps": eps}
    return Job(out, operands, _schedule, (op, kernel, found.dtype), in_place=("x",))


def _schedule(
    op: str,
    kernel: ck.Kernel,
    dtype: DType,
    target: ck.Target,
    x: Shape,
    weight: Shape | None,
    bias: Shape | None,
    eps: float | None,
) -> Schedule:
    numbers = {} if eps is None else {"eps": eps}
    for name, vector, neutral in ("weight", weight, 1.0), ("bias", bias, 0.0):
        if vector is not None:
            _check_columns(op, name, vector, x)
        elif name in kernel.argument_names:
            numbers[name] = neutral
    steps, rows = _steps(kernel, dtype, target, 1 << (x[-1] - 1).bit_length())
    return Schedule(x, steps, ((-(-math.prod(x[:-1]) // rows),),), numbers)


@cache
def _steps(
    kernel: ck.Kernel, dtype: DType, target: ck.Target, width: int
) -> tuple[tuple[Step, ...], int]:
    """The launch for rows of up to `width` columns, and how many of them a block takes."""
    config = configure(checks.for_target(LIMITS, target), width, dtype)
    return (Step(kernel, kernel.argument_names, {"config": config}),), config.rows


def _check_columns(op: str, name: str, vector: Shape, x: Shape) -> None:
    if vector != x[-1:]:
        raise ck.TileError(
            f"`{name}` of {op} has shape {vector}, but `x` is {x}; it needs "
            f"one value for each column, which is the shape {x[-1:]}"
        )
