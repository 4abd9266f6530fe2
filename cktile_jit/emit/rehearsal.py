"""A loop's first pass only learns what it carries, so costly operations may sit that one out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_rehearsing = ContextVar("rehearsing", default=False)


def rehearsed_by(understudy: Callable[..., Any]) -> Callable[[Function], Function]:
    """In a rehearsal, `understudy` takes the call. Its result must have the real one's type."""

    def decorate(operation: Function) -> Function:
        @wraps(operation)
        def either(*args: Any, **named: Any) -> Any:
            return (understudy if _rehearsing.get() else operation)(*args, **named)

        return cast(Function, either)

    return decorate


#: For an operation that gives nothing.
not_rehearsed = rehearsed_by(lambda *_, **__: None)


@contextmanager
def rehearsal(wanted: bool) -> Iterator[bool]:
    """Gives whether this starts one, so that what is staged inside must be staged again."""
    starts = wanted and not _rehearsing.get()
    token = _rehearsing.set(_rehearsing.get() or wanted)
    try:
        yield starts
    finally:
        _rehearsing.reset(token)
