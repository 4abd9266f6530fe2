"""Accesses to global memory: confined to their array, checked, and counted."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.sim.native import (
    Value,
    Variable,
    repeat_while,
    select,
    set_bits,
    span,
    when,
)
from cktile_jit.sim.program import Kind, Program, Register
from cktile_jit.sim.routines import polls, sharing
from cktile_jit.sim.routines.memory import Access, Mode, idle_address
from cktile_jit.sim.state import NOWHERE, Axis, Fault, Machine, Region, Row, Wave, words

#: Bytes in a cache line, for the profile.
LINE_BYTES = 128
#: Slots in the set of lines that an instruction has touched: twice as many as a wave has lanes.
LINE_SLOTS = 128


@contextmanager
def accessing(
    program: Program, addresses: Register, access: Access, counted: bool = True
) -> Iterator[Register]:
    """For the steps that move the data: each lane's address if it is allowed, or a harmless one."""
    event = program.event(Kind.GLOBAL if counted else Kind.OTHER, access.mode.value, access)
    argument = program.site.argument if counted else None
    regions = (0, NOWHERE) if argument is None else (argument, argument + 1)
    operands = addresses, event, *regions, access.nbytes, access.alignment
    (located,) = program.produce(_confine, (8,), *operands, mode=access.mode, checks=program.checks)
    if not counted:
        yield located
        return
    program.run(_count_lines, addresses, event, regions[0])
    checking = sharing.checking(program, located, event, regions, access)
    with checking if program.checks else nullcontext():
        yield located
    polls.watch(program, located, access, in_lds=False)


def _confine(
    wave: Wave,
    result: Row,
    addresses: Row,
    event: Value,
    first_region: Value,
    end_region: Value,
    nbytes: Value,
    alignment: Value,
    *,
    mode: Mode,
    checks: bool,
) -> None:
    machine, idle = wave.machine, idle_address(wave, mode)
    end_region = select(end_region == NOWHERE, machine.region_count, end_region)
    for chunk in wave.chunks():
        result[chunk] = idle
    for lane in set_bits(_accessing_lanes(wave, addresses)):
        address = addresses[lane]
        # The host cannot do a misaligned atomic, so that is a fault even with checks off.
        if checks or mode is Mode.ATOMIC:
            with when(address & alignment - 1 != 0):
                wave.fail(Fault.MISALIGNED, event, lane, address)
        for index in span(first_region, end_region):
            region = Region(machine.regions, index)
            offset = address - region.low
            inside = (offset < region.nbytes) & (offset + nbytes <= region.nbytes)
            allowed = inside if mode is Mode.READ else inside & (region.writable != 0)
            with when(allowed), when(_avoids_gaps(region, offset, nbytes)):
                result[lane] = address
        if checks:
            with when(result[lane] == idle):
                wave.fail(Fault.OUTSIDE_ARRAY, event, lane, address)


def _accessing_lanes(wave: Wave, addresses: Row) -> Value:
    return wave.lanes_where(lambda chunk: addresses[chunk] != NOWHERE) & wave.active


def _avoids_gaps(region: Region, offset: Value, nbytes: Value) -> Value:
    rest, hits = Variable(offset), Variable(Value("i1", "true"))
    for number in span(0, region.axis_count):
        axis = Axis(region.axes, number)
        index = rest.value // axis.stride
        rest.value -= index * axis.stride
        hits.value &= index < axis.length
    return hits.value & (rest.value + nbytes <= region.run_bytes)


def _count_lines(wave: Wave, addresses: Row, event: Value, region: Value) -> None:
    """An array is taken to start a line, as on a GPU, wherever the host happens to have put it."""
    machine, counter = wave.machine, wave.counter(event)
    origin = Region(machine.regions, region).low & -MAX_ACCESS_BYTES
    machine.tick += 1
    lanes, distinct, trail = Variable(0), Variable(0), Variable(wave.trail)
    for lane in set_bits(_accessing_lanes(wave, addresses)):
        lanes.value += 1
        trail.value += addresses[lane]
        distinct.value += _add_line(machine, (addresses[lane] - origin) // LINE_BYTES).resized(64)
    wave.trail = trail.value
    counter.executions += 1
    counter.lanes += lanes.value
    counter.cost += distinct.value


def _add_line(machine: Machine, line: Value) -> Value:
    """Whether the line is new to a set that has Fibonacci hashing and linear probing."""
    ticks, lines = words(machine.seen_lines), words(machine.seen_lines + 8 * LINE_SLOTS)
    tick, slot = machine.tick, Variable((line * 0x9E3779B1 >> 25) % LINE_SLOTS)
    for _ in repeat_while(lambda: (ticks[slot.value] == tick) & (lines[slot.value] != line)):
        slot.value = (slot.value + 1) % LINE_SLOTS
    is_new = ticks[slot.value] != tick
    ticks[slot.value], lines[slot.value] = tick, line
    return is_new
