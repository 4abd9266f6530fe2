"""Makes a load scalar if the wave agrees on its place, and nothing can have written there.

A scalar load leaves the vector loads in flight, but its cache sees none of the kernel's writes.
Two arguments may be one array, so a write to any of them on the way rules it out.
"""

from __future__ import annotations

import operator
import re

from llvmlite import ir

from cktile_jit import graphs
from cktile_jit.emit.trace import Findings
from cktile_jit.intrinsics import memory, pins
from cktile_jit.intrinsics.types import Space
from cktile_jit.module import NUMBA_PREFIX, Fallback
from cktile_jit.passes.graph import Graph

#: By their text, so that users' own intrinsics and Numba functions count.
_WRITES = re.compile(rf"store|atomic|cmpxchg|{re.escape(NUMBA_PREFIX)}|~\{{memory\}}")
_REASON = "a write to global memory may come before this load, so it is a vector load"


def use_scalar_loads(graph: Graph, findings: Findings) -> None:
    if not (loads := findings.uniform_loads):
        return
    follows_a_write: dict[ir.Instruction, bool] = {}

    def run(block: ir.Block, has_written: bool) -> bool:
        for instruction in block.instructions:
            if instruction in loads:
                follows_a_write[instruction] = has_written
            has_written = has_written or _may_write(instruction)
        return has_written

    graphs.settle(graph.successors, {graph.entry: False}, run, operator.or_)
    for load, is_late in follows_a_write.items():
        if is_late or not loads[load].owners.isdisjoint(findings.writes):
            findings.fallbacks.append(Fallback(_REASON, loads[load].where))
        else:
            memory.make_scalar(load)
            _finish_before_writes(graph, load)


def _may_write(instruction: ir.Instruction) -> bool:
    callee = getattr(instruction, "callee", None)
    text = getattr(callee, "name", None) or getattr(callee, "constraint", instruction.opname)
    spaces = {
        getattr(x.type, "addrspace", None) for x in instruction.operands if hasattr(x, "type")
    }
    return bool(_WRITES.search(text)) and not (Space.LDS in spaces and Space.GLOBAL not in spaces)


def _finish_before_writes(graph: Graph, load: ir.Instruction) -> None:
    """LLVM takes a scalar load for a pure function, and so orders it with no store."""
    block = load.parent
    later = block.instructions[block.instructions.index(load) :]
    while (write := next(filter(_may_write, later), None)) is None:
        (following, *others) = graph.successors[block] or [None]
        if following is None or others or len(graph.predecessors[following]) > 1:
            break
        block, later = following, following.instructions
    builder = ir.IRBuilder()
    builder.position_before(write or block.terminator)
    builder.debug_metadata = load.metadata["dbg"]
    pins.needed_as_scalar(builder, load)
