"""Carries a state from mark to mark round the graph, and then emits code at each."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from llvmlite import ir

from cktile_jit import graphs
from cktile_jit.emit.effects import Mark
from cktile_jit.emit.trace import current_trace
from cktile_jit.passes.graph import Graph

State = TypeVar("State")
Need = TypeVar("Need")


def marks_in(graph: Graph) -> dict[ir.Block, list[Mark]]:
    return {
        block: [each for each in block.instructions if isinstance(each, Mark)]
        for block in graph.successors
    }


def needs(
    graph: Graph,
    initial: State,
    step: Callable[[Mark, State], tuple[State, Need | None]],
    merge: Callable[[State, State], State],
    enter: Callable[[ir.Block, State], State] = lambda _, state: state,
) -> dict[Mark, Need | None]:
    """What `step` asks for at each mark, in the state that covers every path to it."""
    marks, found = marks_in(graph), {}

    def run(block: ir.Block, state: State) -> State:
        state = enter(block, state)
        for mark in marks[block]:
            state, found[mark] = step(mark, state)
        return state

    graphs.settle(graph.successors, {graph.entry: initial}, run, merge)
    return found


def emit_before(wanted: dict[Mark, Need | None], emit: Callable[[Mark, Need], None]) -> None:
    builder = current_trace().builder
    for block in dict.fromkeys(mark.parent for mark, need in wanted.items() if need is not None):
        # The block is written out again, since each insertion would search it.
        instructions, block.instructions = block.instructions, []
        for instruction in instructions:
            if (need := wanted.get(instruction)) is not None:
                builder.position_at_end(block)
                builder.debug_metadata = instruction.metadata["dbg"]
                emit(instruction, need)
            block.instructions.append(instruction)


def remove_marks(kernel: ir.Function) -> None:
    for block in kernel.blocks:
        block.instructions = [each for each in block.instructions if not isinstance(each, Mark)]
