"""The packings are those of AutoGPTQ's `qlinear_cuda_old.py`, GPTQModel's conversion
between its two formats, AutoAWQ's `packing_utils.py` and gpt-oss's `torch/weights.py`."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops import Quantised, as_fnuz, from_awq, from_gptq, from_mxfp4, matmul, repack
from cktile_jit.ops.gemm.quantised import viewed
from tests.support.quantised import powers, rng, whole

K, N, GROUP = 256, 32, 64


@pytest.fixture(params=["numpy", "torch"])
def own(request):
    """Makes an array of the library's."""
    return np.asarray if request.param == "numpy" else pytest.importorskip("torch").from_numpy


def words(values, bits, axis, order=None):
    """Field i of a word holds the value `order[i]` places into its run."""
    count, values = 32 // bits, np.moveaxis(values.astype(np.uint32), axis, 0)
    fields = [values[place::count] << bits * i for i, place in enumerate(order or range(count))]
    return np.ascontiguousarray(np.moveaxis(np.bitwise_or.reduce(fields), 0, axis)).view(np.int32)


def layer(bits):
    codes, zeros = (rng.integers(0, 2**bits, (rows, N)) for rows in (K, K // GROUP))
    return codes, zeros, powers((K, N), (GROUP, 1), ck.float16)


def assert_stands_for(weights, values, own):
    a = whole(4, K)
    np.testing.assert_array_equal(matmul(own(a), weights, out_dtype=ck.float32), a @ values)


@pytest.mark.parametrize("bits, version, is_shuffled", [(4, 1, False), (4, 2, True), (8, 1, True)])
def test_gptq(one_target, own, bits, version, is_shuffled):
    (codes, zeros, scales), groups = layer(bits), np.arange(K, dtype=np.int32) // GROUP
    groups = rng.permutation(groups) if is_shuffled else groups
    qweight = own(words(codes, bits, 0))
    qzeros = own(words(zeros, bits, 1) - words(np.full(zeros.shape, version == 1), bits, 1))
    weights = from_gptq(qweight, qzeros, own(scales), own(groups), version=version)
    assert (weights.elements is qweight) != is_shuffled
    assert_stands_for(weights, (codes - zeros[groups]) * scales[groups], own)


def test_awq(one_target, own):
    codes, zeros, scales = layer(4)
    qweight, qzeros = (own(words(x, 4, 1, (0, 2, 4, 6, 1, 3, 5, 7))) for x in (codes, zeros))
    values = (codes - zeros.repeat(GROUP, 0)) * scales.repeat(GROUP, 0)
    assert_stands_for(from_awq(qweight, qzeros, own(scales)), values, own)


def test_every_fp8_keeps_its_value_as_fnuz(own):
    codes = np.arange(256, dtype=np.uint8).reshape(16, 16).T
    elements, scale = viewed(own(codes), ck.float8_e4m3fn), np.float32([[0.25]])
    got = as_fnuz(Quantised(elements, own(scale)))
    moved = np.asarray(viewed(got.elements, ck.uint8))
    values = moved.view(ck.float8_e4m3fnuz).astype(np.float32) * np.asarray(got.scale)
    np.testing.assert_array_equal(values, codes.view(ck.float8_e4m3fn).astype(np.float32) * scale)
    assert moved.strides == codes.strides


def test_mxfp4_as_it_comes_and_repacked(one_target, own):
    blocks = rng.integers(0, 256, (N, K // 32, 16), np.uint8)
    scales = rng.integers(125, 129, (N, K // 32), np.uint8)
    table = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    values = np.stack([table[blocks & 15], table[blocks >> 4]], -1).reshape(N, -1, 32)
    values = (values * np.exp2(scales - 127.0)[..., None]).reshape(N, K).T
    weights = from_mxfp4(own(blocks), own(scales))
    assert_stands_for(weights, values, own)
    assert np.asarray(repack(weights).elements).strides == (4 * N, 4)
    assert_stands_for(repack(weights), values, own)


def test_errors():
    qweight, qzeros, scales = np.zeros((32, 32), np.int32), np.zeros((4, 4), np.int32), whole(4, 32)
    for call, message in [
        (lambda: from_gptq(qweight, qzeros[:, :3], scales), r"\(groups, n / 8\)"),
        (
            lambda: from_gptq(qweight, qzeros, scales, np.zeros(256, np.int32)),
            "one of the 4 groups",
        ),
        (lambda: from_gptq(qweight, qzeros, scales, version=3), "1 or 2"),
        (lambda: from_awq(qweight, qzeros, scales), r"\(k, n / 8\)"),
        (lambda: from_mxfp4(qweight.view(np.uint8), qzeros.view(np.uint8)), "k / 32, 16"),
        (lambda: as_fnuz(Quantised(qweight, 1.0)), "convert it to one of float8_e4m3fn"),
        (lambda: repack(Quantised(np.zeros((6, 8), np.int8), 1.0)), "whole 32-bit words"),
    ]:
        with pytest.raises(ck.TileError, match=message):
            call()
