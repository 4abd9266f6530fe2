"""Conversions between element types, rounded as NumPy and `ml_dtypes` round them."""

from __future__ import annotations

import math
from functools import cache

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
from cktile_jit.intrinsics import llvm, pins
from cktile_jit.intrinsics.define import Intrinsic, instruction
from cktile_jit.intrinsics.expression import UNSIGNED, Expr
from cktile_jit.intrinsics.llvm import FLOAT, I1, I8, I32
from cktile_jit.intrinsics.types import llvm_type, register_type
from cktile_jit.targets import Target

#: The feature whose `v_cvt_pk` instructions read and write each format, and their name for it.
HARDWARE_FP8 = {
    "float8_e4m3fnuz": ("fp8_fnuz", "fp8"),
    "float8_e5m2fnuz": ("fp8_fnuz", "bf8"),
    "float8_e4m3fn": ("fp8_ocp", "fp8"),
    "float8_e5m2": ("fp8_ocp", "bf8"),
}
#: The floats that travel as their bits, and are computed with as float32.
ENCODED = DTypes("bfloat16", *MINIFLOATS.names)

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

        if source in EXTENDED or result in EXTENDED:
            return llvm.outlined(builder, name, llvm_type(result, count), body, value)
        return body(builder, value)

    return instruction(name, register_type(result, count)(register_type(source, count)), emit)


def convert(x: Expr, dtype: DType, target: Target, saturate: bool = False) -> Expr:
    """The code of `cast`."""
    if x.dtype == dtype and not saturate:
        return x
    if x.dtype in ENCODED:
        x = _decode(x, target)
    elif bit_width(x.dtype) == 4:
        x = (x.view(widened(x.dtype)) << 4) >> 4
    if dtype == bool_:
        return x.differs(0)
    if not is_float(dtype):
        return _to_integer(x, dtype, saturate)
    if bit_width(dtype) < 32 and _rounds_twice(x.dtype, dtype):
        x = _round_to_odd(x)
    x = x.to(float64 if dtype == float64 else float32)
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


def _raw(x: Expr) -> Expr:
    """An encoded float's bits."""
    return x.view(UNSIGNED[8 * x.dtype.itemsize]).to(uint32) & ((1 << bit_width(x.dtype)) - 1)


def _from_raw(bits: Expr, dtype: DType) -> Expr:
    return bits.to(UNSIGNED[8 * dtype.itemsize]).view(dtype)


def _decode(x: Expr, target: Target) -> Expr:
    feature, spelling = HARDWARE_FP8.get(name_of(x.dtype), ("", ""))
    if feature in target.features:
        return _decode_in_hardware(x, spelling, target)
    dtype, bits = x.dtype, _raw(x)
    if name_of(dtype) == "bfloat16":
        return (bits << 16).view(float32)
    if name_of(dtype) == "float8_e8m0fnu":
        power = bits.equals(0).select(1 << (_MANTISSA - 1), bits << _MANTISSA).view(float32)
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


def _encode(x: Expr, dtype: DType, target: Target) -> Expr:
    feature, spelling = HARDWARE_FP8.get(name_of(dtype), ("", ""))
    if feature in target.features:
        return _encode_in_hardware(x, dtype, spelling, target)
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


def _input(builder: ir.IRBuilder, word: ir.Value, target: Target) -> ir.Value:
    """CDNA4's manual (7.3) allows these conversions no SGPR or constant, and LLVM ignores that."""
    return pins.in_vector_register(builder, word) if "fp8_from_vgprs" in target.features else word


def _decode_in_hardware(x: Expr, spelling: str, target: Target) -> Expr:
    builder, codes = x.builder, llvm.unpack(x.builder, x.value)
    codes += [I8(0)] * (-len(codes) % 4)
    name, pair = f"llvm.amdgcn.cvt.pk.f32.{spelling}", llvm.vector(FLOAT, 2)
    values = []
    for start in range(0, x.count, 2):
        if start % 4 == 0:
            word = builder.bitcast(llvm.pack(builder, codes[start : start + 4]), I32)
            word = _input(builder, word, target)
        values += llvm.unpack(builder, llvm.call(builder, name, pair, word, I1(start % 4 // 2)))
    return Expr(builder, llvm.pack(builder, values[: x.count]), float32)


def _encode_in_hardware(x: Expr, dtype: DType, spelling: str, target: Target) -> Expr:
    builder = x.builder
    values = [_input(builder, value, target) for value in llvm.unpack(builder, x.value)]
    values.append(values[-1])  # To fill the last pair.
    name, codes = f"llvm.amdgcn.cvt.pk.{spelling}.f32", []
    for start in range(0, x.count, 4):
        word = I32(ir.Undefined)
        for half, first in enumerate(range(start, min(start + 4, x.count), 2)):
            word = llvm.call(builder, name, I32, *values[first : first + 2], word, I1(half))
        codes += llvm.unpack(builder, builder.bitcast(word, llvm.vector(I8, 4)))
    return Expr(builder, llvm.pack(builder, codes[: x.count]), dtype)
