"""How many threads are known to agree on a value, or on the path that they take."""

from __future__ import annotations

from enum import IntEnum
from typing import Any


class Uniform(IntEnum):
    """A result is as uniform as the least of what decides it. True if a wave's lanes agree."""

    NOT = 0
    IN_WAVE = 1
    IN_BLOCK = 2


def uniformity(*values: Any) -> Uniform:
    """That of all the values together. Every thread agrees on a JIT-time one."""
    return min((getattr(x, "uniform", Uniform.IN_BLOCK) for x in values), default=Uniform.IN_BLOCK)
