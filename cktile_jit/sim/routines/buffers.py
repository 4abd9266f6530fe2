"""AMD's buffer descriptors: from a lane's offset and a wave's to an address, or to none."""

from __future__ import annotations

from collections.abc import Sequence

from cktile_jit.sim.families import family_of
from cktile_jit.sim.native import Value, lowest_bit, select, when
from cktile_jit.sim.program import Kind, Program, Register
from cktile_jit.sim.routines.memory import Access
from cktile_jit.sim.state import NOWHERE, Chunk, Fault, Row, Wave

_ADDRESS_BITS = 48


def addresses(
    program: Program,
    descriptor: Sequence[Register],
    lane_offset: Register,
    wave_offset: Register,
    access: Access,
) -> Register:
    """`NOWHERE` for a lane that is out of range, or whose access straddles the end."""
    counted = family_of(program.staged.target).counts_wave_offset
    low, high, size = descriptor[:3]
    place = size, lane_offset, wave_offset, access.nbytes
    if program.checks and counted.disputed and wave_offset.constant != 0:
        program.run(_check_dispute, *place, program.event(Kind.OTHER, access.mode.value, access))
    return program.compute(_address, (8,), low, high, *place, counted=counted.holds)[0]


def _address(
    wave: Wave,
    result: Row,
    low: Row,
    high: Row,
    size: Row,
    lane_offset: Row,
    wave_offset: Row,
    nbytes: Value,
    *,
    counted: bool,
) -> None:
    for chunk in wave.chunks():
        offset = lane_offset[chunk] + wave_offset[chunk]
        address = (high[chunk] << 32 | low[chunk]) + offset
        in_range = (offset if counted else lane_offset[chunk]) + nbytes <= size[chunk]
        result[chunk] = select(in_range, address % (1 << _ADDRESS_BITS), NOWHERE)


def _check_dispute(
    wave: Wave, size: Row, lane_offset: Row, wave_offset: Row, nbytes: Value, event: Value
) -> None:
    """A fault if the wave's offset is what takes some of a lane's bytes past the end."""

    def depends(chunk: Chunk) -> Value:
        own, shared, end = lane_offset[chunk], wave_offset[chunk], size[chunk]
        return (shared != 0) & (own < end) & (own + shared + nbytes > end)

    lanes = wave.lanes_where(depends) & wave.active
    with when(lanes != 0):
        lane = lowest_bit(lanes)
        offsets = wave_offset[lane] << 32 | lane_offset[lane]
        wave.fail(Fault.DISPUTED_RANGE, event, lane, size[lane], offsets)
