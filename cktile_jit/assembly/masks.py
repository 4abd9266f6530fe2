"""Finds matrix and cross-lane instructions under a narrower mask than the source gave them.

Compiled code narrows EXEC and restores it in nested pairs, so the mask is followed as a stack of
narrowings. The module's notes say under which of them the source has such instructions.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.operands import EXEC, SCALARS
from cktile_jit.assembly.rules import Finding
from cktile_jit.families.schema.rules import COOPERATIVE
from cktile_jit.module import Note

_SOURCE = "llvm#142962, llvm#165602, llvm#178627"
_WIDENS = re.compile(r"s_or_(saveexec_)?b")


class _Narrowing(NamedTuple):
    at: int
    #: The scalar registers from which the wider mask may be restored.
    saved_in: int
    #: Set if it turns every lane on instead, as code for a whole wave does.
    is_whole: bool = False


Stack: TypeAlias = tuple[_Narrowing, ...]


def find_lanes_off(code: Code) -> Iterator[Finding]:
    cooperative = code.find(COOPERATIVE)
    changes = {
        at for at in code.find(r"s_|v_cmpx") if (each := code.operations[at]).writes & EXEC
        or each.reads & EXEC
    }  # fmt: skip
    if not cooperative or not any(code.operations[at].writes & EXEC for at in changes):
        return
    noted = [at for at, text in code.notes.items() if text == Note.LANES_COOPERATE]
    watched: dict[int, Stack] = dict.fromkeys([*cooperative, *noted], ())

    def run(block: range, stack: Stack) -> Stack:
        copies = 0
        for at in block:
            if at in watched:
                watched[at] = stack
            if at in changes:
                stack, copies = _after(code, block, at, stack, copies)
        return stack

    # A path that skips a branch meets one that took it before the mask is restored.
    all_lanes: Stack = ()
    code.settle(all_lanes, run, lambda known, arriving: max(known, arriving, key=len))
    # LLVM may hoist such an instruction, so a note speaks for the wider masks too.
    meant = {narrowing.at for at in noted for narrowing in watched[at]}
    for at in cooperative:
        for top in watched[at][-1:]:
            if not top.is_whole and top.at not in meant:
                cause = code.instructions[top.at]
                detail = f"runs with the lanes that `{cause.text}` of line {cause.line} leaves on"
                yield Finding("lane-mask", at, detail, _SOURCE)


def _after(code: Code, block: range, at: int, stack: Stack, copies: int) -> tuple[Stack, int]:
    """The stack after an instruction that uses EXEC, and where the block has just copied that."""
    name, operands, _, reads, writes = code.operations[at]
    sources, saved = reads & SCALARS & ~EXEC, writes & SCALARS & ~EXEC
    if not writes & EXEC:
        if name.startswith("s_xor") and stack:  # The lanes that wait for the `else`.
            stack = (*stack[:-1], stack[-1]._replace(saved_in=stack[-1].saved_in | saved))
        return stack, copies | saved if name.startswith("s_mov") else copies
    if operands[-1].strip() == "-1":
        return _pushed(stack, _Narrowing(at, saved | copies, is_whole=True)), 0
    restored = [depth for depth, each in enumerate(stack) if each.saved_in & sources]
    if name.startswith("s_mov") and _is_intersection(code, range(block.start, at), sources):
        return _pushed(stack, _Narrowing(at, copies)), 0
    if _WIDENS.match(name) or name.startswith("s_mov"):
        # From a register that was not followed, any mask may have come back.
        return stack[: restored[-1]] if restored else (), saved
    if restored and "saveexec" in name and not name.startswith("s_and_save"):  # `else`
        stack = stack[: restored[-1]]
    # A loop gathers the lanes that have left it, and an `else` those that it turns off.
    gathered = sources if name.startswith(("s_andn2_b", "s_and_not1_b", "s_xor_b")) else 0
    return _pushed(stack, _Narrowing(at, saved | copies | gathered)), 0


def _is_intersection(code: Code, before: range, registers: int) -> bool:
    writers = (code.operations[at] for at in reversed(before))
    return next((each.name for each in writers if each.writes & registers), "").startswith("s_and")


def _pushed(stack: Stack, narrowing: _Narrowing) -> Stack:
    """A loop's own narrowing is on the stack already when it comes round."""
    depth = next((n for n, each in enumerate(stack) if each.at == narrowing.at), len(stack))
    return (*stack[:depth], narrowing)
