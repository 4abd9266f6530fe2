"""Conversions between element types, rounded as NumPy and `ml_dtypes` round them."""

from __future__ import annotations

import math
from functools import cache, partial

import numpy as np
from llvmlite import ir

from cktile_jit import dtypes
from cktile_jit.dtypes import (
    EXTENDED,
    MINIFLOATS,
    DType,
    DTypes,
    bit_width,
    bool_,
    float16,
    float32,
    float64,
    float_limits,
    int32,
    integer_range,
    is_float,
    is_signed,
    name_of,
    uint32,
)
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import llvm, unpacking
from cktile_jit.intrinsics.converters import Converter, converter
from cktile_jit.intrinsics.define import Intrinsic, instruction
from cktile_jit.intrinsics.expression import UNSIGNED, Expr
from cktile_jit.intrinsics.packed import HALVES
from cktile_jit.intrinsics.types import llvm_type, register_type
from cktile_jit.intrinsics.words import from_words, to_words
from cktile_jit.targets import Target

#: The floats that travel as their bits, and are computed with as float32.
ENCODED = DTypes("bfloat16", *MINIFLOATS.names)
#: Both 16-bit floats hold every value of these.
EXACT_IN_HALVES = DTypes(
    "int4", "uint4", "int8", "uint8", *(name for name in MINIFLOATS.names if "e8m0" not in name)
)

_MANTISSA, _BIAS = 23, 127  # Of float32.


def widened(dtype: DType) -> DType:
    """The type in which one is computed with. Those of `ml_dtypes` have no arithmetic."""
    if dtype not in EXTENDED:
        return dtype
    return float32 if is_float(dtype) else dtypes.int8 if is_signed(dtype) else dtypes.uint8


@cache
def cast(source: DType, result: DType, count: int = 1, saturate: bool = False) -> Intrinsic:
    """`x.astype(result)`. With `saturate`, what is out of range becomes the nearest finite value.

    A float always saturates on its way to an integer, and NaN gives 0.
    """
    name = f"cast{'_saturating' * saturate}.{source.name}.{result.name}.x{count}"

    def emit(builder: ir.IRBuilder, target: Target, value: ir.Value) -> ir.Value:
        def body(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
            return convert(Expr(builder, value, source), result, target, saturate).value

        # Only code in line sees which bytes its nibbles came from, and lets the next code see it.
        packs = 4 in map(bit_width, (source, result)) and "cvt_scale" in target.features
        if (source in EXTENDED or result in EXTENDED) and not packs:
            return llvm.outlined(builder, name, llvm_type(result, count), body, value)
        return body(builder, value)

    return instruction(name, register_type(result, count)(register_type(source, count)), emit)


@cache
def scaled_cast(source: DType, result: DType, count: int = 1) -> Intrinsic:
    """`scaled_cast(x, scale)` widens `x * scale` or narrows `x / scale`, in one instruction a pair.

    The scale is one float8_e8m0fnu.
    """
    name, power = f"scaled_cast.{source.name}.{result.name}.x{count}", dtypes.float8_e8m0fnu

    def emit(builder: ir.IRBuilder, target: Target, value: ir.Value, code: ir.Value) -> ir.Value:
        x, scale = Expr(builder, value, source), Expr(builder, code, power)
        row = converter(source, result, target, scaled=True)
        if row is None:
            raise TileError(f"{target} has no scaled conversion from {source} to {result}")
        if row.saturates:
            return _encode_in_hardware(row, x, target, True, scale).value
        return row(target, x, scale).value

    signature = register_type(result, count)(register_type(source, count), register_type(power))
    return instruction(name, signature, {"cvt_scale": emit})


def slow_step(source: DType, result: DType, target: Target) -> str | None:
    """What a cast does element by element in software, at six instructions or more for each."""
    if (
        result in MINIFLOATS
        and result in EXACT_IN_HALVES
        and not converter(float32, result, target)
    ):
        return f"rounds to {result}"
    is_direct = converter(source, float32, target) or _decodes_through_float16(source, target)
    return f"widens {source}" if source in EXACT_IN_HALVES and not is_direct else None


def convert(x: Expr, dtype: DType, target: Target, saturate: bool = False) -> Expr:
    """The code of `cast`."""
    if x.dtype == dtype and not saturate:
        return x
    if x.count > 1 and x.dtype in EXACT_IN_HALVES and dtype in HALVES and not saturate:
        return _to_halves(x, dtype, target)
    if x.dtype in ENCODED:
        # fp4 has no NaN, and makes a zero of its sign. That of a decoded e8m0 may be either.
        shows_sign = name_of(x.dtype) == "float8_e8m0fnu" and bit_width(dtype) == 4
        x = abs(_decode(x, target)) if shows_sign else _decode(x, target)
    elif bit_width(x.dtype) == 4:
        x = (x.view(widened(x.dtype)) << 4) >> 4
    if dtype == bool_:
        return x.differs(0)
    if not is_float(dtype):
        return _to_integer(x, dtype, saturate)
    if bit_width(dtype) < 32 and _rounds_twice(x.dtype, dtype):
        x = _round_to_odd(x)
    x = x.to(float64 if dtype == float64 else float32)
    if row := converter(x.dtype, dtype, target):
        return _encode_in_hardware(row, x, target, saturate)
    if saturate:
        x = _clamp(x, dtype, target)
    return _encode(x, dtype, target) if dtype in ENCODED else x.to(dtype)


def _to_integer(x: Expr, dtype: DType, saturate: bool) -> Expr:
    if is_float(x.dtype):
        x = x.to(float32) if x.dtype == float16 else x
        whole = dtype if bit_width(dtype) >= 32 else int32
        kind = llvm_type(whole, x.count)
        name = f"llvm.fpto{'s' if is_signed(whole) else 'u'}i.sat"
        name += f".{llvm.suffix(kind)}.{llvm.suffix(x.value.type)}"
        x, saturate = Expr(x.builder, llvm.call(x.builder, name, kind, x.value), whole), True
    if saturate:
        (low, high), (least, greatest) = integer_range(dtype), integer_range(x.dtype)
        x = (x < low).select(low, x) if least < low else x
        x = (x > high).select(high, x) if greatest > high else x
    return x.to(dtype)


def _clamp(x: Expr, dtype: DType, target: Target) -> Expr:
    limits = float_limits(dtype)
    low, high = float(limits.min), float(limits.max)
    if "nan_minmax" in target.features:
        return x.apply("maximum", low).apply("minimum", high)
    return x.isnan().select(x, x.apply("maxnum", low).apply("minnum", high))


def _rounds_twice(source: DType, dtype: DType) -> bool:
    """Whether float32, through which every narrow float is reached, could change the result."""
    holds_large_integers = float(float_limits(dtype).max) > 2 ** (_MANTISSA + 1)
    return source == float64 or (
        not is_float(source) and source.itemsize > 2 and holds_large_integers
    )


def _round_to_odd(x: Expr) -> Expr:
    """The float32 whose last bit says that bits were lost, so that it rounds on as `x` would."""
    if not is_float(x.dtype) and x.dtype.itemsize == 8:
        sticky = ((x & 0x7FF) + 0x7FF | x) & ~0x7FF
        x = (abs(x).view(dtypes.uint64) < 2**53).select(x, sticky)
    x = x.to(float64)
    nearest = x.to(float32)
    bits, back = nearest.view(uint32), nearest.to(float64)
    towards_zero = bits - (abs(back) > abs(x)).to(uint32)
    return (towards_zero | back.differs(x).to(uint32)).view(float32)


def _code(value: float, dtype: DType) -> int:
    """The bits that `ml_dtypes` gives a number."""
    with np.errstate(all="ignore"):
        return int(np.float32(value).astype(dtype).view(f"u{dtype.itemsize}"))


def _from_raw(bits: Expr, dtype: DType) -> Expr:
    return bits.to(UNSIGNED[8 * dtype.itemsize]).view(dtype)


def _to_halves(x: Expr, dtype: DType, target: Target) -> Expr:
    """One of `EXACT_IN_HALVES` as a 16-bit float, so with no rounding."""
    if row := converter(x.dtype, dtype, target):
        return row(target, x)
    if way := unpacking.way_of(x.dtype, dtype, target):
        return unpacking.widen(way, x, dtype, target)
    wide = _decode(x, target)
    if dtype == float16 and "amdgcn" not in target.features:
        return wide.to(float16)
    values = wide.elements()
    pairs = zip(values[::2], [*values[1::2], values[-1]], strict=False)
    shorten = _truncated if dtype == float16 else partial(unpacking.high_halves, target)
    return from_words([shorten(*pair) for pair in pairs], dtype, x.count)


def _truncated(low: Expr, high: Expr) -> Expr:
    """Before gfx950, only rounding towards zero makes two float16 in one instruction."""
    kind = llvm.vector(llvm.HALF, 2)
    pair = llvm.call(low.builder, "llvm.amdgcn.cvt.pkrtz", kind, low.value, high.value)
    return to_words(Expr(low.builder, pair, float16))[0]


def _decodes_through_float16(dtype: DType, target: Target) -> bool:
    return bool(converter(dtype, float16, target) or unpacking.way_of(dtype, float16, target))


def _decode(x: Expr, target: Target) -> Expr:
    if row := converter(x.dtype, float32, target):
        return row(target, x)
    if x.count > 1 and _decodes_through_float16(x.dtype, target):
        return _to_halves(x, float16, target).to(float32)
    dtype, bits = x.dtype, x.to_bits()
    if name_of(dtype) == "bfloat16":
        return (bits << 16).view(float32)
    if name_of(dtype) == "float8_e8m0fnu":
        least = 1 << (_MANTISSA - 1)
        if "amdgcn" in target.features:
            # Half the instructions of the selects. 0xFF reads as inf, and 0 * inf is NaN.
            power = (bits << _MANTISSA).apply("umax", least).view(float32)
            return power.fma(0, power)
        power = bits.equals(0).select(least, bits << _MANTISSA).view(float32)
        return bits.equals(0xFF).select(math.nan, power)

    limits, sign_bit = float_limits(dtype), bit_width(dtype) - 1
    magnitude = bits & ((1 << sign_bit) - 1)
    # Read in place as a float32, the exponent is off by the difference of the biases.
    in_place = (magnitude << (_MANTISSA - limits.nmant)) | (bits >> sign_bit << 31)
    value = in_place.view(float32) * 2.0 ** (_BIAS - 1 + limits.minexp)
    largest, infinity = _code(float(limits.max), dtype), _code(math.inf, dtype)
    if infinity == 1 << sign_bit:  # The fnuz formats' one NaN stands in the place of -0.
        return bits.equals(infinity).select(-math.nan, value)
    has_infinity = infinity != _code(math.nan, dtype)
    special = in_place | (0x7F800000 if has_infinity else 0x7FC00000)
    return (magnitude > largest).select(special.view(float32), value)


def _encode_in_hardware(
    row: Converter, x: Expr, target: Target, saturate: bool, scale: Expr | None = None
) -> Expr:
    dtype = dtypes.as_dtype(row.result)
    if bit_width(dtype) == 4:
        # The manual says nothing of a NaN, in either operand. `ml_dtypes` makes a zero of it.
        is_nan = x.isnan()
        if scale is not None:
            is_void = scale.view(dtypes.uint8).equals(0xFF)
            is_nan |= Expr(x.builder, llvm.pack(x.builder, [is_void.value] * x.count), bool_)
            scale = is_void.select(_BIAS, scale)
        zero = (~x.view(uint32) & 1 << 31).view(float32)
        return row(target, is_nan.select(zero, x), scale)
    if saturate or not row.saturates:
        return row(target, _clamp(x, dtype, target) if saturate and not row.saturates else x)
    # The code after the greatest is that of an overflow. A tie goes to the even one of the two.
    limits = float_limits(dtype)
    greatest = float(limits.max)
    tie = greatest + 2.0 ** (limits.maxexp - limits.nmant - 2)
    overflows = abs(x) >= tie if _code(greatest, dtype) % 2 else abs(x) > tie
    return (row(target, x).view(dtypes.uint8) + overflows.to(dtypes.uint8)).view(dtype)


def _encode(x: Expr, dtype: DType, target: Target) -> Expr:
    if name_of(dtype) == "bfloat16" and "cvt_bf16" in target.features:
        rounded = x.builder.fptrunc(x.value, llvm.vector(llvm.BFLOAT, x.count))
        return Expr(x.builder, rounded, dtype).view(dtype)
    bits = x.view(uint32)
    if name_of(dtype) == "bfloat16":
        return _from_raw(x.isnan().select(0x7FFF0000, _round_at(bits, 16)) >> 16, dtype)
    if name_of(dtype) == "float8_e8m0fnu":
        half = 1 << (_MANTISSA - 1)  # Ties go up. The least value, 2^-127, is a subnormal float32.
        code = (bits < half + half // 2).select(0, (bits + half) >> _MANTISSA)
        return _from_raw(((x > 0) & (x < math.inf)).select(code, 0xFF), dtype)

    limits, sign_bit = float_limits(dtype), bit_width(dtype) - 1
    dropped, magnitude = _MANTISSA - limits.nmant, abs(x)
    rebias = (_BIAS - 1 + limits.minexp) << _MANTISSA
    normal = _round_at(magnitude.view(uint32) - rebias, dropped) >> dropped
    # Adding a number whose last place is the format's least step rounds a subnormal.
    anchor = x.like(float(limits.smallest_subnormal) * 2.0**_MANTISSA)
    subnormal = (magnitude + anchor).view(uint32) - anchor.view(uint32)
    code = (magnitude < float(limits.smallest_normal)).select(subnormal, normal)
    overflow, nan = _code(math.inf, dtype), _code(math.nan, dtype)
    code, sign = code.apply("umin", overflow), bits >> 31 << sign_bit
    if overflow == 1 << sign_bit:
        return _from_raw(code.equals(0).select(code, code | sign), dtype)
    # float4 has no NaN: `ml_dtypes` gives it the zero of the other sign.
    return _from_raw((code if nan == overflow else x.isnan().select(nan, code)) ^ sign, dtype)


def _round_at(bits: Expr, place: int) -> Expr:
    """Add what makes dropping the low `place` bits round to nearest, ties to even."""
    return bits + ((bits >> place) & 1) + ((1 << (place - 1)) - 1)
