"""A modelled pass as a timeline."""

from __future__ import annotations

from collections.abc import Iterator

from cktile_jit.pictures.timeline import Activity, Timeline, Track
from cktile_jit.timing.idling import history
from cktile_jit.timing.steps import State
from cktile_jit.timing.unit import Unit

#: Work has strong colours, and waiting for a unit has a pale shade of that unit's.
_ACTIVITIES = {
    state: Activity(letter, state.value, (red, green, blue))
    for state, letter, colour in (
        (State.PRODUCT, "M", "4daf6e"),
        (State.VECTOR, "v", "a678d1"),
        (State.SCALAR, "s", "8c8c8c"),
        (State.LDS_READ, "r", "4f9be0"),
        (State.LDS_WRITE, "w", "3bbfc9"),
        (State.GLOBAL, "g", "f0913a"),
        (State.LDS_QUEUE, ":", "a9cdf0"),
        (State.LDS_WAIT, ".", "d6e7f8"),
        (State.MEMORY_QUEUE, "=", "f8c596"),
        (State.MEMORY_WAIT, "-", "fce4cd"),
        (State.BARRIER, "|", "e4e4e4"),
        (State.DISPATCH, "_", "f0ecc4"),
    )
    for red, green, blue in [bytes.fromhex(colour)]
}


def timeline(unit: Unit, simd: int, start: float, end: float) -> Timeline:
    tracks = tuple(_tracks(unit, simd, start, end)) or (Track("no wave", ()),)
    return Timeline(f"SIMD {simd}, in cycles", end - start, tracks)


def _tracks(unit: Unit, simd: int, start: float, end: float) -> Iterator[Track]:
    """A wave's products get a track of their own, since it goes on while they run."""
    products = [
        (wave, (max(began, start) - start, min(ended, end) - start, _ACTIVITIES[State.PRODUCT]))
        for began, ended, wave in unit.simds[simd].products
        if began < end and ended > start
    ]
    if products:
        yield Track("matrix pipe", tuple(span for _, span in products))
    for wave in (wave for wave in unit.waves if wave.simd == simd):
        label = f"block {wave.block}, " * bool(unit.waves[-1].block) + f"wave {wave.number}"
        if own := tuple(span for owner, span in products if owner is wave):
            yield Track(label, own)
        states = ((a, b, wave.log[place][1]) for a, b, place in history(wave, start, end))
        spans = (
            (since - start, until - start, _ACTIVITIES[state])
            for since, until, state in states
            if state not in (State.PRODUCT, State.QUEUED)
        )
        yield Track("" if own else label, tuple(spans))
