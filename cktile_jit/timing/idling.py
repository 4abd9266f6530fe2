"""Why a pipe stood idle.

A gap is put down to the wave that ends it, by what that wave did meanwhile. Where it waited at a
barrier, the blame passes to the wave that came last.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from cktile_jit.timing.steps import State
from cktile_jit.timing.unit import Wave

NO_WAVE = "no wave"
#: For each state of the wave that a pipe waits for. Any other is "issue".
_CAUSES = {
    State.VECTOR: "vector ALU",
    State.QUEUED: "vector ALU",
    State.LDS_WRITE: "LDS write",
    State.LDS_QUEUE: "LDS queue",
    State.LDS_WAIT: "LDS wait",
    State.MEMORY_QUEUE: "memory queue",
    State.MEMORY_WAIT: "memory wait",
    State.BARRIER: "barrier",
    State.DISPATCH: "dispatch",
}


def idle_cycles(
    spans: Sequence[tuple[float, float, Wave]], waves: Sequence[Wave], start: float, end: float
) -> dict[tuple[str, int | None], float]:
    """By cause and instruction, for a pipe that ran `spans` and serves `waves`."""
    if not waves:
        return {(NO_WAVE, None): end - start}
    found, free = defaultdict[tuple[str, int | None], float](int), start
    for began, ended, wave in [*spans, (end, end, spans[-1][2] if spans else waves[0])]:
        if free < min(began, end):
            for cause, at, cycles in _blame(wave, free, min(began, end), wave.simd):
                found[cause, at] += cycles
        free = max(free, ended)
    return found


def history(wave: Wave, start: float, end: float) -> Iterator[tuple[float, float, int]]:
    """The start, end and place in its log of all that a wave did in this time."""
    for place in range(bisect_right(wave.log, start, key=itemgetter(0)), len(wave.log)):
        if start >= end:
            return
        yield start, (start := min(wave.log[place][0], end)), place


def _blame(wave: Wave, start: float, end: float, simd: int) -> Iterator[tuple[str, int, float]]:
    for since, until, place in history(wave, start, end):
        _, state, at, barrier = wave.log[place]
        if barrier and barrier.last and since < (closed := min(barrier.closed, until)):
            for cause, where, cycles in _blame(barrier.last, since, closed, simd):
                # Another SIMD's arithmetic is no fault of its own, but the SIMDs are out of step.
                is_skew = barrier.last.simd != simd and cause in ("issue", "vector ALU")
                yield ("barrier", at, cycles) if is_skew else (cause, where, cycles)
            since = closed
        if since < until:
            yield _CAUSES.get(state, "issue"), at, until - since
