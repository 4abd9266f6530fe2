"""Attention's backward pass. Each score is found again, and weighed by the forward's statistics.

One kernel sums dQ over the keys, and another dK and dV over the queries. Neither needs an atomic,
so the results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cktile_jit as ck
from cktile_jit.ops.flash import dropout
from cktile_jit.ops.flash.rules import Options, Rules
from cktile_jit.ops.flash.scoring import Scoring, rate_of
from cktile_jit.ops.flash.sequences import Keys, Queries
from cktile_jit.ops.flash.statistics import by_query
from cktile_jit.ops.scalars import is_given
from cktile_jit.pipelines import (
    NOTES,
    BackwardTile,
    backward_pipeline,
    copied_width,
    singly,
    store_shuffled,
)

#: The notes on a query: what is added to its exponents, `sum(grad * out)`, what is first taken from
#: its scores if they are scaled, and its code for dropout.
OFFSET, DOT, TOP, CODE = range(NOTES)
NOTED_ROWS = 64


def _place(blocks: Any, heads: Any, rows: int, *, last_first: bool = False) -> tuple[Any, Any, Any]:
    """The block's batch, head and first row."""
    rest, block = divmod(ck.block_id(), blocks)
    block = blocks - 1 - block if last_first else block
    return *divmod(rest, heads), ck.assume(block, low=0, high=2**20) * rows


@ck.tile_kernel
def notes_kernel(
    out: Any, grad: Any, statistics: Any, log_grad: Any, notes: Any, blocks: Any,
    query_bounds: Any, seed: Any, scale: Any, *, options: Options, lift: int,
) -> None:  # fmt: skip
    """`log_grad` is that of the statistics' logarithm. All weights grow by 2 ** `lift`."""
    batch, head, first = _place(blocks, out.shape[1], NOTED_ROWS)
    queries = Queries(out, query_bounds, batch)
    spread = ck.coalesced_distribution((NOTED_ROWS, copied_width(options.heads[1])), out.dtype, 4)

    def rows(array: Any, width: int = 1, column: int = 0) -> ck.TileWindow:
        return ck.make_tile_window(queries.of(array, head), (NOTED_ROWS, width), (first, column))

    def statistic(array: Any, kind: int) -> Any:
        return ck.load_tile(rows(by_query(array), 1, kind), spread.reduced(1).expanded(1))

    means, grads = (ck.load_tile(rows(x, spread.lengths[1]), spread) for x in (out, grad))
    products = means.astype(ck.float32) * grads.astype(ck.float32)
    dots = ck.block_tile_reduce(products, ck.add, axis=1)[:, None]
    top, log = statistic(statistics, 1), statistic(statistics, 2)
    found = {
        OFFSET: lift - (log if options.scaled else ck.fma(top, rate_of(scale, options), log)),
        DOT: dots - statistic(log_grad, 0) if is_given(log_grad) else dots,
        TOP: top,
    }
    if is_given(seed):
        query = first + ck.tile_indices(top.distribution)[0]
        found[CODE] = dropout.query_codes(seed, batch, head, query).view(ck.float32)
    for kind, values in found.items():
        ck.store_tile(rows(by_query(notes), 1, kind), values)


def _weighed(
    scoring: Scoring,
    head: Any,
    step: Any,
    scores: Any,
    find_slopes: Callable[[], Any] | None,
    noted: Callable[[int], Any],
) -> tuple[Any, Any]:
    """The gradient of the scaled scores, if the weights' `slopes` can be found; and the weights."""
    scores, derivative = scoring(scores, head, step)
    shifted = scores - noted(TOP) if scoring.options.scaled else scores
    weights = kept = ck.fast_exp2(ck.fma(singly(shifted), scoring.rate, noted(OFFSET)))
    slopes = find_slopes() if find_slopes else None
    if is_given(scoring.rules.seed):
        is_kept = scoring.is_kept(noted(CODE).view(ck.uint32), step)
        kept = ck.where(is_kept, weights, 0)
        if slopes is not None:
            slopes = ck.where(is_kept, slopes * dropout.gain(scoring.rules.dropout), 0)
    if slopes is None:
        return None, kept
    grads = singly(weights) * (singly(slopes) - noted(DOT))
    if derivative is not None:  # Where a score is hidden, a user's function may have none.
        grads = ck.where(weights == 0, 0, grads * derivative)
    return grads, kept


@ck.tile_kernel
def dq_kernel(
    q: Any, k: Any, v: Any, grad: Any, notes: Any, dq: Any, dmask: Any, blocks: Any,
    mask: Any, slopes: Any, seed: Any, query_bounds: Any, key_bounds: Any, key_starts: Any,
    entries: Any, table0: Any, table1: Any, table2: Any, table3: Any,
    scale: Any, cap: Any, left: Any, right: Any, probability: Any, appended: Any,
    *, tile: BackwardTile, options: Options, ragged: bool, lift: int,
) -> None:  # fmt: skip
    """One of the `blocks` of a head's queries meets its keys."""
    rules = Rules(
        mask, slopes, seed, query_bounds, key_bounds, key_starts, entries,
        table0, table1, table2, table3, scale, cap, left, right, probability, appended,
    )  # fmt: skip
    pipeline = backward_pipeline(q.dtype, options.heads, tile)
    rows = pipeline.scores.lengths[0]
    batch, head, first = _place(blocks, q.shape[1], rows, last_first=True)
    queries, keys = Queries(q, query_bounds, batch), Keys(k, rules, options, batch)
    if queries.is_packed and first >= queries.count:
        return
    scoring = Scoring(queries, keys, rules, options, pipeline.scores, first, ragged=ragged)

    def own_rows(array: Any, width: int, column: Any = 0) -> ck.TileWindow:
        return ck.make_tile_window(queries.of(array, head), (rows, width), (first, column))

    def windows(step: Any) -> list[ck.TileWindow]:
        pairs = zip((k, v), pipeline.streamed, strict=True)
        return [scoring.window(keys.of(x, head // options.group), n, step) for x, n in pairs]

    def weigh(step: Any, scores: Any, find_slopes: Any, _: None) -> tuple[Any, None]:
        grads, _kept = _weighed(scoring, head, step, scores, find_slopes, noted.__getitem__)
        if is_given(dmask):
            window = own_rows(dmask, grads.lengths[1], scoring.column(step))
            ck.store_tile(window, (grads * 2.0**-lift).astype(dmask.dtype))
        return grads, None

    by_row = pipeline.scores.reduced(1).expanded(1)
    used = OFFSET, DOT, *[TOP] * options.scaled, *[CODE] * is_given(seed)
    noted = {kind: ck.load_tile(own_rows(by_query(notes), 1, kind), by_row) for kind in used}
    own = [own_rows(x, width) for x, (_, width) in zip((q, grad), pipeline.own, strict=True)]
    sums, _ = pipeline(own, windows, scoring.steps, weigh, wanted=(True, False))
    sums *= scoring.scale * 2.0**-lift
    store_shuffled(own_rows(dq, sums.lengths[1]), sums.astype(dq.dtype))


@ck.tile_kernel
def dkv_kernel(
    q: Any, k: Any, v: Any, grad: Any, notes: Any, dk: Any, dv: Any, blocks: Any,
    mask: Any, slopes: Any, seed: Any, query_bounds: Any, key_bounds: Any, key_starts: Any,
    entries: Any, table0: Any, table1: Any, table2: Any, table3: Any,
    scale: Any, cap: Any, left: Any, right: Any, probability: Any, appended: Any,
    *, tile: BackwardTile, options: Options, ragged: bool, lift: int, wanted: tuple[bool, bool],
) -> None:  # fmt: skip
    """One of the `blocks` of a head's keys meets the queries of each head of its group in turn."""
    rules = Rules(
        mask, slopes, seed, query_bounds, key_bounds, key_starts, entries,
        table0, table1, table2, table3, scale, cap, left, right, probability, appended,
    )  # fmt: skip
    pipeline = backward_pipeline(q.dtype, options.heads, tile)
    rows, group = pipeline.scores.lengths[0], options.group
    batch, shared, first = _place(blocks, k.shape[1], rows)
    queries, keys = Queries(q, query_bounds, batch), Keys(k, rules, options, batch)
    if queries.is_packed and first >= keys.count:
        return
    scoring = Scoring(
        queries, keys, rules, options, pipeline.scores, first, ragged=ragged, keys_down=True
    )

    def own_rows(array: Any, lengths: tuple[int, int]) -> ck.TileWindow:
        return ck.make_tile_window(keys.of(array, shared), lengths, (first, 0))

    def place(turn: Any) -> tuple[Any, Any]:
        step, member = divmod(turn, group)
        return shared * group + member, step

    def windows(turn: Any) -> list[ck.TileWindow]:
        head, step = place(turn)
        pairs = zip((q, grad), pipeline.streamed, strict=True)
        by_kind = queries.of(by_query(notes), head).T
        noted = ck.make_tile_window(by_kind, (NOTES, tile.step), (0, scoring.column(step)))
        return [*(scoring.window(queries.of(x, head), n, step) for x, n in pairs), noted]

    def weigh(turn: Any, scores: Any, find_slopes: Any, landed: ck.TensorView) -> Any:
        def noted(kind: int) -> Any:
            return ck.load_tile(landed[kind], pipeline.scores.reduced(0))[None, :]

        return _weighed(scoring, *place(turn), scores, find_slopes, noted)

    own = [own_rows(x, lengths) for x, lengths in zip((k, v), pipeline.own, strict=True)]
    results = pipeline(own, windows, scoring.steps * group, weigh, wanted)
    factors = scoring.scale, dropout.gain(probability) if is_given(seed) else 1
    for array, sums, factor in zip((dk, dv), results, factors, strict=True):
        if sums is not None:
            scaled = sums * (factor * 2.0**-lift)
            store_shuffled(own_rows(array, sums.lengths), scaled.astype(array.dtype))
