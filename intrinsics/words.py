"""Narrow elements as the 32-bit words that hold them."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from cktile_jit.dtypes import DType, bit_width, uint8, uint32
from cktile_jit.intrinsics import llvm, pins
from cktile_jit.intrinsics.bits import reinterpret
from cktile_jit.intrinsics.expression import Expr, Operand
from cktile_jit.intrinsics.llvm import I32
from cktile_jit.targets import Target


def to_words(x: Expr) -> list[Expr]:
    """The last is filled up with zeros."""
    if bit_width(x.dtype) == 4:
        pairs = _resized(x, x.count + x.count % 2)
        x = Expr(x.builder, reinterpret(x.builder, pairs, x.dtype, uint8), uint8)
    whole = _resized(x, x.count + -x.count % (32 // bit_width(x.dtype)))
    return Expr(x.builder, reinterpret(x.builder, whole, x.dtype, uint32), uint32).elements()


def from_words(words: Sequence[Expr], dtype: DType, count: int) -> Expr:
    """The first `count` elements that they hold."""
    builder = words[0].builder
    whole = reinterpret(builder, llvm.pack(builder, [w.value for w in words]), uint32, dtype)
    return Expr(builder, _resized(Expr(builder, whole, dtype), count), dtype)


def _resized(x: Expr, count: int) -> ir.Value:
    if count == x.count:
        return x.value
    elements = llvm.unpack(x.builder, x.value)
    return llvm.pack(x.builder, (elements + [elements[0].type(0)] * count)[:count])


def permuted(target: Target, low: Expr, high: Operand, places: Sequence[int]) -> Expr:
    """Four bytes, lowest first. Those of `low` are numbered from 0, and those of `high` from 4."""
    name, bits, sources = (
        ("llvm.amdgcn.perm", 8, (low.like(high), low))
        if "amdgcn" in target.features
        else ("llvm.nvvm.prmt", 4, (low, low.like(high)))
    )
    selector = I32(sum(place << bits * i for i, place in enumerate(places)))
    return low.holding(llvm.call(low.builder, name, I32, *(x.value for x in sources), selector))


def held(target: Target, word: Expr) -> Expr:
    """On AMD, in a vector register whose contents LLVM cannot see."""
    if "amdgcn" not in target.features:
        return word
    return word.holding(pins.in_vector_register(word.builder, word.value))
