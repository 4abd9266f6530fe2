"""What a kernel has read of Python's state, and must find again to keep its compiled code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

UNSET = object()


class Watches:
    """Reads, each with what it gave. A plan writes them out; `hold` goes through them."""

    def __init__(self) -> None:
        #: A namespace must go on holding the very same object under a name, or none if `UNSET`.
        self.entries: list[tuple[Mapping[str, Any], str, Any]] = []
        #: A function must go on giving the very same object.
        self.objects: list[tuple[Callable[[], Any], Any]] = []
        #: A function must go on giving an equal summary.
        self.summaries: list[tuple[Callable[[], Any], Any]] = []

    def hold(self) -> bool:
        for namespace, name, seen in self.entries:
            if namespace.get(name, UNSET) is not seen:
                return False
        for read, seen in self.objects:
            if read() is not seen:
                return False
        return not self.summaries or all(read() == seen for read, seen in self.summaries)
