"""Copies of awkward operands. What a product would do for every tile, these do once."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.gemm.config import PACK_TILE, STREAM_WAVES, UNPACK_TILE
from cktile_jit.ops.gemm.views import matrix_for, matrix_of, place_in_rows
from cktile_jit.pipelines import Format, Unpacker, lies_along_k

view = ck.make_naive_tensor_view


@ck.tile_kernel
def pack_kernel(operand: Any, packed: Any, *, by_columns: bool) -> None:
    """Copy an operand to aligned rows, which end in zeros, and widen it if `packed` is wider."""
    if packed.dtype != operand.dtype:
        _note_widening(operand.dtype, packed.dtype)
    views = view(operand), view(packed)
    batch, origin = place_in_rows(packed.shape, PACK_TILE)
    source, destination = (
        ck.make_tile_window(matrix_of(v, batch), PACK_TILE, origin) for v in views
    )
    rows = ck.coalesced_distribution(PACK_TILE, packed.dtype, STREAM_WAVES)
    tile = ck.load_tile(source, rows.permuted((1, 0)) if by_columns else rows)
    ck.store_tile(destination, ck.convert_tile(tile.astype(packed.dtype), rows))


@ck.tile_kernel
def unpack_kernel(
    operand: Any, scale: Any, zero: Any, unpacked: Any,
    *, form: Format, has_zero: bool, side: int, is_fallback: bool,
) -> None:  # fmt: skip
    """Likewise for A (side 0) or B of a `form`, with its scales and zero points folded in."""
    if is_fallback:
        _note_widening(form.dtype, unpacked.dtype)
    way = -1 if side else 1
    batch, corner = place_in_rows(unpacked.shape, UNPACK_TILE[::way])
    matrices = [matrix_for(each, batch) for each in (operand, scale, zero, unpacked)]
    source, scales, zeros, destination = (
        x.T if side and not isinstance(x, ck.Scalar) else x for x in matrices
    )
    (rows, depth), (row, k), packing = UNPACK_TILE, corner[::way], form.packing(operand.dtype)
    window = ck.make_tile_window(source, (rows, depth // packing), (row, k // packing))
    lanes = _coalesced(window.lengths, operand.dtype, along_k=lies_along_k(window))
    given = None if form.scale is None else scales, zeros if has_zero else None
    unpack = Unpacker(form, unpacked.dtype, window, lanes, *given)
    unpack.fetch(window)
    tile = unpack(ck.load_tile(window, lanes), window)
    tile = ck.convert_tile(tile, _coalesced(UNPACK_TILE, unpacked.dtype, along_k=not side))
    ck.store_tile(ck.make_tile_window(destination, UNPACK_TILE, (row, k)), tile)


def _coalesced(lengths: Any, dtype: Any, *, along_k: bool) -> ck.Distribution:
    """Of a tile of (row, k), which may lie either way in memory."""
    lanes = ck.coalesced_distribution(lengths[:: 1 if along_k else -1], dtype, STREAM_WAVES)
    return lanes if along_k else lanes.permuted((1, 0))


def _note_widening(dtype: Any, widened: Any) -> None:
    ck.note_fallback(
        f"the target has no matrix instruction for {dtype} in this product, "
        f"so `matmul` widens it, exactly, to {widened}"
    )
