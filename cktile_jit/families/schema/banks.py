"""Which lanes an access to LDS serves together. All of it comes from published work."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

DEFAULT_BANKS = 32


class Publication(NamedTuple):
    """Where a rule is published, and whether counters or timings stand behind it."""

    title: str
    measured: bool


SHARK = Publication("amd-shark-ai's empirical-lds", measured=True)
KITTENS = Publication("HipKittens' lane-pair counters", measured=True)
ROCKE = Publication("AMD's rocKE conflict profiles", measured=True)
PROFILER = Publication("the ROCm Compute Profiler manual", measured=True)
SLIDES = Publication("Ghamarian's 'LDS Bank Conflicts on CDNA'", measured=True)
GUIDE = Publication("Kuderski's AMDGPU optimisation guide", measured=False)
CK = Publication("CK Tile's LDS page", measured=False)
TRITON = Publication("Triton's AMD back end", measured=False)


def runs_of(lanes: int) -> Callable[[int], int]:
    return lambda lane: lane // lanes


def crossed_8(lane: int) -> int:
    """Lane 0 goes with 1-3 and 20-23."""
    return (lane >> 5) * 4 + (lane >> 3 & 1) * 2 + ((lane >> 2 ^ lane >> 4) & 1)


def crossed_16(lane: int) -> int:
    """Lane 0 goes with 1-3, 12-15 and 20-27."""
    return (lane >> 5) * 2 + ((lane >> 2 ^ lane >> 3 ^ lane >> 4) & 1)


class BankRow(NamedTuple):
    """Accesses narrower than a word follow the word's row."""

    phase_of: Callable[[int], int]
    sources: tuple[Publication, ...] = ()
    banks: int = DEFAULT_BANKS
