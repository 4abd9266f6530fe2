"""Arithmetic on all the narrow elements of a register at once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from cktile_jit.dtypes import DType, DTypes, bit_width, float16, is_integer, name_of, uint16
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.expression import Expr, Operand
from cktile_jit.intrinsics.words import from_words, to_words
from cktile_jit.targets import Target

#: Gives a word of the result from a word of each operand.
Formula: TypeAlias = Callable[..., Expr]

HALVES = DTypes("float16", "bfloat16")
_SIGNS, _MAGNITUDES = 0x80008000, 0x7FFF7FFF

_ON_BITS: dict[str, Formula] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}
_ON_SIGNS: dict[str, Formula] = {
    "negative": lambda a: a ^ _SIGNS,
    "absolute": lambda a: a & _MAGNITUDES,
    "copysign": lambda a, b: a & _MAGNITUDES | b & _SIGNS,
}
#: LLVM packs the other operations on float16 unasked, and these only in short vectors.
_ON_FLOAT16 = {"subtract": "fsub", "negative": "fneg"}
_ON_BFLOAT16 = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "fma": "fma",
    "minimum": "minimum",
    "maximum": "maximum",
    "fmin": "minnum",
    "fmax": "maxnum",
}


def has_pairs(dtype: DType, target: Target) -> bool:
    """Whether the target adds and multiplies pairs of this type."""
    return dtype == float16 or (name_of(dtype) == "bfloat16" and "bf16x2" in target.features)


def formula_on_words(name: str, dtype: DType, target: Target) -> Formula | None:
    """For an operation that LLVM would do an element at a time, though a word needs no more."""
    if is_integer(dtype) and bit_width(dtype) in (8, 16):
        return _ON_BITS.get(name)
    natives = _ON_FLOAT16 if dtype == float16 else _ON_BFLOAT16
    if name in natives and has_pairs(dtype, target):
        return partial(_on_pairs, natives[name], dtype)
    return _ON_SIGNS.get(name) if dtype in HALVES else None


def by_words(formula: Formula, *operands: Expr) -> Expr:
    words = [formula(*each) for each in zip(*map(to_words, operands), strict=True)]
    return from_words(words, operands[0].dtype, operands[0].count)


def _on_pairs(name: str, dtype: DType, *words: Expr) -> Expr:
    return to_words(native(name, *(from_words([word], dtype, 2) for word in words)))[0]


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
    if name in ("fadd", "fsub", "fmul", "fneg"):
        return x.holding(getattr(builder, name)(*values)).view(x.dtype)
    result = llvm.call(builder, f"llvm.{name}.{llvm.suffix(kind)}", kind, *values)
    return x.holding(result).view(x.dtype)
