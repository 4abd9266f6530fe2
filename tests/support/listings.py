"""Assembly written by hand, one instruction between each two bars."""

import cktile_jit as ck
from cktile_jit.module import NOTE, Note

LDS_BARRIER = f"{NOTE}{Note.LDS_BARRIER} | s_barrier"
FULL_BARRIER = f"{NOTE}{Note.FULL_BARRIER} | s_barrier"


def listing(code):
    return "".join(f"\t{line.strip()}\n" for line in code.split("|"))


def found(code, target="gfx942"):
    """Each hazard's rule and mnemonic."""
    hazards = ck.check_assembly(listing(code), target)
    return [f"{hazard.rule} {hazard.instruction.split()[0]}" for hazard in hazards]
