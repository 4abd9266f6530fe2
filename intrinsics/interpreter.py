"""Runs the code of `arithmetic` and `casts` in Python, on single numbers.

JIT-time numbers go through the very instructions that a kernel would run, so that a result
has the same bits whether or not it was known when the kernel was compiled.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from cktile_jit.dtypes import DType
from cktile_jit.intrinsics import converters
from cktile_jit.intrinsics.define import Intrinsic
from cktile_jit.intrinsics.types import llvm_type
from cktile_jit.targets import Target

#: Without these, conversions are plain arithmetic, with the same results.
_CONVERTERS = {"cvt_bf16", *(row.feature for row in converters.ROWS)}
_FLOATS: dict[Any, Any] = {"half": np.float16, "float": np.float32, "double": np.float64}


def interpret(intrinsic: Intrinsic, target: Target, result: DType, *operands: np.generic) -> Any:
    """What an intrinsic of `arithmetic` or `casts` gives for these NumPy scalars."""
    function = _as_function(intrinsic, target, result, tuple(each.dtype for each in operands))
    arguments = [
        _from_bits(_bits(each), argument.type)
        for each, argument in zip(operands, function.args, strict=True)
    ]
    with np.errstate(all="ignore"):
        bits = _bits(_run(function, arguments))
    return np.array(bits, f"u{result.itemsize}").view(result)[()]


@cache
def _as_function(
    intrinsic: Intrinsic, target: Target, result: DType, operands: tuple[DType, ...]
) -> ir.Function:
    kind = ir.FunctionType(llvm_type(result), [llvm_type(each) for each in operands])
    function = ir.Function(ir.Module(), kind, "folded")
    builder = ir.IRBuilder(function.append_basic_block())
    plain = replace(target, features=target.features - _CONVERTERS)
    builder.ret(intrinsic.emit(builder, plain, *function.args))
    return function


def _run(function: ir.Function, arguments: list[Any]) -> Any:
    """A float is a NumPy scalar, and an integer is its bits, as a Python integer."""
    values = dict(zip(map(id, function.args), arguments, strict=True))

    def read(value: ir.Value) -> Any:
        return (
            _typed(value.constant, value.type) if type(value) is ir.Constant else values[id(value)]
        )

    previous, block = None, function.entry_basic_block
    while True:
        *body, last = block.instructions
        phis = [each for each in body if isinstance(each, ir.PhiInstr)]
        values |= {id(phi): read(v) for phi in phis for v, b in phi.incomings if b is previous}
        for each in body[len(phis) :]:
            given = each.args if isinstance(each, ir.CallInstr) else each.operands
            values[id(each)] = _typed(_step(each, given[0].type, *map(read, given)), each.type)
        if isinstance(last, ir.Ret):
            return read(last.return_value)
        is_taken = len(last.operands) == 1 or not read(last.operands[0])
        previous, block = block, last.operands[-1 if is_taken else 1]


def _step(instruction: ir.Instruction, kind: ir.Type, *operands: Any) -> Any:
    """`kind` is the type of the first operand."""
    name = getattr(instruction, "op", instruction.opname)
    if isinstance(instruction, ir.CallInstr):
        if not instruction.callee.is_declaration:
            return _run(instruction.callee, list(operands))
        _, name, *rest = instruction.callee.name.split(".")
        if name in ("amdgcn", "nvvm"):
            return _flushed(_APPROXIMATED[rest[0]](np.float64(_flushed(operands[0]))))
    if name in _READ_AS_SIGNED:
        operands = tuple(x - (x >> (kind.width - 1) << kind.width) for x in operands)
    if name in _NEED_TYPES:
        return _NEED_TYPES[name](instruction.type, *operands)
    return _OPERATIONS[name](*operands)


def _typed(value: Any, kind: ir.Type) -> Any:
    if isinstance(kind, ir.IntType):
        return int(value) & ((1 << kind.width) - 1)
    return _FLOATS[str(kind)](value)


def _bits(value: Any) -> int:
    return value if isinstance(value, int) else int(np.array(value).view(f"u{value.itemsize}"))


def _from_bits(bits: int, kind: ir.Type) -> Any:
    if isinstance(kind, ir.IntType):
        return bits
    dtype = np.dtype(_FLOATS[str(kind)])
    return np.array(bits, f"u{dtype.itemsize}").view(dtype)[()]


def _for_rounding(kind: ir.Type, exact: Fraction | int) -> float:
    """A float64 that rounds to `kind` as `exact` would: for a narrower type, the odd neighbour."""
    try:
        nearest = float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
    if kind == ir.DoubleType() or nearest == exact or _bits(np.float64(nearest)) % 2:
        return nearest
    return math.nextafter(nearest, math.inf if exact > nearest else -math.inf)


def _fma(kind: ir.Type, a: Any, b: Any, c: Any) -> Any:
    if not (np.isfinite(a) and np.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not np.isfinite(c):
        return c
    a, b, c = (Fraction(float(x)) for x in (a, b, c))
    return _for_rounding(kind, a * b + c)


def _saturated(x: Any, low: int, high: int) -> int:
    return 0 if np.isnan(x) else int(min(max(float(x), low), high))


def _flushed(x: Any) -> Any:
    x = np.float32(x)
    return x * 0 if abs(x) < np.finfo(np.float32).smallest_normal else x


def _extreme(pick: Callable[..., Any], if_nan: Callable[..., Any]) -> Callable[..., Any]:
    """-0 is less than +0."""
    return lambda a, b: (
        if_nan(a, b) if a != a or b != b else pick(a, b, key=lambda x: (x, not np.signbit(x)))
    )


def _unchanged(x: Any) -> Any:
    return x


def _by_names(table: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: function for names, function in table.items() for name in names.split()}


#: A GPU's own result may be a unit or two less exact. The simulator's is this.
_APPROXIMATED = _by_names(
    {
        "exp2 ex2": np.exp2,
        "log lg2": np.log2,
        "rcp": np.reciprocal,
        "rsq rsqrt": lambda x: 1 / np.sqrt(np.float32(x)),
    }
)
_READ_AS_SIGNED = frozenset(["slt", "sle", "sgt", "sge", "smin", "smax", "sext", "sitofp", "ashr"])
_NEED_TYPES = _by_names(
    {
        "bitcast": lambda kind, x: _from_bits(_bits(x), kind),
        "sitofp uitofp": _for_rounding,
        "fptosi": lambda kind, x: _saturated(x, -(1 << kind.width - 1), (1 << kind.width - 1) - 1),
        "fptoui": lambda kind, x: _saturated(x, 0, (1 << kind.width) - 1),
        "fma": _fma,
        "fshl": lambda kind, a, b, n: (a << kind.width | b) << n % kind.width >> kind.width,
        # Where a count is too large, the result is never used.
        "shl": lambda kind, x, n: x << n % kind.width,
        "lshr ashr": lambda kind, x, n: x >> n % kind.width,
    }
)
_OPERATIONS = _by_names(
    {
        "add fadd": operator.add,
        "sub fsub": operator.sub,
        "mul fmul": operator.mul,
        "fdiv": operator.truediv,
        "udiv": operator.floordiv,
        "urem": operator.mod,
        "fneg": operator.neg,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "eq oeq": operator.eq,
        "ne une": operator.ne,
        "slt ult olt": operator.lt,
        "sle ule ole": operator.le,
        "sgt ugt ogt": operator.gt,
        "sge uge oge": operator.ge,
        "smin umin": min,
        "smax umax": max,
        "minimum": _extreme(min, np.minimum),
        "maximum": _extreme(max, np.maximum),
        "minnum": _extreme(min, np.fmin),
        "maxnum": _extreme(max, np.fmax),
        "select": lambda condition, a, b: a if condition else b,
        "zext sext fpext fptrunc": _unchanged,
        # The instruction for integers and the intrinsic for floats share this name.
        "trunc": lambda x: x if isinstance(x, int) else np.trunc(x),
        **{
            name: getattr(np, name)
            for name in ("fabs", "copysign", "sqrt", "floor", "ceil", "rint")
        },
    }
)
