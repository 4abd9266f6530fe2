"""Elementary functions of float32 and float64, to a few units in the last place.

They call no library: the GPU back ends have none, and abort on a function without an instruction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from cktile_jit.dtypes import DType, bit_width, float32, float64, int32, int64
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.define import choose
from cktile_jit.intrinsics.expression import UNSIGNED, Expr, Operand, per_element, replaced_if
from cktile_jit.targets import Target


def _arctan_of_inverse(n: int, sign: int) -> Fraction:
    """atan(1 / n), or with a positive `sign` atanh(1 / n), to more bits than a float64 spans."""
    one = 1 << 1400
    terms = range(int(700 / math.log2(n)) + 1)
    return Fraction(sum(sign**k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in terms), one)


_HALF_PI = 8 * _arctan_of_inverse(5, -1) - 2 * _arctan_of_inverse(239, -1)
_LN2 = 2 * _arctan_of_inverse(3, 1)
_LN10 = 3 * _LN2 + 2 * _arctan_of_inverse(9, 1)


class _Format(NamedTuple):
    integer: DType
    mantissa: int
    bias: int
    #: How many terms of its Taylor series the logarithm needs, and the sine and the cosine.
    log_terms: int
    sine_terms: int
    #: Least-squares fits, lowest power first: (tanh(x) / x - 1) / x^2 in x^2 for x below 0.55,
    #: erf(x) / x - 1 in x^2 below 1, and log2(erfc(x)) in x - 1 up to `erf_is_one`.
    tanh: Sequence[float]
    erf: Sequence[float]
    erfc: Sequence[float]
    erf_is_one: float


# fmt: off
_FORMATS = {
    float32: _Format(
        int32, 23, 127, 6, 5,
        tanh=(-0.33333316, 0.1333258, -0.053851865, 0.021070253, -0.0062726075),
        erf=(0.12837917, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855,
             7.8824974e-05),
        erfc=(-2.6684167, -3.8072126, -1.2165163, -0.059199043, 0.013036743, -0.0016661343),
        erf_is_one=4.0,
    ),
    float64: _Format(
        int64, 52, 1023, 12, 9,
        tanh=(-0.33333333333332293, 0.1333333333316692, -0.05396825387553347, 0.021869485966403125,
              -0.00886319443093244, 0.003591719322928717, -0.0014532156541794516,
              0.0005791353614204471, -0.00021030166784598514, 5.10220103766672e-05),
        erf=(0.12837916709551256, -0.37612638903183543, 0.1128379167094513, -0.026866170643256995,
             0.005223977607269946, -0.0008548325982543225, 0.00012055295112667001,
             -1.4924740785377576e-05, 1.6447471190594618e-06, -1.6208829856810202e-07,
             1.3721520406351094e-08, -7.798543850549947e-10),
        erfc=(-2.6684166967815997, -3.807225345853584, -1.2163466576873316, -0.05995999001249191,
              0.014475749804119774, -0.0028535081336290126, 0.0003423746810840234,
              3.793909268010081e-05, -3.9242677316165923e-05, 1.3956716893270074e-05,
              -3.0795556052094182e-06, 2.9823306684416177e-07, 8.22483376179132e-08,
              -4.762904960892317e-08, 1.2147008778783696e-08, -1.8782736767543383e-09,
              1.6960743077290275e-10, -6.9020533131826946e-12),
        erf_is_one=6.0,
    ),
}
# fmt: on


def _hardware(on_amd: str, on_nvidia: str) -> Callable[[Target, Expr], Expr]:
    """One float32 instruction. It reads and writes subnormals as zero."""
    names = {"amdgcn": f"llvm.amdgcn.{on_amd}.f32", "ptx": f"llvm.nvvm.{on_nvidia}.approx.ftz.f"}

    def emit(target: Target, x: Expr) -> Expr:
        name = choose(on_amd, names, target)
        results = [llvm.call(x.builder, name, llvm.FLOAT, each.value) for each in x.elements()]
        return x.holding(llvm.pack(x.builder, results))

    return emit


fast_exp2 = _hardware("exp2", "ex2")
fast_log2 = _hardware("log", "lg2")
fast_reciprocal = _hardware("rcp", "rcp")
fast_rsqrt = _hardware("rsq", "rsqrt")


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _parts(constant: Fraction, dtype: DType, count: int = 2) -> list[float]:
    """Floats of falling size that add up to `constant`."""
    parts = []
    for _ in range(count):
        parts.append(float(dtype.type(float(constant))))
        constant -= Fraction(parts[-1])
    return parts


def _sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """A sum and its rounding error."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _product(a: Expr, a_low: Operand, b: Operand, b_low: Operand) -> tuple[Expr, Expr]:
    """(a + a_low) * (b + b_low) in twice the precision."""
    high = a * b
    return high, a.like(a_low).fma(b, a.fma(b_low, a.fma(b, -high)))


def _is_subnormal(x: Expr) -> Expr:
    return x < float(np.finfo(x.dtype).smallest_normal)


def rsqrt(target: Target, x: Expr) -> Expr:
    if x.dtype == float64:
        return 1 / x.apply("sqrt")
    scale = _is_subnormal(x).select(2.0**12, x.like(1))
    return fast_rsqrt(target, x * scale * scale) * scale


def exp2(target: Target, x: Expr) -> Expr:
    if x.dtype == float32:
        tiny = x < -126
        return fast_exp2(target, tiny.select(x + 64, x)) * tiny.select(2.0**-64, x.like(1))
    bounded = x.apply("maxnum", -1100).apply("minnum", 1100)
    whole = bounded.apply("rint")
    series = [float(_LN2**k / math.factorial(k)) for k in range(14)]
    result, exponent = _polynomial(bounded - whole, series), whole.to(int32)
    # In two steps, since the power of two may itself be out of range.
    for step in (exponent >> 1, exponent - (exponent >> 1)):
        result *= ((step + 1023).to(int64) << 52).view(float64)
    return x.isnan().select(x, result)


def exp(target: Target, x: Expr) -> Expr:
    t, factor = _in_base_two(x)
    return exp2(target, t) * factor


def _in_base_two(x: Expr, x_low: Expr | None = None) -> tuple[Expr, Expr]:
    """e^x is 2^t (1 + r), where r is what rounding t = x / ln 2 lost. Gives t and 1 + r."""
    t, rest = x * float(1 / _LN2), x
    for part in _parts(_LN2, x.dtype):
        rest = t.fma(-part, rest)
    rest = rest if x_low is None else rest + x_low
    # The bounds act only where 2^t is 0 or infinite, and `rest` means nothing.
    return t, (rest + 1).apply("maxnum", 0.5).apply("minnum", 2)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """For a positive finite x: m and e, where x = m 2^e and m is within a factor sqrt(2) of 1."""
    form, tiny = _FORMATS[x.dtype], _is_subnormal(x)
    bits = tiny.select(x * 2.0**form.mantissa, x).view(form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).view(form.integer)) >> form.mantissa
    m = (bits - (exponent << form.mantissa)).view(x.dtype)
    return m, tiny.select(exponent - form.mantissa, exponent).to(int32).to(x.dtype)


def _precise_log(x: Expr) -> tuple[Expr, Expr]:
    """For a positive finite x = m 2^e: e ln 2 + 2 atanh((m - 1) / (m + 1)), as a sum of two."""
    form, (m, e) = _FORMATS[x.dtype], _split(x)
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_low = (-s).fma(f, s.fma(-2, f)) * inverse
    square = _product(s, s_low, s, s_low)
    series = _polynomial(square[0], [2 / (2 * k + 5) for k in range(form.log_terms - 1)])
    two_thirds, two_thirds_low = _parts(Fraction(2, 3), x.dtype)
    factor, factor_low = _sum(x.like(two_thirds), square[0].fma(series, two_thirds_low))
    tail, tail_low = _product(*_product(*square, s, s_low), factor, factor_low)

    whole, whole_low = _product(e, 0, *_parts(_LN2, x.dtype))
    high, first_error = _sum(whole, s + s)
    high, second_error = _sum(high, tail)
    return _sum(high, s_low.fma(2, tail_low) + whole_low + first_error + second_error)


def _with_log_limits(x: Expr, result: Expr) -> Expr:
    limit = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, limit)


def _has_accurate_log2(target: Target, x: Expr) -> bool:
    # NVIDIA bounds only the absolute error, which is no use near 1.
    return x.dtype == float32 and "amdgcn" in target.features


def log2(target: Target, x: Expr) -> Expr:
    if _has_accurate_log2(target, x):
        tiny = _is_subnormal(x)
        return fast_log2(target, tiny.select(x * 2.0**32, x)) - tiny.select(32, x.like(0))
    high, low = _product(*_precise_log(x), *_parts(1 / _LN2, x.dtype))
    return _with_log_limits(x, high + low)


def log(target: Target, x: Expr) -> Expr:
    if _has_accurate_log2(target, x):
        return log2(target, x) * float(_LN2)
    return _with_log_limits(x, _precise_log(x)[0])


def log10(_: Target, x: Expr) -> Expr:
    high, low = _product(*_precise_log(x), *_parts(1 / _LN10, x.dtype))
    return _with_log_limits(x, high + low)


def log1p(target: Target, x: Expr) -> Expr:
    """log(u) + (what rounding u = 1 + x lost) / u."""
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)
    return (log(target, u) + lost).apply("copysign", x)


def expm1(target: Target, x: Expr) -> Expr:
    series = [1 / math.factorial(k) for k in range(2, 2 * _FORMATS[x.dtype].sine_terms + 1)]
    near_zero = (x * _polynomial(x, series)).fma(x, x).apply("copysign", x)
    return (abs(x) < 1).select(near_zero, exp(target, x) - 1)


def power(target: Target, x: Expr, y: Expr) -> Expr:
    """A whole power is exact if the type can hold it: x is then a power of two, or y is small."""
    size, whole = abs(x), y.apply("trunc").equals(y)
    high, low = _precise_log(size)
    t, factor = _in_base_two(*_product(_with_log_limits(size, high), low, y, 0))
    m, e = _split(size)
    is_shift = whole & m.equals(1) & (size > 0) & (size < math.inf)
    result = exp2(target, is_shift.select(e * y, t)) * is_shift.select(1, factor)
    odd = whole & (y * 0.5).apply("trunc").differs(y * 0.5)
    result = odd.select(result.apply("copysign", x), result)
    result = ((x < 0) & (size < math.inf) & ~whole).select(math.nan, result)
    result = (x.equals(1) | (size.equals(1) & abs(y).equals(math.inf))).select(1, result)

    # With a constant exponent, LLVM keeps just one of these ways.
    bits = int((_FORMATS[x.dtype].mantissa + 1) / math.log2(3)).bit_length()
    result = (whole & (abs(y) < 1 << bits)).select(_by_squaring(x, y, bits), result)
    root = x.equals(-math.inf).select(math.inf, abs(x.apply("sqrt")))
    return y.equals(2).select(x * x, y.equals(0.5).select(root, result))


def _by_squaring(x: Expr, y: Expr, bits: int) -> Expr:
    """x^y in twice the precision, for a whole y of so many bits."""
    inverse, count = 1 / x, abs(y).apply("minnum", 1 << bits).to(int32)
    square = (y < 0).select(inverse, x), (y < 0).select((-x).fma(inverse, 1) * inverse, 0)
    is_odd = (count & 1).differs(0)
    high, low = is_odd.select(square[0], 1), is_odd.select(square[1], 0)
    for bit in range(1, bits):
        square, is_set = _product(*square, *square), (count & 1 << bit).differs(0)
        grown = _product(high, low, *square)
        high, low = is_set.select(grown[0], high), is_set.select(grown[1], low)
    return (high.differs(0) & (abs(high) < math.inf)).select(high + low, high)


def tanh(target: Target, x: Expr) -> Expr:
    size, square = abs(x), x * x
    near_zero = (square * _polynomial(square, _FORMATS[x.dtype].tanh)).fma(size, size)
    if x.dtype == float32:
        inverse = fast_reciprocal(target, fast_exp2(target, size * float(2 / _LN2)) + 1)
    else:
        inverse = 1 / (exp2(target, size * float(2 / _LN2)) + 1)
    return (size < 0.55).select(near_zero, inverse.fma(-2, 1)).apply("copysign", x)


def erf(target: Target, x: Expr) -> Expr:
    form, size = _FORMATS[x.dtype], abs(x)
    near_zero = _polynomial(x * x, form.erf).fma(size, size)
    exponent = _polynomial(size.apply("minnum", form.erf_is_one) - 1, form.erfc)
    complement = (fast_exp2 if x.dtype == float32 else exp2)(target, exponent)
    return (size >= 1).select(1 - complement, near_zero).apply("copysign", x)


def sin(_: Target, x: Expr) -> Expr:
    return per_element("sin", lambda x: _sine(abs(x), 0) * x.like(1).apply("copysign", x), x)


def cos(_: Target, x: Expr) -> Expr:
    return per_element("cos", lambda x: _sine(abs(x), 1), x)


def tan(target: Target, x: Expr) -> Expr:
    return sin(target, x) / cos(target, x)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2) for x >= 0."""
    form = _FORMATS[x.dtype]
    turns, angle = (x * float(1 / _HALF_PI)).apply("rint"), x
    for part in _parts(_HALF_PI, x.dtype, 3):
        angle = turns.fma(-part, angle)
    limit = 2.0 ** (form.mantissa // 2 + 3)
    quadrant = turns.apply("minnum", limit).to(int32)
    huge = (x > limit) & (x < math.inf)
    quadrant, angle = replaced_if(huge, lambda: _reduce_huge(x), quadrant, angle)

    square, terms = angle * angle, range(1, form.sine_terms)
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in terms]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(form.sine_terms + 1)]
    sine = (square * _polynomial(square, odd)).fma(angle, angle)
    quadrant += quarter_turns
    result = (quadrant & 1).equals(0).select(sine, _polynomial(square, even))
    return (quadrant & 2).equals(0).select(result, -result)


def _reduce_huge(x: Expr) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction: multiply by only those bits of 2 / pi that matter modulo 4."""
    form, width = _FORMATS[x.dtype], bit_width(x.dtype)
    word, builder = UNSIGNED[width], x.builder
    bits = x.view(word)
    mantissa = (bits & ((1 << form.mantissa) - 1)) | (1 << form.mantissa)
    # Word 0 of the table is the integer part of 2 / pi. The window starts at the bit that the
    # mantissa's last place turns into 2.
    start = (bits >> form.mantissa) + (width - 2 - form.bias - form.mantissa)
    last = (form.bias + width - 2 - form.mantissa) // width
    table = [int(2 ** (width * i) / _HALF_PI) % 2**width for i in range(last + 4)]
    words = [bits.like(entry) for entry in table[:4]]
    for first in range(1, last + 1):
        reached = start >= first * width
        words = [reached.select(table[first + i], old) for i, old in enumerate(words)]
    window = [words[i].apply("fshl", words[i + 1], start) for i in range(3)]

    # The product modulo 2^(3 * width): two bits of quadrant, then the fraction.
    double = ir.IntType(2 * width)
    carries = []
    for factor in window[1:]:
        wide = builder.mul(builder.zext(factor.value, double), builder.zext(mantissa.value, double))
        carries.append(
            bits.holding(builder.trunc(builder.lshr(wide, double(width)), bits.value.type))
        )
    low, middle = window[2] * mantissa, window[1] * mantissa + carries[1]
    high = window[0] * mantissa + carries[0] + (middle < carries[1]).to(word)
    quadrant = ((high + (1 << (width - 3))) >> (width - 2)).to(int32)

    # Past half a quadrant, the angle is negative and its size is the fraction's complement.
    sign = ((high << 2).view(form.integer) >> (width - 1)).view(word)
    fraction = (low ^ sign).to(x.dtype)
    for digits in (middle ^ sign, (high ^ sign) & ((1 << (width - 2)) - 1)):
        fraction = fraction.fma(2.0**-width, digits.to(x.dtype))
    head, tail = _parts(_HALF_PI / 2 ** (width - 2), x.dtype)
    angle = fraction.fma(head, fraction * tail)
    return quadrant, sign.equals(0).select(angle, -angle)
