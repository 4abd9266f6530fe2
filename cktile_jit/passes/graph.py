"""The flow of control and of values in an LLVM function."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llvmlite import ir

from cktile_jit import graphs


class Graph:
    """Its reachable blocks, each after those that lead to it other than by a back edge."""

    def __init__(self, function: ir.Function) -> None:
        self.entry = function.entry_basic_block
        every = {block: _successors(block.terminator) for block in function.blocks}
        self.successors = {block: every[block] for block in graphs.reverse_postorder(every)}
        self.predecessors = graphs.predecessors(self.successors)
        places = {block: place for place, block in enumerate(self.successors)}
        self.loop_headers = {
            way
            for block, ways in self.successors.items()
            for way in ways
            if places[way] <= places[block]
        }

    def start_of_run(self, block: ir.Block) -> ir.Block:
        """The first of the blocks that LLVM will merge with this one."""
        while len(sources := self.predecessors[block]) == 1 == len(self.successors[sources[0]]):
            block = sources[0]
        return block


def _successors(terminator: ir.Instruction) -> list[ir.Block]:
    if isinstance(terminator, ir.SwitchInstr):
        return [terminator.default, *(block for _, block in terminator.cases)]
    return [operand for operand in terminator.operands if isinstance(operand, ir.Block)]


def sources(values: Iterable[ir.Value]) -> Iterator[ir.Value]:
    """These values, all that they are made from, and the code of the functions that they call."""
    pending, seen = list(values), set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, ir.Function):
            pending += [each for block in value.blocks for each in block.instructions]
        elif isinstance(value, ir.PhiInstr):
            pending += [incoming for incoming, _ in value.incomings]
        elif isinstance(value, ir.Instruction):
            pending += value.operands
