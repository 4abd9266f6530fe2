"""A typical card of an AMD target, and the time of a whole launch on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cktile_jit.families.schema.sources import GUESS, Source, guessed, sourced

#: Limits that are near each other add up in part. They are combined by a norm of this order.
_OVERLAP = 4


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

    def compute_cycles(self, blocks: int, resident: int, together: Callable[[int], float]) -> float:
        """Of the unit that gets most blocks. `together(n)` is the time of n that share a unit."""
        rounds, rest = divmod(-(-blocks // self.units), resident)
        return (rounds and rounds * together(resident)) + (rest and together(rest))

    def memory_cycles(self, traffic: float, footprint: float, running: int) -> float:
        """For blocks that ask for `traffic` bytes of arrays that hold `footprint`.

        Each byte is fetched once if all fit in the cache. Otherwise it is a guess that the blocks
        that are `running` together share their reads as a square of a product's tiles would.
        """
        if footprint <= self.cache_bytes or traffic <= footprint:
            return min(traffic, footprint) / self.memory_bytes
        return max(footprint, traffic / math.sqrt(running)) / self.memory_bytes

    def launch_cycles(self, compute: float, memory: float) -> float:
        return self.launch + overlapped(compute, memory)


def overlapped(first: float, second: float, third: float = 0) -> float:
    """The time of things that go on at once: the longest, or a little more if others are near."""
    return (first**_OVERLAP + second**_OVERLAP + third**_OVERLAP) ** (1 / _OVERLAP)


def card(name: str, units: int, ghz: float, gb_s: int, cache_mib: int, source: Source) -> Card:
    constants = {
        "units": (units, source),
        "memory_bytes": (gb_s / ghz, source),
        "cache_bytes": (cache_mib * 2**20, source),
        "launch": (4000, GUESS),
    }
    return Card(name, **sourced(constants))


RECALLED = guessed("the product's specification as recalled, not looked up")
