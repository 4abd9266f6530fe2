"""LLVM's own lane-wise intrinsics, the hardware's approximations, and its fp8 conversions."""

from __future__ import annotations

from functools import partial, reduce

from cktile_jit import dtypes
from cktile_jit.dtypes import DType
from cktile_jit.sim.ir import members, register_bytes, scalars
from cktile_jit.sim.models.registry import Call, UnmodelledError, model
from cktile_jit.sim.native import call, emit
from cktile_jit.sim.program import Program, Register
from cktile_jit.sim.routines import arithmetic
from cktile_jit.sim.routines.floats import flush_float
from cktile_jit.sim.state import Row, Wave

#: Every host can do these without the help of a compiler's run-time library.
_PORTABLE = f"""
    fma fmuladd sqrt fabs copysign floor ceil rint roundeven nearbyint round trunc is.fpclass
    minimum maximum minnum maxnum fpto[su]i.sat {arithmetic.LIBRARY}
    [su]min [su]max abs ctpop ctlz cttz bswap bitreverse fshl fshr
    [su](?:add|sub).sat [su](?:add|sub|mul).with.overflow
"""
#: Their last operand is a constant of the instruction.
_WITH_IMMEDIATE = ("abs", "ctlz", "cttz", "is.fpclass")
#: These mean the same in the default rounding mode.
_ALIASES = {"roundeven": "rint"}


@model(rf"llvm\.({'|'.join(_PORTABLE.split())})")
def lanewise(program: Program, call: Call, name: str) -> list[Register]:
    operands, immediates = call.operands, []
    if name in _WITH_IMMEDIATE:
        # A flag would only promise that some input never comes, and idle lanes break promises.
        last = f"i32 {call.immediate(-1)}" if name == "is.fpclass" else "i1 false"
        operands, immediates = operands[:-1], [last]
    types = (*(scalars(operand.type)[0] for operand in operands), *immediates)
    parts = members(call.result_type) if call.result_type[0] == "{" else [call.result_type]
    results = tuple(scalars(part)[0] for part in parts or ())
    if any(register_bytes(type_) > 8 for type_ in (types[0], *results)):
        raise UnmodelledError("integers of more than 64 bits")
    elements = [
        arithmetic.compute_all(program, f"llvm.{_ALIASES.get(name, name)}", results, types, row)
        for row in zip(*(operand.registers for operand in operands), strict=True)
    ]
    return [register for part in zip(*elements, strict=True) for register in part]


@model(r"llvm\.amdgcn\.perm")
def permute_bytes(program: Program, call: Call) -> list[Register]:
    high, low = (operand.regrouped(program, 8) for operand in call.operands[:2])
    selectors = call.immediate(2).to_bytes(4, "little")
    if max(selectors) > 7:
        raise UnmodelledError("a selector that makes a constant or a sign")
    return call.result_from(program, [[*low, *high][selector] for selector in selectors])


@model(r"llvm\.powi")
def integer_power(program: Program, call: Call) -> list[Register]:
    (type_, bases), exponent = call.operands
    scalar = scalars(type_)[0]
    power = arithmetic.convert(program, "sitofp", exponent.type, scalar, exponent.register)
    return [arithmetic.compute(program, "llvm.pow", scalar, base, power) for base in bases]


@model(r"llvm\.vector\.reduce\.(f?add|f?mul|and|or|xor|[suf]min|[suf]max|fminimum|fmaximum)")
def reduce_vector(program: Program, call: Call, name: str) -> list[Register]:
    if "min" in name or "max" in name:
        name = "llvm." + {"fmin": "minnum", "fmax": "maxnum"}.get(name, name.removeprefix("f"))
    combine = partial(arithmetic.compute, program, name, call.result_type)
    return [reduce(combine, [register for o in call.operands for register in o.registers])]


@model(r"llvm\.(?:expect|canonicalize)")
def identity(program: Program, call: Call) -> list[Register]:
    return call.operands[0].registers


@model(r"llvm\.is\.constant")
def is_constant(program: Program, call: Call) -> list[Register]:
    return [program.constant(all(r.constant is not None for r in call.operands[0].registers), 1)]


def _approximate(wave: Wave, result: Row, operand: Row, *, function: str) -> None:
    for chunk in wave.chunks(1):
        x = flush_float(operand.raw(chunk).cast("bitcast", "float"))
        if function in ("rcp", "rsqrt"):
            divisor = x if function == "rcp" else call(x.type, "llvm.sqrt", x)
            x = emit(x.type, f"fdiv {x.like(1.0)}, {divisor.name}")
        else:
            x = call(x.type, f"llvm.{function}", x)
        result[chunk] = flush_float(x).cast("bitcast", "i32")


_APPROXIMATED = {"ex2": "exp2", "log": "log2", "lg2": "log2", "rsq": "rsqrt"}


@model(r"llvm\.amdgcn\.(exp2|log|rcp|rsq)\.f32")
@model(r"llvm\.nvvm\.(ex2|lg2|rcp|rsqrt)\.approx\.ftz\.f(?:32)?")
def approximation(program: Program, call: Call, name: str) -> list[Register]:
    """Subnormals count as zero, in and out. A GPU's result may be a unit or two less exact."""
    operand, function = call.operands[0].register, _APPROXIMATED.get(name, name)
    return list(program.compute(_approximate, (4,), operand, function=function))


_FNUZ = {"fp8": dtypes.float8_e4m3fnuz, "bf8": dtypes.float8_e5m2fnuz}
_OCP = {"fp8": dtypes.float8_e4m3fn, "bf8": dtypes.float8_e5m2}
_EIGHT_BIT_FLOATS = {"cdna3": _FNUZ, "cdna4": _OCP, "rdna4": _OCP}


def eight_bit_float(program: Program, name: str) -> DType:
    """What "fp8" or "bf8" means on the target."""
    if program.staged.target.family not in _EIGHT_BIT_FLOATS:
        raise UnmodelledError(f"the target {program.staged.target}")
    return _EIGHT_BIT_FLOATS[program.staged.target.family][name]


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
        double = arithmetic.convert(program, "fpext", "float", "double", operand.register)
        codes[index] = arithmetic.from_double(program, double, dtype)
    return call.result_from(program, codes)
