"""An AMD family's compute unit, as the timing model sees it. Times are in cycles."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

from cktile_jit.errors import TileError
from cktile_jit.families.schema.sources import Source

#: On every target, the unit that holds a block has four SIMDs (NVIDIA's SM partitions).
SIMDS = 4


class Product(NamedTuple):
    """Matrix instructions whose `Operation.name` starts with `pattern`."""

    pattern: str
    #: For which it holds the matrix pipe, and of those, for which no vector instruction can issue.
    cycles: int
    blocking: int
    source: Source


class Vector(NamedTuple):
    """Other vector instructions, likewise."""

    pattern: str
    #: For which it holds its wave, and the SIMD's vector ALU.
    cycles: int
    blocking: int
    source: Source
    #: Until its result can be used, where that is longer.
    latency: int = 0
    #: Whether it can run while a product does.
    overlaps: bool = True


@dataclass(frozen=True, eq=False)
class Machine:
    """A CU, or on RDNA a WGP. Of the instructions' rows, the first that matches holds."""

    products: tuple[Product, ...]
    vectors: tuple[Vector, ...]
    #: Between a wave's chances to issue.
    slot: int
    #: What LDS serves in a cycle. Each pair of SIMDs has a bus with its share of that.
    lds_bytes: int
    lds_latency: int
    #: The accesses that wait for each bus.
    lds_queue: int
    shortest_lds_access: int
    #: On the bus, for a write's address and for each of its words. It holds its wave meanwhile.
    lds_write_word: int
    #: What the path to global memory takes in a cycle. Over 4 bytes a lane cost as much as 16.
    memory_bytes: int
    memory_latency: int
    memory_queue: int
    #: The bytes that may be in flight.
    memory_flight: int
    scalar_latency: int
    #: From the last arrival at a barrier until it opens.
    barrier: int
    taken_branch: int
    #: From a block's end to the start of the next in its place.
    dispatch: int
    sources: Mapping[str, Source]
    simds: int = SIMDS

    def product(self, name: str) -> Product:
        return _row(self.products, name)

    def vector(self, name: str) -> Vector:
        return _row(self.vectors, name)

    def halved(self) -> Machine:
        """One CU of a WGP, for code that was compiled to keep a block within one."""
        shared = ("simds", "lds_bytes", "memory_bytes", "memory_queue", "memory_flight")
        return replace(self, **{name: getattr(self, name) // 2 for name in shared})


Row = TypeVar("Row", Product, Vector)


@lru_cache(maxsize=2048)
def _row(rows: tuple[Row, ...], name: str) -> Row:
    for row in rows:
        if re.match(row.pattern, name):
            return row
    raise TileError(f"the timing model knows no instruction {name} on this target")
