"""Attention's forward pass with every option."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.flash import dropout
from cktile_jit.ops.flash.parts import merged, own_part
from cktile_jit.ops.flash.rules import Options, Rules
from cktile_jit.ops.flash.scoring import Scoring, rate_of
from cktile_jit.ops.flash.sequences import Keys, Queries
from cktile_jit.ops.flash.statistics import by_query, inverse, statistics_of
from cktile_jit.ops.scalars import is_given
from cktile_jit.pipelines import AttentionPipeline, AttentionTile, store_shuffled


@ck.tile_kernel
def forward_kernel(
    q: Any, k: Any, v: Any, out: Any, statistics: Any, blocks: Any,
    mask: Any, slopes: Any, seed: Any, query_bounds: Any, key_bounds: Any, key_starts: Any,
    entries: Any, table0: Any, table1: Any, table2: Any, table3: Any,
    scale: Any, cap: Any, left: Any, right: Any, probability: Any, appended: Any,
    *, tile: AttentionTile, options: Options, ragged: bool, stack: int,
) -> None:  # fmt: skip
    """One of the `blocks` of a `stack` of heads' queries. An `out` of five axes is for parts."""
    rules = Rules(
        mask, slopes, seed, query_bounds, key_bounds, key_starts, entries,
        table0, table1, table2, table3, scale, cap, left, right, probability, appended,
    )  # fmt: skip
    pipeline = AttentionPipeline(q.dtype, options.heads, tile)
    # The last queries go first: under a causal mask they have the most to do.
    rest, from_end = divmod(ck.block_id(), blocks)
    batch, head = divmod(rest * stack, q.shape[1])
    first = ck.assume(blocks - 1 - from_end, low=0, high=2**20) * pipeline.q[0]
    queries, keys = Queries(q, query_bounds, batch), Keys(k, rules, options, batch)
    if queries.is_packed and first >= queries.count * stack:
        return
    scoring = Scoring(
        queries, keys, rules, options, pipeline.scores, first, ragged=ragged, stack=stack
    )
    if is_split := out.ndim == 5:
        share = ck.ceil_div(scoring.steps, out.shape[3])
        skipped = min(ck.block_id(1) * share, scoring.steps)
        scoring.start, scoring.steps = scoring.column(skipped), min(share, scoring.steps - skipped)

    def own_rows(array: Any, width: int, column: int = 0) -> ck.TileWindow:
        view = queries.of(array, head, stack)
        return ck.make_tile_window(view, (pipeline.q[0], width), (first, column))

    def windows(step: Any) -> list[ck.TileWindow]:
        shared, pairs = head // options.group, ((k, pipeline.k), (v, pipeline.v))
        if not options.page_size:
            return [scoring.window(keys.of(x, shared), lengths, step) for x, lengths in pairs]
        return [
            keys.gathered(x, shared, lengths, scoring.column(step), spread)
            for (x, lengths), spread in zip(pairs, pipeline.key_indices, strict=True)
        ]

    def dropped(weights: Any, step: Any) -> Any:
        return ck.where(scoring.is_kept(codes, step), weights, 0)

    codes = scoring.query_codes(head) if is_given(seed) else None
    sums, softmax = pipeline(
        own_rows(q, pipeline.q[1]),
        windows,
        scoring.steps,
        scoring.rate,
        adjust=lambda scores, step: scoring(scores, head, step)[0],
        drop=dropped if is_given(seed) else None,
    )
    # The totals lose what rounding the softmax's offset added, so that they are relative to `top`.
    totals = ck.where(scoring.steps > 0, softmax.row_totals(), 0)
    excess = ck.exp2(-ck.fma(softmax.top, softmax.slope, softmax.offset))
    excess = ck.where(totals == 0, 0, excess)
    gain = dropout.gain(probability) if is_given(seed) else 1
    if is_split:
        parts, width = own_part(out), options.heads[1]
        ck.store_tile(own_rows(parts, width), sums * (excess * gain)[:, None])
        for column, values in enumerate((softmax.top, totals * excess), width):
            ck.store_tile(own_rows(parts, 1, column), values[:, None])
        return
    means = sums * (inverse(totals) * gain)[:, None]
    store_shuffled(own_rows(out, options.heads[1]), means.astype(out.dtype))
    if is_given(statistics):
        for kind, values in enumerate(statistics_of(softmax.top, totals * excess, scoring.rate)):
            ck.store_tile(own_rows(by_query(statistics), 1, kind), values[:, None])


@ck.tile_kernel
def merge_parts_kernel(
    parts: Any, out: Any, statistics: Any, scale: Any, *, options: Options
) -> None:
    """After `forward_kernel` has split the keys."""
    rate = rate_of(scale, options)
    row, top, total = merged(parts, out, rate)
    if is_given(statistics) and ck.block_id(1) == 0 and ck.thread_id() == 0:
        for kind, value in enumerate(statistics_of(top, total, rate)):
            ck.store_scalar(statistics, (kind, *row), value)
