"""The choice among attention's tiles on an AMD card, before any is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.pipelines import AttentionPipeline, AttentionTile, attention_outline
from cktile_jit.timing import Outline


def quickest(
    target: ck.Target,
    dtype: DType,
    heads: tuple[int, int],
    tiles: Sequence[AttentionTile],
    groups: int,
    rows: int,
    keys: int,
    causal: bool,
) -> AttentionTile:
    """By modelled time, for `groups` sets of `rows` queries."""
    most = min(rows, keys) if causal else keys
    mean = most - most**2 / (2 * rows) if causal else keys
    footprint = groups * (rows + keys) * sum(heads) * dtype.itemsize

    def cycles(tile: AttentionTile) -> float:
        height, outline = tile.waves * tile.queries, _outline(target, dtype, heads, tile)
        # A block goes as far as its last row sees.
        steps = min(mean + height / 2, most) / tile.keys
        return outline.cycles(groups * -(-rows // height), steps, footprint, most / tile.keys)

    return min(tiles, key=cycles)


@lru_cache(maxsize=256)
def _outline(
    target: ck.Target, dtype: DType, heads: tuple[int, int], tile: AttentionTile
) -> Outline:
    return attention_outline(AttentionPipeline(dtype, heads, tile, target=target))
