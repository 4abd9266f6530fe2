"""The passes over a row: one to summarise it, and one to scale it.

The grid is (blocks of rows, parts of a row). A split row takes two launches, the first of which
fills `parts` with summaries. So no block waits for another, and the order of every sum is fixed.
"""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.rows.access import Piece, Rows
from cktile_jit.ops.rows.config import RowConfig
from cktile_jit.ops.rows.summaries import LayerNorm, Normaliser, RmsNorm, Softmax, Summary, alone
from cktile_jit.ops.rows.unaligned import rows_of
from cktile_jit.ops.scalars import is_given


@ck.tile_kernel
def softmax_kernel(x: Any, out: Any, parts: Any, *, config: RowConfig) -> None:
    _normalise(Softmax(rows_of(x, out, config)), parts)


@ck.tile_kernel
def rmsnorm_kernel(
    x: Any, out: Any, parts: Any, weight: Any, eps: Any, *, config: RowConfig
) -> None:
    _normalise(RmsNorm(rows_of(x, out, config)), parts, weight, eps=eps)


@ck.tile_kernel
def layernorm_kernel(
    x: Any, out: Any, parts: Any, weight: Any, bias: Any, eps: Any, *, config: RowConfig
) -> None:
    _normalise(LayerNorm(rows_of(x, out, config)), parts, weight, bias, eps)


@ck.tile_kernel
def summary_kernel(x: Any, parts: Any, *, kind: type[Normaliser], config: RowConfig) -> None:
    op = kind(rows_of(x, x, config))
    ends = op.rows.load_ends(op.fill, only_if=ck.block_id(1) == 0)
    summary = _summarise(op, _columns(op.rows, is_split=True), ends, None)
    if ck.thread_id() == 0:
        for place, number in enumerate(summary):
            ck.store_scalar(parts, (ck.block_id(0), ck.block_id(1), place), number)


@ck.tile_function
def _normalise(
    op: Normaliser, parts: Any, weight: Any = None, bias: Any = None, eps: Any = None
) -> None:
    rows, config, is_split = op.rows, op.rows.config, is_given(parts)
    ends = rows.load_ends(op.fill, only_if=not is_split or ck.block_id(1) == 0)
    if config.resident:
        whole = rows.piece(0, rows.load(0, op.fill))
        scale = op.scaler(op.summarise(None, [whole, *ends], rows.across_lanes), eps)
        rows.store(0, scale(whole), weight, bias)
    else:
        columns, kept = _columns(rows, is_split), _room_for_chunks(rows)
        summary = _pool_parts(op, parts) if is_split else _summarise(op, columns, ends, kept)
        scale = op.scaler(summary, eps)
        # What was read last is the likeliest to be in a cache still.
        for column in range(*_backwards(*columns)):
            if kept and column < kept.lengths[1]:
                chunk = ck.load_tile(_place_in(kept, rows, column), rows.distribution)
            else:
                chunk = rows.load(column, 0)
            rows.store(column, scale(Piece(chunk.astype(rows.dtype))), weight, bias)
    rows.store_ends(ends, scale, weight, bias)


def _columns(rows: Rows, is_split: bool) -> tuple[Any, Any, Any]:
    """The range of this block's chunks. The blocks of a split row take turns."""
    part, count = (ck.block_id(1), ck.grid_size(1)) if is_split else (0, 1)
    return part * rows.config.width, rows.span, count * rows.config.width


def _backwards(start: Any, stop: Any, step: Any) -> tuple[Any, Any, Any]:
    return start + (stop - 1 - start) // step * step, -1, -step


@ck.tile_function
def _summarise(
    op: Normaliser, columns: tuple[Any, Any, Any], ends: list[Piece], kept: ck.TensorView | None
) -> Summary:
    rows = op.rows
    own = tuple(ck.cast(number, rows.dtype) for number in op.empty())
    for column in range(*columns):
        chunk = rows.load(column, op.fill)
        if kept and column < kept.lengths[1]:
            ck.store_tile(_place_in(kept, rows, column), chunk)
        own = op.summarise(own, [rows.piece(column, chunk)], alone)
    return op.summarise(own, ends, rows.across_lanes)


def _pool_parts(op: Normaliser, parts: Any) -> Summary:
    own = tuple(
        ck.load_scalar(parts, (ck.block_id(0), ck.thread_id(), place), fill)
        for place, fill in enumerate(op.empty())
    )
    return op.summarise(own, [], op.rows.across_lanes)


def _room_for_chunks(rows: Rows) -> ck.TensorView | None:
    """LDS for the row's first chunks. A lane reads back only what it wrote."""
    if not rows.config.kept:
        return None
    return ck.make_lds_view((1, rows.config.kept * rows.config.width), rows.stored_dtype)


def _place_in(kept: ck.TensorView, rows: Rows, column: Any) -> ck.TileWindow:
    return ck.make_tile_window(kept, (1, rows.config.width), (0, column), in_bounds=True)
