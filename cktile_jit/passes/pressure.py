"""Notes a kernel that holds more loaded data than it has registers for.

LLVM's usual allocator would try each register against each other for every value, which takes
minutes, so the toolchains give such a kernel the basic one.
"""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

from llvmlite import ir

from cktile_jit.emit.trace import Findings
from cktile_jit.module import CROWDED, Fallback

#: The vector registers that every instruction can name.
_REGISTERS = 256


def note_crowding(kernel: ir.Function, findings: Findings) -> None:
    # An access needs a register for its offset as well.
    sizes = {id(value): max(bits // 32, 1) + 1 for value, bits in findings.loads}
    if sum(sizes.values()) <= _REGISTERS:
        return
    spans: dict[int, list[int]] = {}
    instructions = (each for block in kernel.blocks for each in block.instructions)
    for place, instruction in enumerate(instructions):
        for value in (instruction, *instruction.operands):
            if id(value) in sizes:
                spans.setdefault(id(value), [place, place])[1] = place
    changes: Counter[int] = Counter()
    for value, (first, last) in spans.items():
        changes.update({first: sizes[value]})
        changes.subtract({last: sizes[value]})
    if max(accumulate(changes[place] for place in sorted(changes)), default=0) > _REGISTERS:
        kernel.attributes.put(CROWDED, "true")
        reason = (
            f"loaded data needs over {_REGISTERS} registers at once, so LLVM's simpler allocator "
            "was used; load smaller tiles, or spread them over more waves"
        )
        findings.fallbacks.append(Fallback(reason, ()))
