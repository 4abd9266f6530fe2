"""A whole mixture-of-experts layer: route, sort, two grouped products, and combine.

The host never reads what the router chose. A *slot* is one of a token's choices, and the slots are
sorted by expert, so that each expert's are a run of rows.
"""

import numpy as np

import cktile_jit as ck
from cktile_jit import pipelines

TOKENS_TILE, SLOTS_TILE, WAVES = 16, 1024, 4
#: The first weights have this many of gate's rows and of up's in turn, as in `swiglu_gemm.py`.
RUN = 16
view = ck.make_naive_tensor_view


def window(array, distribution, *origin):
    source = array if isinstance(array, ck.TensorView) else view(array)
    return ck.make_tile_window(source, distribution.lengths, origin, distribution)


@ck.tile_kernel
def route_kernel(logits, choices, weights, *, experts, top):
    """Each token's `top` experts, and the softmax of their logits."""
    width, first = max(1 << (experts - 1).bit_length(), 16), ck.block_id() * TOKENS_TILE
    lanes = ck.coalesced_distribution((TOKENS_TILE, width), logits.dtype, WAVES)
    scores, best = ck.load_tile(window(logits, lanes, first, 0), fill=-np.inf), []
    for rank in ck.static_range(top):
        score, expert = ck.block_tile_argmax(scores, axis=1)
        scores = ck.where(ck.tile_indices(lanes)[1] == expert[:, None], -np.inf, scores)
        ck.store_tile(window(view(choices)[:, rank], lanes.reduced(1), first), expert)
        best.append(score)
    shares = [ck.exp(score - best[0]) for score in best]
    for rank, share in enumerate(shares):
        ck.store_tile(window(view(weights)[:, rank], lanes.reduced(1), first), share / sum(shares))


@ck.tile_kernel
def sort_kernel(choices, rows, tokens, ends, *, top):
    """One expert's part of a counting sort: the row of each slot, and the token of each row."""
    expert, lanes = ck.block_id(), ck.coalesced_distribution((SLOTS_TILE,), ck.int32, WAVES)

    def load(first):
        return ck.load_tile(window(choices, lanes, first), fill=ends.shape[0])

    def count(mask):
        return ck.block_tile_reduce(mask.astype(ck.int32), ck.add).item()

    def scatter(array, places, values):
        ck.store_tile(ck.make_gather_window(window(array, lanes, 0), places), values)

    end = ck.cast(0, ck.int32)
    for first in range(0, choices.shape[0], SLOTS_TILE):
        end += count(load(first) < expert)
    for first in range(0, choices.shape[0], SLOTS_TILE):
        is_own, slot = load(first) == expert, first + ck.tile_indices(lanes)[0]
        row = end + ck.block_tile_scan(is_own.astype(ck.int32), ck.add, axis=0) - 1
        # Other experts' slots go to -1, which is outside every view.
        scatter(rows, ck.where(is_own, slot, -1), row)
        scatter(tokens, ck.where(is_own, row, -1), (slot // top).astype(ck.int32))
        end += count(is_own)
    if ck.thread_id() == 0:
        ck.store_scalar(ends, expert, end)


@ck.tile_kernel
def expand_kernel(x, tokens, w, ends, hidden, *, block, experts):
    """The first product, which gathers its rows and ends in SwiGLU."""
    (bm, bn, bk), pipeline = block, ck.GemmPipeline(x.dtype, w.dtype, block)
    columns = ck.ceil_div(w.shape[1], bn)
    tile = pipelines.place_group_tile(ends, tokens.shape[0], bm, columns, experts)
    if not tile.exists:
        return

    def own_rows(distribution):
        rows = tile.row + ck.tile_indices(distribution.reduced(1))[0]
        return ck.where(rows < tile.end, rows, -1)

    sources = ck.load_tile(window(tokens, pipeline.a.reduced(1), tile.row))
    sums = pipeline(
        ck.make_gather_window(window(x, pipeline.a, 0, 0), sources),
        ck.make_tile_window(view(w)[tile.group], (bn, bk), (tile.column * bn, 0)),
        ck.ceil_div(x.shape[1], bk),
    )
    gate, up = (sums.reshape(bm, -1, 2, RUN)[:, :, half].reshape(bm, -1) for half in (0, 1))
    result = window(hidden, gate.distribution, 0, tile.column * bn // 2)
    activated = (gate / (1 + ck.exp(-gate)) * up).astype(hidden.dtype)
    ck.store_tile(ck.make_gather_window(result, own_rows(gate.distribution)), activated)


@ck.tile_kernel
def combine_kernel(results, rows, weights, out, *, top):
    """Each token's weighted sum of its experts' results."""
    lanes = ck.coalesced_distribution((TOKENS_TILE, 128), out.dtype, WAVES)
    first, column = ck.block_id(0) * TOKENS_TILE, ck.block_id(1) * 128
    total = ck.full(lanes, 0, ck.float32)
    for rank in ck.static_range(top):
        row, weight = (
            ck.load_tile(window(view(each)[:, rank], lanes.reduced(1), first))
            for each in (rows, weights)
        )
        result = ck.load_tile(ck.make_gather_window(window(results, lanes, 0, column), row))
        total += weight[:, None] * result
    ck.store_tile(window(out, lanes, first, column), total.astype(out.dtype))


def layer(x, router, w_in, w_out, top=2, block=(64, 64, 64)):
    """For x (tokens, k), router (experts, k), w_in (experts, 2 h, k) and w_out (experts, k, h)."""
    (count, k), experts, slots = x.shape, len(router), len(x) * top
    choices, rows, tokens = np.empty((3, slots), np.int32)
    weights, ends = np.empty((count, top), np.float32), np.empty(experts, np.int32)
    hidden, out = np.empty((slots, w_out.shape[2]), x.dtype), np.empty_like(x)
    tiles = ck.ceil_div(count, TOKENS_TILE)

    logits = ck.ops.matmul(x, router.T, out_dtype=ck.float32)
    route_kernel[tiles](logits, choices.reshape(-1, top), weights, experts=experts, top=top)
    sort_kernel[experts](choices, rows, tokens, ends, top=top)
    grid = pipelines.most_row_tiles(slots, experts, block[0]) * ck.ceil_div(w_in.shape[1], block[1])
    expand_kernel[grid](x, tokens, w_in, ends, hidden, block=block, experts=experts)
    results = ck.ops.grouped_matmul(hidden, w_out.swapaxes(1, 2), ends)
    grid = tiles, ck.ceil_div(k, 128)
    combine_kernel.launch(grid, results, rows.reshape(-1, top), weights, out, top=top)
    return out


def reference(x, router, w_in, w_out, top=2):
    x = x.astype(np.float64)
    logits = x @ router.T
    choices = np.argsort(-logits, axis=1, kind="stable")[:, :top]
    shares = np.exp(np.take_along_axis(logits, choices, 1) - logits.max(1, keepdims=True))
    sums = np.einsum("tk,tcnk->tcn", x, w_in[choices]).reshape(len(x), top, -1, 2, RUN)
    gate, up = (sums[..., half, :].reshape(len(x), top, -1) for half in (0, 1))
    results = np.einsum("tch,tckh->tck", gate / (1 + np.exp(-gate)) * up, w_out[choices])
    return np.einsum("tc,tck->tk", shares / shares.sum(1, keepdims=True), results)


def main():
    rng = np.random.default_rng(0)
    shapes = (70, 72), (6, 72), (6, 96, 72), (6, 72, 48)
    arrays = [rng.normal(0, 0.4, shape).astype(np.float16) for shape in shapes]
    expected = reference(*arrays)
    error = np.abs(layer(*arrays) - expected).max() / np.abs(expected).max()
    assert error < 2e-3, error
    print(f"70 tokens through 2 of 6 experts match NumPy, to {error:.1e} of the largest element")


if __name__ == "__main__":
    main()
