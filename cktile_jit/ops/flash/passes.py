"""Attention with options on the host: the tiles, workspaces and launches of each pass.

Arrays are (batch, head, row, dim), of any library. `new(shape)` makes a float32 one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.ops.flash import backward as kernels
from cktile_jit.ops.flash.forward import forward_kernel, merge_parts_kernel
from cktile_jit.ops.flash.parts import MAX_PARTS, merge_grid, parts_for, parts_shape
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.pipelines import (
    FEW_QUERIES,
    NOTES,
    AttentionTile,
    attention_backward_tiles,
    attention_tiles,
)
from cktile_jit.runtime import target_for

New: TypeAlias = Callable[[tuple[int, ...]], Any]

#: By their waves, how many blocks of a few queries a unit holds at once. If there were more, the
#: last would leave the card idle.
_BLOCKS_PER_UNIT = {1: 6, 2: 6}
_LARGE_BLOCKS_PER_UNIT = 2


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
        per_unit = _BLOCKS_PER_UNIT.get(tile.waves, _LARGE_BLOCKS_PER_UNIT)
        parts = parts_for(target, -(-grid // per_unit), seen, tile.keys)

    statistics = 0.0 if statistics is None else statistics
    results = out, statistics
    if parts > 1:
        results = new(parts_shape(out.shape, options.heads[1], parts)), 0.0
    constants = {"tile": tile, "options": options, "stack": stack}
    ragged = _is_ragged(rules, keys, tile.keys)
    forward_kernel.launch(
        (grid, parts), q, k, v, *results, blocks, *terms, ragged=ragged, **constants
    )
    if parts > 1:
        args = results[0], out, statistics, Rules(*terms).scale
        merge_parts_kernel.launch(merge_grid(out.shape, options.heads[1]), *args, options=options)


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
    given = Rules(*terms)
    is_bare = rules.is_banded and not options.has_left and rules.key_bounds is None
    for_q, for_kv = _backward_tiles(target, dtype, max(options.heads), roomy=not is_bare)
    # Where the matrix instruction flushes subnormals, the weights are lifted clear of them.
    lift = for_kv.lift if dtype == ck.float16 else 0

    notes, blocks = new((NOTES, *q.shape[:3])), -(-queries // kernels.NOTED_ROWS)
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

    constants = {"options": options, "lift": lift}
    blocks, ragged = -(-queries // (for_q.waves * for_q.rows)), _is_ragged(rules, keys, for_q.step)
    args = q, k, v, grad, notes, dq, 0.0 if dmask is None else dmask, blocks, *terms
    kernels.dq_kernel.launch(batch * heads * blocks, *args, tile=for_q, ragged=ragged, **constants)

    blocks = -(-keys // (for_kv.waves * for_kv.rows))
    mask = given.mask if flipped_mask is None else flipped_mask
    args = q, k, v, grad, notes, dk, dv, blocks, mask, *terms[1:]
    constants |= {"tile": for_kv, "ragged": _is_ragged(rules, queries, for_kv.step)}
    for wanted in [(True, False), (False, True)] if for_kv.apart else [(True, True)]:
        kernels.dkv_kernel.launch(batch * k.shape[1] * blocks, *args, wanted=wanted, **constants)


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
    if "cp_async" in target.features and tile.direct and head <= 128 and rows < FEW_QUERIES:
        # These copies hold no registers, so a wave with no rows would only keep other blocks out.
        return tile._replace(waves=max(rows // tile.queries, 1))
    if overlaps or tile.schedule == "lockstep":
        return tile
    if tile.schedule == "asynchronous":
        return tile._replace(keys=min(tile.keys, 64))
    return tile._replace(schedule="lockstep", waves=tile.waves // 2)


_backward_tiles = lru_cache(maxsize=256)(attention_backward_tiles)
