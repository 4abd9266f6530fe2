"""The sum of a matrix's rows, in a fixed order, so that it repeats bit for bit."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.rows.config import compute_type
from cktile_jit.torch.kernels.rows import sums_dtype

_TILE = 64, 64
#: Up to this many rows, a second launch would take longer than it saves.
_ONE_PART = 1024
#: Enough to occupy any card.
_BLOCKS = 1024


@ck.tile_kernel
def sum_rows_kernel(x: Any, out: Any) -> None:
    """Each row of `out` gets the sum of every so many tiles of `x`."""
    rows, columns = _TILE
    spread = ck.coalesced_distribution(_TILE, x.dtype, waves=4)
    view, column = ck.make_naive_tensor_view(x), ck.block_id(0) * columns
    total = ck.full(spread, 0, compute_type(x.dtype))
    for row in range(ck.block_id(1) * rows, x.shape[0], out.shape[0] * rows):
        tile = ck.load_tile(ck.make_tile_window(view, _TILE, (row, column)), spread)
        total += tile.astype(total.dtype)
    own = ck.make_naive_tensor_view(out)[ck.block_id(1)]
    sums = ck.block_tile_reduce(total, ck.add, axis=0).astype(out.dtype)
    ck.store_tile(ck.make_tile_window(own, (columns,), (column,)), sums)


def sum_rows(x: Any, dtype: Any) -> Any:
    rows, columns = x.shape
    across = -(-columns // _TILE[1])
    count = min(_BLOCKS // max(across, 1), rows // _TILE[0]) if rows > _ONE_PART else 1
    if count > 1:
        parts = x.new_empty((count, columns), dtype=sums_dtype(x))
        sum_rows_kernel.launch((across, count), x, parts)
        x = parts
    out = x.new_empty(columns, dtype=dtype)
    sum_rows_kernel.launch((across, 1), x, out[None])
    return out
