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
from numba import types

from cktile_jit.dtypes import int32
from cktile_jit.intrinsics import lanes, sync
from cktile_jit.intrinsics.llvm import I32
from cktile_jit.passes.graph import Graph
from cktile_jit.staging import context
from cktile_jit.staging.trace import current_trace
from cktile_jit.staging.values import Scalar


def lanes_here() -> Scalar:
    """A mask of lanes that are sure to run the code now being staged with this one."""
    trace = current_trace()
    if not trace.findings.masks:
        trace.findings.last_steps.append(_connect_masks)
    block = trace.builder.block
    mask = _mask_in(block)
    trace.builder.position_at_end(block)
    return Scalar(mask, int32)


def _mask_in(block: ir.Block) -> ir.PhiInstr:
    trace = current_trace()
    if block not in trace.findings.masks:
        trace.builder.position_at_start(block)
        trace.findings.masks[block] = trace.builder.phi(I32)
    return trace.findings.masks[block]


def _connect_masks() -> None:
    trace = current_trace()
    masks, predecessors = trace.findings.masks, Graph(trace.function).predecessors
    pending, split = list(masks), cache(_split)

    def needed_in(block: ir.Block) -> ir.Value:
        if block is trace.function.entry_basic_block:
            return I32(-1)
        if block not in masks:
            pending.append(block)
        return _mask_in(block)

    for block in pending:
        for source in predecessors[block]:
            mask = needed_in(trace.reunions.get(block, source))
            if source.terminator in trace.partings:
                mask = split(source.terminator, mask)[block]
            masks[block].add_incoming(mask, source)


def _split(branch: ir.Instruction, mask: ir.Value) -> dict[ir.Block, ir.Value]:
    """The mask of each arm. The fence comes while the lanes of both can still meet."""
    trace, (condition, then, otherwise) = current_trace(), branch.operands
    target, builder = trace.target, trace.builder
    builder.position_before(branch)
    builder.debug_metadata = branch.metadata.get("dbg")
    context.lower(target, builder, sync.partial_wave_fence, [types.int32], [mask])
    kinds = types.int32, types.boolean
    _, taken = context.lower(target, builder, lanes.ballot, kinds, [mask, condition])
    return {then: taken, otherwise: builder.xor(mask, taken)}
