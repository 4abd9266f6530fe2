"""What one attempt at a loop has learnt of the loops inside it, for the next attempt to start from.

Without this, each level of a nest would repeat the attempts of all the levels below it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType

from cktile_jit.emit.uniformity import Uniform
from cktile_jit.errors import user_locations
from cktile_jit.frontend.joins import StateShape


@dataclass
class Lesson:
    """Of one loop, at one place in the loop round it."""

    state: StateShape | None = None
    uniform: Uniform = Uniform.IN_BLOCK
    #: Whether a `while` became a run-time loop in its first pass.
    repeats_at_once: bool = False
    _inner: dict[tuple[Hashable, int], Lesson] = field(default_factory=dict)
    _met: Counter[Hashable] = field(default_factory=Counter)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._met.clear()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Lesson | None] = ContextVar("lesson", default=None)


def lesson_for(body: CodeType) -> Lesson:
    """A helper's loop may be met several times in one attempt, and each has its own."""
    if (outer := _current.get()) is None:
        return Lesson()
    place = body, user_locations()
    outer._met[place] += 1
    return outer._inner.setdefault((place, outer._met[place]), Lesson())
