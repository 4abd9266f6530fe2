"""Each model against the instruction's definition, and beside the compiler's own tables."""

import hashlib
import json

import ml_dtypes
import numpy as np
import pytest

from cktile_jit.errors import TileError
from cktile_jit.sim import instruction_model
from cktile_jit.sim.models import registry
from cktile_jit.sim.models.matrix import amd_indices, nvidia_indices, rdna3_indices
from cktile_jit.sim.routines.product import Shape
from tests.sim.handwritten import allocation, per_lane, run

LANES = np.arange(64, dtype=np.int32)


def words(lanes=64, *more):
    return np.zeros((lanes, *more), np.int32)


def test_mfma_multiplies_what_the_lanes_hold():
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, shape) for shape in ((32, 8), (8, 32), (32, 32)))
    lane, slot = LANES[:, None], np.arange(16)
    depth, row = lane // 32 * 4 + slot[:4], slot // 4 * 8 + lane // 32 * 4 + slot % 4
    got = per_lane(
        "%r = call <16 x float> @llvm.amdgcn.mfma.f32.32x32x8f16({}, {}, {}, i32 0, i32 0, i32 0)",
        ("<16 x float>", np.zeros((64, 16), np.float32)),
        ("<4 x half>", a[lane % 32, depth].astype(np.float16)),
        ("<4 x half>", b[depth, lane % 32].astype(np.float16)),
        ("<16 x float>", c[row, lane % 32].astype(np.float32)),
    )
    assert np.array_equal(got, (a @ b + c)[row, lane % 32])


@pytest.mark.parametrize(
    "control, masks, want",
    [
        (0x1B, "15, i32 15, i1 0", LANES ^ 3),
        (0x111, "15, i32 15, i1 0", np.where(LANES % 16, LANES - 1, -1)),
        (0x102, "15, i32 15, i1 1", np.where(LANES % 16 < 14, LANES + 2, 0)),
        (0x123, "15, i32 15, i1 1", LANES // 16 * 16 + (LANES - 3) % 16),
        (0x141, "15, i32 5, i1 1", np.where(LANES & 4, -1, LANES ^ 7)),
        (0x142, "10, i32 15, i1 0", np.where(LANES & 16, LANES // 16 * 16 - 1, -1)),
        (0x143, "12, i32 15, i1 0", np.where(LANES & 32, 31, -1)),
    ],
)
def test_dpp(control, masks, want):
    text = (
        f"%r = call i32 @llvm.amdgcn.update.dpp.i32(i32 -1, i32 %tid, i32 {control}, i32 {masks})"
    )
    assert np.array_equal(per_lane(text, ("i32", words())), want)


def test_permlane_swap_trades_halves():
    text = """%high = add i32 %tid, 100
        %s = call {{i32, i32}} @llvm.amdgcn.permlane32.swap(i32 %tid, i32 %high, i1 0, i1 0)
        %r = extractvalue {{i32, i32}} %s, INDEX"""
    first, second = (per_lane(text.replace("INDEX", n), ("i32", words())) for n in "01")
    assert first.tolist() == [*range(32), *range(100, 132)]
    assert second.tolist() == [*range(32, 64), *range(132, 164)]


@pytest.mark.parametrize(
    "mode, clamp, want",
    [
        ("idx", 31, LANES * 0 + 5),
        ("bfly", 31, LANES ^ 5),
        ("up", 0, np.where(LANES < 5, LANES, LANES - 5)),
        ("down", 31, np.where(LANES > 26, LANES, LANES + 5)),
    ],
)
def test_shuffles(mode, clamp, want):
    text = f"%r = call i32 @llvm.nvvm.shfl.sync.{mode}.i32(i32 -1, i32 %tid, i32 5, i32 {clamp})"
    assert np.array_equal(per_lane(text, ("i32", words(32)), lanes=32, target="sm_90"), want[:32])


def test_readfirstlane_and_ballot_see_only_active_lanes():
    out = np.zeros((64, 2), np.int64)
    run(
        """
        %late = icmp ugt i32 %tid, 59
        br i1 %late, label %then, label %end
        then:
        %wide = zext i32 %tid to i64
        %first = call i64 @llvm.amdgcn.readfirstlane.i64(i64 %wide)
        %mask = call i64 @llvm.amdgcn.ballot.i64(i1 true)
        %one = insertelement <2 x i64> poison, i64 %first, i32 0
        %two = insertelement <2 x i64> %one, i64 %mask, i32 1
        store <2 x i64> %two, out[<2 x i64> %tid], align 8
        br label %end
        end:
        """,
        out=out,
    )
    assert out.tolist() == [[0, 0]] * 60 + [[60, -(1 << 60)]] * 4


@pytest.mark.parametrize("bits, type_", [(16, "<4 x i16>"), (8, "<2 x i32>")])
def test_ds_read_tr(bits, type_):
    count = 64 // bits
    x = np.random.default_rng(0).integers(0, 2**bits, (64, count)).astype(f"u{bits // 8}")
    got = per_lane(
        f"""store {{}}, lds0[i64 %tid]
        %r = call {type_} @llvm.amdgcn.ds.read.tr{bits}.b64(lds0[i64 %tid])""",
        (type_, np.zeros_like(x)),
        (type_, x),
        target="gfx950",
        lds=[allocation(128)],
    )
    lane, j = LANES[:, None], np.arange(count)
    within = 4 * j + (lane >> 2 & 3) if bits == 16 else 2 * j + (lane >> 3 & 1)
    assert np.array_equal(got, x[(lane & ~15) + within, lane % count])


@pytest.mark.parametrize(
    "type_, dtype, operation",
    [("i32", np.int32, "add"), ("float", np.float32, "fadd"), ("double", np.float64, "fadd")],
)
def test_atomics_lose_nothing_across_threads(type_, dtype, operation):
    total, one = np.zeros(1, dtype), "1.0" if operation == "fadd" else "1"
    text = f"%old = atomicrmw {operation} total[{type_} 0], {type_} {one} monotonic"
    run(text, threads=256, grid=8000, total=total)
    assert total[0] == 256 * 8000


def test_packed_atomics():
    total = np.zeros(2, ml_dtypes.bfloat16)
    run(
        "%old = atomicrmw fadd total[i32 0], <2 x bfloat> <bfloat 1.0, bfloat -2.0> monotonic",
        total=total,
    )
    assert total.tolist() == [64, -128]


@pytest.mark.parametrize(
    "target, name, dtype",
    [
        ("gfx942", "fp8", ml_dtypes.float8_e4m3fnuz),
        ("gfx942", "bf8", ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "fp8", ml_dtypes.float8_e4m3fn),
        ("gfx950", "bf8", ml_dtypes.float8_e5m2),
    ],
)
@np.errstate(all="ignore")
def test_fp8_conversions_round_as_ml_dtypes(target, name, dtype):
    every = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = (every + np.roll(every, 1)) / 2
    x = np.concatenate([every, ties, np.nextafter(ties, 0), every * 1.07]).astype(np.float32)
    text = f"""%w = call i32 @llvm.amdgcn.cvt.pk.{name}.f32(float 0.0, {{}}, i32 0, i1 true)
        %pair = call <2 x float> @llvm.amdgcn.cvt.pk.f32.{name}(i32 %w, i1 true)
        %r = extractelement <2 x float> %pair, i32 1"""
    got = per_lane(text, ("float", np.zeros_like(x)), ("float", x), lanes=1024, target=target)
    assert np.array_equal(got, x.astype(dtype).astype(np.float32), equal_nan=True)


def test_fast_maths_flushes_subnormals():
    x = np.linspace(-140, 20, 64).astype(np.float32)
    got = per_lane("%r = call float @llvm.amdgcn.exp2.f32({})", ("float", x * 0), ("float", x))
    np.testing.assert_allclose(got, np.where(x < -126, 0, np.exp2(x)), rtol=2e-7)


def test_reductions_powers_and_block_moves_that_users_functions_may_hold():
    x = np.random.default_rng(0).integers(-9, 9, (64, 4)).astype(np.float32)
    text = """%local = alloca [6 x float]
        call void @llvm.memset.p0.i64(ptr %local, i8 0, i64 24, i1 0)
        call void @llvm.memcpy.p0.p1.i64(ptr %local, x0[<4 x float> %tid], i64 16, i1 0)
        %skip = urem i32 %tid, 3
        %from = getelementptr float, ptr %local, i32 %skip
        %v = load <4 x float>, ptr %from, align 4
        %most = call float @llvm.vector.reduce.fmax.v4f32(<4 x float> %v)
        %cube = call float @llvm.powi.f32.i32(float %most, i32 3)
        %r = call float @llvm.vector.reduce.fadd.v4f32(float %cube, {})"""
    got = per_lane(text, ("float", np.zeros(64, np.float32)), ("<4 x float>", x))
    most = [max([*row, 0, 0][lane % 3 :][:4]) for lane, row in enumerate(x)]
    assert np.array_equal(got, np.power(most, 3) + x.sum(axis=1))


@pytest.fixture
def own_models(monkeypatch):
    monkeypatch.setattr(registry, "_MODELS", list(registry._MODELS))
    monkeypatch.setattr(registry, "_found", {})


def test_a_users_model_gets_the_waves_operands(own_models):
    @instruction_model("llvm.amdgcn.fdot2")
    def dot2(a, b, c, clamp):
        assert (a.shape, a.dtype, clamp.dtype) == ((64, 2), np.float16, bool)
        return (a.astype(np.float32) * b).sum(axis=1) + c

    a = np.arange(256, dtype=np.float16).reshape(128, 2)
    text = "%r = call float @llvm.amdgcn.fdot2({0}, {0}, float 0.5, i1 false)"
    got = per_lane(text, ("float", np.zeros(128, np.float32)), ("<2 x half>", a), lanes=128)
    assert np.array_equal(got, (a.astype(np.float32) ** 2).sum(axis=1) + 0.5)


@pytest.mark.parametrize(
    "function, words_",
    [
        (lambda x: x[:3], r"returned shape \(3,\) for i32, which needs \(64,\)"),
        (lambda: 0, "raised TypeError"),
    ],
)
def test_a_faulty_model_of_inline_assembly_is_named(own_models, function, words_):
    instruction_model("v_odd $0, $1")(function)
    with pytest.raises(TileError, match=rf"(?s)the model of `v_odd \$0, \$1` {words_}.*kernel:1"):
        run('%r = call i32 asm "v_odd $0, $1", "=v,v"(i32 %tid)')


#: SHA-256 of the A, B and C tables of AMD's matrix instruction calculator 1.3.2 (for gfx950,
#: Triton 3.9's), each as [lane][slot] = [row, column].
TABLES = {
    "cdna3 v_mfma_f32_32x32x8_f16": ((32, 32, 8), (64, 4, 4, 4), "b92e3891bc054e32"),
    "cdna3 v_mfma_f64_16x16x4_f64": ((16, 16, 4), (64, 1, 1, 1), "f9228a66255eeb4e"),
    "cdna4 v_mfma_scale_f32_16x16x128_f8f6f4": ((16, 16, 128), (64, 16, 16, 4), "6d812afde1225a5c"),
    "rdna3 v_wmma_f32_16x16x16_f16": ((16, 16, 16), None, "7d249692f371a531"),
    "rdna4 v_wmma_f32_16x16x16_f16": ((16, 16, 16), (32, 4, 4, 8), "63a171a6c4b88964"),
    "rdna4 v_wmma_i32_16x16x32_iu4": ((16, 16, 32), (32, 16, 16, 8), "1034cc9475cf3560"),
}


@pytest.mark.parametrize("name", TABLES)
def test_matrix_formulas_give_the_published_tables(name):
    (m, n, k), runs, digest = TABLES[name]
    indices = amd_indices(Shape(m, n, k), *runs) if runs else rdna3_indices()
    tables = [
        np.stack(divmod(index.T % (rows * columns), columns), axis=-1).tolist()
        for index, (rows, columns) in zip(indices, ((m, k), (k, n), (m, n)), strict=True)
    ]
    assert hashlib.sha256(json.dumps(tables).encode()).hexdigest()[:16] == digest


def cute(lengths, strides):
    """A CuTe layout of (thread, value) with its nesting dropped, as an array [value, lane]."""
    digits = np.unravel_index(np.arange(np.prod(lengths)), lengths, order="F")
    return np.dot(strides, digits).reshape(-1, 32)


ROWS_16X8 = (4, 8, 2, 2), (32, 1, 16, 8)
#: From CUTLASS's mma_traits_sm80.hpp. They give column-major places in (m, k), (n, k) and (m, n).
CUTE_OPERANDS = {
    (16, 16, 2): [
        ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)),
        ((4, 8, 2, 2), (16, 1, 8, 64)),
        ROWS_16X8,
    ],
    (16, 8, 1): [((4, 8, 2, 2), (16, 1, 8, 64)), ((4, 8, 2), (8, 1, 32)), ROWS_16X8],
    (16, 32, 4): [
        ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
        ((4, 8, 4, 2), (32, 1, 8, 128)),
        ROWS_16X8,
    ],
    (8, 4, 1): [((4, 8), (8, 1)), ((4, 8), (8, 1)), ((4, 8, 2), (16, 1, 8))],
}


@pytest.mark.parametrize("m, k, per_register", CUTE_OPERANDS)
def test_nvidia_formulas_give_cutlasss_layouts(m, k, per_register):
    a, b, c = (cute(*layout) for layout in CUTE_OPERANDS[m, k, per_register])
    want = a % m * k + a // m, b, c % m * 8 + c // m
    got = nvidia_indices(Shape(m, 8, k), per_register)
    assert all(map(np.array_equal, got, want))


@pytest.mark.parametrize(
    "form, layout",
    [("", ((32, 2, 4), (2, 1, 64))), (".trans", ((4, 8, 2, 4), (16, 1, 8, 64)))],
)
def test_ldmatrix_gives_cutlasss_layouts(form, layout):
    """From copy_traits_sm75.hpp, in elements of 16 bits."""
    x, out = np.arange(256, dtype=np.int16), np.zeros((32, 8), np.int16)
    body = f"""%row = load <8 x i16>, x[<8 x i16> %tid], align 2
        store <8 x i16> %row, lds0[<8 x i16> %tid]
        %r = call {{i32, i32, i32, i32}} @LOAD{form}.b16.p3(lds0[<8 x i16> %tid])
        store {{i32, i32, i32, i32}} %r, out[<4 x i32> %tid], align 2"""
    body = body.replace("LOAD", "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4")
    run(body, target="sm_90", threads=32, lds=[allocation(128)], x=x, out=out)
    assert np.array_equal(out.T, cute(*layout))
