"""Hints for AMD's compiler and hardware, from which the pipelines build their schedules.

On NVIDIA GPUs only `set_waves_per_eu` has an effect.
"""

from __future__ import annotations

import math
from typing import Any

from cktile_jit.dtypes import bit_width, int32
from cktile_jit.emit.registers import Registers
from cktile_jit.emit.rehearsal import not_rehearsed
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import as_scalar, call, describe
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import schedule
from cktile_jit.intrinsics.schedule import InstructionClass
from cktile_jit.layout.arguments import as_int
from cktile_jit.tile.tensor import DistributedTensor

#: A tile is pinned in runs of registers. Single ones would lie scattered among those of operands.
_RUN = 4


@not_rehearsed
def sched_barrier(may_cross: InstructionClass = InstructionClass.NONE) -> None:
    """The scheduler moves only instructions of these classes across this point."""
    call(schedule.sched_barrier(as_int(may_cross, "the mask")))


@not_rehearsed
def sched_group_barrier(classes: InstructionClass, size: int, sync_id: int = 0) -> None:
    """Make a group of `size` earlier instructions. Groups of one `sync_id` are issued in order."""
    arguments = as_int(classes, "the mask"), as_int(size, "the size"), as_int(sync_id, "sync_id")
    call(schedule.sched_group_barrier(*arguments))


@not_rehearsed
def sched_pin(*values: Any) -> None:
    """Have these tiles and scalars computed by this point.

    `sched_barrier` binds only the scheduler. Earlier passes move arithmetic towards its use.
    """
    for value in values:
        is_tile = isinstance(value, DistributedTensor)
        registers = value.registers if is_tile else Registers.of([as_scalar(value)])
        if len(registers) * bit_width(registers.dtype) % 32:
            raise TileError(f"only whole registers can be pinned, and {describe(value)} fills none")
        words = registers.viewed_as(int32)
        run = math.gcd(len(words), _RUN)
        for start in range(0, len(words), run):
            call(schedule.sched_pin(run), words.pack(range(start, start + run)))


def sched_idle(turns: int) -> None:
    """Issue nothing for 1 to 8 turns.

    A later instruction may need such wait states. Beside a matrix instruction they cost nothing.
    """
    call(schedule.nop(as_int(turns, "turns")))


def set_wave_priority(priority: int) -> None:
    """0 to 3. Among the waves of a SIMD, the one of highest priority issues first."""
    call(schedule.setprio(as_int(priority, "the priority")))


def set_waves_per_eu(waves: int) -> None:
    """Hold the kernel to few enough registers that a SIMD can run this many of its waves."""
    trace = current_trace()
    slots = trace.target.unit.wave_slots
    if as_int(waves, "waves", 1) > slots:
        raise TileError(f"a SIMD of {trace.target} runs at most {slots} waves, not {waves}")
    trace.findings.waves_per_eu = int(waves)
