"""Which of a target's tiles attention takes, forward and backward."""

from __future__ import annotations

import math
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DTypes, as_dtype
from cktile_jit.families.schema.tiles import MAX_HEAD, AttentionTile, BackwardTile
from cktile_jit.layout.arguments import as_int
from cktile_jit.pipelines.tables import tiles_for

TYPES = DTypes("float16", "bfloat16", "float32")
#: Head sizes are rounded up to a multiple of this. The columns beyond them load as zeros.
HEAD_STEP = 32


def attention_tiles(target: str | ck.Target, dtype: Any, head: int) -> list[AttentionTile]:
    """The tiles for a head size, by the most queries that they take. The last takes any number."""
    _check_head(head)
    tiles = tiles_for(target)
    table = tiles.attention_float32 if as_dtype(dtype) == ck.float32 else tiles.attention
    fitting = [tile for tile in table if head <= tile.max_head]
    last = next(place for place, tile in enumerate(fitting) if tile.max_seq == math.inf)
    return fitting[: last + 1]


def attention_backward_tiles(
    target: str | ck.Target, dtype: Any, head: int, *, roomy: bool = False
) -> tuple[BackwardTile, BackwardTile]:
    """The tile for dQ, and that for dK and dV. `roomy` ones leave `weigh` more registers."""
    _check_head(head)
    tiles = tiles_for(target)
    table = {**tiles.backward, **(tiles.roomy_backward if roomy else {})}
    chosen = tiles.backward_float32 if as_dtype(dtype) == ck.float32 else table
    return next(pair for most, pair in chosen.items() if head <= most)


def _check_head(head: int) -> None:
    if as_int(head, "the head size", 0) > MAX_HEAD:
        raise ck.TileError(f"attention takes heads of up to {MAX_HEAD}, not {head}")
