"""Which lanes run a block together, on GPUs whose lanes are not in lockstep.

A lane there waits only for those that it names in a mask, and the hardware cannot say which they
are: `activemask` gives those that happen to be level. So the mask follows the branches:

    fence(all); low = ballot(all, lane < 16)
    if lane < 16:   fence(low)
    else:           fence(all ^ low)
    fence(all)                                  the reunion: every lane that parted gets here

Where paths meet without a reunion, as when some lanes have jumped further, each group keeps its own
mask. So a mask may lack lanes, but never names one that will not come.

Masks are phis, made backwards from the blocks that ask for one. Other branches cost nothing.
"""

from __future__ import annotations

from functools import cache

from llvmlite import ir

from cktile_jit.emit.lowering import lower
from cktile_jit.emit.trace import current_trace
from cktile_jit.intrinsics import lanes, sync
from cktile_jit.intrinsics.llvm import I32
from cktile_jit.passes.graph import Graph


class Masks:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._phis: dict[ir.Block, ir.PhiInstr] = {}
        self._unconnected: list[ir.Block] = []

    def of(self, block: ir.Block) -> ir.Value:
        """The lanes that are sure to run the block together."""
        if block is self._graph.entry:
            return I32(-1)
        if block not in self._phis:
            self._phis[block] = ir.PhiInstr(block, I32, "lanes")
            self._unconnected.append(block)
        return self._phis[block]

    def connect(self) -> None:
        trace, split = current_trace(), cache(_split)
        for block in self._unconnected:  # It grows on the way.
            block.instructions.insert(0, self._phis[block])
            for source in self._graph.predecessors[block]:
                mask = self.of(trace.reunions.get(block, source))
                if source.terminator in trace.partings:
                    mask = split(source.terminator, mask)[block]
                self._phis[block].add_incoming(mask, source)


def _split(branch: ir.Instruction, mask: ir.Value) -> dict[ir.Block, ir.Value]:
    """The mask of each arm. The fence comes while the lanes of both can still meet."""
    trace, (condition, then, otherwise) = current_trace(), branch.operands
    target, builder = trace.target, trace.builder
    builder.position_before(branch)
    builder.debug_metadata = branch.metadata.get("dbg")
    lower(target, builder, sync.partial_wave_fence, mask)
    taken = lower(target, builder, lanes.ballot, mask, condition)
    return {then: taken, otherwise: builder.xor(mask, taken)}
