"""Which threads run the code that is being emitted, and branches of the compiler's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from cktile_jit.emit.trace import Region, current_trace
from cktile_jit.emit.uniformity import Uniform, uniformity
from cktile_jit.emit.values import Scalar, in_registers


def control_uniformity() -> Uniform:
    """Among which threads all are here if any is."""
    regions = current_trace().regions
    # A path that has jumped away took the uniformity of its time, so the latest has the least.
    left = (region.edges[-1] for region in regions if region.edges and region.kind != "if")
    return uniformity(*regions, *left)


def is_divergent() -> bool:
    """Whether some of the wave's lanes may be inactive here."""
    return not control_uniformity()


def loop_uniformity() -> Uniform:
    """Among which threads all leave the loops round this at once, and so with the same values."""
    return uniformity(*_loops())


def is_conditional() -> bool:
    """Whether a run-time test of the user's decides if the code now being staged runs."""
    regions = current_trace().regions
    return any(each.kind == "if" or (each.edges and each.kind != "done") for each in regions)


def innermost_loop() -> Region | None:
    """The run-time loop that control is directly inside."""
    return next(reversed(_loops()), None)


def loop_depth() -> int:
    """How many run-time loops control is inside."""
    return len(_loops())


def _loops() -> list[Region]:
    return [region for region in current_trace().regions if region.kind == "loop"]


def fork(
    condition: Any,
    then: Callable[[], Any],
    otherwise: Callable[[], Any] = list,
    *,
    is_likely: bool = False,
) -> list[Any]:
    """A branch of the compiler's own. Its arms change no Python state, and give lists of packs.

    If the condition differs between lanes, they must hold no fence or cross-lane instruction.
    """
    if not isinstance(condition, Scalar):
        return (then() if condition else otherwise()) or []
    trace = current_trace()
    builder, start = trace.builder, trace.builder.block
    blocks = [trace.new_block(name, [start]) for name in ("then", "else", "join")]
    choice = builder.cbranch(condition.ir, *blocks[:2])
    if is_likely:
        choice.set_weights([2000, 1])
    ends = []
    for block, arm in zip(blocks, (then, otherwise), strict=False):
        builder.position_at_end(block)
        packs = arm() or []
        ends.append((builder.block, [pack.ir for pack in packs]))
        builder.branch(blocks[2])
    builder.position_at_end(blocks[2])
    phis = [builder.phi(value.type) for value in ends[0][1]]
    for block, values in ends:
        connect(phis, values, block)
    return [in_registers(phi, x.dtype, x.count) for phi, x in zip(phis, packs, strict=True)]


def connect(phis: Sequence[ir.PhiInstr], operands: Sequence[ir.Value], source: ir.Block) -> None:
    for phi, operand in zip(phis, operands, strict=True):
        phi.add_incoming(operand, source)
