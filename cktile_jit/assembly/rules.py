"""What the checker holds AMDGPU assembly to, and how it reports a breach."""

from __future__ import annotations

from typing import Any, NamedTuple

from cktile_jit.errors import Location, TileError
from cktile_jit.families.schema.rules import Rules
from cktile_jit.targets import Target

RULES = {
    "load-wait": "a register may not be used before the wait for the load that fills it",
    "barrier-wait": "the accesses that a barrier or a release orders must finish before it",
    "copy-wait": "`async_load_wait` must leave only the newest copies to LDS in flight",
    "lane-mask": "a matrix or cross-lane instruction needs all the lanes that the source gives it",
    "matrix-spacing": "the hardware does not wait for a matrix instruction's operands or result",
    "store-data": "a wide store reads its data after the next instructions have begun",
    "spacing": "the hardware does not wait for this result",
    "scale-register": "a matrix instruction's scale must be in a vector register",
    "block-id": "ttmp7 holds two block ids, so a read must take one half",
    "illegible": "code that cannot be read cannot be checked",
}


class Finding(NamedTuple):
    """What a search gives."""

    rule: str
    #: The index of the instruction.
    at: int
    detail: str
    source: str
    #: How many more wait states before the instruction would cure it.
    short_by: int = 0


class Hazard(NamedTuple):
    """An instruction that may go wrong on a card, even though the kernel passes the simulator."""

    rule: str
    """The rule's name, such as `"barrier-wait"`."""
    line: int
    """The instruction's line in the assembly, counted from 1."""
    instruction: str
    detail: str
    """What is wrong here."""
    source: str
    """Where the rule comes from: a section of AMD's ISA manuals, or a change to LLVM."""
    where: tuple[Location, ...] = ()
    """For a compiled kernel, the Python line and those that called it."""

    def as_dict(self) -> dict[str, Any]:
        return {**self._asdict(), "where": [location._asdict() for location in self.where]}

    def __str__(self) -> str:
        return (
            f"{self.rule}: {RULES[self.rule]} ({self.source}). "
            f"At line {self.line} of the assembly, `{self.instruction}` {self.detail}"
        )


def rules_of(target: Target) -> Rules:
    """Its family's counters and wait states."""
    if target.tables.rules is None:
        raise TileError(f"only AMD's assembly can be checked, and {target} is not an AMD target")
    return target.tables.rules
