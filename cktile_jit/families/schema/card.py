"""A typical card of an AMD target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from cktile_jit.families.schema.sources import GUESS, Source, sourced


@dataclass(frozen=True, eq=False)
class Card:
    """Times are in cycles of its compute units."""

    name: str
    #: CUs, or on RDNA, WGPs.
    units: int
    #: What its memory delivers in a cycle.
    memory_bytes: float
    #: Its last level of cache.
    cache_bytes: int
    #: What any launch takes.
    launch: int
    sources: Mapping[str, Source]


def card(name: str, units: int, ghz: float, gb_s: int, cache_mib: int, source: Source) -> Card:
    constants = {
        "units": (units, source),
        "memory_bytes": (gb_s / ghz, source),
        "cache_bytes": (cache_mib * 2**20, source),
        "launch": (4000, GUESS),
    }
    return Card(name, **sourced(constants))
