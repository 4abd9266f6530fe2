"""Gives NVIDIA's barriers their cheaper form where the block is known to meet at each as one.

`barrier.sync` counts arrivals, as AMD's `s_barrier` does, so waves may meet at different ones.
`bar.sync` promises that all the block's threads run the very same instruction.
"""

from __future__ import annotations

from itertools import pairwise

from llvmlite import ir

from cktile_jit.emit.effects import Barrier, Mark
from cktile_jit.emit.uniformity import Uniform
from cktile_jit.intrinsics import llvm, sync


def align_barriers(kernel: ir.Function) -> None:
    """All or none: after one that only some waves reach, the block is out of step at the rest."""
    calls = [
        (block, call, following)
        for function in kernel.module.functions
        for block in function.blocks
        for call, following in pairwise(block.instructions)
        if isinstance(call, ir.CallInstr) and getattr(call.callee, "name", "") == sync.COUNTING
    ]
    if all(_whole_block_is_at(following) for _, _, following in calls):
        for block, call, _ in calls:
            aligned = llvm.call(ir.IRBuilder(ir.Block(kernel)), sync.ALIGNED, llvm.VOID)
            aligned.parent, aligned.metadata = block, call.metadata
            block.instructions[block.instructions.index(call)] = aligned


def _whole_block_is_at(mark: ir.Instruction) -> bool:
    """A barrier that a user's Numba function holds has no mark, and may be anywhere."""
    is_marked = isinstance(mark, Mark) and isinstance(mark.effect, Barrier)
    return is_marked and mark.uniform is Uniform.IN_BLOCK
