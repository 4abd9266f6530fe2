"""Exact widening of 4- and 8-bit numbers to 16-bit floats, by bit operations on whole words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

from llvmlite import ir

from cktile_jit.dtypes import (
    DType,
    bit_width,
    float16,
    float32,
    float_limits,
    integer_range,
    is_integer,
    name_of,
    uint8,
    uint32,
)
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.converters import converter
from cktile_jit.intrinsics.define import Intrinsic, instruction
from cktile_jit.intrinsics.expression import Expr
from cktile_jit.intrinsics.packed import HALVES, bits_of, has_pairs, native
from cktile_jit.intrinsics.types import llvm_type, register_type
from cktile_jit.intrinsics.words import from_words, held, permuted, to_words
from cktile_jit.targets import Target

#: The order in which `unpack` gives a word's nibbles. A mask takes one from each half of the word.
NIBBLE_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)

#: Which two bytes of a word make each word of the result.
Pairs: TypeAlias = Sequence[tuple[int, int]]
#: `way(target, word, pairs, source, result)`, where a word holds an element in each byte.
Way: TypeAlias = Callable[[Target, Expr, Pairs, DType, DType], list[Expr]]

_NEIGHBOURS, _ACROSS = ((0, 1), (2, 3)), ((0, 2), (1, 3))
_EACH_NIBBLE, _EACH_BYTE, _EACH_HALF = 0x11111111, 0x01010101, 0x00010001
_FP4_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


def way_of(source: DType, result: DType, target: Target) -> Way | None:
    """None where there is no way, or the hardware's conversions are shorter."""
    if result not in HALVES or converter(source, result, target):
        return None
    if is_integer(source) and bit_width(source) <= 8:
        return _under_an_exponent if result == float16 else _through_float32
    if name_of(source) == "float4_e2m1fn":
        return _looked_up if "amdgcn" in target.features else _rebiased
    if name_of(source) == "float8_e5m2" and result == float16:
        return _as_high_bytes
    has_hardware = any(converter(source, wide, target) for wide in (float16, float32))
    if name_of(source) == "float8_e4m3fn" and has_pairs(result, target) and not has_hardware:
        return _rebiased
    return None


def widen(way: Way, x: Expr, result: DType, target: Target) -> Expr:
    words = to_words(x.view(uint8))
    pairs = [pair for word in words for pair in way(target, word, _NEIGHBOURS, x.dtype, result)]
    return from_words(pairs, result, x.count)


@cache
def unpack(source: DType, result: DType, words: int) -> Intrinsic:
    """The 4-bit elements of so many uint32 as `result`, each word's eight in `NIBBLE_ORDER`."""
    name, count = f"unpack.{source.name}.{result.name}.x{words}", 8 * words

    def emit(builder: ir.IRBuilder, target: Target, value: ir.Value) -> ir.Value:
        def body(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
            given = Expr(builder, value, uint32).elements()
            pairs = [pair for word in given for pair in _nibbles(target, word, source, result)]
            return from_words(pairs, result, count).value

        return llvm.outlined(builder, name, llvm_type(result, count), body, value)

    return instruction(name, register_type(result, count)(register_type(uint32, words)), emit)


def _nibbles(target: Target, word: Expr, source: DType, result: DType) -> list[Expr]:
    if is_integer(source) and has_pairs(result, target):
        return _nibbles_under_an_exponent(target, word, source, result)
    way = way_of(source, result, target) or _looked_up
    even, odd = (way(target, word >> shift, _ACROSS, source, result) for shift in (0, 4))
    return [even[0], odd[0], even[1], odd[1]]


def high_halves(target: Target, low: Expr, high: Expr) -> Expr:
    """The word of two bfloat16, from two float32 that need no rounding."""
    return permuted(target, low.view(uint32), high.view(uint32), (2, 3, 6, 7))


def _bias(source: DType) -> int:
    """What flipping the sign bit adds to an integer, so that none is negative."""
    return -integer_range(source)[0]


def _biased_bytes(word: Expr, source: DType) -> Expr:
    return word & ((1 << bit_width(source)) - 1) * _EACH_BYTE ^ _bias(source) * _EACH_BYTE


def _minus(word: Expr, number: float, dtype: DType) -> Expr:
    return to_words(native("fadd", from_words([word], dtype, 2), -number))[0]


def _under_an_exponent(
    target: Target, word: Expr, pairs: Pairs, source: DType, result: DType
) -> list[Expr]:
    """The last place of 1024 is worth 1, so an integer in its low byte is added to it."""
    word, base = _biased_bytes(word, source), bits_of(1024, result)
    sums = (permuted(target, word, base, (a, 5, b, 5)) for a, b in pairs)
    return [_minus(each, 1024 + _bias(source), result) for each in sums]


def _nibbles_under_an_exponent(
    target: Target, word: Expr, source: DType, result: DType
) -> list[Expr]:
    """A nibble that lies within the mantissa needs no shift, only a lesser exponent."""
    mantissa, pairs = float_limits(result).nmant, []
    word ^= _bias(source) * _EACH_NIBBLE
    for place in range(0, 16, 4):
        low = place % (mantissa // 4 * 4)
        base = 2 ** (mantissa - low)
        # CDNA's `v_and_or_b32` takes only one constant.
        exponents = held(target, word.like(bits_of(base, result) * _EACH_HALF))
        sums = word >> place - low & (15 << low) * _EACH_HALF | exponents
        pairs.append(_minus(sums, base + _bias(source), result))
    return pairs


def _through_float32(
    target: Target, word: Expr, pairs: Pairs, source: DType, _: DType
) -> list[Expr]:
    word, base = _biased_bytes(word, source), 2.0**23
    if "amdgcn" in target.features:  # Seeing the mask, LLVM would apply it to each byte in turn.
        octets = from_words([held(target, word)], uint8, 4)
        values = (octets.to(float32) - _bias(source)).elements()
    else:  # NVIDIA's conversion of an integer runs at a fraction of an addition's rate.
        high = word.like(base, float32).view(uint32)
        sums = (permuted(target, word, high, (i, 5, 6, 7)).view(float32) for i in range(4))
        values = [each - (base + _bias(source)) for each in sums]
    return [high_halves(target, values[a], values[b]) for a, b in pairs]


def _as_high_bytes(target: Target, word: Expr, pairs: Pairs, *_: DType) -> list[Expr]:
    return [permuted(target, word, 0, (4, a, 4, b)) for a, b in pairs]


def _looked_up(target: Target, word: Expr, pairs: Pairs, _: DType, result: DType) -> list[Expr]:
    """`v_perm_b32` reads a table of eight bytes at four places, and fp4 has eight magnitudes."""
    codes = [bits_of(magnitude, result) for magnitude in _FP4_MAGNITUDES]

    def look_up(shift: int) -> Expr:
        table = int.from_bytes(bytes(code >> shift & 255 for code in codes), "little")
        operands = word.like(table >> 32), word.like(table % 2**32), word & 7 * _EACH_BYTE
        found = llvm.call(word.builder, "llvm.amdgcn.perm", llvm.I32, *(x.value for x in operands))
        return word.holding(found) if table else word.like(0)

    low, high = look_up(0), look_up(8) | word << 4 & 0x80 * _EACH_BYTE
    return [permuted(target, low, high, (a, a + 4, b, b + 4)) for a, b in pairs]


def _rebiased(target: Target, word: Expr, pairs: Pairs, source: DType, result: DType) -> list[Expr]:
    """With its fields in place, even a subnormal is off by just the difference of the biases."""
    old, new, bits = float_limits(source), float_limits(result), bit_width(source)
    fields = ((1 << bits - 1) - 1 << new.nmant - old.nmant) * _EACH_HALF
    words = []
    for a, b in pairs:
        is_across = (a, b) in _ACROSS
        top = word << 8 * (1 - a) if is_across else permuted(target, word, 0, (4, a, 4, b))
        top <<= 8 - bits
        in_place = top & 0x8000 * _EACH_HALF | top >> new.nexp - old.nexp & fields
        value = native("fmul", from_words([in_place], result, 2), 2.0 ** (old.minexp - new.minexp))
        if bits == 8:  # e4m3's NaN now reads 480. Only that overflows here, and 0 * inf is NaN.
            overflowed = native("fmul", value, float(new.max) / 464)
            value = native("fma", overflowed, 0, value)
        words += to_words(value)
    return words
