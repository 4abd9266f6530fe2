"""An AMD family's counters and wait states.

A pattern matches the start of an `Operation.name`. A source is a section of the family's ISA
manual, or a pull request of llvm/llvm-project.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Queue(NamedTuple):
    """Accesses that one counter counts alike. An instruction joins each queue that it matches."""

    counter: str
    members: str
    #: Whether they finish in order of issue. If not, only a wait for zero tells anything.
    ordered: bool = True
    #: Whether they fill registers in that order too, so that a second may take the first's.
    fills_in_order: bool = True


class Part(Enum):
    """Some of an instruction's registers."""

    WRITTEN = "writes"
    READ = "reads"
    USED = "uses"
    SCALARS = "sets"
    FACTORS = "multiplies"
    #: Nothing, where the same instruction goes on with the very same registers.
    ADDEND = "adds to"
    ANY_ADDEND = "accumulates in"
    STORED = "stores"
    MASK = "runs under"
    LDS_BASE = "finds its place in LDS by"


class Gap(NamedTuple):
    """The wait states that must lie between two instructions whose parts share a register."""

    rule: str
    first: str
    first_part: Part
    second: str
    second_part: Part
    states: int
    source: str


@dataclass(frozen=True)
class Rules:
    queues: tuple[Queue, ...]
    #: For each wait, the shift and width of each counter in its number, low bits first.
    waits: Mapping[str, Mapping[str, tuple[tuple[int, int], ...]]]
    counters_source: str
    gaps: tuple[Gap, ...]
    #: The instructions that count as a wait state. A note never does.
    spacers: str = r"\w"
    #: What `block_sync` must finish besides LDS accesses.
    full_barrier_waits_for: str = "$"
    #: What may use one half of a register while a load fills the other.
    keep_halves_apart: str = "$"
    #: The rules of `assembly.registers` that apply, with their sources.
    operand_rules: tuple[tuple[str, str], ...] = ()


LDS_ACCESS = r"ds_(?!b?permute|swizzle|nop)"
LDS_STORE = r"ds_(?!b?permute|swizzle|nop|read|load)"
COPY = r".* lds$"
#: What a release to other blocks must finish besides LDS accesses.
DEVICE_ACCESS = r"(t?buffer|global|flat)_(load|store|atomic|wb)"
COOPERATIVE = (
    r"v_(s?mfma|s?wmma|permlane)|\w+_dpp|ds_(b?permute|swizzle|read\w+_tr_)|global_load_tr"
)

MEMORY = r"(t?buffer|global|scratch|flat|image)_"
ACCESS = r"(t?buffer|global|scratch|flat)_(load|store|atomic)"
LOAD = rf"{MEMORY}(load|atomic.* returns)"
STORE = rf"{MEMORY}(store|atomic\S*$)"
SCALAR_LOAD = r"s_(load|buffer_load|memtime|memrealtime|sendmsg_rtn)"
TRANSCENDENTAL = r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
