"""Keeps the instructions in which lanes cooperate under the mask that the source gives them.

Those that LLVM might sink into a branch come with an anchor. An anchor also holds back the
scheduler, so needless ones are dropped here, and the rest moved out of its way. Then notes tell
`check_assembly` under which masks such instructions belong.
"""

from __future__ import annotations

import re

from llvmlite import ir

from cktile_jit.intrinsics import pins
from cktile_jit.intrinsics.llvm import VOID
from cktile_jit.module import ASSERT_SYMBOL, PRINT_SYMBOL, Note
from cktile_jit.passes.graph import Graph

#: By name, so that users' own intrinsics count. Their Numba functions may hold anything.
_COOPERATIVE = re.compile(
    r"cktile\.numba\.|llvm\.amdgcn\.(mfma|smfmac|wmma|swmmac|permlane|\w+\.dpp|wave\.reduce"
    r"|ds\.(swizzle|b?permute|read\.tr)|global\.load\.tr)"
)


def keep_lanes_together(kernel: ir.Function) -> None:
    for function in kernel.module.functions:
        if not function.is_declaration:
            graph = Graph(function)
            blocks = [each for each in graph.successors if any(map(_cooperates, each.instructions))]
            for block in blocks:
                _thin_anchors(block)
            _add_notes(graph, blocks)


def _callee(instruction: ir.Instruction) -> str:
    return getattr(instruction.callee, "name", "") if isinstance(instruction, ir.CallInstr) else ""


def _cooperates(instruction: ir.Instruction) -> bool:
    is_assembly = isinstance(getattr(instruction, "callee", None), ir.InlineAsm)
    return is_assembly or bool(_COOPERATIVE.match(_callee(instruction)))


def _thin_anchors(block: ir.Block) -> None:
    """An instruction needs no anchor if its result leads to a store or to another's anchor.

    Only uses in its own block count, since LLVM may merge or delete any branch.
    """
    held: set[ir.Value] = set()
    body, anchors = [], []
    for instruction in reversed(block.instructions[:-1]):
        if not pins.is_anchor(instruction):
            body.append(instruction)
        elif _anchored(instruction) not in held:
            anchors.append(instruction)
        else:
            continue
        if instruction in held or (instruction.type == VOID and not _vanishes(instruction)):
            held.update(each for each in instruction.operands if isinstance(each, ir.Instruction))
    # At the end of its block, an anchor has nothing left to hold back.
    block.instructions[:-1] = [*reversed(body), *reversed(anchors)]


def _vanishes(instruction: ir.Instruction) -> bool:
    return _callee(instruction) in (ASSERT_SYMBOL, PRINT_SYMBOL, "llvm.assume")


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
