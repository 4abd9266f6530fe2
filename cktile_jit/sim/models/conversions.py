"""The hardware's conversions of narrow floats. Each goes through the exact value, as a double."""

from __future__ import annotations

from cktile_jit import dtypes
from cktile_jit.dtypes import DType, DTypeTable, bit_width, float_limits
from cktile_jit.sim.families import family_of
from cktile_jit.sim.models.registry import Call, Typed, UnmodelledError, model
from cktile_jit.sim.program import Program, Register
from cktile_jit.sim.routines import arithmetic
from cktile_jit.sim.routines.floats import double_bits


def eight_bit_float(program: Program, name: str) -> DType:
    """What "fp8" or "bf8" means on the target."""
    types = family_of(program.staged.target).eight_bit_floats
    if not types:
        raise UnmodelledError(f"the target {program.staged.target}")
    return types[name]


@model(r"llvm\.amdgcn\.cvt\.(pk\.)?f32\.(fp8|bf8)")
def widen_fp8(program: Program, call: Call, packed: str, name: str) -> list[Register]:
    count, dtype = 2 if packed else 1, eight_bit_float(program, name)
    codes = call.operands[0].regrouped(program, 8)[count * call.immediate(1) :][:count]
    doubles = [arithmetic.to_double(program, code, dtype) for code in codes]
    return [arithmetic.convert(program, "fptrunc", "double", "float", x) for x in doubles]


@model(r"llvm\.amdgcn\.cvt\.pk\.(fp8|bf8)\.f32")
def narrow_to_fp8(program: Program, call: Call, name: str) -> list[Register]:
    codes, dtype = call.operands[2].regrouped(program, 8), eight_bit_float(program, name)
    for index, operand in enumerate(call.operands[:2], 2 * call.immediate(3)):
        codes[index] = arithmetic.from_double(program, _double(program, operand), dtype)
    return call.result_from(program, codes)


_WIDE = {"f32": "float", "f16": "half", "bf16": "bfloat"}
_ON_NVIDIA = DTypeTable({"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"})


def _double(program: Program, operand: Typed) -> Register:
    return arithmetic.convert(program, "fpext", "float", "double", operand.register)


def _scale(program: Program, operand: Typed) -> Register:
    """The float's exponent field is read as an E8M0 (CDNA4 7.3)."""
    field = arithmetic.compute(program, "lshr", "i32", operand.register, 23)
    code = arithmetic.convert(program, "trunc", "i32", "i8", field)
    return arithmetic.to_double(program, code, dtypes.float8_e8m0fnu)


def _saturated(program: Program, x: Register, dtype: DType, *, keeps_nan: bool) -> Register:
    greatest = float(float_limits(dtype).max)
    names = ("minimum", "maximum") if keeps_nan else ("minnum", "maxnum")
    for name, limit in zip(names, (greatest, -greatest), strict=True):
        x = arithmetic.compute(program, f"llvm.{name}", "double", x, double_bits(limit))
    return arithmetic.from_double(program, x, dtype)


@model(r"llvm\.amdgcn\.cvt\.scalef32\.pk\.(f32|f16|bf16)\.(fp8|bf8|fp4)")
def widen_scaled(program: Program, call: Call, wide: str, name: str) -> list[Register]:
    dtype = dtypes.float4_e2m1fn if name == "fp4" else eight_bit_float(program, name)
    codes = call.operands[0].regrouped(program, bit_width(dtype))[2 * call.immediate(2) :][:2]
    scale = _scale(program, call.operands[1])
    values = (arithmetic.to_double(program, code, dtype) for code in codes)
    products = (arithmetic.compute(program, "fmul", "double", x, scale) for x in values)
    return [arithmetic.convert(program, "fptrunc", "double", _WIDE[wide], x) for x in products]


@model(r"llvm\.amdgcn\.cvt\.scalef32\.pk\.fp4\.f32")
def narrow_to_fp4(program: Program, call: Call) -> list[Register]:
    """The manual gives no result for a NaN. Here it is 6, so that code that counts on 0 fails."""
    old, *pair, scale, _ = call.operands
    codes, divisor = old.regrouped(program, 4), _scale(program, scale)
    for index, operand in enumerate(pair, 2 * call.immediate(4)):
        x = arithmetic.compute(program, "fdiv", "double", _double(program, operand), divisor)
        codes[index] = _saturated(program, x, dtypes.float4_e2m1fn, keeps_nan=False)
    return arithmetic.regroup(program, codes, 4, 32)


@model(r"llvm\.amdgcn\.cvt\.pkrtz")
def narrow_towards_zero(program: Program, call: Call) -> list[Register]:
    halves = []
    for x in (_double(program, operand) for operand in call.operands):
        nearest = arithmetic.from_double(program, x, dtypes.float16)
        back = arithmetic.convert(program, "fpext", "half", "double", nearest)
        sizes = (arithmetic.compute(program, "llvm.fabs", "double", each) for each in (back, x))
        grew = arithmetic.compute(program, "fcmp ogt", "double", *sizes)
        lesser = arithmetic.compute(program, "sub", "i16", nearest, 1)
        halves.append(arithmetic.choose(program, grew, lesser, nearest))
    return halves


@model(r"llvm\.nvvm\.(e4m3|e5m2)x2\.to\.f16x2\.rn$")
def widen_on_nvidia(program: Program, call: Call, name: str) -> list[Register]:
    codes = call.operands[0].regrouped(program, 8)
    values = (arithmetic.to_double(program, code, _ON_NVIDIA[name]) for code in codes)
    return [arithmetic.from_double(program, x, dtypes.float16) for x in values]


@model(r"llvm\.nvvm\.ff\.to\.(e4m3|e5m2)x2\.rn$")
def narrow_on_nvidia(program: Program, call: Call, name: str) -> list[Register]:
    """It saturates, and its first operand goes to the high byte."""
    values = (_double(program, operand) for operand in call.operands[::-1])
    codes = [_saturated(program, x, _ON_NVIDIA[name], keeps_nan=True) for x in values]
    return call.result_from(program, codes)
