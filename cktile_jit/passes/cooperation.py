"""Keeps the instructions in which lanes cooperate under the mask that the source gives them.

Those that LLVM might sink into a branch come with an anchor. An anchor also holds back the
scheduler, so each one that the result's other uses make needless is dropped here. Then notes tell
`check_assembly` under which masks such instructions belong.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache

from llvmlite import ir

from cktile_jit.intrinsics import pins
from cktile_jit.intrinsics.llvm import VOID, Verbatim
from cktile_jit.module import ASSERT_SYMBOL, PRINT_SYMBOL, Note
from cktile_jit.passes.graph import Graph

#: By name, so that users' own intrinsics count. Their Numba functions may hold anything.
_COOPERATIVE = re.compile(
    r"cktile\.numba\.|llvm\.amdgcn\.(mfma|smfmac|wmma|swmmac|permlane|\w+\.dpp|wave\.reduce"
    r"|ds\.(swizzle|b?permute|read\.tr)|global\.load\.tr)"
)
_ANCHORED = re.compile(r"llvm\.amdgcn\.(mfma|wmma|permlane)")
#: Calls that leave no code behind, and so hold nothing in place.
_VANISHING = (ASSERT_SYMBOL, PRINT_SYMBOL, "llvm.assume")
_EVERY_BLOCK = -1


def keep_lanes_together(kernel: ir.Function) -> None:
    for function in kernel.module.functions:
        if function.is_declaration:
            continue
        graph = Graph(function)
        if blocks := [block for block in graph.order if any(map(_cooperates, block.instructions))]:
            if function is kernel:  # Only here are all of a result's uses in sight.
                _drop_needless_anchors(graph)
            _add_notes(graph, blocks)


def _callee(instruction: ir.Instruction) -> str:
    return getattr(instruction.callee, "name", "") if isinstance(instruction, ir.CallInstr) else ""


def _cooperates(instruction: ir.Instruction) -> bool:
    is_assembly = isinstance(getattr(instruction, "callee", None), ir.InlineAsm)
    return is_assembly or bool(_COOPERATIVE.match(_callee(instruction)))


def _drop_needless_anchors(graph: Graph) -> None:
    """An instruction can sink no further than the deepest block that dominates all its uses."""
    if not any(pins.is_anchor(each) for block in graph.order for each in block.instructions):
        return
    dominators, always_leads = graph.dominators, cache(graph.always_leads)
    # For each value that may be used, the blocks that dominate all the uses that are sure to stay.
    above: dict[ir.Value, int] = {}

    def use(values: Iterable[ir.Value], place: int) -> None:
        for value in values:
            if isinstance(value, ir.Instruction):
                above[value] = above.get(value, _EVERY_BLOCK) & place

    for block in graph.order:
        for phi in _phis(block):
            for value, source in phi.incomings:
                is_real = len(phi.incomings) > 1 and source in dominators
                use([value], dominators[source] if is_real else _EVERY_BLOCK)

    for block in reversed(graph.order):
        kept = []
        for instruction in reversed(block.instructions):
            if pins.is_anchor(instruction):
                uses = above.get(_anchored(instruction))
                if uses is None or (uses > 0 and always_leads(block, graph.deepest(uses))):
                    continue
                kept.append(instruction)
            if instruction is block.terminator or _callee(instruction) in _VANISHING:
                use(instruction.operands, _EVERY_BLOCK)
            elif instruction.type == VOID:
                use(instruction.operands, dominators[block])
            elif instruction in above or _may_have_effects(instruction):
                use(instruction.operands, above.get(instruction, _EVERY_BLOCK))
        # At the end of its block, an anchor has nothing left to hold back.
        *body, terminator = (each for each in block.instructions if not pins.is_anchor(each))
        block.instructions[:] = [*body, *reversed(kept), terminator]


def _may_have_effects(instruction: ir.Instruction) -> bool:
    is_opaque = isinstance(instruction, ir.CallInstr | Verbatim)
    return is_opaque and not _ANCHORED.match(_callee(instruction))


def _anchored(anchor: ir.Instruction) -> ir.Instruction:
    (word,) = anchor.operands
    return word if isinstance(word, ir.CallInstr) else word.operands[0]


def _add_notes(graph: Graph, blocks: list[ir.Block]) -> None:
    """One note a run of blocks, at its top, where it holds back nothing either."""
    for block in dict.fromkeys(map(graph.start_of_run, blocks)):
        if block is not graph.entry:
            builder = ir.IRBuilder()
            builder.position_before(block.instructions[len(_phis(block))])
            pins.note(builder, Note.LANES_COOPERATE)


def _phis(block: ir.Block) -> list[ir.PhiInstr]:
    return [each for each in block.instructions if isinstance(each, ir.PhiInstr)]
