"""Few queries over many keys: each block takes a part of the keys, and a second kernel merges.

Between the two lies a float32 array of (batch, head, sequence, part, column). A part's columns are
its weighted sum of the values, then the `top` that its weights are relative to, then their total.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.ops.flash.statistics import inverse
from cktile_jit.pipelines import HEAD_STEP, tiles_for

MAX_PARTS = 64
#: For the top and the total, and two more that keep rows aligned.
EXTRA_COLUMNS = 4
#: From how many keys on a few queries are worth several blocks, and a launch to merge them.
_SPLIT_FROM = 1024
#: The fewest keys that are worth a block of their own.
_SHORTEST_PART = 256


def parts_for(target: ck.Target, blocks: int, seq_k: int, keys: int) -> int:
    """Enough to occupy every compute unit, if each still has many keys. None is empty."""
    if seq_k < _SPLIT_FROM:
        return 1
    wanted = tiles_for(target).compute_units // blocks
    most = max(min(wanted, seq_k // _SHORTEST_PART, MAX_PARTS), 1)
    steps = math.ceil(seq_k / keys)
    return math.ceil(steps / math.ceil(steps / most))


def parts_shape(result: Sequence[int], head: int, count: int) -> tuple[int, ...]:
    return *result[:3], count, head + EXTRA_COLUMNS


def merge_grid(result: Sequence[int], head: int) -> tuple[int, int]:
    return math.prod(result[:3]), head // HEAD_STEP


def own_part(parts: Any) -> ck.TensorView:
    """This block's part, as (batch, head, sequence, column)."""
    transforms = [*map(ck.make_pass_through_transform, parts.shape)]
    transforms[3] = ck.make_freeze_transform(ck.block_id(1))
    view = ck.make_naive_tensor_view(parts)
    return ck.transform_tensor_view(view, transforms, range(5), [0, 1, 2, (), 3])


@ck.tile_kernel
def merge_kernel(parts: Any, out: Any, rate: Any) -> None:
    merged(parts, out, rate)


def merged(parts: Any, out: Any, rate: Any) -> tuple[tuple[Any, ...], Any, Any]:
    """A wave brings some columns of one query's parts to the greatest top's scale, and adds.

    Gives the query's index, that top, and the total.
    """
    rest, query = divmod(ck.block_id(), out.shape[2])
    row = (*divmod(rest, out.shape[1]), query)
    view, top_column = ck.make_naive_tensor_view(parts)[row], parts.shape[4] - EXTRA_COLUMNS
    lanes = ck.coalesced_distribution((MAX_PARTS, HEAD_STEP), ck.float32, 1)
    first = ck.block_id(1) * HEAD_STEP

    def column(index: Any, fill: Any) -> Any:
        window = ck.make_tile_window(view, (MAX_PARTS, 1), (0, index))
        return ck.load_tile(window, lanes.reduced(1).expanded(1), fill)

    sums = ck.load_tile(ck.make_tile_window(view, lanes.lengths, (0, first)), lanes)
    top, total = column(top_column, np.finfo(np.float32).min), column(top_column + 1, 0)
    greatest = ck.block_tile_reduce(top, ck.fmax, axis=0)
    decay = ck.fast_exp2((top - greatest[None, :]) * rate)
    sums, total = (ck.block_tile_reduce(x * decay, ck.add, axis=0) for x in (sums, total))
    window = ck.make_tile_window(ck.make_naive_tensor_view(out)[row], (HEAD_STEP,), (first,))
    ck.store_tile(window, (sums * inverse(total)).astype(out.dtype))
    return row, greatest.item(), total.item()
