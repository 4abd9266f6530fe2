"""Matrix instructions, from closed formulas for what each lane holds in each of its slots.

AMD's formulas were checked against its matrix instruction calculator and, for gfx950, Triton's
tables. NVIDIA's were checked against CUTLASS's layouts.
"""

from __future__ import annotations

import re
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from cktile_jit import dtypes
from cktile_jit.dtypes import DType, DTypes, DTypeTable, bit_width
from cktile_jit.sim.families import family_of
from cktile_jit.sim.models.conversions import eight_bit_float
from cktile_jit.sim.models.registry import Call, Typed, UnmodelledError, model
from cktile_jit.sim.program import Program, Register
from cktile_jit.sim.routines.arithmetic import compute
from cktile_jit.sim.routines.control import require_all_lanes
from cktile_jit.sim.routines.product import SCALE_BLOCK, Fragment, Shape, flushed, multiply

#: For each slot and lane, a row-major index into a matrix.
Indices: TypeAlias = NDArray[np.int64]

_DTYPES = DTypeTable(
    {
        "f16": "float16",
        "bf16": "bfloat16",
        **dict.fromkeys(("f32", "xf32", "tf32"), "float32"),
        "f64": "float64",
        **dict.fromkeys(("i8", "s8"), "int8"),
        "u8": "uint8",
        "i32": "int32",
    }
)
_F8F6F4 = DTypeTable({0: "float8_e4m3fn", 1: "float8_e5m2", 4: "float4_e2m1fn"})


def _along(slots: int, lanes: int, width: int, run: int) -> tuple[Indices, Indices]:
    """A lane's place across a matrix `width` wide, and each slot's place along it.

    Groups of `width` lanes take turns, `run` elements at a time.
    """
    slot, lane = np.indices((slots, lanes))
    return lane % width, (slot // run * (lanes // width) + lane // width) * run + slot % run


@cache
def amd_indices(
    shape: Shape, lanes: int, a_run: int, b_run: int, c_run: int
) -> tuple[Indices, Indices, Indices]:
    m, n, k, _ = shape
    row, a_depth = _along(m * k // lanes, lanes, m, a_run)
    column, b_depth = _along(n * k // lanes, lanes, n, b_run)
    c_column, c_row = _along(m * n // lanes, lanes, n, c_run)
    return row * k + a_depth, b_depth * n + column, c_row * n + c_column


@cache
def rdna3_indices() -> tuple[Indices, Indices, Indices]:
    """Each half of the wave holds all of A and B, and makes alternate rows of C from its copy."""
    slot, lane = np.indices((16, 32))
    copy, place = lane // 16 * 256, lane % 16
    c = copy + (2 * slot + lane // 16) * 16 + place
    return copy + place * 16 + slot, copy + slot * 16 + place, c[:8]


@cache
def nvidia_indices(shape: Shape, per_register: int) -> tuple[Indices, Indices, Indices]:
    m, n, k, _ = shape
    slot, lane = np.indices((m * max(n, k) // 32, 32))
    group, register = lane // 4, slot // per_register
    depth, stride = lane % 4 * per_register + slot % per_register, 4 * per_register
    a = (group + register % (m // 8) * 8) * k + depth + register // (m // 8) * stride
    b = (depth + register * stride) * n + group
    c = (group + slot // 2 * 8) * n + lane % 4 * 2 + slot % 2
    return a[: m * k // 32], b[: n * k // 32], c[: m * n // 32]


def _product(
    program: Program,
    call: Call,
    shape: Shape,
    operands: list[list[Register]],
    types: list[DType],
    indices: tuple[Indices, ...],
    saturates: bool = False,
) -> list[Register]:
    name = re.sub(r"^llvm\.\w+\.|\.(v\d+\w+|i32)(?=\.|$)(?!\.\d)", "", call.name)
    require_all_lanes(program, name, whole_wave=True)
    fragments = [
        Fragment(registers[: len(places)], dtype, places)
        for registers, dtype, places in zip(operands, types, indices, strict=True)
    ]
    if any(len(fragment.registers) != len(fragment.indices) for fragment in fragments):
        raise UnmodelledError(f"these operands on {program.staged.target}")
    if "xf32" in name or "tf32" in name:  # The low 13 bits of the inputs are ignored.
        for registers, _, _ in fragments[:2]:
            registers[:] = [compute(program, "and", "i32", r, -(1 << 13)) for r in registers]
    return multiply(program, name, shape, fragments, saturates)


def _elements(program: Program, operands: list[Typed], types: list[DType]) -> list[list[Register]]:
    return [o.regrouped(program, bit_width(t)) for o, t in zip(operands, types, strict=True)]


def _input_types(program: Program, names: str) -> list[DType]:
    """A's and B's, from one name or two."""
    first, _, second = names.partition(".")
    return [
        _DTYPES.get(name) or eight_bit_float(program, name) for name in (first, second or first)
    ]


@model(
    r"llvm\.amdgcn\.mfma\.(f32|f64|i32)\.(16x16|32x32)x(\d+)\.?"
    r"(f16|bf16|f32|xf32|f64|i8|[fb][pf]8\.[fb][pf]8)"
)
def mfma(program: Program, call: Call, c: str, square: str, k: str, inputs: str) -> list[Register]:
    shape = Shape(int(square[:2]), int(square[:2]), int(k))
    types = [*_input_types(program, inputs), _DTYPES[c]]
    operands = _elements(program, call.operands[:3], types)
    if any(map(call.immediate, (3, 4, 5))) or len(operands[2]) * 64 != shape.m * shape.n:
        raise UnmodelledError("several blocks, or broadcasts")
    run = len(operands[0])
    indices = amd_indices(shape, 64, run, run, 1 if c == "f64" else 4)
    if types[0] not in family_of(program.staged.target).flushing_products:
        return _product(program, call, shape, operands, types, indices)
    operands = [flushed(program, *pair) for pair in zip(operands, types, strict=True)]
    return flushed(program, _product(program, call, shape, operands, types, indices), types[2])


@model(r"llvm\.amdgcn\.mfma\.scale\.f32\.(16x16|32x32)x(\d+)\.f8f6f4")
def scaled_mfma(program: Program, call: Call, square: str, k: str) -> list[Register]:
    shape = Shape(int(square[:2]), int(square[:2]), int(k))
    formats = call.immediate(3), call.immediate(4)
    if not set(formats) <= set(_F8F6F4):
        raise UnmodelledError("6-bit inputs")
    types = [*(_F8F6F4[format_] for format_ in formats), dtypes.float32]
    operands = _elements(program, call.operands[:3], types)
    indices: tuple[Indices, ...] = amd_indices(shape, 64, *(128 // bit_width(t) for t in types))
    scales = call.operands[6], call.operands[8]
    # LLVM selects the unscaled instruction when both scales are the constant 0.
    if any(scale.register.constant != 0 for scale in scales):
        operands += [
            [s.regrouped(program, 8)[call.immediate(n)]]
            for s, n in zip(scales, (5, 7), strict=True)
        ]
        types += [dtypes.float8_e8m0fnu] * 2
        indices += amd_indices(shape._replace(k=shape.k // SCALE_BLOCK), 64, 1, 1, 1)[:2]
    return _product(program, call, shape, operands, types, indices)


_WMMA_INTEGERS = {"iu8": DTypes("uint8", "int8"), "iu4": DTypes("uint4", "int4")}


@model(
    r"llvm\.amdgcn\.wmma\.(f32|f16|bf16|i32)\.16x16x(16|32)\."
    r"(f16|bf16|iu8|iu4|[fb][pf]8\.[fb][pf]8)(?!\.tied)"
)
def wmma(program: Program, call: Call, c: str, k: str, inputs: str) -> list[Register]:
    if inputs in _WMMA_INTEGERS:
        types = [*(_WMMA_INTEGERS[inputs][call.immediate(n)] for n in (0, 2)), dtypes.int32]
        operands = _elements(program, [call.operands[n] for n in (1, 3, 4)], types)
    else:
        types = [*_input_types(program, inputs), _DTYPES[c]]
        operands = _elements(program, call.operands[:3], types)
    last_flag = c != "f32" and bool(call.immediate(-1))
    shape, saturates = Shape(16, 16, int(k)), last_flag and c == "i32"
    if len(operands[0]) * 32 == shape.m * shape.k:
        run = min(len(operands[0]), 64 // bit_width(types[0]))
        indices = amd_indices(shape, 32, run, run, 8)
        return _product(program, call, shape, operands, types, indices, saturates)
    # RDNA3 gives a 16-bit accumulator one half of a whole register.
    result, used = operands[2], slice(last_flag, None, 2) if c[-2:] == "16" else slice(None)
    operands[2], shape = result[used], shape._replace(copies=2)
    result[used] = _product(program, call, shape, operands, types, rdna3_indices(), saturates)
    return result


#: LLVM names an instruction by its inputs' types, except that float16 ones go by C's and D's.
_MMA_TYPES = {
    "f32.f32": ("f16", "f32"),
    "f16.f16": ("f16", "f16"),
    **{name: (name, "f32") for name in ("bf16", "tf32")},
    "f64": ("f64", "f64"),
    **{name: (name, "i32") for name in ("s8", "u8", "s8.u8", "u8.s8")},
}


@model(rf"llvm\.nvvm\.mma\.m(8|16)n8k(\d+)\.row\.col\.(satfinite\.)?({'|'.join(_MMA_TYPES)})$")
def mma_sync(
    program: Program, call: Call, m: str, k: str, saturates: str, suffix: str
) -> list[Register]:
    (inputs, c), shape = _MMA_TYPES[suffix], Shape(int(m), 8, int(k))
    types = [*_input_types(program, inputs), _DTYPES[c]]
    indices = nvidia_indices(shape, max(1, 4 // types[0].itemsize))
    # Each register is an operand of its own.
    remaining, operands = list(call.operands), []
    for dtype, places in zip(types, indices, strict=True):
        elements: list[Register] = []
        while remaining and len(elements) < len(places):
            elements += remaining.pop(0).regrouped(program, bit_width(dtype))
        operands.append(elements)
    if remaining:
        raise UnmodelledError("several products at once")
    return _product(program, call, shape, operands, types, indices, bool(saturates))
