"""Flash attention: which queries and keys a block takes, their masks, and where its sums go."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.ops.flash.parts import own_part
from cktile_jit.pipelines import AttentionPipeline, AttentionTile, store_shuffled


class Variant(NamedTuple):
    """What a kernel is compiled for, besides its configuration and its arrays' types."""

    #: The head sizes of K and of V, rounded up.
    heads: tuple[int, int]
    #: Whether either array is narrower than the tiles that it is copied in.
    narrow: bool
    #: Whether the keys are no whole number of steps, and whether they are less than one.
    ragged: bool
    short: bool
    causal: bool
    #: Whether the heads of Q that share a head of K are taken as one long sequence.
    stacked: bool
    #: The scale's sign. Q takes it, since only a positive factor keeps the maximum the maximum.
    sign: int
    #: Whether a block takes only a part of the keys, and `out` is the array of the parts.
    split: bool = False


@ck.tile_kernel
def attention_kernel(
    q: Any, k: Any, v: Any, out: Any, rate: Any, *, config: AttentionTile, variant: Variant
) -> None:
    """One block of one head's queries. A key's weight is 2 ** (rate * score)."""
    pipeline = AttentionPipeline(q.dtype, variant.heads, config)
    bm, bn = pipeline.scores.lengths
    group, seq_k = q.shape[1] // k.shape[1], k.shape[2]
    stack = group if variant.stacked else 1
    # Neighbouring blocks share K and V in the cache. The last queries go first: under a causal
    # mask they have the most to do.
    blocks = ck.ceil_div(stack * q.shape[2], bm)
    rest, from_end = divmod(ck.block_id(), blocks)
    batch, head = divmod(rest * stack, q.shape[1])
    m0 = ck.assume(blocks - 1 - from_end, low=0) * bm
    start, steps = _own_keys(min(seq_k, m0 + bm) if variant.causal else seq_k, bn, out, variant)
    if config.schedule != "lockstep":  # It is chosen only where there are keys.
        steps = ck.assume(steps, low=1)
    # The keys that all of the block's queries see.
    visible = min(seq_k, m0 + 1) if variant.causal else seq_k

    def own_rows(view: ck.TensorView, width: int, column: int = 0) -> ck.TileWindow:
        rows = _stacked(view[batch], head, stack) if variant.stacked else view[batch][head]
        return ck.make_tile_window(rows, (bm, width), (m0, column))

    def keys_and_values(step: Any) -> list[ck.TileWindow]:
        first, is_whole = start + step * bn, not variant.short
        if variant.ragged and isinstance(step, ck.Scalar):
            first = max(first, 0)  # If it is the ragged step again, it is loaded but never used.
        elif variant.ragged:
            is_whole = False
        return [
            ck.make_tile_window(view, lengths, (first, 0), in_bounds=(is_whole, not variant.narrow))
            for view, lengths in ((k_view, pipeline.k), (v_view, pipeline.v))
        ]

    def masked(scores: Any, step: Any) -> Any:
        first = start + step * bn
        if variant.ragged and ck.unlikely((step == 0) & (start < 0)):
            scores = ck.where(_is_key_up_to(scores, first, -1), -math.inf, scores)
        if variant.causal and ck.unlikely(first + bn > visible):
            last = ck.minimum(m0 + ck.tile_indices(pipeline.scores)[0], seq_k - 1)
            scores = ck.where(_is_key_up_to(scores, first, last), scores, -math.inf)
        return scores

    k_view, v_view = (ck.make_naive_tensor_view(x)[batch, head // group] for x in (k, v))
    queries = own_rows(ck.make_naive_tensor_view(q), pipeline.q[1])
    signed = None if variant.sign == 1 else lambda tile: tile * variant.sign
    acc, softmax = pipeline(queries, keys_and_values, steps, rate, prepare_q=signed, adjust=masked)
    if variant.split:
        parts, width = own_part(out), variant.heads[1]
        ck.store_tile(own_rows(parts, width), acc)
        for column, values in ((width, softmax.top), (width + 1, softmax.row_totals())):
            ck.store_tile(own_rows(parts, 1, column), values[:, None])
    else:
        window = own_rows(ck.make_naive_tensor_view(out), variant.heads[1])
        store_shuffled(window, softmax.normalise(acc).astype(out.dtype))


def _own_keys(end: Any, bn: int, out: Any, variant: Variant) -> tuple[Any, Any]:
    """The block's first key and its number of steps, of those that lead up to the key `end`.

    A ragged step comes first, and starts before key 0. Its loads are those before the loop, so the
    loop's need no checks.
    """
    steps = ck.ceil_div(end, bn)
    start = end - steps * bn if variant.ragged else 0
    if not variant.split:
        return start, steps
    share = ck.ceil_div(steps, out.shape[3])
    skipped = ck.block_id(1) * share
    return start + skipped * bn, ck.minimum(share, steps - skipped)


def _stacked(view: ck.TensorView, first: Any, count: Any) -> ck.TensorView:
    """From (head, sequence, dim), the rows of `count` heads, one head after another."""
    heads, seq, dim = view.lengths
    kept = [ck.make_pass_through_transform(length) for length in (seq, dim)]
    some = ck.make_slice_transform(heads, first, first + count)
    view = ck.transform_tensor_view(view, [some, *kept], [0, 1, 2], [0, 1, 2])
    rows = ck.make_merge_transform(view.lengths[:2])
    return ck.transform_tensor_view(view, [rows, kept[1]], [(0, 1), 2], [0, 1])


def _is_key_up_to(scores: Any, origin: Any, last: Any) -> Any:
    """Which of the scores, whose keys start at `origin`, are those of the keys up to `last`."""
    # Counted from a lane's first column, its others are constants, which take no registers.
    lanes = scores.distribution
    origin += ck.tile_indices(lanes)[1].thread_buffer[0]
    column = ck.make_static_distributed_tensor(
        ck.int32, lanes, lanes.element_offsets[:, 1].tolist()
    )
    return column <= last - origin
