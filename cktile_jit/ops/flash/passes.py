"""Attention with options on the host: the tiles, workspaces and launches of each pass.

Arrays are (batch, head, row, dim), of any library. `new(shape, zeroed)` makes a float32 one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.ops.flash import backward as kernels
from cktile_jit.ops.flash.call import parts_for
from cktile_jit.ops.flash.forward import forward_kernel, merge_parts_kernel
from cktile_jit.ops.flash.parts import EXTRA_COLUMNS, MAX_PARTS
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.pipelines import (
    FEW_QUERIES,
    HEAD_STEP,
    NOTES,
    AttentionTile,
    BackwardTile,
    attention_backward_tiles,
    attention_tiles,
    one_pass_backward_tile,
)
from cktile_jit.runtime import target_for

New: TypeAlias = Callable[[tuple[int, ...], bool], Any]

#: A cache is seldom full and its pages are looked up late, so a unit gets this many blocks.
_BLOCKS_PER_UNIT = 4


def forward(q: Any, k: Any, v: Any, out: Any, statistics: Any, rules: Rules, new: New) -> None:
    """Writes `out`, and `statistics` unless that is None."""
    (batch, queries, keys), heads = rules.extent(q, k), q.shape[1]
    if not batch * heads * queries:
        return
    target, (terms, options) = target_for(q), rules.for_kernels(q, k, v)
    is_few = queries <= FEW_QUERIES
    # A few queries leave most of a tile empty, so their group fills it and reads K and V once.
    stack = options.group if is_few else 1
    overlaps = rules.is_banded and not options.scaled
    rows = min(1 << (stack * queries - 1).bit_length(), 1024)
    tile = _forward_tile(target, _dtype(q.dtype), max(options.heads), rows, overlaps)
    blocks = -(-stack * queries // (tile.waves * tile.queries))
    grid, parts = batch * heads // stack * blocks, 1
    if rules.query_bounds is None and rules.splits:
        parts = min(rules.splits, MAX_PARTS)
    elif rules.query_bounds is None and is_few:
        seen = min(keys, rules.left + queries) if rules.left >= 0 else keys
        parts = parts_for(target, -(-grid // _BLOCKS_PER_UNIT), seen, tile.keys)

    statistics = 0.0 if statistics is None else statistics
    results = out, statistics
    if parts > 1:
        results = new((*out.shape[:3], parts, options.heads[1] + EXTRA_COLUMNS), False), 0.0
    constants = {"tile": tile, "options": options, "stack": stack}
    ragged = _is_ragged(rules, keys, tile.keys)
    forward_kernel.launch(
        (grid, parts), q, k, v, *results, blocks, *terms, ragged=ragged, **constants
    )
    if parts > 1:
        rows_and_columns = math.prod(out.shape[:3]), options.heads[1] // HEAD_STEP
        args = results[0], out, statistics, Rules(*terms).scale
        merge_parts_kernel.launch(rows_and_columns, *args, options=options)


def backward(
    qkv: tuple[Any, Any, Any],
    results: tuple[Any, Any],
    grads: tuple[Any, Any],
    found: tuple[Any, ...],
    rules: Rules,
    new: New,
    flipped_mask: Any = None,
) -> None:
    """From `forward`'s `results` and their `grads`, writes the gradients of Q, K, V and the mask.

    Those of the statistics and of the mask may be None. The mask's must start as zeros.
    `flipped_mask` is the same mask with its queries side by side, as a block of keys reads it best.
    """
    (q, k, v), (dq, dk, dv, dmask), (grad, log_grad) = qkv, found, grads
    (batch, queries, keys), heads = rules.extent(q, k), q.shape[1]
    if not batch * heads:
        return
    target, dtype, (terms, options) = target_for(q), _dtype(q.dtype), rules.for_kernels(q, k, v)
    given, head = Rules(*terms), max(options.heads)
    is_costly = rules.seed is not None or options.has_cap or bool(options.program)
    for_q, for_kv, whole = _backward_tiles(target, dtype, options.heads, is_costly)
    # Where the matrix instruction flushes subnormals, the weights are lifted clear of them.
    lift = for_kv.lift if dtype == ck.float16 else 0

    notes, blocks = new((NOTES, *q.shape[:3]), False), -(-queries // kernels.NOTED_ROWS)
    args: tuple[Any, ...] = (
        results[0],
        grad,
        results[1],
        0.0 if log_grad is None else log_grad,
        notes,
        blocks,
    )
    args += given.query_bounds, given.seed, given.scale
    kernels.notes_kernel.launch(batch * heads * blocks, *args, options=options, lift=lift)

    def for_keys(tile: BackwardTile, shares: Any, ragged: bool, wanted: tuple[bool, bool]) -> None:
        blocks = -(-keys // (tile.waves * tile.rows))
        mask = given.mask if flipped_mask is None else flipped_mask
        args = q, k, v, grad, notes, dk, dv, shares, blocks, mask, *terms[1:]
        constants = {"tile": tile, "options": options, "ragged": ragged, "lift": lift}
        kernels.dkv_kernel.launch(batch * k.shape[1] * blocks, *args, wanted=wanted, **constants)

    if whole and not rules.deterministic and dmask is None:
        blocks = -(-queries // whole.step)
        tiles = blocks if rules.query_bounds is None else q.shape[2] // whole.step + batch + 1
        shares = new((*q.shape[:2], tiles, whole.step * head), True)
        ragged = _is_ragged(rules, queries, whole.step) or keys % (whole.waves * whole.rows) > 0
        for_keys(whole, shares, ragged, (True, True))
        args = shares, dq, blocks, given.query_bounds, given.scale
        kernels.dq_from_shares_kernel.launch(
            batch * heads * blocks, *args, tile=whole, options=options
        )
        return

    blocks, ragged = -(-queries // (for_q.waves * for_q.rows)), _is_ragged(rules, keys, for_q.step)
    args = q, k, v, grad, notes, dq, 0.0 if dmask is None else dmask, blocks, *terms
    constants = {"tile": for_q, "options": options, "ragged": ragged, "lift": lift}
    kernels.dq_kernel.launch(batch * heads * blocks, *args, **constants)
    for wanted in [(True, False), (False, True)] if for_kv.apart else [(True, True)]:
        for_keys(for_kv, 0.0, _is_ragged(rules, queries, for_kv.step), wanted)


def _is_ragged(rules: Rules, length: int, step: int) -> bool:
    is_known = rules.key_bounds is None and rules.key_starts is None and rules.entries is None
    return not (is_known and length and length % step == 0)


@lru_cache(maxsize=16)
def _dtype(dtype: Any) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


@lru_cache(maxsize=256)
def _forward_tile(
    target: ck.Target, dtype: DType, head: int, rows: int, overlaps: bool
) -> AttentionTile:
    """The fastest tiles have registers to spare for no option but a window."""
    tile = next(tile for tile in attention_tiles(target, dtype, head) if rows <= tile.max_seq)
    if overlaps or tile.schedule == "lockstep":
        return tile
    if tile.schedule == "asynchronous":
        return tile._replace(keys=min(tile.keys, 64))
    return tile._replace(schedule="lockstep", waves=tile.waves // 2)


@lru_cache(maxsize=256)
def _backward_tiles(
    target: ck.Target, dtype: DType, heads: tuple[int, int], is_costly: bool
) -> tuple[BackwardTile, BackwardTile, BackwardTile | None]:
    """For dQ, for dK and dV, and for one pass. Costly options need registers of their own."""
    for_q, for_kv = attention_backward_tiles(target, dtype, max(heads))
    if is_costly and max(heads) > 64:
        for_kv = for_kv._replace(rows=min(for_kv.rows, 16))
    whole = one_pass_backward_tile(target, dtype, heads[0]) if heads[0] == heads[1] else None
    return for_q, for_kv, whole
