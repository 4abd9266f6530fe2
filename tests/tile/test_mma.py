import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.intrinsics import llvm
from cktile_jit.layout import Distribution
from cktile_jit.tile.alignment import low_bits
from tests.support.programs import refused
from tests.tile.harness import load, rows, store, window

HALF = (ck.float16, ck.float16, ck.float32)


@ck.tile_kernel
def product_kernel(a, b, c, *, mma):
    store(c, mma(load(a, mma.a), load(b, mma.b), load(c, mma.c)))


def operands(mma):
    """Small enough that every type holds them, and the product, exactly."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(0 if "uint" in dtype.name else -2, 3, each.lengths).astype(dtype)
        for each, dtype in zip(
            (mma.a, mma.b, mma.c), (mma.a_dtype, mma.b_dtype, mma.c_dtype), strict=True
        )
    ]


def is_exact(mma):
    a, b, c = operands(mma)
    expected = a.astype(float) @ b.astype(float).T + c.astype(float)
    product_kernel[1](a, b, c, mma=mma)
    return np.array_equal(c.astype(float), expected)


def test_every_instruction_gives_the_exact_product(target):
    for number, op in enumerate(ck.mma_ops(target)):
        swapped = number % 2 == 1
        inputs = op.a_dtype, op.b_dtype
        size = max(op.m, op.n)
        mma = ck.WaveWiseMma(
            *inputs, op.c_dtype, (size, size, 2 * op.k), op=op, transposed_c=swapped, target=target
        )
        assert is_exact(mma), op


@pytest.mark.parametrize(
    "fragment, options",
    [
        ((32, 64, 64), {"waves": (2, 2)}),
        ((48, 16, 96), {"waves": (1, 3), "transposed_c": True}),
        ((32, 32, 64), {"accum_policy": ck.MmaAccumPolicy.COL_MAJOR, "k_pack": 2}),
        ((16, 32, 128), {"k_pack": 16}),
    ],
)
def test_fragments_of_many_blocks_and_waves(target, fragment, options):
    assert is_exact(ck.WaveWiseMma(*HALF, fragment, target=target, **options))


def test_a_swapped_lane_in_the_table_makes_the_product_wrong(any_wave):
    op = ck.WaveWiseMma(*HALF, (16, 16, 16), target=any_wave).op
    upper, (first, second) = low_bits(op.a.thread_digits, 2)
    wrong = Distribution.from_digits(2, [*upper, first, second], op.a.element_digits)
    broken = dataclasses.replace(op, a=wrong)
    assert is_exact(ck.WaveWiseMma(*HALF, (16, 16, 16), op=op, target=any_wave))
    assert not is_exact(ck.WaveWiseMma(*HALF, (16, 16, 16), op=broken, target=any_wave))


def test_the_matrix_instructions_come_from_the_numba_intrinsic(monkeypatch):
    from numba.core.extending import _Intrinsic

    mma = ck.WaveWiseMma(*HALF, (16, 48, 32), target="gfx942")
    assert isinstance(mma.op.intrinsic, _Intrinsic)
    through_numba, original = [], llvm.call

    def spy(builder, name, *rest):
        through_numba.append(name)
        return original(builder, name, *rest)

    monkeypatch.setattr(llvm, "call", spy)
    asm = product_kernel.compile(*operands(mma), mma=mma, target="gfx942").asm
    assert sum("mfma" in name for name in through_numba) == asm.count(mma.op.name) == 6


@pytest.mark.parametrize(
    "policy, order",
    [
        (ck.MmaAccumPolicy.ROW_MAJOR, "00 01 02 10 11 12"),
        (ck.MmaAccumPolicy.COL_MAJOR, "00 10 01 11 02 12"),
    ],
)
def test_the_accumulation_order_is_the_order_of_the_calls(policy, order):
    mma = ck.WaveWiseMma(*HALF, (32, 48, 16), accum_policy=policy, target="gfx942")
    text = product_kernel.compile(*operands(mma), mma=mma, target="gfx942").llvm_ir
    calls = re.findall(r"call .*mfma[^(]*\(<4 x half> (\S+), <4 x half> (\S+),", text)
    a, b = (list(dict.fromkeys(side)) for side in zip(*calls, strict=True))
    assert " ".join(f"{a.index(x)}{b.index(y)}" for x, y in calls) == order


def test_the_selector_takes_the_largest_then_deepest_instruction_that_fits():
    def chosen(fragment, name):
        mma = ck.WaveWiseMma(*HALF, fragment, target=name)
        return mma.block_m, mma.block_k, (mma.blocks_m, mma.blocks_n, mma.blocks_k)

    assert chosen((64, 32, 32), "gfx950") == (32, 16, (2, 1, 2))
    assert chosen((64, 32, 24), "gfx950") == (32, 8, (2, 1, 3))
    assert chosen((48, 32, 32), "gfx950") == (16, 32, (3, 2, 1))
    assert "xf32" not in ck.WaveWiseMma(*[ck.float32] * 3, (32, 32, 8), target="gfx942").op.name


def test_transforms_surround_the_product(any_wave):
    transforms = ck.MmaTransforms(a=lambda a: a * 2, b=abs, c=lambda c: -c, d=lambda d: d + 0.5)
    mma = ck.WaveWiseMma(*HALF, (32, 32, 32), transforms=transforms, target=any_wave)
    a, b, c = operands(mma)
    expected = 2 * a.astype(float) @ abs(b).astype(float).T - c + 0.5
    product_kernel[1](a, b, c, mma=mma)
    assert np.array_equal(c, expected)


@pytest.mark.parametrize("target", ["gfx950"], indirect=True)
@pytest.mark.parametrize("size, swapped", [(16, False), (32, True)])
def test_block_scales(target, size, swapped):
    @ck.tile_kernel
    def kernel(a, b, c, a_scale, b_scale, *, mma):
        scales = {"a_scale": load(a_scale, mma.a_scale), "b_scale": load(b_scale, mma.b_scale)}
        store(c, mma(load(a, mma.a), load(b, mma.b), load(c, mma.c), **scales))

    types = ck.float8_e4m3fn, ck.float4_e2m1fn, ck.float32
    mma = ck.WaveWiseMma(*types, (size, 2 * size, 256), waves=(2, 1), transposed_c=swapped)
    a, b, c = operands(mma)
    scales = [2.0 ** np.random.default_rng(i).integers(-2, 3, (2 * size, 8)) for i in (0, 1)]
    x, y = (m.astype(float) * s.repeat(32, 1) for m, s in zip((a, b), scales, strict=True))
    expected = x @ y.T + c
    kernel[1](a, b, c, *(s.astype(ml_dtypes.float8_e8m0fnu) for s in scales), mma=mma)
    assert np.array_equal(c, expected)


@pytest.mark.parametrize(
    "types, fragment, options, pattern",
    [
        (HALF, (8, 16, 16), {}, r"fits the fragment \(8, 16, 16\).*16x16x16"),
        (HALF, (16, 16, 20), {}, "must be a multiple"),
        (HALF, (16, 16), {}, "must have 3 items"),
        (HALF, (16, 16, 16), {"waves": (4, 8)}, "too many threads.*2048"),
        (HALF, (16, 16, 16), {"op": "v_mfma_f32_32x32x8_f16"}, "32x32x8"),
        (HALF, (16, 16, 16), {"op": "v_mfma_f32_16x16x16_bf16"}, "is not for float16"),
        (HALF, (16, 16, 16), {"op": ck.mma_ops("gfx1100")[0]}, "gfx942 has no v_wmma.*gfx1100"),
        (HALF, (16, 16, 16), {"k_pack": 8}, "divides the 4 values"),
        (HALF, (16, 16, 16), {"accum_policy": "rows"}, "ROW_MAJOR or COL_MAJOR"),
        ((ck.float8_e4m3fn,) * 2 + (ck.float32,), (16, 16, 32), {}, "e4m3fnuz.*two families"),
        (HALF, (16, 16, 16), {"target": "gfx803"}, "unknown target"),
    ],
)
def test_static_checks(types, fragment, options, pattern):
    with pytest.raises(ck.TileError, match=pattern):
        ck.WaveWiseMma(*types, fragment, **{"target": "gfx942", **options})


def wrong_distribution(x):
    mma = ck.WaveWiseMma(*HALF, (32, 32, 32))
    mma(load(x, rows((32, 32), 1)), load(x, mma.b), ck.full(mma.c, 0, ck.float32))  # here


def wrong_type(x):
    mma = ck.WaveWiseMma(*HALF, (32, 32, 32))
    mma(load(x, mma.a), load(x, mma.b), load(x, mma.c))  # here


def wrong_target(x):
    mma = ck.WaveWiseMma(*HALF, (32, 32, 32), target="gfx950")
    mma(load(x, mma.a), load(x, mma.b), ck.full(mma.c, 0, ck.float32))  # here


@pytest.mark.parametrize(
    "body, pattern",
    [
        (wrong_distribution, r"operand a has the wrong distribution.*convert_tile\(tile, mma.a\)"),
        (wrong_type, "operand c must .* float32, but it is a 32x32 tile of float16"),
        (wrong_target, "is for gfx950 .* but the kernel is for gfx942"),
    ],
)
def test_operands_are_checked(body, pattern):
    with refused(pattern, body):
        ck.tile_kernel(body).compile(np.zeros((32, 32), np.float16), target="gfx942")


@ck.tile_kernel
def packed_scales(a, b, a_scale, b_scale, c, *, shape, pack, swapped):
    """The scales are fetched a step ahead, so that the loop carries them."""
    mma = ck.WaveWiseMma(a.dtype, b.dtype, c.dtype, shape, scale_pack=pack, transposed_c=swapped)

    def at(array, distribution, step):
        origin = 0, step * distribution.lengths[1]
        return ck.load_tile(
            window(array, distribution.lengths, origin, in_bounds=True), distribution
        )

    sums, scales = (
        ck.full(mma.c, 0, c.dtype),
        (at(a_scale, mma.a_scale, 0), at(b_scale, mma.b_scale, 0)),
    )
    for step in range(a.shape[1] // shape[2]):
        ahead = at(a_scale, mma.a_scale, step + 1), at(b_scale, mma.b_scale, step + 1)
        sums = mma(
            at(a, mma.a, step), at(b, mma.b, step), sums, a_scale=scales[0], b_scale=scales[1]
        )
        scales = ahead
    store(c, sums)


@pytest.mark.parametrize(
    ("b_dtype", "shape", "pack", "swapped"),
    [
        (ck.float8_e4m3fn, (16, 16, 512), 4, False),
        (ck.float8_e5m2, (32, 64, 256), 4, True),
        (ck.float4_e2m1fn, (32, 32, 256), 2, True),
    ],
    ids=str,
)
def test_scales_share_a_register(b_dtype, shape, pack, swapped):
    (m, n, k), rng = shape, np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, (rows, 2 * k)).astype(np.float32) for rows in (m, n))
    scales = [2.0 ** rng.integers(-2, 3, (rows, 4 * k // 32)) for rows in (m, n)]
    arrays = (
        a.astype(ck.float8_e4m3fn),
        b.astype(b_dtype),
        *(x.astype(ck.float8_e8m0fnu) for x in scales),
    )
    c = np.zeros((m, n), np.float32)
    with ck.simulate("gfx950") as run:
        packed_scales[1](*arrays, c, shape=shape, pack=pack, swapped=swapped)
    a, b = (x * scale.repeat(32, 1)[:, : 2 * k] for x, scale in zip((a, b), scales, strict=True))
    np.testing.assert_array_equal(c, a @ b.T)

    kernel = run.launches[0].kernel
    loop = kernel.report().listing(hot_loop=True)
    assert not kernel.hazards
    if "LLVM 20" in find_toolchain(kernel.target).version:  # It drops `op_sel`.
        shifts = re.findall(r"v_lshrrev_b32\w* v\d+, (\d+)", loop)
        assert {8 * place for place in range(1, pack)} <= set(map(int, shifts))
        return
    products = [line for line in loop.splitlines() if "v_mfma_scale" in line]
    picked = [("op_sel:[1,1" in line) + 2 * ("op_sel_hi:[1,1" in line) for line in products]
    assert list(dict.fromkeys(picked)) == list(range(pack))
    assert pack < 4 or not re.search(r"v_(lshr|bfe|perm|and_b)", loop)


def test_scale_pack_must_fit():
    with pytest.raises(ck.TileError, match="must divide the 2 scales along k"):
        ck.WaveWiseMma(
            *[ck.float8_e5m2] * 2, ck.float32, (16, 16, 256), scale_pack=4, target="gfx950"
        )
    with pytest.raises(ck.TileError, match="takes no block scales"):
        ck.WaveWiseMma(*[ck.float16] * 2, ck.float32, (16, 16, 256), scale_pack=4, target="gfx950")
