"""An MXFP4 GEMM. An element is a 4-bit float, and each 32 along K share a power of two.

On gfx950 the bytes stay packed through LDS, and the matrix instruction applies the scales itself.
Elsewhere the pipeline scales the elements as it widens them to bfloat16, which is exact.
"""

import numpy as np

import cktile_jit as ck
from cktile_jit.pipelines import Format, ScaledPipeline, place_tile, store_shuffled

FP4, SCALE, GROUP = ck.float4_e2m1fn, ck.float8_e8m0fnu, 32
view = ck.make_naive_tensor_view


@ck.tile_kernel
def mxfp4_kernel(x, x_scale, w, w_scale, out, *, block):
    """out = x @ w.T, where x and w are uint8 of (rows, k / 2) and the scales (rows, k / 32)."""
    (bm, bn, bk), (m, n), mxfp4 = block, out.shape, Format(FP4, SCALE, (1, GROUP))
    row, column = place_tile([ck.ceil_div(m, bm), ck.ceil_div(n, bn)])
    sums = ScaledPipeline(mxfp4, mxfp4, block)(
        ck.make_tile_window(view(x), (bm, bk // 2), (row * bm, 0)),
        ck.make_tile_window(view(w), (bn, bk // 2), (column * bn, 0)),
        ck.ceil_div(x.shape[1], bk // 2),
        a_scale=view(x_scale),
        b_scale=view(w_scale),
    )
    store_shuffled(ck.make_tile_window(view(out), (bm, bn), (row * bm, column * bn)), sums)


def mxfp4_gemm(x, x_scale, w, w_scale, block=(64, 64, 128)):
    out = np.empty((len(x), len(w)), np.float32)
    grid = ck.ceil_div(len(x), block[0]) * ck.ceil_div(len(w), block[1])
    mxfp4_kernel.launch(grid, x, x_scale, w, w_scale, out, block=block)
    return out


def quantise(matrix):
    """Packed elements, the even one in the low half of its byte, and their groups' scales."""
    found = ck.ops.quantise(matrix.astype(np.float32), FP4, (1, GROUP), scale_dtype=SCALE)
    return found.elements, found.scale


def dequantise(packed, scale):
    codes = np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)
    return codes.view(FP4).astype(np.float64) * scale.astype(np.float64).repeat(GROUP, axis=1)


def main():
    rng = np.random.default_rng(0)
    x, w = (quantise(rng.standard_normal((rows, 608))) for rows in (100, 200))
    expected = dequantise(*x) @ dequantise(*w).T
    error = np.abs(mxfp4_gemm(*x, *w) - expected).max() / np.abs(expected).max()
    assert error < 1e-3, error
    print(f"100x200x608 MXFP4 GEMM matches NumPy, to {error:.1e} of the largest element")


if __name__ == "__main__":
    main()
