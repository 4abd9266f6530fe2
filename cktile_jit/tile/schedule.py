"""Control of instruction order and occupancy. On targets without such hints, they vanish."""

from __future__ import annotations

from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import call
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import schedule
from cktile_jit.intrinsics.schedule import InstructionClass
from cktile_jit.layout.arguments import as_int


def sched_barrier(may_cross: InstructionClass = InstructionClass.NONE) -> None:
    """The scheduler moves only instructions of these classes across this point."""
    call(schedule.sched_barrier(as_int(may_cross, "the mask")))


def sched_group_barrier(classes: InstructionClass, size: int, sync_id: int = 0) -> None:
    """Make a group of `size` earlier instructions. Groups of one `sync_id` are issued in order."""
    arguments = as_int(classes, "the mask"), as_int(size, "the size"), as_int(sync_id, "sync_id")
    call(schedule.sched_group_barrier(*arguments))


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
