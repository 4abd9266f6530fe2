"""The Python state that a piece of a kernel can reach, captured so that it can be put back.

Both arms of a run-time `if` are run, one after the other. What the first did to variables, lists,
dicts and objects must be undone for the second, and then the two outcomes joined.
"""

from __future__ import annotations

import dataclasses
import gc
import operator
from array import array
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator, MappingView
from enum import Enum
from functools import cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cktile_jit.errors import TileError, is_library_module

Contents: TypeAlias = dict[Any, Any]

#: A larger array is data and no table of constants, and too long to compare again and again.
MAX_TABLE_BYTES = 2**20
#: The one key of a variable's contents. An unbound variable has none.
VARIABLE = ""


class Record(NamedTuple):
    """A mutable object, the name that it was reached by, and what it held."""

    holder: Any
    name: str
    contents: Contents


class Snapshot:
    """The contents of every mutable object that can be reached from named roots."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.records: dict[int, Record] = {}
        self._opaque: dict[int, tuple[Any, str, Any]] = {}
        pending, seen = deque(roots), set()
        while pending:
            name, value = pending.popleft()
            if id(value) in seen or _is_inert(value.__class__):
                continue
            seen.add(id(value))
            if is_mutable(value):
                contents = read(value)
                self.records[id(value)] = Record(value, name, contents)
                pending += [(item_name(value, name, key), x) for key, x in contents.items()]
            elif isinstance(value, _OPAQUE) or _is_users_class(value):
                self._opaque[id(value)] = value, name, _fingerprint(value)
            pending += _referents(name, value)

    def again(self, *extra: Any) -> Snapshot:
        """The same objects as they are now, with all that they and `extra` now reach."""
        roots = [(record.name, record.holder) for record in self.records.values()]
        roots += [(name, value) for value, name, _ in self._opaque.values()]
        return Snapshot([*roots, *(("the value", value) for value in extra)])

    def adopt(self, other: Snapshot) -> None:
        """Take on the objects that only `other` holds."""
        self.records = other.records | self.records
        self._opaque = other._opaque | self._opaque

    def contents(self, value: Any) -> Contents:
        record = self.records.get(id(value))
        return read(value) if record is None else record.contents

    def restore(self) -> None:
        for record in self.records.values():
            update(record.holder, record.contents)

    def is_current(self) -> bool:
        """Whether nothing has changed since it was taken."""
        return all(_holds(r.holder, r.contents) for r in self.records.values()) and all(
            _fingerprint(value) == before for value, _, before in self._opaque.values()
        )

    def check_only_items_changed(self, later: Snapshot) -> None:
        """Refuse changes that cannot be made to depend on a run-time condition."""
        for key, (holder, name, contents) in self.records.items():
            now = later.records[key].contents
            shrank = not contents.keys() <= now.keys() and not isinstance(holder, CellType)
            if shrank or (isinstance(holder, list) and len(now) != len(contents)):
                raise _changed(f"`{name}` goes from {len(contents)} to {len(now)} items")
        self.check_alike(self, later)

    def check_alike(self, one: Snapshot, other: Snapshot) -> None:
        """Refuse two later states that differ in what a join could not choose between."""
        for key, (holder, name, _) in self.records.items():
            if isinstance(holder, dict):
                ours, theirs = (state.records[key].contents for state in (one, other))
                if [k for k in ours if k in theirs] != [k for k in theirs if k in ours]:
                    raise _changed(f"the keys of `{name}` change their order")
        for key, (value, name, _) in self._opaque.items():
            if one._opaque[key][2] != other._opaque[key][2]:
                raise _changed(f"the {type(value).__name__} `{name}` is changed")


def _changed(what: str) -> TileError:
    return TileError(
        f"{what} under run-time control flow. There, items of lists, dicts and dataclasses can be "
        "assigned, but nothing else can change: fill the container first, or use `static_range`"
    )


def is_mutable(value: Any) -> bool:
    """Whether `value` has items that can be assigned."""
    if isinstance(value, CellType | list | dict | SimpleNamespace | UserList | UserDict):
        return True
    if dataclasses.is_dataclass(type(value)):
        return not value.__dataclass_params__.frozen
    plain = not isinstance(value, (tuple, type, *_IMMUTABLE)) and not is_library_module(
        type(value).__module__
    )
    return plain and (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def read(value: Any) -> Contents:
    """The items of a variable, a container or an object."""
    if isinstance(value, CellType):
        try:
            return {VARIABLE: value.cell_contents}
        except ValueError:
            return {}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value)
    if dataclasses.is_dataclass(value) and not is_mutable(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    slots = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    return slots | getattr(value, "__dict__", {})


def write(holder: Any, contents: Contents) -> None:
    if isinstance(holder, CellType):
        if contents:
            holder.cell_contents = contents[VARIABLE]
        elif read(holder):
            del holder.cell_contents
    elif isinstance(holder, list):
        holder[:] = contents.values()
    elif isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        for key, value in contents.items():
            holder[key] = value
    else:
        for name in getattr(holder, "__dict__", {}).keys() - contents.keys():
            object.__delattr__(holder, name)
        for name, value in contents.items():
            object.__setattr__(holder, name, value)


def update(holder: Any, contents: Contents) -> None:
    """`write`, unless nothing differs: what a kernel only reads may be shared, or read-only."""
    if not _holds(holder, contents):
        write(holder, contents)


def _holds(holder: Any, contents: Contents) -> bool:
    now = read(holder)
    return now.keys() == contents.keys() and all(now[key] is x for key, x in contents.items())


def item_name(holder: Any, name: str, key: Any) -> str:
    if isinstance(holder, CellType):
        return name
    return f"{name}[{key!r}]" if isinstance(holder, list | tuple | dict) else f"{name}.{key}"


def variables(*functions: Any) -> Iterator[tuple[str, Any]]:
    """The variables that `functions` share with the code around, and the globals that they name."""
    for function in filter(None, functions):
        yield from zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name in _names(function.__code__):
            if name in function.__globals__ and not is_library_module(function.__module__):
                yield name, function.__globals__[name]


@cache
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(sum(inner, code.co_names)))


@cache
def _slots(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(n for n, x in members if isinstance(x, MemberDescriptorType) and n != "__dict__")


@cache
def _is_inert(kind: type) -> bool:
    """Numbers, and the library's own objects, which are immutable."""
    ours = kind.__module__.startswith("cktile_jit.") and is_library_module(kind.__module__)
    return (ours and not hasattr(kind, "__get__")) or issubclass(kind, _IMMUTABLE)


_IMMUTABLE = (int, float, str, np.dtype, Enum, ModuleType)
#: Mutable, but with no items that could be carried.
_OPAQUE = (set, deque, bytearray, array, np.ndarray, Iterator)


def _is_users_class(value: Any) -> bool:
    return isinstance(value, type) and not is_library_module(value.__module__)


def _class_attributes(kind: type) -> dict[str, Any]:
    """Python and its libraries keep caches in a class, under names that start with `_`."""
    return {name: x for name, x in vars(kind).items() if name[0] != "_" or callable(x)}


def _fingerprint(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.nbytes > MAX_TABLE_BYTES or value.tobytes()
    if isinstance(value, array | bytearray):
        return bytes(value)
    if not isinstance(value, Iterator):
        return list(
            map(id, _class_attributes(value).values() if isinstance(value, type) else value)
        )
    frame = getattr(value, "gi_frame", None)
    paused = frame and (frame.f_lasti, [id(local) for local in frame.f_locals.values()])
    return operator.length_hint(value), repr(value), paused


def _referents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an object leads to, besides the items that can be assigned."""
    kind = type(value)
    if _is_users_class(kind):
        yield kind.__name__, kind
    if isinstance(value, type):
        if _is_users_class(value):
            yield from ((f"{name}.{key}", x) for key, x in _class_attributes(value).items())
            yield from ((base.__name__, base) for base in value.__bases__)
    elif isinstance(value, tuple) or dataclasses.is_dataclass(kind):
        yield from ((item_name(value, name, key), item) for key, item in read(value).items())
    elif isinstance(value, FunctionType) and not is_library_module(value.__module__):
        yield from variables(value)
        yield from ((name, x) for x in (value.__defaults__, value.__kwdefaults__, vars(value)))
    elif isinstance(value, FunctionType):
        # The library's lambdas may wrap the user's, but their own variables are not the kernel's.
        yield from ((name, x) for cell in value.__closure__ or () for x in read(cell).values())
    elif isinstance(value, _WRAPPERS) and not isinstance(value, GeneratorType):
        yield from ((name, inner) for inner in gc.get_referents(value))
    elif hasattr(kind, "__get__") and is_library_module(kind.__module__):
        yield name, getattr(value, "__wrapped__", None)  # A `@tile_function`, for one.


_WRAPPERS = (MethodType, BuiltinMethodType, property, partial, MappingView, Iterator)
