"""From the checker's findings to the user's lines, and to the error that stops a launch."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import chain

from cktile_jit.assembly import Checked, Hazard
from cktile_jit.assembly.reader import read_assembly
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.errors import TileError
from cktile_jit.module import StagedKernel

#: Names the rules to overlook, with commas between them, or is `all`.
SWITCH = "CKTILE_ALLOW_HAZARDS"


def located(checked: Checked, with_sites: str, staged: StagedKernel) -> tuple[Hazard, ...]:
    """`with_sites` has the same instructions, among line directives."""
    plain, marked = (
        read_assembly(text, staged.target, with_notes=True).instructions
        for text in (checked.assembly, with_sites)
    )
    places = {instruction.line: at for at, instruction in enumerate(plain)}

    def locate(hazard: Hazard) -> Hazard:
        # An instruction that LLVM moved has lost its line, and lies next to what uses it.
        at = places[hazard.line]
        sites = (each.site for each in chain(marked[at:], reversed(marked[:at])))
        site = next((site for site in sites if site is not None), None)
        return hazard._replace(where=() if site is None else staged.sites[site].where)

    return tuple(map(locate, checked.hazards))


def refusal(hazards: Sequence[Hazard], staged: StagedKernel) -> TileError | None:
    allowed = os.environ.get(SWITCH, "").replace(",", " ").split()
    standing = [hazard for hazard in hazards if {hazard.rule, "all"}.isdisjoint(allowed)]
    if not standing:
        return None
    first, toolchain = standing[0], find_toolchain(staged.target)
    rules = ",".join(dict.fromkeys(hazard.rule for hazard in hazards))
    count = f"{len(standing)} hazards, the first of which is" if standing[1:] else "a hazard,"
    return TileError(
        f"{staged.name} may give wrong results on {staged.target}, so it will not be launched or "
        f"saved. Its machine code has {count} {first}.\n"
        "Unless an intrinsic of your own causes this, it is a fault in the compiler: please report "
        f"this message, the kernel's `.llvm_ir` and `.asm`, and the toolchain ({toolchain.name} "
        f"{toolchain.version}). If you have read the assembly and the alarm is false, set "
        f"{SWITCH}={rules}",
        first.where or None,
    )
