"""LLVM's own lane-wise intrinsics, and the hardware's approximations and permutations of bytes."""

from __future__ import annotations

from functools import partial, reduce

from cktile_jit import dtypes
from cktile_jit.sim.ir import members, register_bytes, scalars
from cktile_jit.sim.models.registry import Call, UnmodelledError, model
from cktile_jit.sim.native import call, emit
from cktile_jit.sim.program import Program, Register
from cktile_jit.sim.routines import arithmetic
from cktile_jit.sim.routines.floats import double_bits, flush_float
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


@model(r"llvm\.fma\.(?:v\d+)?bf16")
def fuse_bfloat16(program: Program, call: Call) -> list[Register]:
    """A double would lose a tiny addend that decides a tie, so such a one is made less tiny."""

    def compute(name: str, *operands: Register | int) -> Register:
        return arithmetic.compute(program, name, "double", *operands)

    results = []
    for row in zip(*(operand.registers for operand in call.operands), strict=True):
        a, b, c = (arithmetic.convert(program, "fpext", "bfloat", "double", x) for x in row)
        product = compute("fmul", a, b)
        least = compute("fmul", compute("llvm.fabs", product), double_bits(2.0**-30))
        least = compute("llvm.minnum", least, double_bits(2.0**300))
        size = compute("llvm.maximum", compute("llvm.fabs", c), least)
        raised = compute("llvm.copysign", size, c)
        addend = arithmetic.choose(program, compute("fcmp oeq", c, 0), c, raised)
        results.append(
            arithmetic.from_double(program, compute("fadd", product, addend), dtypes.bfloat16)
        )
    return results


def _select_byte(program: Program, octets: list[Register], selector: Register) -> Register:
    """Selectors 8 to 11 spread the sign of an odd byte, 12 gives 0, and the rest 255."""
    compute = partial(arithmetic.compute, program)
    (whole,) = arithmetic.regroup(program, octets, 8, 64)
    index = arithmetic.convert(program, "zext", "i8", "i64", selector)
    byte = compute("lshr", "i64", whole, compute("mul", "i64", compute("and", "i64", index, 7), 8))
    to_top = compute("mul", "i64", compute("and", "i64", compute("xor", "i64", index, 3), 3), 16)
    sign = compute("ashr", "i64", compute("shl", "i64", whole, to_top), 63)
    for least, value in ((8, sign), (12, program.constant(0, 8)), (13, program.constant(255, 8))):
        byte = arithmetic.choose(program, compute("icmp uge", "i64", index, least), value, byte)
    return arithmetic.convert(program, "trunc", "i64", "i8", byte)


@model(r"llvm\.amdgcn\.perm")
def permute_bytes(program: Program, call: Call) -> list[Register]:
    high, low = (operand.regrouped(program, 8) for operand in call.operands[:2])
    octets, known = [*low, *high], call.operands[2].register.constant
    if known is not None and not known & 0xF8F8F8F8:
        return call.result_from(program, [octets[i] for i in known.to_bytes(4, "little")])
    selectors = call.operands[2].regrouped(program, 8)
    return call.result_from(program, [_select_byte(program, octets, each) for each in selectors])


@model(r"llvm\.nvvm\.prmt$")
def permute_bytes_by_nibbles(program: Program, call: Call) -> list[Register]:
    octets = [octet for operand in call.operands[:2] for octet in operand.regrouped(program, 8)]
    selectors = [call.immediate(2) >> shift & 15 for shift in (0, 4, 8, 12)]
    if max(selectors) > 7:
        raise UnmodelledError("a selector that spreads a sign")
    return call.result_from(program, [octets[selector] for selector in selectors])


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
