"""Keeps the instructions in which lanes cooperate under the mask that the source gives them.

Those that LLVM might sink into a branch come with an anchor. An anchor also holds back the
scheduler, so needless ones are dropped here, and the rest moved out of its way. Then notes tell
`check_assembly` under which masks such instructions belong.
"""

from __future__ import annotations

import re

from llvmlite import ir

from cktile_jit.intrinsics import pins
from cktile_jit.module import NUMBA_PREFIX, Note
from cktile_jit.passes.graph import Graph

#: By name, so that users' own intrinsics count.
_COOPERATIVE = re.compile(
    r"llvm\.amdgcn\.(mfma|smfmac|wmma|swmmac|permlane|\w+\.dpp|wave\.reduce"
    r"|ds\.(swizzle|b?permute|read\.tr)|global\.load\.tr)"
)


def keep_lanes_together(kernel: ir.Function) -> None:
    for function in kernel.module.functions:
        if not function.is_declaration:
            graph = Graph(function)
            blocks = [each for each in graph.successors if any(map(_cooperates, each.instructions))]
            if anchored := [each for each in blocks if any(map(pins.is_anchor, each.instructions))]:
                leaving = _used_elsewhere(function)
                for block in anchored:
                    _thin_anchors(block, leaving)
            _add_notes(graph, blocks)


def _callee(instruction: ir.Instruction) -> str:
    return getattr(instruction.callee, "name", "") if isinstance(instruction, ir.CallInstr) else ""


def _cooperates(instruction: ir.Instruction) -> bool:
    is_assembly = isinstance(getattr(instruction, "callee", None), ir.InlineAsm)
    name = _callee(instruction)
    return is_assembly or name.startswith(NUMBA_PREFIX) or bool(_COOPERATIVE.match(name))


def _used_elsewhere(function: ir.Function) -> set[ir.Value]:
    """The instructions that a branch, a phi or another block uses."""
    found: set[ir.Value] = set()
    for block in function.blocks:
        own = set(block.instructions)
        for user in block.instructions:
            if isinstance(user, ir.PhiInstr):
                operands, at_home = [value for value, _ in user.incomings], set()
            else:
                operands, at_home = user.operands, set() if user is block.terminator else own
            found |= {each for each in operands if isinstance(each, ir.Instruction)} - at_home
    return found


def _thin_anchors(block: ir.Block, leaving: set[ir.Value]) -> None:
    """An instruction needs no anchor if nothing made of its result leaves the block.

    A use at home proves nothing, since LLVM may fold it away. Another such instruction does not
    follow its own users, and so draws nothing after it.
    """
    body: list[ir.Instruction] = []
    anchors: list[ir.Instruction] = []
    for instruction in reversed(block.instructions[:-1]):
        (anchors if pins.is_anchor(instruction) else body).append(instruction)
        if instruction in leaving and not _COOPERATIVE.match(_callee(instruction)):
            leaving.update(
                each for each in instruction.operands if isinstance(each, ir.Instruction)
            )
    needed = [anchor for anchor in anchors if _anchored(anchor) in leaving]
    block.instructions[:-1] = _with_anchors(body[::-1], needed[::-1])


def _with_anchors(
    body: list[ir.Instruction], anchors: list[ir.Instruction]
) -> list[ir.Instruction]:
    """Anchors go where they hold nothing back: at the end, or beside a pin after their value's use.

    The second frees the registers of a result that the block has finished with.
    """
    unused = {_anchored(anchor): anchor for anchor in anchors}
    words = {anchor.operands[0] for anchor in anchors}
    placed: list[ir.Instruction] = []
    ready: list[ir.Instruction] = []
    for instruction in body:
        if pins.is_use(instruction):
            placed += ready
            ready = []
        elif instruction not in words:
            operands = (x for x in instruction.operands if isinstance(x, ir.Instruction))
            ready += [unused.pop(each) for each in operands if each in unused]
        placed.append(instruction)
    return [*placed, *ready, *unused.values()]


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
