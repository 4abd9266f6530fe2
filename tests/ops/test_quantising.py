import ml_dtypes
import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops import matmul, quantise
from tests.support.quantised import FP4, MX, packed, repeated, rng


def extreme(x, block, function):
    """Of each block, with zero taken as one of its elements."""
    for axis in (-2, -1):
        x = function.reduceat(x, np.arange(0, x.shape[axis], block[axis] or x.shape[axis]), axis)
    return function(x, np.float32(0))


@pytest.mark.parametrize(
    "dtype, block, scale_dtype, shape",
    [
        (ck.float8_e4m3fn, (1, None), ck.float32, (3, 4500)),
        (ck.float8_e4m3fnuz, (128, 128), ck.float32, (130, 200)),
        (ck.float8_e5m2, (None, None), ck.float32, (2, 40, 200)),
        (ck.int8, (None, 1), ck.bfloat16, (40, 136)),
        (FP4, (1, 32), MX, (2, 35, 168)),
        (ck.int4, (1, 128), ck.float16, (35, 200)),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", ["gfx950", "gfx1100"])
def test_elements_and_scales_are_numpys(target, dtype, block, scale_dtype, shape):
    x = (rng.standard_normal(shape) * np.exp2(rng.integers(-4, 4, (shape[-2], 1)))).astype(
        ck.float16
    )
    with ck.simulate(target):
        got = quantise(x, dtype, block, scale_dtype=scale_dtype)
    x, is_integer = x.astype(np.float32), dtype in (ck.int8, ck.int4)
    limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(dtype)
    scale = extreme(abs(x), block, np.maximum) / np.float32(limits.max)
    scale = (np.exp2(np.ceil(np.log2(scale))) if scale_dtype == MX else scale).astype(scale_dtype)
    np.testing.assert_array_equal(got.scale, scale)
    steps = (x / repeated(scale, shape, block).astype(np.float32)).clip(
        float(limits.min), float(limits.max)
    )
    elements = (np.rint(steps) if is_integer else steps).astype(dtype)
    np.testing.assert_array_equal(got.elements.view(np.uint8), packed(elements, -1))


@pytest.mark.parametrize(
    "dtype, block", [(ck.uint4, (1, 64)), (ck.uint8, (1, None)), (ck.uint4, (None, None))]
)
def test_zero_points_span_each_block(any_wave, dtype, block):
    w = rng.uniform(-1, 3, (24, 192)).astype(np.float32)
    weights = quantise(w, dtype, block)
    step = (extreme(w, block, np.maximum) - extreme(w, block, np.minimum)) / ml_dtypes.iinfo(
        dtype
    ).max
    np.testing.assert_allclose(weights.scale, step, rtol=1e-6)
    restored = matmul(np.eye(192, dtype=ck.float16)[:64], weights.T, out_dtype=ck.float32).T
    assert (abs(restored - w[:, :64]) <= 0.501 * repeated(step, w.shape, block)[:, :64]).all()


@pytest.mark.parametrize("scale_dtype", [ck.float32, MX])
def test_zeros_stay_zeros_and_nan_stays_in_its_block(one_target, scale_dtype):
    x = np.zeros((2, 64), np.float32)
    x[1, 40] = np.nan
    got = quantise(x, ck.int8, (1, 32), scale_dtype=scale_dtype)
    assert np.isnan(got.scale).tolist() == [[False, False], [False, True]]
    assert not got.elements[:, :32].any()


def test_an_infinity_stands_for_nan_beside_a_zero_point(one_target):
    got = quantise(np.float32([[-np.inf, 1], [np.inf, -1]]), ck.uint8)
    assert np.isinf(got.scale).all() and (got.elements == got.zero).all()


@pytest.mark.parametrize(
    "shape, arguments, message",
    [
        ((4, 64), (ck.float16,), "4 or 8 bits"),
        ((4, 64), (ck.int8, (1, 48)), "powers of two"),
        ((4, 64), (ck.int8, 32), "block"),
        ((4, 63), (FP4,), "an even last one"),
        ((64,), (ck.int8,), "two axes or more"),
    ],
)
def test_errors(one_target, shape, arguments, message):
    with pytest.raises(ck.TileError, match=message):
        quantise(np.zeros(shape, np.float32), *arguments)


def test_bytes_with_8_bit_scales_are_not_taken_for_fp4(one_target):
    w = rng.integers(-100, 100, (16, 64)).astype(ck.float16)
    got = matmul(np.eye(64, dtype=ck.float16), quantise(w, ck.uint8, (1, 32), scale_dtype=MX).T)
    np.testing.assert_array_equal(got, w.T)
