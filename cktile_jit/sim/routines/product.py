"""Matrix products. Operands are laid out as matrices of doubles, multiplied, and dealt out again.

Doubles hold every integer result exactly. A float result is rounded once, so it may differ from a
GPU's in its last bits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import DType, float32, float64, int32, is_integer
from cktile_jit.sim.native import Value, Variable, call, load, span, store
from cktile_jit.sim.program import Kind, Program, Register
from cktile_jit.sim.routines.floats import flush, narrow, value_table
from cktile_jit.sim.state import Row, Wave

#: Where each matrix starts, in elements.
A, B, C, A_SCALE, B_SCALE, END = range(0, 6 * 2048 + 6 * 24, 2048 + 24)
#: Elements along k that share a scale.
SCALE_BLOCK = 32


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    #: Products done side by side, where lanes hold copies of the operands.
    copies: int = 1


class Fragment(NamedTuple):
    """An operand: for each of its registers and each lane, a row-major index into its matrix."""

    registers: list[Register]
    dtype: DType
    indices: NDArray[np.int64]


def _lay_out(wave: Wave, register: Row, indices: Row, table: Value, *, dtype: DType | None) -> None:
    matrices = wave.machine.matrices
    for lane in wave.lanes():
        if dtype is None:
            value = load("double", table + register[lane] * 8)
        elif dtype == int32:
            value = register.raw(lane).cast("sitofp", "double")
        else:
            value = register.raw(lane).cast("bitcast", "float" if dtype == float32 else "double")
        store(matrices + indices[lane] * 8, value.cast("fpext", "double"))


def _deal_out(wave: Wave, register: Row, indices: Row, *, dtype: DType, saturates: bool) -> None:
    matrices = wave.machine.matrices
    for lane in wave.lanes():
        value = load("double", matrices + indices[lane] * 8)
        if is_integer(dtype):
            value = (
                call("i32", "llvm.fptosi.sat", value) if saturates else value.cast("fptosi", "i64")
            )
        elif dtype == float32:
            value = value.cast("fptrunc", "float").cast("bitcast", "i32")
        else:
            value = value.cast("bitcast", "i64") if dtype == float64 else narrow(value, dtype)
        register[lane] = value


def _multiply(wave: Wave, event: Value, copies: Value, m: Value, k: Value, *, n: int) -> None:
    matrices, row_type = wave.machine.matrices, f"<{n} x double>"
    # Several rows at once keep the host's multipliers busy.
    rows = range(min(8, 128 // n))
    for first in span(0, copies * m, len(rows)):
        b = matrices + (first // m * k * n + B) * 8
        c = [matrices + ((first + row) * n + C) * 8 for row in rows]
        sums = [Variable(load(row_type, place)) for place in c]
        for depth in span(0, k):
            b_row = load(row_type, b + depth * (8 * n))
            for row, total in zip(rows, sums, strict=True):
                a = load("double", matrices + ((first + row) * k + depth + A) * 8)
                total.value = call(row_type, "llvm.fmuladd", b_row.like(a), b_row, total.value)
        for place, total in zip(c, sums, strict=True):
            store(place, total.value)
    wave.counter(event).executions += 1


def _scale(wave: Wave, m: Value, n: Value, k: Value) -> None:
    def element(index: Value) -> Value:
        return wave.machine.matrices + index * 8

    def scale(place: Value, factor: Value) -> None:
        store(place, load("double", place).float_multiply(load("double", factor)))

    for index in span(0, m * k):
        scale(element(index + A), element(index // SCALE_BLOCK + A_SCALE))
    for depth in span(0, k):
        for column in span(0, n):
            factor = element(depth // SCALE_BLOCK * n + column + B_SCALE)
            scale(element(depth * n + column + B), factor)


def _flush(wave: Wave, result: Row, register: Row, *, dtype: DType) -> None:
    for chunk in wave.chunks():
        result[chunk] = flush(register.raw(chunk), dtype)


def flushed(program: Program, registers: list[Register], dtype: DType) -> list[Register]:
    """With each subnormal made the zero of its sign."""
    return [program.compute(_flush, (r.nbytes,), r, dtype=dtype)[0] for r in registers]


def multiply(
    program: Program, name: str, shape: Shape, fragments: list[Fragment], saturates: bool = False
) -> list[Register]:
    """`fragments` are A (m, k), B (k, n) and C (m, n), and may go on with A's and B's scales."""
    places = []
    for start, (registers, dtype, indices) in zip(
        (A, B, C, A_SCALE, B_SCALE), fragments, strict=False
    ):
        places.append([program.per_lane(row, 2) for row in indices + start])
        table = program.table(value_table(dtype)) if dtype.itemsize <= 2 else 0
        for register, place in zip(registers, places[-1], strict=True):
            program.run(_lay_out, register, place, table, dtype=None if table else dtype)
    if len(fragments) > 3:
        program.run(_scale, shape.m, shape.n, shape.k)
    event = program.event(Kind.MATRIX, name, shape)
    program.run(_multiply, event, shape.copies, shape.m, shape.k, n=shape.n)
    dtype = fragments[2].dtype
    return [
        program.produce(_deal_out, (dtype.itemsize,), place, dtype=dtype, saturates=saturates)[0]
        for place in places[2]
    ]
