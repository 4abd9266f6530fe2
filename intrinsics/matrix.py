"""The matrix instructions: every dense, single-block one, at each target's native wave size."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

from llvmlite import ir

from cktile_jit import dtypes
from cktile_jit.dtypes import (
    DType,
    as_dtype,
    bit_width,
    float16,
    float32,
    float64,
    int8,
    int32,
    name_of,
)
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.bits import reinterpret, word_holding
from cktile_jit.intrinsics.llvm import I1, I32, I64
from cktile_jit.intrinsics.mma_op import SCALE_BLOCK, MmaOp
from cktile_jit.intrinsics.pins import anchored, in_vector_register
from cktile_jit.layout import Digit, Distribution
from cktile_jit.targets import Target, get_target

__all__ = ["MmaOp", "mma_ops"]

# The types of `ml_dtypes` go by name until a row that has one is asked for.
bfloat16 = "bfloat16"
_FNUZ = {"fp8": "float8_e4m3fnuz", "bf8": "float8_e5m2fnuz"}
_OCP = {"fp8": "float8_e4m3fn", "bf8": "float8_e5m2"}
#: How f8f6f4's `cbsz` and `blgp` fields name the formats of A and B.
_F8F6F4 = {"float8_e4m3fn": 0, "float8_e5m2": 1, "float4_e2m1fn": 4}
_INT8S, _INT4S = ("int8", "uint8"), ("int4", "uint4")


class _Row:
    """An instruction that is yet to be made."""

    def __init__(self, make: Callable[..., MmaOp], *arguments: Any) -> None:
        self._make, self._arguments = make, arguments
        #: Those of its types are among them.
        self.names = {x if isinstance(x, str) else name_of(x) for x in arguments}

    @cached_property
    def op(self) -> MmaOp:
        types = {name: as_dtype(name) for name in self.names.intersection(dtypes.BY_NAME)}
        return self._make(*(types.get(x, x) for x in self._arguments))


def _row(make: Callable[..., MmaOp]) -> Callable[..., _Row]:
    return partial(_Row, make)


def _shape(name: str) -> list[int]:
    found = re.search(r"(\d+)[xn](\d+)[xk](\d+)", name)
    assert found is not None
    return [int(length) for length in found.groups()]


@cache
def _dealt(across: int, along: int, run: int, lanes: int, copies: int = 1) -> Distribution:
    """AMD's one pattern. Neighbouring lanes go `across`, and runs `along` are dealt to the groups:

    along:   0..3         4..7         8..11        12..15        (run = 4, two groups)
    lanes:   0-31         32-63        0-31         32-63
    element: 0..3         0..3         4..7         4..7
    """
    groups = lanes // (across * copies)
    threads = Digit(copies, None, 0), Digit(groups, 1, run), Digit(across, 0, 1)
    elements = Digit(along // (groups * run), 1, groups * run), Digit(run, 1, 1)
    return Distribution.from_digits(2, threads, elements)


def _as_words(builder: ir.IRBuilder, value: ir.Value, dtype: DType) -> ir.Value:
    """LLVM takes elements of a byte or less packed into integers."""
    return reinterpret(builder, value, dtype, int32) if bit_width(dtype) <= 8 else value


@_row
def _mfma(name: str, feature: str, a: DType, c: DType, b: DType | None = None) -> MmaOp:
    m, _, k = _shape(name)
    # gfx90a's mnemonics run the input type into the shape, and LLVM kept the names it had then.
    llvm_name = "llvm.amdgcn." + _RENAMED.get(name, name).removeprefix("v_").replace("_", ".")

    def operand(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        if name_of(a) == bfloat16 and feature == "cdna4":
            return builder.bitcast(value, llvm.vector(llvm.BFLOAT, value.type.count))
        value = _as_words(builder, value, a)
        return builder.bitcast(value, I64) if value.type == llvm.words(64) else value

    def emit(builder: ir.IRBuilder, _: Target, *abc: ir.Value) -> ir.Value:
        inputs = operand(builder, abc[0]), operand(builder, abc[1])
        return llvm.call(builder, llvm_name, abc[2].type, *inputs, abc[2], I32(0), I32(0), I32(0))

    inputs = _dealt(m, k, m * k // 64, 64)
    result = _dealt(m, m, 1 if c == float64 else 4, 64).permuted((1, 0))
    b = a if b is None else b
    return MmaOp(name, feature, a, b, c, inputs, inputs, result, emit, "xf32" in name)


@_row
def _f8f6f4(name: str, a: DType, b: DType) -> MmaOp:
    m, _, k = _shape(name)
    stem = "llvm.amdgcn.mfma.scale." + name.removeprefix("v_mfma_").replace("_", ".")

    def scale_fields(builder: ir.IRBuilder, scale: ir.Value) -> list[ir.Value]:
        # `op_sel` picks the scale from a vector register. A scalar register or a constant is read
        # as a float (CDNA4 7.2.1, llvm#158117), and to LLVM a constant 0 means "none".
        word, place = word_holding(builder, scale)
        return [I32(place), in_vector_register(builder, word)]

    def emit(builder: ir.IRBuilder, _: Target, *operands: ir.Value) -> ir.Value:
        x, y, c, *scales = operands
        x, y = _as_words(builder, x, a), _as_words(builder, y, b)
        scaling = [field for scale in scales for field in scale_fields(builder, scale)]
        fields = *(I32(_F8F6F4[name_of(each)]) for each in (a, b)), *(scaling or [I32(0)] * 4)
        llvm_name = f"{stem}.{llvm.suffix(x.type)}.{llvm.suffix(y.type)}"
        return anchored(builder, llvm.call(builder, llvm_name, c.type, x, y, c, *fields))

    # A run is four registers, so a lane's 8-bit elements are not all in the block that it scales.
    lhs, rhs = (_dealt(m, k, 128 // bit_width(dtype), 64) for dtype in (a, b))
    result, scales = _dealt(m, m, 4, 64).permuted((1, 0)), _dealt(m, k // SCALE_BLOCK, 1, 64)
    return MmaOp(name, "cdna4", a, b, float32, lhs, rhs, result, emit, False, scales, scales)


@_row
def _wmma(name: str, feature: str, a: DType, c: DType, b: DType | None = None) -> MmaOp:
    b, k = a if b is None else b, _shape(name)[2]
    stem = "llvm.amdgcn." + name.removeprefix("v_").replace("_", ".")
    # RDNA3 gives both halves of the wave all of A and B, and each element of C a whole register.
    copies = 2 if feature == "rdna3" else 1
    spread = copies == 2 and bit_width(c) == 16

    def emit(builder: ir.IRBuilder, _: Target, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        x, y = _as_words(builder, x, a), _as_words(builder, y, b)
        if spread:
            z = llvm.shuffle(builder, z, [8 if i % 2 else i // 2 for i in range(16)])
        if c == int32:  # Each input follows whether it is signed, and no clamp comes last.
            operands = [I1(dtypes.is_signed(a)), x, I1(dtypes.is_signed(b)), y, z, I1(0)]
        else:  # A 16-bit accumulator takes the low halves.
            operands = [x, y, z] + [I1(0)] * (bit_width(c) == 16)
        llvm_name = f"{stem}.{llvm.suffix(z.type)}.{llvm.suffix(x.type)}"
        result = anchored(builder, llvm.call(builder, llvm_name, z.type, *operands))
        return llvm.shuffle(builder, result, range(0, 16, 2)) if spread else result

    # On RDNA4, AMD's calculator deals 16-bit inputs in runs of 4. Runs of 8 reorder k alike in A
    # and B, which leaves the product unchanged, and let a lane read its elements at once.
    inputs = _dealt(16, k, k * copies // 2, 32, copies)
    result = _dealt(16, 16, 1 if copies == 2 else 8, 32).permuted((1, 0))
    return MmaOp(name, feature, a, b, c, inputs, inputs, result, emit)


@cache
def in_quads(rows: int, columns: int, run: int) -> Distribution:
    """NVIDIA's one pattern: four lanes share a row, and further registers go down, then right."""
    threads = Digit(8, 0, 1), Digit(4, 1, run)
    elements = Digit(columns // (4 * run), 1, 4 * run), Digit(rows // 8, 0, 8), Digit(run, 1, 1)
    return Distribution.from_digits(2, threads, elements)


@_row
def _mma_sync(
    shape: str, types: str, llvm_types: str, a: DType, c: DType, b: DType | None = None
) -> MmaOp:
    m, n, k = _shape(shape)
    name = f"mma.sync.aligned.{shape}.row.col.{types}"
    llvm_name = f"llvm.nvvm.mma.{shape}.row.col.{llvm_types}"

    def registers(
        builder: ir.IRBuilder, value: ir.Value, dtype: DType, is_c: bool
    ) -> list[ir.Value]:
        if dtype == float64 or (is_c and dtype != float16):
            return llvm.unpack(builder, value)
        words = builder.bitcast(value, llvm.words(bit_width(dtype) * value.type.count))
        kind = llvm.vector(llvm.HALF, 2) if dtype == float16 else I32
        return [builder.bitcast(word, kind) for word in llvm.unpack(builder, words)]

    def emit(builder: ir.IRBuilder, _: Target, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
        inputs = registers(builder, x, a, False) + registers(builder, y, a, False)
        sums = registers(builder, z, c, True)
        kind = ir.LiteralStructType([each.type for each in sums])
        sums = llvm.unpack(builder, llvm.call(builder, llvm_name, kind, *inputs, *sums))
        return llvm.pack(builder, [each for part in sums for each in llvm.unpack(builder, part)])

    run = max(32 // bit_width(a), 1)
    layouts = in_quads(m, k, run), in_quads(n, k, run), in_quads(m, n, 2)
    return MmaOp(name, "mma_sync", a, a if b is None else b, c, *layouts, emit, "tf32" in name)


#: What gfx942 inherited from gfx90a: its mnemonic, gfx90a's, and the types of the inputs and of C.
_INHERITED = (
    ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x16f16", float16, float32),
    ("v_mfma_f32_32x32x8_f16", "v_mfma_f32_32x32x8f16", float16, float32),
    ("v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x16bf16_1k", bfloat16, float32),
    ("v_mfma_f32_32x32x8_bf16", "v_mfma_f32_32x32x8bf16_1k", bfloat16, float32),
    ("v_mfma_f32_16x16x4_f32", "v_mfma_f32_16x16x4f32", float32, float32),
    ("v_mfma_f32_32x32x2_f32", "v_mfma_f32_32x32x2f32", float32, float32),
    ("v_mfma_f64_16x16x4_f64", "v_mfma_f64_16x16x4f64", float64, float64),
)
_RENAMED = {name: old_name for name, old_name, *_ in _INHERITED}


def _cdna2() -> Iterator[_Row]:
    yield from (_mfma(name, "cdna2", a, c) for _, name, a, c in _INHERITED)
    yield _mfma("v_mfma_f32_16x16x8bf16", "cdna2", bfloat16, float32)
    yield _mfma("v_mfma_f32_32x32x4bf16", "cdna2", bfloat16, float32)
    yield _mfma("v_mfma_i32_16x16x16i8", "cdna2", int8, int32)
    yield _mfma("v_mfma_i32_32x32x8i8", "cdna2", int8, int32)


def _mi300(fp8_feature: str, fp8: dict[str, str]) -> Iterator[_Row]:
    yield from (_mfma(name, "mfma_mi300", a, c) for name, _, a, c in _INHERITED)
    for shape in ("16x16x32", "32x32x16"):
        yield _mfma(f"v_mfma_i32_{shape}_i8", "mfma_mi300", int8, int32)
        for a, b in product(fp8, fp8):
            yield _mfma(f"v_mfma_f32_{shape}_{a}_{b}", fp8_feature, fp8[a], float32, fp8[b])


def _cdna3() -> Iterator[_Row]:
    yield from _mi300("cdna3", _FNUZ)
    yield _mfma("v_mfma_f32_16x16x8_xf32", "cdna3", float32, float32)
    yield _mfma("v_mfma_f32_32x32x4_xf32", "cdna3", float32, float32)


def _cdna4() -> Iterator[_Row]:
    for shape in ("16x16x32", "32x32x16"):
        yield _mfma(f"v_mfma_f32_{shape}_f16", "cdna4", float16, float32)
        yield _mfma(f"v_mfma_f32_{shape}_bf16", "cdna4", bfloat16, float32)
    yield _mfma("v_mfma_i32_16x16x64_i8", "cdna4", int8, int32)
    yield _mfma("v_mfma_i32_32x32x32_i8", "cdna4", int8, int32)
    for shape, a, b in product(("16x16x128", "32x32x64"), _F8F6F4, _F8F6F4):
        yield _f8f6f4(f"v_mfma_f32_{shape}_f8f6f4", a, b)
    yield from _mi300("cdna4", _OCP)


def _rdna3(feature: str = "rdna3") -> Iterator[_Row]:
    yield _wmma("v_wmma_f32_16x16x16_f16", feature, float16, float32)
    yield _wmma("v_wmma_f32_16x16x16_bf16", feature, bfloat16, float32)
    yield _wmma("v_wmma_f16_16x16x16_f16", feature, float16, float16)
    yield _wmma("v_wmma_bf16_16x16x16_bf16", feature, bfloat16, bfloat16)
    for a, b in product(_INT8S, _INT8S):
        yield _wmma("v_wmma_i32_16x16x16_iu8", feature, a, int32, b)
    for a, b in product(_INT4S, _INT4S):
        yield _wmma("v_wmma_i32_16x16x16_iu4", feature, a, int32, b)


def _rdna4() -> Iterator[_Row]:
    yield from _rdna3("rdna4")
    for a, b in product(_INT4S, _INT4S):
        yield _wmma("v_wmma_i32_16x16x32_iu4", "rdna4", a, int32, b)
    for x, y in product(_OCP, _OCP):
        yield _wmma(f"v_wmma_f32_16x16x16_{x}_{y}", "rdna4", _OCP[x], float32, _OCP[y])


def _nvidia() -> Iterator[_Row]:
    yield _mma_sync("m16n8k16", "f32.f16.f16.f32", "f32.f32", float16, float32)
    yield _mma_sync("m16n8k16", "f32.bf16.bf16.f32", "bf16", bfloat16, float32)
    yield _mma_sync("m16n8k16", "f16.f16.f16.f16", "f16.f16", float16, float16)
    yield _mma_sync("m16n8k8", "f32.tf32.tf32.f32", "tf32", float32, float32)
    yield _mma_sync("m8n8k4", "f64.f64.f64.f64", "f64", float64, float64)
    for (x, a), (y, b) in product(zip(("s8", "u8"), _INT8S, strict=True), repeat=2):
        yield _mma_sync("m16n8k32", f"s32.{x}.{y}.s32", x if x == y else f"{x}.{y}", a, int32, b)


_TABLES: dict[str, Callable[[], Iterator[_Row]]] = {
    "cdna2": _cdna2,
    "cdna3": _cdna3,
    "cdna4": _cdna4,
    "rdna3": _rdna3,
    "rdna4": _rdna4,
    "mma_sync": _nvidia,
}


@cache
def _rows(feature: str) -> tuple[_Row, ...]:
    return tuple(_TABLES[feature]())


def mma_ops(target: str | Target, dtype: Any = None) -> tuple[MmaOp, ...]:
    """A target's matrix instructions, one row for each choice of input types.

    With `dtype`, only those that take it as A or as B.

    The table has every dense, single-block instruction at the target's native wave size, except for
    f8f6f4's 6-bit formats. AMD's layouts are those of its matrix instruction calculator 1.3.2. That
    has no gfx950, whose new shapes and scales follow Triton. On RDNA4 a lane's 16-bit inputs are
    eight consecutive k, which is the calculator's order with k permuted alike in A and B.
    """
    features = get_target(target).features
    rows = [row for feature in _TABLES if feature in features for row in _rows(feature)]
    if dtype is None:
        return tuple(row.op for row in rows)
    dtype = as_dtype(dtype)
    ops = (row.op for row in rows if name_of(dtype) in row.names)
    return tuple(op for op in ops if dtype in (op.a_dtype, op.b_dtype))
