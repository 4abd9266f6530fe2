"""Let a search choose the tile and the waves."""

import numpy as np

import cktile_jit as ck


# Every combination is compiled. Those that the target refuses or that spill registers are dropped,
# and a GPU times the rest. The choice is kept on disk, for each shape of the arrays.
@ck.autotune({"tile": [(16, 16), (32, 32), (64, 64)], "waves": [(1, 1), (2, 2)]})
@ck.tile_kernel
def gemm(a, b, c, *, tile, waves, bk=16):
    """c = a @ b.T, with operands straight from global memory."""
    fragment = (tile[0] // waves[0], tile[1] // waves[1], bk)
    mma = ck.WaveWiseMma(a.dtype, b.dtype, ck.float32, fragment, waves=waves, transposed_c=True)
    m0, n0 = ck.block_id(0) * tile[0], ck.block_id(1) * tile[1]

    def window(array, spread, origin):
        return ck.make_tile_window(ck.make_naive_tensor_view(array), spread.lengths, origin, spread)

    acc = ck.full(mma.c, 0, ck.float32)
    for k in range(0, a.shape[1], bk):
        a_tile = ck.load_tile(window(a, mma.a, (m0, k)))
        b_tile = ck.load_tile(window(b, mma.b, (n0, k)))
        acc = mma(a_tile, b_tile, acc)
    ck.store_tile(window(c, mma.c, (m0, n0)), acc)


def grid(values):
    """The grid depends on the tile, so it is a function of the arguments and the configuration."""
    (m, n), (bm, bn) = values["c"].shape, values["tile"]
    return ck.ceil_div(m, bm), ck.ceil_div(n, bn)


a, b = np.random.default_rng(0).integers(-4, 5, (2, 200, 64)).astype(np.float16)
c = np.zeros((200, 200), np.float32)
gemm.launch(grid, a, b, c)
assert np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32).T)

# With no GPU nothing can be timed. The ranking is then by a model, and says so.
tuning = gemm.tune(grid, a, b, c)
print(tuning)
print(f"With {tuning.best}, it matches NumPy.")
