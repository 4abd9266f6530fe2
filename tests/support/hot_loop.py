"""What the hot loop of AMDGPU assembly issues."""

from __future__ import annotations

import re
from collections.abc import Sequence

_MATRIX = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")
_INSTRUCTION = re.compile(r"(v|s|ds|buffer|global|flat|scratch)_\w+(?=\s|$)")
_LOAD = re.compile(r"(buffer|global)_load")
_LOADS_LEFT = re.compile(r"vmcnt\((\d+)\)|s_wait_loadcnt (\w+)|s_wait_loadcnt_dscnt (\w+)")


def hot_loop(asm: str) -> list[str]:
    """The shortest loop among those with most matrix instructions; with no loop, everything."""
    lines: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in asm.split(".Lfunc_end")[0].splitlines():
        text = line.split(";")[0].strip()
        if text.endswith(":"):
            labels[text[:-1]] = len(lines)
        elif found := _INSTRUCTION.match(text):
            lines.append(text)
            if "branch" in found[0] and text.split()[-1] in labels:
                loops.append(lines[labels[text.split()[-1]] :])
    return max(loops or [lines], key=lambda loop: (len(matrix_shapes(loop)), -len(loop)))


def matrix_shapes(lines: Sequence[str]) -> list[tuple[int, ...]]:
    """(m, n, k) of each matrix instruction."""
    return [tuple(map(int, found.groups())) for line in lines if (found := _MATRIX.match(line))]


def steps_per_pass(loop: Sequence[str], block: Sequence[int], waves: int) -> float:
    """How many K steps of a GEMM one pass of its loop covers."""
    work = sum(m * n * k for m, n, k in matrix_shapes(loop))
    return work * waves / (block[0] * block[1] * block[2])


def load_lead(asm: str, block: Sequence[int], waves: int) -> float:
    """The least matrix work, in K steps, between a global load and the wait that covers it."""
    loop = hot_loop(asm)
    issued, in_flight, leads = 0, list[int](), []
    for line in loop * 8:
        if _MATRIX.match(line):
            issued += 1
        elif _LOAD.match(line):
            in_flight.append(issued)
        elif wait := _LOADS_LEFT.search(line):
            left = int(wait[3], 0) >> 8 if wait[3] else int(wait[1] or wait[2], 0)
            while len(in_flight) > left:
                leads.append(issued - in_flight.pop(0))
    return min(leads) / len(matrix_shapes(loop)) * steps_per_pass(loop, block, waves)
