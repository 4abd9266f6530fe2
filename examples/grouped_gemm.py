"""A grouped GEMM, as in a mixture of experts: each token is multiplied by its expert's weights.

The tokens stay where they are. The host sorts only their numbers, into tiles of one expert each,
and a block gathers its tile's rows and scatters the results back.
"""

import numpy as np

import cktile_jit as ck


@ck.tile_kernel
def grouped_kernel(x, w, out, tile_rows, tile_experts, *, block):
    """out[rows] = x[rows] @ w[expert].T, for the rows and the expert of this block's tile."""
    (bm, bn, bk), pipeline = block, ck.GemmPipeline(x.dtype, w.dtype, block)
    view, tile, n0 = ck.make_naive_tensor_view, ck.block_id(0), ck.block_id(1) * bn

    def gathered(array, column, distribution):
        """A window on this tile's rows. Each lane loads the numbers of the rows that it holds."""
        numbers = ck.make_tile_window(view(tile_rows)[tile], (bm,), (0,), distribution.reduced(1))
        window = ck.make_tile_window(view(array), distribution.lengths, (0, column), distribution)
        return ck.make_gather_window(window, ck.load_tile(numbers))

    weights = ck.make_tile_window(view(w)[ck.load_scalar(tile_experts, tile)], (bn, bk), (n0, 0))
    sums = pipeline(gathered(x, 0, pipeline.a), weights, ck.ceil_div(x.shape[1], bk))
    ck.store_tile(gathered(out, n0, pipeline.c), sums.astype(out.dtype))


def sort_into_tiles(choices, experts, size):
    """Each tile's rows, and its expert. Spare places hold -1, which is outside every view."""
    groups = [np.flatnonzero(choices == expert) for expert in range(experts)]
    padded = [np.pad(rows, (0, -len(rows) % size), constant_values=-1) for rows in groups]
    tile_rows = np.concatenate(padded).reshape(-1, size).astype(np.int32)
    return tile_rows, choices[tile_rows[:, 0]].astype(np.int32)


def grouped_gemm(x, w, choices, block=(32, 64, 64)):
    """Row i is x[i] @ w[choices[i]].T, for x of (tokens, k) and w of (experts, n, k)."""
    out = np.zeros((len(x), w.shape[1]), np.float32)
    tile_rows, tile_experts = sort_into_tiles(choices, len(w), block[0])
    grid = (len(tile_rows), ck.ceil_div(w.shape[1], block[1]))
    grouped_kernel.launch(grid, x, w, out, tile_rows, tile_experts, block=block)
    return out


def reference(x, w, choices):
    return np.einsum("tk,tnk->tn", x.astype(np.float64), w.astype(np.float64)[choices])


def main():
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float16) for shape in ((150, 200), (5, 96, 200)))
    choices = rng.integers(len(w), size=len(x))
    expected = reference(x, w, choices)
    error = np.abs(grouped_gemm(x, w, choices) - expected).max() / np.abs(expected).max()
    assert error < 1e-5, error
    print(f"150 tokens through 5 experts match NumPy, to {error:.1e} of the largest element")


if __name__ == "__main__":
    main()
