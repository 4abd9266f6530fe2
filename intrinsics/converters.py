"""The instructions that convert to and from floats of 8 and 4 bits, a pair at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir

from cktile_jit.dtypes import DType, as_dtype, bit_width, float32, name_of, uint32
from cktile_jit.intrinsics import llvm, pins
from cktile_jit.intrinsics.expression import Expr
from cktile_jit.intrinsics.llvm import BFLOAT, FLOAT, HALF, I1, I16, I32
from cktile_jit.intrinsics.words import from_words, to_words
from cktile_jit.targets import Target


class Converter(NamedTuple):
    #: The mnemonic, and what a target needs to have it.
    name: str
    feature: str
    source: str
    result: str
    #: `emit(builder, word, place, scale, *pair)`. It gives the pair at that place of the word, or
    #: the word with the pair put there.
    emit: Callable[..., ir.Value]
    #: Whether it multiplies by a power of two as it widens, and divides as it narrows.
    scales: bool = False
    #: Whether it gives the greatest finite value for all beyond.
    saturates: bool = False

    def __call__(self, target: Target, x: Expr, scale: Expr | None = None) -> Expr:
        """`scale` is a float8_e8m0fnu."""
        builder, result = x.builder, as_dtype(self.result)

        def operand(value: ir.Value) -> ir.Value:
            # CDNA4's manual (7.3) allows no SGPR or literal here, and LLVM ignores that.
            is_strict = "fp8_from_vgprs" in target.features
            return pins.in_vector_register(builder, value) if is_strict else value

        # Only the exponent's field of this float is read.
        power = FLOAT(1) if scale is None else operand((scale.to_bits() << 23).view(float32).value)
        per_word = 16 // min(bit_width(x.dtype), bit_width(result))
        places = [divmod(pair, per_word) for pair in range(-(-x.count // 2))]
        if bit_width(x.dtype) < bit_width(result):
            codes = [operand(word.value) for word in to_words(x)]
            pairs = (self.emit(builder, codes[word], place, power) for word, place in places)
            kind = llvm.words(2 * bit_width(result))
            words = [w for pair in pairs for w in llvm.unpack(builder, builder.bitcast(pair, kind))]
        else:
            values = [operand(value) for value in llvm.unpack(builder, x.value)]
            remaining = iter([*values, values[-1]])  # The spare fills an odd count's last pair.
            words = [I32(ir.Undefined)] * (places[-1][0] + 1)
            for word, place in places:
                pair = next(remaining), next(remaining)
                words[word] = self.emit(builder, words[word], place, power, *pair)
        return from_words([Expr(builder, word, uint32) for word in words], result, x.count)


_FNUZ = {"float8_e4m3fnuz": "fp8", "float8_e5m2fnuz": "bf8"}
_OCP = {"float8_e4m3fn": "fp8", "float8_e5m2": "bf8"}
_FP4 = "float4_e2m1fn"
_WIDE = {"float32": ("f32", FLOAT), "float16": ("f16", HALF), "bfloat16": ("bf16", BFLOAT)}


def _on_amd(
    name: str,
    feature: str,
    source: str,
    result: str,
    arrange: Callable[..., tuple[ir.Value, ...]],
) -> Converter:
    """`arrange(word, scale, *pair)` gives LLVM's operands, but for the place, which comes last."""
    llvm_name = "llvm.amdgcn." + name.removeprefix("v_").replace("_", ".")
    kind = llvm.vector(_WIDE[result][1], 2) if result in _WIDE else I32
    index = I32 if _FP4 in (source, result) else I1

    def emit(builder: ir.IRBuilder, word: ir.Value, place: int, *rest: ir.Value) -> ir.Value:
        return llvm.call(builder, llvm_name, kind, *arrange(word, *rest), index(place))

    return Converter(name, feature, source, result, emit, "scale" in name, result == _FP4)


def _widen_on_nvidia(
    code: str, builder: ir.IRBuilder, word: ir.Value, place: int, _: ir.Value
) -> ir.Value:
    pair = builder.trunc(builder.lshr(word, I32(16 * place)), I16)
    return llvm.call(builder, f"llvm.nvvm.{code}x2.to.f16x2.rn", llvm.vector(HALF, 2), pair)


def _narrow_on_nvidia(
    code: str, builder: ir.IRBuilder, word: ir.Value, place: int, _: ir.Value, *pair: ir.Value
) -> ir.Value:
    codes = llvm.call(builder, f"llvm.nvvm.ff.to.{code}x2.rn", I16, *pair[::-1])
    halves = builder.bitcast(word, llvm.vector(I16, 2))
    return builder.bitcast(builder.insert_element(halves, codes, I32(place)), I32)


def _rows() -> Iterator[Converter]:
    for feature, formats in (("fp8_fnuz", _FNUZ), ("fp8_ocp", _OCP)):
        for narrow, code in formats.items():
            yield _on_amd(f"v_cvt_pk_f32_{code}", feature, narrow, "float32", lambda w, _: (w,))
            name = f"v_cvt_pk_{code}_f32"
            yield _on_amd(name, feature, "float32", narrow, lambda w, _, a, b: (a, b, w))
    for narrow, code in {**_OCP, _FP4: "fp4"}.items():
        for wide, (spelling, _) in _WIDE.items():
            name = f"v_cvt_scalef32_pk_{spelling}_{code}"
            yield _on_amd(name, "cvt_scale", narrow, wide, lambda w, scale: (w, scale))
    name = "v_cvt_scalef32_pk_fp4_f32"
    yield _on_amd(name, "cvt_scale", "float32", _FP4, lambda w, scale, a, b: (w, a, b, scale))
    for narrow, code in zip(_OCP, ("e4m3", "e5m2"), strict=True):
        widen, shorten = partial(_widen_on_nvidia, code), partial(_narrow_on_nvidia, code)
        yield Converter(f"cvt.rn.f16x2.{code}x2", "cvt_fp8x2", narrow, "float16", widen)
        name = f"cvt.rn.satfinite.{code}x2.f32"
        yield Converter(name, "cvt_fp8x2", "float32", narrow, shorten, saturates=True)


ROWS = tuple(_rows())


def converters(target: Target) -> list[Converter]:
    return [row for row in ROWS if row.feature in target.features]


def converter(
    source: DType, result: DType, target: Target, scaled: bool = False
) -> Converter | None:
    rows = _between(name_of(source), name_of(result))
    fitting = (row for row in rows if row.feature in target.features and row.scales >= scaled)
    return next(fitting, None)


@cache
def _between(source: str, result: str) -> list[Converter]:
    return [row for row in ROWS if (row.source, row.result) == (source, result)]
