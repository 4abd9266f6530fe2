"""JIT-time values: when two are the same, and whether one has changed since a kernel read it.

One walk answers both. It starts at a kernel's function or a JIT-time argument, and follows
containers, instances, and the globals, cells and defaults that functions name.
"""

from __future__ import annotations

import struct
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import cached_property, partial
from types import (
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cktile_jit.forks import Lock
from cktile_jit.runtime.introspection import (
    CONTAINERS,
    OURS,
    UNSET,
    VALUES,
    Identity,
    array_contents,
    attribute_ids,
    attributes_of,
    cell_contents,
    has_fixed_code,
    is_fixed,
    is_handwritten,
    is_open,
    item_ids,
    items_of,
    names_read,
    own_attributes,
    package_of,
)
from cktile_jit.runtime.watches import Watches

#: Values of these types are their own keys: none equals a value of another.
PLAIN = frozenset({int, str, type(None)})
_DEFAULTS = ("__defaults__", "__kwdefaults__")
#: The attributes that hold what a wrapper does.
_WRAPPED: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
#: Deeper than this, objects are told apart by identity alone.
_MAX_DEPTH = 32


class Token:
    """Stands for a structure of keys. There is one for each, so it hashes and compares at once."""

    __slots__ = ("__weakref__",)


_tokens: WeakValueDictionary[Hashable, Token] = WeakValueDictionary()
_tokens_lock = Lock()


def _token(*structure: Hashable) -> Token:
    with _tokens_lock:
        return _tokens.setdefault(structure, Token())


class Fingerprint:
    """A value as it is now. Equal `key`s mean that a kernel cannot tell two values apart."""

    def __init__(self, value: Any, *, is_kernel: bool = False) -> None:
        self.value = value
        self._met: dict[int, tuple[Any, Hashable]] = {}
        self._depth = 0
        self._watched: set[tuple[int, str]] = set()
        #: While these hold, so does `key`.
        self.watches = Watches()
        self.key = self._function(value, is_kernel) if is_kernel else self._key(value)

    def _is_new(self, holder: Any, name: str) -> bool:
        is_new = (id(holder), name) not in self._watched
        self._watched.add((id(holder), name))
        return is_new

    def _watch_entry(self, holder: Any, name: str) -> Any:
        namespace = vars(holder) if isinstance(holder, type) else holder
        value = namespace.get(name, UNSET)
        if self._is_new(holder, name):
            self.watches.entries.append((namespace, name, value))
        return value

    def _watch(self, holder: Any, name: str, read: Callable[[], Any]) -> Any:
        value = read()
        if self._is_new(holder, name):
            self.watches.objects.append((read, value))
        return value

    def _watch_contents(self, summarise: Callable[[Any], Any], value: Any) -> Any:
        summary = summarise(value)
        self.watches.summaries.append((partial(summarise, value), summary))
        return summary

    def _key(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in PLAIN:
            return value
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if kind in (float, complex):
            return kind, struct.pack("dd", value.real, value.imag)
        if isinstance(value, bool | bytes | Enum):
            return kind, value
        if id(value) not in self._met:
            if self._depth == _MAX_DEPTH:
                return Identity(value)
            # This first key is what a cycle finds. Holding `value` keeps its id from being reused.
            self._met[id(value)] = value, ("cycle", len(self._met))
            self._depth += 1
            self._met[id(value)] = value, self._structure(value)
            self._depth -= 1
        return self._met[id(value)][1]

    def _keys(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(map(self._key, values))

    def _structure(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if kind in _WRAPPED:
            return _token(kind, self._keys(getattr(value, name) for name in _WRAPPED[kind]))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _token(kind, self._watch_contents(array_contents, value))
        if isinstance(value, CONTAINERS):
            if not isinstance(value, tuple | frozenset):
                self._watch_contents(item_ids, value)
            return _token(
                self._key(kind), self._keys(self._hold(items_of(value))), self._state(value)
            )
        if is_fixed(kind) and "__wrapped__" in own_attributes(value):
            # `@tile_function`, `functools.cache` and Numba's decorators, whose options differ.
            wrapper = Identity(value) if package_of(kind) == "numba" else kind
            return _token(wrapper, self._key(value.__wrapped__))
        if is_open(value):
            # A subclass of a number or a string holds a value besides its attributes.
            own = next((base.__repr__(value) for base in VALUES if isinstance(value, base)), None)
            return _token(self._key(kind), self._state(value), own)
        if kind.__hash__ is None or hasattr(kind, "__array__"):
            return Identity(value)  # A tensor hashes, but its `==` gives no truth value.
        return _token(kind, value)

    def _hold(self, items: tuple[Any, ...]) -> tuple[Any, ...]:
        """Keep objects alive whose ids are watched."""
        self._met[id(items)] = items, None
        return items

    def _state(self, value: Any) -> Hashable:
        if not is_open(value):
            return None
        if package_of(type(value)) != OURS:  # Ours are immutable.
            self._watch_contents(attribute_ids, value)
        return self._keys(self._hold(attributes_of(value)))

    def _class(self, kind: type) -> Hashable:
        members = [
            (name, self._key(self._watch_entry(base, name)))
            for base in kind.__mro__
            if not has_fixed_code(base)
            for name, member in list(vars(base).items())
            if is_handwritten(name, member)
        ]
        return _token(kind, *members)

    def _function(self, function: Any, is_kernel: bool = False) -> Hashable:
        """By code, closure and defaults, so that a lambda made anew is the same as the last."""
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # A kernel's positional defaults are run-time values, and so no part of its key.
        first = 1 if is_kernel else 0
        if has_fixed_code(function):
            held = [
                *(getattr(function, name) for name in _DEFAULTS),
                *map(cell_contents, cells.values()),
            ]
            return _token(code, self._keys(held[first:]))

        defaults = [
            # With no defaults, a call gave every argument, so defaults added later change nothing.
            getattr(function, name)
            and self._watch(function, name, partial(getattr, function, name))
            for name in _DEFAULTS
        ]
        keys = list(self._keys(defaults[first:]))
        for is_global, name, attributes in names_read(code):
            if is_global:
                value = self._watch_entry(namespace, name)
            else:
                value = self._watch(cells[name], name, partial(cell_contents, cells[name]))
            keys.append(self._follow(value, attributes))
        return _token(code, code.co_filename, *keys)

    def _follow(self, value: Any, attributes: tuple[str, ...]) -> Hashable:
        """For `config.block.m`, watch that path alone, not all that `config` holds."""
        for name in attributes:
            own = own_attributes(value)
            can_change = isinstance(value, SimpleNamespace | Namespace) or not is_fixed(
                value if isinstance(value, ModuleType) else type(value)
            )
            is_property = hasattr(getattr(type(value), name, None), "__set__")
            if not can_change or is_property or name not in own:
                break
            value = self._watch_entry(own, name)
        return self._key(value)


_recent: dict[int, Fingerprint] = {}


def key_of(value: Any) -> Hashable:
    """A JIT-time value's key, without another walk if the same object came by lately."""
    if type(value) in PLAIN:
        return value
    if type(value) is tuple and PLAIN.issuperset(map(type, value)):
        return value
    fingerprint = _recent.get(id(value))
    if fingerprint is None or not fingerprint.watches.hold():
        if len(_recent) > 256:
            _recent.clear()
        fingerprint = _recent[id(value)] = Fingerprint(value)
    return fingerprint.key
