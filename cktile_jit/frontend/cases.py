"""`match`. Python matches the structure, and the values in a pattern become a condition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cktile_jit.frontend.branches import Block, both, branch

#: Gives None if the subject's structure is another; else its test, and what binds its captures.
Pattern: TypeAlias = Callable[[Any], tuple[Block, Block | None] | None]
Case: TypeAlias = tuple[Sequence[Pattern], Block | None, Block]


def cases(subject: Any, *remaining: Case) -> None:
    """Each case has its pattern's alternatives, its guard and its body."""
    structures = (
        (found, (patterns[way + 1 :], guard, body), remaining[place + 1 :])
        for place, (patterns, guard, body) in enumerate(remaining)
        for way, pattern in enumerate(patterns)
        if (found := pattern(subject))
    )
    if first := next(structures, None):
        _test_values(subject, *first)


def _test_values(
    subject: Any, found: tuple[Block, Block | None], rest: Case, later: Sequence[Case]
) -> None:
    (test, bind), (other_patterns, guard, body) = found, rest

    def later_cases() -> None:
        cases(subject, *later)

    def taken() -> None:
        branch(True, bind)
        branch(guard() if guard else True, body, later_cases)

    if guard and not bind and not other_patterns:  # So that the later cases are staged once.
        branch(both(test(), guard), body, later_cases)
    else:
        branch(test(), taken, lambda: cases(subject, rest, *later))
