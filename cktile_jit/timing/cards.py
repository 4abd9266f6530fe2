"""A typical card of each AMD target, and the time of a whole launch on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cktile_jit.targets import Target, get_target
from cktile_jit.timing.machines import machine_of
from cktile_jit.timing.sources import GUESS, WHITE_PAPER, Source, guessed, sourced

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


def _card(name: str, units: int, ghz: float, gb_s: int, cache_mib: int, source: Source) -> Card:
    constants = {
        "units": (units, source),
        "memory_bytes": (gb_s / ghz, source),
        "cache_bytes": (cache_mib * 2**20, source),
        "launch": (4000, GUESS),
    }
    return Card(name, **sourced(constants))


_RECALLED = guessed("the product's specification as recalled, not looked up")

CARDS = {
    "gfx90a": _card("MI210", 104, 1.7, 1600, 8, WHITE_PAPER),
    "gfx942": _card("MI300X", 304, 2.1, 5300, 256, WHITE_PAPER),
    "gfx950": _card("MI355X", 256, 2.4, 8000, 256, WHITE_PAPER),
    "gfx1100": _card("RX 7900 XTX", 48, 2.5, 960, 96, _RECALLED),
    "gfx1101": _card("RX 7800 XT", 30, 2.4, 624, 64, _RECALLED),
    "gfx1102": _card("RX 7600", 16, 2.65, 288, 32, _RECALLED),
    "gfx1103": _card("Radeon 780M", 6, 2.7, 90, 2, _RECALLED),
    "gfx1150": _card("Radeon 890M", 8, 2.9, 120, 2, _RECALLED),
    "gfx1151": _card("Radeon 8060S", 20, 2.9, 256, 32, _RECALLED),
    "gfx1152": _card("Radeon 860M", 4, 3.0, 120, 1, _RECALLED),
    "gfx1153": _card("Radeon 820M", 1, 2.8, 120, 1, _RECALLED),
    "gfx1200": _card("RX 9060 XT", 16, 3.1, 320, 32, _RECALLED),
    "gfx1201": _card("RX 9070 XT", 32, 2.97, 640, 64, _RECALLED),
}


def card_of(target: str | Target) -> Card:
    """The typical card of an AMD target, on which a whole launch is modelled."""
    machine_of(target)  # It refuses what is not AMD's.
    return CARDS[get_target(target).name]
