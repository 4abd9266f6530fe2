"""How a GEMM is tiled and scheduled on each family of GPUs.

Hopper's rows were timed on an H100. AMD's were chosen by the timing model and by register counts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

import cktile_jit as ck

Row = TypeVar("Row")

#: The widest access of a lane.
VECTOR_BYTES = 16
_MOST_WAVES = 16


class Room(IntEnum):
    """What a tile leaves the registers for."""

    #: Operands along k, or a B of 16 bits or more along n.
    LITTLE = 0
    #: An A of 16 bits or more along m, too.
    TO_TRANSPOSE = 1
    #: Any operands: those that must be widened, or reached through 64-bit pointers, too.
    PLENTY = 2


class GemmTile(NamedTuple):
    """A block's share of a product, and how to work through it."""

    m: int
    n: int
    #: The depth of one K step in bytes, so that LDS holds the same whatever the type.
    k_bytes: int
    waves: int
    #: Buffers in LDS.
    stages: int
    schedule: str = "lockstep"
    room: Room = Room.PLENTY

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * self.k_bytes

    def in_lockstep(self) -> GemmTile:
        """Without asynchronous products, other blocks fill the gaps, and need LDS too."""
        return self._replace(schedule="lockstep", stages=min(self.stages, 3))


class Family(NamedTuple):
    """What suits a family of GPUs."""

    #: Largest first.
    tiles: tuple[GemmTile, ...]
    #: The rows of the matrix instruction to prefer, and the same for 8-bit types.
    instruction_m: tuple[int, int]
    #: Of a typical card of the family. Small problems are cut up to occupy them.
    compute_units: int
    #: Dies with an L2 of their own, which take blocks in turn.
    chiplets: int = 1


def _small(k_bytes: int, stages: int) -> tuple[GemmTile, ...]:
    shapes = (64, 64, 4), (16, 64, 4), (64, 16, 4)
    return tuple(GemmTile(m, n, k_bytes, waves, stages) for m, n, waves in shapes)


_CDNA = (
    GemmTile(256, 256, 128, 8, 1, "ping_pong", Room.TO_TRANSPOSE),
    GemmTile(128, 128, 128, 4, 1, "interleaved"),
    *_small(256, 1),
)
_CDNA4 = (
    GemmTile(256, 256, 128, 8, 2, "ping_pong", Room.TO_TRANSPOSE),
    GemmTile(128, 128, 128, 4, 2, "interleaved"),
    *_small(256, 2),
)
_RDNA = (
    GemmTile(128, 128, 64, 4, 1, room=Room.LITTLE),
    GemmTile(128, 128, 64, 8, 1),
    *_small(128, 1),
)
_AMPERE = (
    GemmTile(128, 128, 64, 4, 4, room=Room.LITTLE),
    GemmTile(128, 128, 64, 8, 4),
    *_small(128, 4),
)
_HOPPER = (
    GemmTile(128, 256, 128, 8, 4, "asynchronous", Room.TO_TRANSPOSE),
    GemmTile(128, 128, 128, 8, 5, "asynchronous"),
    GemmTile(64, 128, 128, 4, 8, "asynchronous"),
    GemmTile(64, 32, 256, 4, 8, "asynchronous", Room.LITTLE),
    *_small(128, 4),
    GemmTile(16, 32, 512, 4, 4, room=Room.LITTLE),
)

#: Each GPU family's default tiles for a GEMM. Look a target up with `for_target`.
FAMILIES = {
    "cdna2": Family(_CDNA, (32, 32), 104),
    "cdna3": Family(_CDNA, (16, 16), 304, chiplets=8),
    "cdna4": Family(_CDNA4, (16, 32), 256, chiplets=8),
    "rdna3": Family(_RDNA, (16, 16), 96),
    "rdna4": Family(_RDNA, (16, 16), 64),
    "ampere": Family(_AMPERE, (16, 16), 108),
    "hopper": Family(_HOPPER, (16, 16), 132),
}

_RESCALED_CDNA = (
    GemmTile(256, 128, 128, 8, 1, "ping_pong"),
    GemmTile(128, 64, 128, 4, 1, "interleaved"),
    *_small(256, 1),
)
_RESCALED_RDNA = (
    GemmTile(128, 128, 64, 8, 1, room=Room.TO_TRANSPOSE),
    GemmTile(128, 64, 64, 8, 1),
    *_small(64, 1),
)
_RESCALED_NVIDIA = GemmTile(128, 64, 128, 8, 3), *_small(128, 4)
#: For loops that scale each group's sums, which takes registers, and LDS for the scales.
RESCALED_TILES = {
    **dict.fromkeys(("cdna2", "cdna3"), _RESCALED_CDNA),
    "cdna4": (_CDNA4[0], GemmTile(256, 128, 128, 8, 2, "ping_pong"), *_CDNA4[1:]),
    **dict.fromkeys(("rdna3", "rdna4"), _RESCALED_RDNA),
    **dict.fromkeys(("ampere", "hopper"), _RESCALED_NVIDIA),
}

#: Where only B is unpacked in the loop, these are tried too: a taller tile unpacks it less often.
TALL_TILES = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), GemmTile(256, 128, 128, 8, 1, "ping_pong")),
    **dict.fromkeys(("rdna3", "rdna4"), GemmTile(256, 64, 64, 8, 1)),
    "ampere": GemmTile(256, 64, 64, 8, 2),
    "hopper": GemmTile(256, 128, 128, 16, 4, "asynchronous"),
}

#: For types that no matrix instruction takes, on any target.
PLAIN_TILES = GemmTile(128, 128, 64, 8, 2), GemmTile(64, 64, 64, 4, 2), GemmTile(16, 64, 128, 4, 2)


class TransposingRead(NamedTuple):
    """What one phase of such a read takes from a (k, row) tile: a run of bytes for several k."""

    run_bytes: int
    #: The bits in which those k differ.
    k_bits: tuple[int, ...]


#: By target feature and item size.
TRANSPOSING_READS = {
    ("ds_read_tr", 1): TransposingRead(16, (4, 0, 1, 2)),
    ("ds_read_tr", 2): TransposingRead(32, (3, 0, 1)),
    ("ldmatrix", 2): TransposingRead(16, (0, 1, 2)),
}


def for_target(table: Mapping[str, Row], target: ck.Target) -> Row:
    """The row for the target's name, or else for its family."""
    return table[target.name if target.name in table else target.family]


def nearest_tile(tiles: Sequence[GemmTile], m: int, n: int, k_bytes: int) -> GemmTile:
    """A tile of these lengths, with what the nearest of `tiles` suggests for the rest."""

    def distance(tile: GemmTile) -> tuple[float, int]:
        # A deeper step holds more in registers.
        return abs(math.log(tile.m * tile.n / (m * n))), -tile.room * (k_bytes > tile.k_bytes)

    nearest = min(tiles, key=distance)
    waves = min(nearest.waves * max(m * n // (nearest.m * nearest.n), 1), _MOST_WAVES)
    return nearest._replace(m=m, n=n, k_bytes=k_bytes, waves=waves)
