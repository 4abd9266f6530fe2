import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops import Quantised, matmul
from tests.support.quantised import (
    FP4,
    MX,
    copy_even_small_operands,
    fp8_of,
    packed,
    powers,
    spread,
    whole,
)


def assert_scaled(a, b, a_block, b_block, scale=ck.float32, store=lambda x, axis: x, **options):
    a_scale, b_scale = powers(a.shape, a_block, scale), powers(b.shape, b_block, scale)
    got = matmul(store(a, -1), store(b, -2), a_scale=a_scale, b_scale=b_scale, **options)
    assert got.dtype == ck.float32
    np.testing.assert_array_equal(got, spread(a, a_scale, a_block) @ spread(b, b_scale, b_block))


@pytest.mark.parametrize(
    "a_block, b_block, scale",
    [
        ((1, None), (None, 1), ck.float32),
        ((1, 128), (128, 128), ck.float32),
        ((1, 32), (32, 1), MX),
    ],
    ids=["rows and columns", "blocks", "MX"],
)
def test_fp8_with_ragged_edges(target, a_block, b_block, scale):
    fp8 = fp8_of(target)
    assert_scaled(whole(40, 592, dtype=fp8), whole(136, 592, dtype=fp8).T, a_block, b_block, scale)


def test_mxfp4_comes_two_to_a_byte(target):
    a, b = whole(40, 608, dtype=FP4), whole(72, 608, dtype=FP4).T
    assert_scaled(a, b, (1, 32), (32, 1), MX, packed)


@pytest.mark.parametrize(
    "target, dtype, blocks, scale, depth",
    [
        ("gfx942", ck.float8_e4m3fnuz, ((1, 128), (128, 128)), ck.float32, 128),
        ("gfx950", ck.float8_e4m3fn, ((1, 128), (128, 128)), MX, 128),
        ("gfx950", ck.float8_e4m3fn, ((1, 32), (32, 1)), MX, 128),
        ("gfx950", FP4, ((1, 32), (32, 1)), MX, 256),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows, schedule", [(256, "ping_pong"), (128, "interleaved")])
def test_the_schedules_of_large_tiles(target, dtype, blocks, scale, depth, rows, schedule):
    a, b = whole(200, 3 * depth + 64, dtype=dtype), whole(264, 3 * depth + 64, dtype=dtype).T
    store = packed if dtype == FP4 else lambda x, axis: x
    columns = 128 if target == "gfx942" else rows
    with ck.simulate(target):
        assert_scaled(a, b, *blocks, scale, store, block=(rows, columns, depth), schedule=schedule)


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    "dtype, blocks, block",
    [
        (ck.int8, ((1, 128), (128, 128)), (128, 128, 128)),
        (ck.int8, ((1, None), (32, 1)), (64, 64, 128)),
        (ck.float8_e4m3fn, ((1, 128), (128, 128)), (128, 64, 64)),
    ],
    ids=["by turns", "several groups in a step", "through registers"],
)
def test_block_scales_follow_asynchronous_products(target, dtype, blocks, block):
    a, b = whole(130, 848, dtype=dtype), whole(72, 848, dtype=dtype).T
    assert_scaled(a, b, *blocks, block=block, waves=block[0] // 16, schedule="asynchronous")


@pytest.mark.parametrize(
    "a_dtype, b_dtype, a_block, b_block, scale",
    [
        (ck.int8, ck.int8, (1, 64), (64, 1), ck.bfloat16),
        (ck.uint8, ck.int8, (None, None), (None, 1), ck.float16),
        (ck.float8_e4m3fn, ck.float8_e5m2, (16, 256), (32, 8), ck.float32),
        (ck.float8_e4m3fn, FP4, (1, 32), (32, 1), MX),
        (ck.float8_e4m3fn, ck.float8_e4m3fn, (1, None), (32, 1), MX),
        (FP4, FP4, (1, 16), (16, 1), ck.float8_e4m3fn),
        (FP4, FP4, (1, None), (None, None), ck.float32),
        (ck.int4, ck.int8, (1, 128), (None, 1), ck.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["gfx950", "gfx1201"])
def test_other_types_and_blocks_with_b_along_n(target, a_dtype, b_dtype, a_block, b_block, scale):
    a, b = whole(40, 400, dtype=a_dtype), whole(400, 48, dtype=b_dtype)
    with ck.simulate(target):
        assert_scaled(a, b, a_block, b_block, scale)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_misaligned_operands_and_a_split_k(target):
    a, b = (whole(rows, 701, dtype=fp8_of(target))[:, 1:] for rows in (20, 30))
    with ck.simulate(target):
        assert_scaled(a, b.T, (1, 32), (32, 1), MX, split_k=3)
        assert_scaled(a, b.T, (1, 128), (128, 1), split_k=2)


@pytest.mark.parametrize("target", ["gfx950"], indirect=True)
def test_misaligned_bytes_meet_fp4(target):
    a, b = whole(20, 256, dtype=FP4), whole(256, 25, dtype=ck.float8_e5m2)[:, 1:]
    assert_scaled(a, b, (1, None), (None, 1))


@pytest.mark.parametrize("target", ["gfx942"], indirect=True)
@pytest.mark.parametrize("group, scale", [(32, MX), (128, ck.float32)], ids=str)
def test_a_large_product_widens_its_operands_first(target, launched, monkeypatch, group, scale):
    copy_even_small_operands(monkeypatch)
    a, b = (whole(2, rows, 203, dtype=ck.float8_e4m3fn) for rows in (70, 20))
    assert_scaled(a, b[0].T, (1, group), (group, 1), scale)
    assert [launch.name for launch in launched].count("unpack_kernel") == 2


@pytest.mark.parametrize(
    "target, least", [("gfx942", 0.8), ("gfx950", 0.8), ("gfx1201", 0.65)], ids=str
)
def test_the_default_loop_for_block_scales_fits_its_registers(target, least):
    a, scale = np.empty((4096, 4096), fp8_of(target)), np.empty((4096, 32), np.float32)
    with ck.dry_run(target) as run:
        matmul(a, a.T, a_scale=scale, b_scale=scale[:32])
    (launch,) = run.launches
    assert not launch.kernel.spills and launch.kernel.report().timing.matrix_use > least


def test_hopper_takes_block_scales_to_wgmma_by_default():
    a, scale = np.empty((4096, 4096), ck.float8_e4m3fn), np.empty((4096, 32), np.float32)
    with ck.dry_run("sm_90") as run:
        matmul(a, a.T, a_scale=scale, b_scale=scale[:32])
    assert "m64n128k16" in run.launches[-1].kernel.asm


def test_the_default_loop_for_groups_of_32_fits_its_registers():
    a, scale = np.empty((4096, 4096), ck.int8), np.empty((4096, 128), np.float32)
    with ck.dry_run("gfx942") as run:
        matmul(a, a.T, b_scale=scale.T)
    assert not run.launches[0].kernel.spills


@pytest.mark.parametrize("target", ["gfx950"], indirect=True)
def test_fp4_in_groups_that_only_the_larger_instruction_fits(target):
    assert_scaled(whole(9, 128, dtype=FP4), whole(16, 128, dtype=FP4).T, (1, 64), (64, 1))


def test_a_vector_takes_the_scales_of_a_matrix(one_target):
    a, b = whole(1, 64, dtype=ck.int8), whole(64, 1, dtype=ck.int8)
    assert_scaled(a, b, (1, 32), (32, 1), store=lambda x, axis: x.ravel())


def test_batches_numbers_and_an_epilogue(one_target):
    a, b, bias = whole(2, 20, 256, dtype=ck.int8), whole(256, 24, dtype=ck.int8), whole(24)
    a_scale = powers(a.shape, (1, 128))
    got = matmul(a, b, a_scale=a_scale, b_scale=2, bias=bias, epilogue=abs, out_dtype=ck.float64)
    np.testing.assert_array_equal(got, abs(spread(a, a_scale, (1, 128)) @ b * 2 + bias))
    columns = powers(b.shape, (None, 1))[0]
    got = matmul(a[0, 0], b, a_scale=np.array(4, np.float32), b_scale=columns)
    np.testing.assert_array_equal(got, 4.0 * a[0, 0] @ b * columns)


def test_no_k_gives_zeros(one_target):
    a, scale = np.empty((16, 0), ck.int8), np.empty((16, 0), np.float32)
    assert not matmul(a, a.T, a_scale=scale, b_scale=scale.T).any()


@pytest.mark.parametrize("shape", [(70,), (3,), (70, 5), (69, 1), (70, 2), (70, 384), (2, 70, 1)])
def test_a_wrong_shape_is_told_those_that_fit(one_target, shape):
    a = np.zeros((70, 384), ck.int8)
    with pytest.raises(
        ck.TileError, match=r"\(70, 1\) for each row.*\(70, 3\) for blocks of 1x128"
    ):
        matmul(a, a.T, a_scale=np.ones(shape, np.float32))


@pytest.mark.parametrize(
    "b, options, message",
    [
        (
            None,
            {"b_scale": np.ones((1, 8), np.int32)},
            r"is int32.*float32.*\(1, 8\) for each column",
        ),
        (None, {"b_scale": "2"}, "`b_scale` of matmul"),
        (None, {"b_scale": np.ones((4, 8), np.float32)}, "groups of 32 or more"),
        (None, {"b_scale": 2.0, "out_dtype": ck.int32}, "cannot give its float32 sums"),
        (Quantised(np.zeros((64, 8), ck.int8), 1.0), {"b_scale": 2.0}, "a scale of its own"),
        (Quantised(np.zeros((64, 8), ck.int8), 1.0, 3), {}, "zero points for integer weights"),
        (Quantised(np.zeros((64, 8), ck.int16), 1.0, dtype=ck.int4), {}, "cannot hold"),
        (Quantised(np.zeros((64, 8), ck.uint8), 1.0, dtype=ck.int4), {}, "needs 64 rows, not 128"),
    ],
)
def test_errors(one_target, b, options, message):
    a = np.zeros((8, 64), ck.int8)
    with pytest.raises(ck.TileError, match=message):
        matmul(a, a.T if b is None else b, **options)
