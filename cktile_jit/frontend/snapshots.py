"""The Python state that a piece of a kernel can reach, captured so that it can be put back.

Both arms of a run-time `if` are run, one after the other. What the first did to variables, lists,
dicts and objects must be undone for the second, and then the two outcomes joined.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable
from types import CellType
from typing import Any, NamedTuple

from cktile_jit.errors import TileError
from cktile_jit.heap.reach import Reach, Root, data_in_use
from cktile_jit.heap.sorts import UNSEEN, Contents, assign, contents, is_cheap, state_of


class _Data(NamedTuple):
    value: Any
    name: str
    state: tuple[Any, Any]


class Snapshot:
    """The contents of every mutable object that can be reached from named roots."""

    def __init__(self, roots: Iterable[Root], earlier: Snapshot | None = None) -> None:
        self._roots = list(roots)
        reach = Reach(self._roots)
        if earlier is None:
            data = data_in_use(self._roots, reach)
        else:
            data = [x for key, x in reach.data.items() if key in earlier._data or is_cheap(x[1])]
        self.records = reach.holders
        self._data: dict[int, _Data] = {
            id(value): _Data(value, name, state_of(value)) for name, value in data
        }

    def again(self, *extra: Any) -> Snapshot:
        """The same objects as they are now, with all that they and `extra` now reach."""
        held = [(name, value) for value, name, _ in (*self.records.values(), *self._data.values())]
        return Snapshot([*self._roots, *held, *(("the value", value) for value in extra)], self)

    def adopt(self, other: Snapshot) -> None:
        """Take on the objects that only `other` holds."""
        self.records = other.records | self.records
        self._data = other._data | self._data

    def contents(self, value: Any) -> Contents:
        record = self.records.get(id(value))
        return contents(value) if record is None else record.contents

    def restore(self) -> None:
        for record in self.records.values():
            update(record.holder, record.contents)

    def can_be_restored(self) -> bool:
        return all(state_of(data.value) == data.state for data in self._data.values())

    def needs_restoring(self) -> bool:
        return not all(are_same(contents(x.holder), x.contents) for x in self.records.values())

    def is_current(self) -> bool:
        """Whether nothing has changed since it was taken."""
        return self.can_be_restored() and not self.needs_restoring()

    def check_only_items_changed(self, later: Snapshot) -> None:
        """Refuse changes that cannot be made to depend on a run-time condition."""
        for key, (holder, name, before) in self.records.items():
            now = later.records[key].contents
            shrank = not before.keys() <= now.keys() and not isinstance(holder, CellType)
            if shrank or (isinstance(holder, list | deque) and len(now) != len(before)):
                raise _changed(f"`{name}` goes from {len(before)} to {len(now)} items")
        for value, name, (bits, _) in self._data.values():
            if bits is UNSEEN:
                raise TileError(
                    f"staging cannot see into the {type(value).__name__} `{name}`, which is used "
                    "under run-time control flow; take what you need from it beforehand, and keep "
                    "state in lists, dicts and plain objects"
                )
        self.check_alike(later)

    def check_alike(self, other: Snapshot) -> None:
        """Refuse a state that differs from this one in what a join could not choose between."""
        for key, (holder, name, ours) in self.records.items():
            if isinstance(holder, dict) and key in other.records:
                theirs = other.records[key].contents
                if [k for k in ours if k in theirs] != [k for k in theirs if k in ours]:
                    raise _changed(f"the keys of `{name}` change their order")
        for key, (value, name, state) in self._data.items():
            if key in other._data and state != other._data[key].state:
                raise _changed(f"the {type(value).__name__} `{name}` is changed")


def _changed(what: str) -> TileError:
    return TileError(
        f"{what} under run-time control flow. There, items of lists, dicts and dataclasses can be "
        "assigned, but nothing else can change: fill the container first, or use `static_range`"
    )


def update(holder: Any, new: Contents) -> None:
    """`assign`, unless nothing differs: what a kernel only reads may be shared, or read-only."""
    if not are_same(contents(holder), new):
        assign(holder, new)


def are_same(a: Contents, b: Contents) -> bool:
    return a.keys() == b.keys() and all(map(operator.is_, a.values(), map(b.get, a)))
