"""The default tiles of a target, and the GEMM tiles that all share."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cktile_jit as ck
from cktile_jit.families.schema.tiles import GemmTile, Tiles

#: The widest access of a lane.
VECTOR_BYTES = 16
_MOST_WAVES = 16
#: For types that no matrix instruction takes, on any target.
PLAIN_TILES = GemmTile(128, 128, 64, 8, 2), GemmTile(64, 64, 64, 4, 2), GemmTile(16, 64, 128, 4, 2)


def tiles_for(target: str | ck.Target) -> Tiles:
    """The tiles that the pipelines and the ready kernels use on a target, unless told others."""
    return ck.get_target(target).tables.tiles


def nearest_tile(tiles: Sequence[GemmTile], m: int, n: int, k_bytes: int) -> GemmTile:
    """A tile of these lengths, with what the nearest of `tiles` suggests for the rest."""

    def distance(tile: GemmTile) -> tuple[float, int]:
        # A deeper step holds more in registers.
        return abs(math.log(tile.m * tile.n / (m * n))), -tile.room * (k_bytes > tile.k_bytes)

    nearest = min(tiles, key=distance)
    waves = min(nearest.waves * max(m * n // (nearest.m * nearest.n), 1), _MOST_WAVES)
    return nearest._replace(m=m, n=n, k_bytes=k_bytes, waves=waves)
