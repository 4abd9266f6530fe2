"""A fused SwiGLU layer: silu(x @ gate.T) * (x @ up.T).

One product serves both. The weights are laid out once, with runs of gate's rows and of up's in
turn, so each lane's sums hold both halves of its results, and the activation joins them there.
"""

import numpy as np

import cktile_jit as ck

#: Sums that lie this far apart in a row are in one lane, on every target.
RUN = 16
view = ck.make_naive_tensor_view


@ck.tile_kernel
def swiglu_kernel(x, weights, out, *, block):
    (bm, bn, bk), (m, n) = block, (x.shape[0], weights.shape[0])
    row, column = ck.pipelines.place_tile([ck.ceil_div(m, bm), ck.ceil_div(n, bn)])
    sums = ck.GemmPipeline(x.dtype, weights.dtype, block)(
        ck.make_tile_window(view(x), (bm, bk), (row * bm, 0)),
        ck.make_tile_window(view(weights), (bn, bk), (column * bn, 0)),
        ck.ceil_div(x.shape[1], bk),
    )
    gate, up = (sums.reshape(bm, -1, 2, RUN)[:, :, half].reshape(bm, -1) for half in (0, 1))
    window = ck.make_tile_window(view(out), gate.lengths, (row * bm, column * bn // 2))
    ck.pipelines.store_shuffled(window, (gate / (1 + ck.exp(-gate)) * up).astype(out.dtype))


def interleave(gate, up):
    both = np.pad([gate, up], [(0, 0), (0, -len(gate) % RUN), (0, 0)])
    return both.reshape(2, -1, RUN, gate.shape[1]).swapaxes(0, 1).reshape(-1, gate.shape[1])


def swiglu(x, gate, up, block=(64, 64, 64)):
    """For x of (m, k), and gate and up of (n, k)."""
    out, weights = np.empty((len(x), len(gate)), x.dtype), interleave(gate, up)
    grid = ck.ceil_div(len(x), block[0]) * ck.ceil_div(len(weights), block[1])
    swiglu_kernel.launch(grid, x, weights, out, block=block)
    return out


def reference(x, gate, up):
    g, u = (x.astype(np.float64) @ w.T for w in (gate, up))
    return g / (1 + np.exp(-g)) * u


def main():
    rng = np.random.default_rng(0)
    x, gate, up = (rng.normal(0, 0.3, (rows, 96)).astype(np.float16) for rows in (100, 72, 72))
    np.testing.assert_allclose(swiglu(x, gate, up), reference(x, gate, up), 1e-3, 1e-4)
    print("100x72x96 SwiGLU matches NumPy")


if __name__ == "__main__":
    main()
