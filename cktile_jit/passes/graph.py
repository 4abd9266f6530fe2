"""The control-flow graph of an LLVM function."""

from __future__ import annotations

from functools import cached_property

from llvmlite import ir


class Graph:
    """A set of blocks is an integer, with a bit for each place in `order`."""

    def __init__(self, function: ir.Function) -> None:
        self.entry = function.entry_basic_block
        self.successors = {block: _successors(block.terminator) for block in function.blocks}
        self.predecessors: dict[ir.Block, list[ir.Block]] = {b: [] for b in function.blocks}
        for block, successors in self.successors.items():
            for successor in successors:
                self.predecessors[successor].append(block)

    @cached_property
    def order(self) -> list[ir.Block]:
        """The reachable blocks, each after those that lead to it other than by a back edge."""
        seen, finished = {self.entry}, []
        path = [(self.entry, iter(self.successors[self.entry]))]
        while path:
            block = next((block for block in path[-1][1] if block not in seen), None)
            if block is None:
                finished.append(path.pop()[0])
            else:
                seen.add(block)
                path.append((block, iter(self.successors[block])))
        return finished[::-1]

    @cached_property
    def dominators(self) -> dict[ir.Block, int]:
        """The blocks on every path to each. Python's loops have one entry, so one pass does."""
        found: dict[ir.Block, int] = {}
        for place, block in enumerate(self.order):
            common = -1 if place else 0
            for predecessor in self.predecessors[block]:
                common &= found.get(predecessor, -1)
            found[block] = common | 1 << place
        return found

    def deepest(self, dominators: int) -> ir.Block:
        return self.order[dominators.bit_length() - 1]

    def always_leads(self, start: ir.Block, end: ir.Block) -> bool:
        """Whether a thread that runs `start` gets to `end` before it returns or comes round."""
        seen, pending = {end}, [start] * (start is not end)
        while pending:
            successors = self.successors[pending.pop()]
            if not successors or start in successors:
                return False
            pending += [block for block in successors if block not in seen]
            seen.update(successors)
        return True

    def start_of_run(self, block: ir.Block) -> ir.Block:
        """The first of the blocks that LLVM will merge with this one."""
        while len(sources := self.predecessors[block]) == 1 == len(self.successors[sources[0]]):
            block = sources[0]
        return block


def _successors(terminator: ir.Instruction) -> list[ir.Block]:
    if isinstance(terminator, ir.SwitchInstr):
        return [terminator.default, *(block for _, block in terminator.cases)]
    return [operand for operand in terminator.operands if isinstance(operand, ir.Block)]
