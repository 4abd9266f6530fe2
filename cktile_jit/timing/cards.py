"""From the time of blocks on one compute unit to that of a launch on a whole card."""

from __future__ import annotations

import math
from collections.abc import Callable

from cktile_jit.families.schema.card import Card

#: Limits that are near each other add up in part. They are combined by a norm of this order.
_OVERLAP = 4


def overlapped(first: float, second: float, third: float = 0) -> float:
    """The time of things that go on at once: the longest, or a little more if others are near."""
    return (first**_OVERLAP + second**_OVERLAP + third**_OVERLAP) ** (1 / _OVERLAP)


def compute_cycles(
    card: Card, blocks: int, resident: int, together: Callable[[int], float]
) -> float:
    """Of the unit that gets most blocks. `together(n)` is the time of n that share a unit."""
    rounds, rest = divmod(-(-blocks // card.units), resident)
    return (rounds and rounds * together(resident)) + (rest and together(rest))


def memory_cycles(
    card: Card, blocks: int, resident: int, traffic: float, footprint: float
) -> float:
    """For blocks that ask for `traffic` bytes of arrays that hold `footprint`.

    Each byte is fetched once if all fit in the cache. Otherwise it is a guess that the blocks that
    run together share their reads as a square of a product's tiles would.
    """
    if footprint <= card.cache_bytes or traffic <= footprint:
        return min(traffic, footprint) / card.memory_bytes
    running = min(blocks, card.units * resident)
    return max(footprint, traffic / math.sqrt(running)) / card.memory_bytes


def launch_cycles(card: Card, compute: float, memory: float) -> float:
    return card.launch + overlapped(compute, memory)
