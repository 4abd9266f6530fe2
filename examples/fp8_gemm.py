"""An fp8 GEMM with DeepSeek-V3's scales: 1x128 for the activations, and 128x128 for the weights.

gfx942 multiplies float8_e4m3fnuz, while gfx950 and RDNA4 multiply float8_e4m3fn, so the host
quantises to whichever the target has. On a target with no fp8 instruction here (gfx90a, RDNA3,
NVIDIA) the pipeline still reads a byte an element, and widens it exactly.
"""

import numpy as np

import cktile_jit as ck
from cktile_jit.pipelines import Format, ScaledPipeline, place_tile, store_shuffled

X_BLOCK, W_BLOCK = (1, 128), (128, 128)
view = ck.make_naive_tensor_view


@ck.tile_kernel
def fp8_kernel(x, x_scale, w, w_scale, out, *, block):
    """out = (x * x_scale) @ (w * w_scale).T, with each scale spread over its block."""
    (bm, bn, bk), (m, n) = block, out.shape
    row, column = place_tile([ck.ceil_div(m, bm), ck.ceil_div(n, bn)])
    formats = Format(x.dtype, x_scale.dtype, X_BLOCK), Format(w.dtype, w_scale.dtype, W_BLOCK)
    sums = ScaledPipeline(*formats, block)(
        ck.make_tile_window(view(x), (bm, bk), (row * bm, 0)),
        ck.make_tile_window(view(w), (bn, bk), (column * bn, 0)),
        ck.ceil_div(x.shape[1], bk),
        a_scale=view(x_scale),
        b_scale=view(w_scale),
    )
    store_shuffled(ck.make_tile_window(view(out), (bm, bn), (row * bm, column * bn)), sums)


def fp8_gemm(x, x_scale, w, w_scale, block=(64, 64, 128)):
    out = np.empty((len(x), len(w)), np.float32)
    grid = ck.ceil_div(len(x), block[0]) * ck.ceil_div(len(w), block[1])
    fp8_kernel.launch(grid, x, x_scale, w, w_scale, out, block=block)
    return out


def quantise(matrix, block):
    """The target's fp8 elements, and their blocks' scales."""
    is_fnuz = bool(ck.mma_ops(ck.current_target(), ck.float8_e4m3fnuz))
    found = ck.ops.quantise(matrix, ck.float8_e4m3fnuz if is_fnuz else ck.float8_e4m3fn, block)
    return found.elements, found.scale


def dequantise(elements, scale, block):
    spread = scale.repeat(block[0], axis=0).repeat(block[1], axis=1)
    return elements.astype(np.float64) * spread[: elements.shape[0], : elements.shape[1]]


def main():
    rng = np.random.default_rng(0)
    x, x_scale = quantise(rng.standard_normal((100, 336), np.float32), X_BLOCK)
    w, w_scale = quantise(rng.standard_normal((200, 336), np.float32), W_BLOCK)
    expected = dequantise(x, x_scale, X_BLOCK) @ dequantise(w, w_scale, W_BLOCK).T
    error = np.abs(fp8_gemm(x, x_scale, w, w_scale) - expected).max() / np.abs(expected).max()
    assert error < 1e-3, error
    print(f"100x200x336 {x.dtype} GEMM matches NumPy, to {error:.1e} of the largest element")


if __name__ == "__main__":
    main()
