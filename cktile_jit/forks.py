"""Keeps `fork` safe while other threads compile.

A child has only the thread that forked. Whatever another thread held then stays held for ever: the
locks of LLVM, of Numba, and of a module that is half imported. So a fork waits for such work.
"""

from __future__ import annotations

# Its own handler, which takes a lock that the work may need, must be the older and so run later.
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

#: How long a fork waits. A user's code may itself be waiting for the thread that forks.
OWN_CODE_SECONDS, USERS_CODE_SECONDS = 600.0, 3.0

_changed = threading.Condition()
#: By thread: how long a fork waits for each of the sections that it is in.
_busy: dict[int, list[float]] = {}
_forking: set[int] = set()
_locks: WeakSet[Lock] = WeakSet()


class Lock:
    """A reentrant lock that a child finds free, unless its own thread holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _free_from_lost_thread(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


@contextmanager
def delaying_forks(seconds: float = OWN_CODE_SECONDS) -> Iterator[None]:
    """Work that a fork must not copy half done. Any number of threads may be at it."""
    thread = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: thread in _busy or not _forking - {thread})
        sections = _busy.setdefault(thread, [])
        sections.append(seconds)
    try:
        yield
    finally:
        with _changed:
            sections.pop()
            if not sections:
                del _busy[thread]
            _changed.notify_all()


def _before() -> None:
    thread, start = threading.get_ident(), time.monotonic()
    _changed.acquire()
    _forking.add(thread)
    # If this thread is at such work itself, the others may be waiting for it.
    while _busy and thread not in _busy:
        left = start + max(map(max, _busy.values())) - time.monotonic()
        if left <= 0:
            break
        _changed.wait(left)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    for thread in _busy.keys() - {threading.get_ident()}:
        del _busy[thread]
    for lock in _locks:
        lock._free_from_lost_thread()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
