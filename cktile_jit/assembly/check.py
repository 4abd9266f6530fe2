"""Runs the searches over a kernel's assembly."""

from __future__ import annotations

import re
from typing import NamedTuple

from cktile_jit.assembly.counters import find_missing_waits
from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.legible import find_illegible
from cktile_jit.assembly.masks import find_lanes_off
from cktile_jit.assembly.reader import read_assembly
from cktile_jit.assembly.registers import find_misread_operands
from cktile_jit.assembly.rules import Finding, Hazard, rules_of
from cktile_jit.assembly.spacing import find_short_gaps
from cktile_jit.errors import TileError
from cktile_jit.module import NOTE, Note
from cktile_jit.targets import TARGETS, Target, get_target

_STATED_TARGET = re.compile(r'\.amdgcn_target "[\w.-]*-(gfx[\w-]+)')
#: The most wait states that one `s_nop` gives on every CDNA.
_LONGEST_NOP = 8


class Checked(NamedTuple):
    assembly: str
    hazards: list[Hazard]


def check_assembly(asm: str, target: str | Target) -> list[Hazard]:
    """The hazards in AMDGPU assembly, in order of their lines; empty if there are none.

    It takes any compiler's assembly, or what `llvm-objdump -d` prints, and follows every path
    through it. A *wait state* is one issued instruction, or one cycle of an `s_nop`; the hardware
    needs a set number of them between certain instructions. The rules are:

    - `load-wait`: a register is read or overwritten before the wait for the load that fills it.
    - `barrier-wait`: an LDS access is in flight at a barrier. For `block_sync` on RDNA a global
      access counts too, and at a release to other blocks, any access or write-back.
    - `copy-wait`: more copies to LDS are in flight than `async_load_wait` allows.
    - `lane-mask`: a matrix or cross-lane instruction runs with fewer lanes than the source gave it.
    - `matrix-spacing`: too few wait states stand before or after a matrix instruction.
    - `store-data`: the data of a 12- or 16-byte store is overwritten too soon.
    - `spacing`: DPP, a permlane, `readlane`, a transcendental, `m0`, or two fp4 conversions into
      one register have too few wait states.
    - `scale-register`: a scaled MFMA's scale is not in a vector register.
    - `block-id`: on RDNA4, block y is read with z in its upper half.
    - `illegible`: there are macros, symbolic registers or counts, or a jump with no label. Nothing
      else is then checked, and this function raises a `TileError`.

    In a kernel's own `.asm`, comments that start with `; cktile:` say what each barrier promises
    and where the source lets lanes be off. In other assembly, a barrier need only finish LDS
    stores, and any cross-lane instruction under a narrowed mask is reported.

    It does not check RDNA's `s_wait_alu`, nor CDNA's other wait states, such as those between a
    comparison and the use of its mask. It misses an instruction that has sunk into a branch that
    has cross-lane instructions or Numba functions of its own. Once a saved mask has been copied or
    spilled, it takes all lanes to be on.
    """
    hazards = _as_hazards(*_search(asm, get_target(target)))
    if hazards and (first := hazards[0]).rule == "illegible":
        raise TileError(
            f"cannot check line {first.line} for {target}: `{first.instruction}` {first.detail}. "
            "Pass the whole of a compiler's output, or assemble this and pass its disassembly"
        )
    return hazards


def pad_and_check(asm: str, target: Target) -> Checked:
    """The assembly with the wait states that LLVM left out, and the hazards that remain.

    LLVM forgets a product 19 states back (llvm#222040), takes any two products on one accumulator
    for a chain (llvm#218363), and where two paths lead from a product to its use, may count along
    the longer. A module has no way to ask for those states.
    """
    code, findings = _search(asm, target)
    missing: dict[int, int] = {}
    for finding in findings:
        instruction = code.instructions[finding.at]
        if finding.short_by and not instruction.inline:
            missing[instruction.line] = max(missing.get(instruction.line, 0), finding.short_by)
    if not missing:
        return Checked(asm, _as_hazards(code, findings))
    lines = asm.splitlines(keepends=True)
    for line, states in missing.items():
        lines[line - 1] = _padding(states, target) + lines[line - 1]
    padded = "".join(lines)
    return Checked(padded, _as_hazards(*_search(padded, target)))


def _padding(states: int, target: Target) -> str:
    if rules_of(target).spacers == "v_":
        nops = ["v_nop"] * states
    else:
        nops = [f"s_nop {min(left, _LONGEST_NOP) - 1}" for left in range(states, 0, -_LONGEST_NOP)]
    return "".join(f"\t{line}\n" for line in (NOTE + Note.PADDING, *nops))


def _search(asm: str, target: Target) -> tuple[Code, list[Finding]]:
    rules = rules_of(target)
    if not isinstance(asm, str):
        raise TileError(f"the assembly must be text, such as a kernel's `.asm`, not {type(asm)}")
    stated = _STATED_TARGET.findall(asm)
    if stated[1:]:
        raise TileError(
            f"this text joins {len(stated)} files, whose labels clash; check each alone"
        )
    for name in set(stated) - {target.name}:
        if name not in TARGETS or TARGETS[name].family != target.family:
            raise TileError(f"this assembly is for {name}, whose rules are not those of {target}")
    code = Code(read_assembly(asm, target, with_notes=True))
    return code, list(find_illegible(code, rules)) or [
        *find_missing_waits(code, rules),
        *find_lanes_off(code),
        *find_short_gaps(code, rules),
        *find_misread_operands(code, rules),
    ]


def _as_hazards(code: Code, findings: list[Finding]) -> list[Hazard]:
    return [
        Hazard(rule, code.instructions[at].line, code.instructions[at].text, detail, source)
        for rule, at, detail, source, _ in sorted(findings, key=lambda finding: finding.at)
    ]
