"""Arithmetic on the two 16-bit floats of a register at once."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from cktile_jit.dtypes import DType, float16, name_of, uint16
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.expression import Expr, Operand
from cktile_jit.targets import Target


def has_pairs(dtype: DType, target: Target) -> bool:
    """Whether the target adds and multiplies pairs of this type."""
    return dtype == float16 or (name_of(dtype) == "bfloat16" and "bf16x2" in target.features)


def bits_of(number: float, dtype: DType) -> int:
    return int(np.array(number, dtype).view(uint16))


def native(name: str, x: Expr, *others: Operand) -> Expr:
    """LLVM's instruction or intrinsic of that name, on float16 or on bfloat16 as itself."""
    builder = x.builder
    kind = llvm.vector(llvm.HALF if x.dtype == float16 else llvm.BFLOAT, x.count)

    def typed(operand: Operand) -> ir.Value:
        given = operand if isinstance(operand, Expr) else x.like(bits_of(operand, x.dtype), uint16)
        return builder.bitcast(given.value, kind)

    values = [typed(operand) for operand in (x, *others)]
    if name in ("fadd", "fsub", "fmul"):
        return x.holding(getattr(builder, name)(*values)).view(x.dtype)
    result = llvm.call(builder, f"llvm.{name}.{llvm.suffix(kind)}", kind, *values)
    return x.holding(result).view(x.dtype)
