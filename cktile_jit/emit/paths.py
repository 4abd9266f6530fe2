"""What is known on every path to the block that is being emitted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from cktile_jit.dtypes import DType
from cktile_jit.emit.facts import Facts, bounds_implied


class Paths:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder
        # Each block's own bit, and the bits of the blocks that dominate it.
        self._dominance: dict[ir.Block, tuple[int, int]] = {builder.block: (1, 1)}
        #: Comparisons of integers: the operation, and each side's value and type with its facts.
        self.comparisons: dict[ir.Value, tuple[Any, ...]] = {}
        #: The bounds that an integer has from a block onwards.
        self._tested: dict[tuple[ir.Value, DType], list[tuple[ir.Block, Facts]]] = {}

    def add(self, block: ir.Block, predecessors: Sequence[ir.Block]) -> None:
        own, dominators = 1 << len(self._dominance), -1
        for predecessor in predecessors:
            dominators &= self._dominance[predecessor][1]
        self._dominance[block] = own, dominators | own

    def continue_from(self, block: ir.Block) -> None:
        """The blocks that a call adds for itself count as one with `block`."""
        self._dominance.setdefault(self._builder.block, self._dominance[block])

    def has_passed(self, block: ir.Block) -> bool:
        """Whether every path to here goes through `block`."""
        return bool(self._dominance[block][0] & self._dominance[self._builder.block][1])

    def learn(self, condition: ir.Value, outcome: bool) -> None:
        """The present block is reached only if `condition` came out so."""
        if comparison := self.comparisons.get(condition):
            operation, (a, a_facts), (b, b_facts) = comparison
            bounds = bounds_implied(operation, outcome, a_facts, b_facts)
            for value, facts in zip((a, b), bounds, strict=True):
                if isinstance(value[0], ir.Instruction | ir.Argument):
                    self._tested.setdefault(value, []).append((self._builder.block, facts))

    def refined(self, value: ir.Value, dtype: DType, facts: Facts) -> Facts:
        """`facts`, with what `learn` was told of the value on the way here."""
        if not isinstance(value, ir.Constant):  # Those are slow to hash.
            # A value may be tested in each of many copies of a body; the last tests are the best.
            for block, (low, high, _) in self._tested.get((value, dtype), [])[-4:]:
                tighter = facts.in_type(dtype).within(low, high)
                if self.has_passed(block) and tighter.low <= tighter.high:
                    facts = tighter
        return facts

    def is_visible(self, value: ir.Value) -> bool:
        if not isinstance(value, ir.Instruction):
            return not isinstance(value, ir.Argument) or value.parent is self._builder.function
        if value.parent in self._dominance:
            return self.has_passed(value.parent)
        return (
            value.parent.parent is self._builder.function
        )  # A block inside a call, or another kernel's.
