import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops import Quantised, matmul
from tests.support.quantised import (
    FP4,
    MX,
    copy_even_small_operands,
    packed,
    powers,
    repeated,
    rng,
    whole,
)


def weights(k, n, dtype, group, *, word=np.int32, order="C", scale=ck.float16, zero=True):
    """A `Quantised` with every value of its type, and what it stands for."""
    codes = rng.integers(0, 16 if dtype in (FP4, ck.int4, ck.uint4) else 120, (k, n), np.uint8)
    if dtype in (ck.int8, ck.uint8):
        codes = rng.integers(0, 256, (k, n), np.uint8)
    elements, block = np.asarray(codes.view(dtype), order=order), (group, 1)
    scales = powers((k, n), block, scale)
    zeros = rng.integers(0, 8, scales.shape, np.uint8) if zero is True else zero
    offsets = repeated(zeros, (k, n), block) if zero is True else zero or 0
    values = (elements.astype(np.float64) - offsets) * repeated(scales, (k, n), block)
    stored = (
        (elements, scales, zeros)
        if word is None
        else (packed(elements, 0, word), scales, zeros, dtype)
    )
    return Quantised(*stored), values


def assert_product(a, b, values, **options):
    got = matmul(a, b, out_dtype=ck.float32, **options)
    np.testing.assert_array_equal(got, a.astype(np.float64) @ values)


@pytest.mark.parametrize("rows, dtype", [(5, ck.bfloat16), (20, ck.float16)])
def test_nibbles_in_words_with_zero_points(target, rows, dtype):
    assert_product(whole(rows, 1224, dtype=dtype), *weights(1224, 72, ck.uint4, 128))


def test_the_same_for_many_rows(any_kind):
    assert_product(whole(130, 1224), *weights(1224, 72, ck.uint4, 128))


@pytest.mark.parametrize("rows", [3, 130])
def test_mxfp4(target, rows):
    b = weights(608, 40, FP4, 32, word=np.uint8, order="F", scale=MX, zero=None)
    assert_product(whole(rows, 608, dtype=ck.bfloat16), *b)


@pytest.mark.parametrize(
    "dtype, group, options",
    [
        (ck.uint4, 32, {"word": np.uint8, "order": "F", "zero": 8}),
        (ck.int4, 64, {"word": np.uint8, "zero": None}),
        (ck.int4, None, {"word": None}),
        (ck.uint4, 16, {"order": "F"}),
        (ck.uint8, 256, {}),
        (ck.int8, None, {"word": None, "order": "F", "zero": None, "scale": ck.float32}),
        (ck.float8_e4m3fn, 128, {"word": None, "zero": None}),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [16, 136])
def test_other_packings(any_wave, rows, dtype, group, options):
    b, values = weights(432, 48, dtype, group, **options)
    a = whole(rows, 432)
    got = matmul(a, b, out_dtype=ck.float32)
    np.testing.assert_allclose(got, a.astype(np.float64) @ values, atol=1e-6 * abs(got).max())


@pytest.mark.parametrize("target", ["gfx1100"], indirect=True)
def test_bytes_for_32_rows_where_both_halves_of_a_wave_hold_them(target):
    assert_product(whole(32, 256), *weights(256, 48, ck.int8, 128, zero=None))


@pytest.mark.parametrize(
    "dtype, group, options",
    [
        (ck.uint4, 128, {}),
        (FP4, 32, {"word": np.uint8, "order": "F", "scale": MX, "zero": None}),
        (ck.int8, None, {"word": None, "zero": None}),
    ],
    ids=str,
)
def test_weights_that_many_rows_use_are_unpacked_first(
    any_wave, launched, monkeypatch, dtype, group, options
):
    copy_even_small_operands(monkeypatch)
    assert_product(whole(24, 200), *weights(200, 76, dtype, group, **options))
    assert [launch.name for launch in launched] == ["unpack_kernel", "matmul_kernel"]


def test_a_tall_tile(target):
    tile = ck.pipelines.tiles_for(target).tall
    options = {"block": (tile.m, tile.n, tile.k_bytes // 2), "waves": tile.waves}
    a, b = whole(200, 200), weights(200, 72, ck.uint4, 64)
    assert_product(a, *b, schedule=tile.schedule, **options)


def test_a_batch_of_rows_reads_the_weights_once():
    (b, values), a = weights(256, 32, ck.uint4, 128), whole(6, 2, 256)
    with ck.simulate("gfx1201") as run:
        assert_product(a, b, values, bias=np.zeros(32, np.float32))
    assert [launch.grid[0] for launch in run.launches] == [1]


def test_a_split_k_and_waves_with_nothing_to_do(any_wave):
    b, values = weights(640, 32, ck.uint4, 128)
    assert_product(whole(1, 640), b, values, block=(16, 32, 128), waves=4, split_k=2)


def test_activations_with_a_large_mean_lose_no_digits(any_wave):
    b, values = weights(512, 32, ck.uint4, 128)
    a = rng.uniform(50, 60, (4, 512)).astype(ck.float16)
    np.testing.assert_allclose(matmul(a, b, out_dtype=ck.float32), a @ values, rtol=1e-5)


def test_zero_points_of_a_wrong_shape(one_target):
    b, _ = weights(256, 32, ck.uint4, 128)
    with pytest.raises(ck.TileError, match=r"scales' shape, which is \(2, 32\)"):
        matmul(whole(4, 256), b._replace(zero=b.zero[:1]))
