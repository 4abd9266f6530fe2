"""Notices a wave that waits in a loop for another to write, so that the other gets to run.

Such a wave goes round the same addresses and finds the same values there. Brent's way finds that
cycle with one word: keep a digest, compare each later one with it, and now and then keep a newer.
"""

from __future__ import annotations

from cktile_jit.sim.native import Value, Variable, select, set_bits, when
from cktile_jit.sim.program import NEXT_STEP, Program, Register
from cktile_jit.sim.routines.memory import MIXER, Access, Mode, digest_at, idle_address
from cktile_jit.sim.state import Row, Status, Wave

#: The most polls in a cycle that is noticed.
_LONGEST_CYCLE = 1 << 12


def watch(program: Program, addresses: Register, access: Access, *, in_lds: bool) -> None:
    """Comes after the data has moved."""
    if access.kind in (Mode.ATOMIC, Mode.POLL) and program.is_in_loop:
        operands = addresses, access.nbytes, int(not in_lds), NEXT_STEP
        program.run(_poll, *operands, size=access.word, mode=access.mode)


def _poll(
    wave: Wave,
    addresses: Row,
    nbytes: Value,
    is_global: Value,
    resume_at: Value,
    *,
    size: int,
    mode: Mode,
) -> None:
    # A wave whose other accesses move on is at work, whatever it finds here.
    seen, idle = Variable(wave.trail + resume_at), idle_address(wave, mode)
    for lane in set_bits(wave.active):
        address = addresses[lane]
        with when(address != idle):
            seen.value = (seen.value + address) * MIXER + digest_at(address, nbytes, size)
    repeats = seen.value == wave.kept_poll
    wave.trail, wave.polls = 0, select(repeats, 0, wave.polls + 1)
    with when(repeats):
        wave.machine.vain_polls += is_global
        wave.stop(Status.RUNNABLE, resume_at)
    with when((wave.polls & wave.polls - 1 == 0) | (wave.polls % _LONGEST_CYCLE == 0)):
        wave.kept_poll = seen.value
