"""Operands that a matrix instruction reads from LDS through a descriptor, and their races.

The product is worked out when it starts. On a GPU it may read at any time until it is waited for,
so each wave keeps a queue of its operands, and at the wait looks for writes that came in between.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cktile_jit.dtypes import DType
from cktile_jit.sim.native import (
    Field,
    Record,
    Value,
    load,
    repeat_while,
    select,
    span,
    store,
    when,
)
from cktile_jit.sim.program import Kind, Program, Register
from cktile_jit.sim.routines import races
from cktile_jit.sim.routines.floats import value_table
from cktile_jit.sim.state import Fault, Row, Wave

#: Every operand is this many bytes deep, and is read in pieces of 16.
_DEPTH_BYTES, _PIECE = 32, 16
#: If a wave has more operands in use, the checks take the oldest for done with.
_QUEUE_LENGTH = 128


class Operand(NamedTuple):
    """Rows from `first` of what a descriptor describes. Each wave of four may have its own."""

    descriptor: Register
    dtype: DType
    is_transposed: bool
    first: int
    rows: int
    by_wave: bool = False


class _Queue(Record):
    head, tail, committed = Field(), Field(), Field()

    def entry(self, number: Value) -> _InUse:
        return _InUse(self.address + self.dtype.itemsize, number % _QUEUE_LENGTH)


class _InUse(Record):
    descriptor, event, since = Field(), Field(), Field()
    first, rows, is_transposed, group = Field(16), Field(16), Field(32), Field()


def _pieces(
    descriptor: Value, first: Value, rows: Value, is_transposed: Value
) -> Iterator[tuple[Value, Value, Value]]:
    """The row and the 16-bit step along k at which each piece starts, and its offset in LDS."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) * _PIECE for at in (0, 16, 32))
    line_shift = 8 - (descriptor >> 62)
    for index in span(0, rows * (_DEPTH_BYTES // _PIECE)):
        flipped = is_transposed != 0
        row = select(flipped, index // 16 * 8, index // 2)
        k = select(flipped, index % 16, index % 2 * 8)
        line, along = select(flipped, k, first + row), select(flipped, first + row, k) * 2
        offset = start + line // 8 * stride + (line % 8 << line_shift)
        offset += (along >> line_shift) * leading + (along & (1 << line_shift) - 1)
        yield row, k, offset ^ offset >> 3 & (1 << line_shift) - _PIECE


def _lay_out(
    wave: Wave, descriptor: Row, event: Value, first: Value, each_wave: Value, rows: Value,
    matrix: Value, row_step: Value, k_step: Value, table: Value, *, size: int, is_transposed: bool,
) -> None:  # fmt: skip
    machine, first = wave.machine, first + wave.index % 4 * each_wave
    for row, k, offset in _pieces(descriptor[0], first, rows, rows.like(int(is_transposed))):
        with when((offset + _PIECE > machine.lds_bytes) | (descriptor[0] >> 62 == 0)):
            wave.fail(Fault.TRAP, event, rows.like(0))
        place = machine.matrices + (matrix + row * row_step + k * (2 // size) * k_step) * 8
        step = (row_step if is_transposed else k_step) * 8
        for element in range(_PIECE // size):
            bits = load(f"i{8 * size}", machine.lds + offset + element * size).resized(64)
            store(place + element * step, load("double", table + bits * 8))


def lay_out(program: Program, operand: Operand, matrix: int, steps: tuple[int, int]) -> None:
    """Among the machine's matrices, from `matrix` on, with these steps for a row and for k."""
    event = program.event(Kind.OTHER, "wgmma on a descriptor with no swizzle, or outside LDS")
    program.run(
        _lay_out,
        *(operand.descriptor, event, operand.first, operand.rows * operand.by_wave, operand.rows),
        *(matrix, *steps, program.table(value_table(operand.dtype))),
        size=operand.dtype.itemsize,
        is_transposed=operand.is_transposed,
    )


def _cells(visit: races.Visit, entry: _InUse) -> Iterator[None]:
    for _, _, offset in _pieces(entry.descriptor, entry.first, entry.rows, entry.is_transposed):
        for index in span(offset >> visit.cell_shift, offset + _PIECE >> visit.cell_shift):
            visit.move_to(index, offset.like(0))
            yield


def _take_into_use(
    wave: Wave, memory: Row, awaited: Row, descriptor: Row, event: Value,
    first: Value, each_wave: Value, rows: Value, is_transposed: Value,
) -> None:  # fmt: skip
    queue, machine = _Queue(memory.address), wave.machine
    entry = queue.entry(queue.tail)
    queue.tail += 1
    queue.head += (queue.tail - queue.head > _QUEUE_LENGTH).resized(64)
    entry.descriptor, entry.event, entry.is_transposed = descriptor[0], event, is_transposed
    entry.first, entry.rows = first + wave.index % 4 * each_wave, rows
    entry.group = queue.committed + 1
    entry.since = machine.now = machine.now + 1
    visit = races.Visit(wave, event, event.like(races.ANY_ALLOCATION), ordered=False)
    for _ in _cells(visit, entry):
        visit.check_published(awaited)


def _commit(wave: Wave, memory: Row) -> None:
    _Queue(memory.address).committed += 1


def _wait(wave: Wave, memory: Row, pending: Value) -> None:
    queue = _Queue(memory.address)

    def has_ended() -> Value:
        is_old = queue.entry(queue.head).group + pending <= queue.committed
        return (queue.head != queue.tail) & is_old

    for _ in repeat_while(has_ended):
        entry = queue.entry(queue.head)
        queue.head += 1
        visit = races.Visit(wave, entry.event, pending.like(races.ANY_ALLOCATION), ordered=False)
        with when(entry.since > wave.machine.block_epoch):
            for _ in _cells(visit, entry):
                visit.end_long_read(entry.since)


def _queue(program: Program) -> Register:
    if program.operands_in_use is None:
        nbytes = _Queue.dtype.itemsize + _QUEUE_LENGTH * _InUse.dtype.itemsize
        program.operands_in_use = program.pin(-(-nbytes // len(program.lanes)))
    return program.operands_in_use


def take_into_use(program: Program, operand: Operand) -> None:
    if program.lanes_apart:
        program.run(
            _take_into_use,
            *(_queue(program), program.lanes_apart.awaited, operand.descriptor),
            program.event(Kind.OTHER, "product"),
            *(operand.first, operand.rows * operand.by_wave, operand.rows),
            int(operand.is_transposed),
        )


def commit(program: Program) -> None:
    if program.checks:
        program.run(_commit, _queue(program))


def wait(program: Program, pending: int) -> None:
    if program.checks:
        program.run(_wait, _queue(program), pending)
