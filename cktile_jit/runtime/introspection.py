"""What Python objects hold and what functions read, as far as a kernel could depend on it."""

from __future__ import annotations

import dis
import sys
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from cktile_jit.errors import is_library_module
from cktile_jit.frontend.snapshots import MAX_TABLE_BYTES

OURS = "cktile_jit"
VALUES = (int, float, str)
CONTAINERS: tuple[type, ...] = (
    *(tuple, list, deque, set, frozenset, bytearray, np.ndarray),
    *(dict, MappingProxyType, UserList, UserDict, ChainMap),
)
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_CELL_LOADS = frozenset({"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"})
#: What `abc` and `namedtuple` put in a class.
_GENERATED = frozenset({"_abc_impl", "_fields", "_field_defaults", "_make", "_replace", "_asdict"})
UNSET = object()


class Identity:
    """The key of what is only the same as itself. It keeps the object, and so its id, alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def package_of(thing: Any) -> str:
    """The top-level package of a module, a function or a class."""
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__")).partition(".")[0]
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(name).partition(".")[0]


def is_fixed(thing: Any) -> bool:
    """Whether it is from us or a library that we know, which no program changes as it runs."""
    return is_library_module(package_of(thing))


def has_fixed_code(thing: Any) -> bool:
    """Whether a function or a class is no helper of a kernel, and its globals of no concern."""
    return is_fixed(thing) or _is_third_party(package_of(thing), len(sys.modules))


@lru_cache(maxsize=256)
def _is_third_party(package: str, modules_loaded: int) -> bool:
    """Installed, and with no use for us. Its globals may reach a whole program, as pytest's do."""
    modules = [
        own_attributes(module)
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
    ]
    folders = {part for module in modules for part in Path(module.get("__file__") or "").parts}
    return (
        package != "__main__"
        and not folders.isdisjoint(("site-packages", "dist-packages"))
        and not any(_is_ours(value) for module in modules for value in list(module.values()))
    )


def _is_ours(value: Any) -> bool:
    is_named = type(value) in (ModuleType, FunctionType) or issubclass(type(value), type)
    return package_of(value if is_named else type(value)) == OURS


def is_open(value: Any) -> bool:
    """Whether an object is no more than its class and its attributes."""
    if isinstance(value, SimpleNamespace | Namespace):
        return True
    return _is_open_class(value.__class__)


@lru_cache(maxsize=256)
def _is_open_class(kind: Any) -> bool:
    # A base that is written in C, as a tensor's is, holds state that no attribute shows.
    in_c = (
        base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )
    is_library = is_fixed(kind) and package_of(kind) != OURS
    is_library |= package_of(kind.__base__ or kind) == "numba"
    return not is_library and next(in_c) in (object, *VALUES, *CONTAINERS)


def is_handwritten(name: str, member: Any) -> bool:
    if name in _GENERATED:
        return False
    if isinstance(member, FunctionType):
        return not member.__code__.co_filename.startswith("<string") and not has_fixed_code(member)
    is_field = hasattr(member, "__set__") and not isinstance(member, property)
    return not name.startswith("__") and not is_field


def own_attributes(value: Any) -> Mapping[str, Any]:
    return (
        {} if isinstance(value, ModuleType) and is_fixed(value) else getattr(value, "__dict__", {})
    )


@lru_cache(maxsize=256)
def _layout(kind: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """A class's slots, and its cached properties, which add nothing to an instance's meaning."""
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    slots = (name for name, member in members if isinstance(member, MemberDescriptorType))
    cached = (name for name, member in members if isinstance(member, cached_property))
    return tuple(name for name in slots if not name.startswith("__")), frozenset(cached)


def attributes_of(value: Any) -> tuple[Any, ...]:
    """Names and values in turn."""
    slots, cached = _layout(value.__class__)
    pairs = [pair for pair in own_attributes(value).items() if pair[0] not in cached]
    pairs += [(name, getattr(value, name, UNSET)) for name in slots]
    return tuple(chain.from_iterable(pairs))


def attribute_ids(value: Any) -> list[int]:
    return list(map(id, attributes_of(value)))


def items_of(container: Any) -> tuple[Any, ...]:
    if isinstance(container, Mapping):
        return (*container, *container.values())
    return tuple(container.flat if isinstance(container, np.ndarray) else container)


def item_ids(container: Any) -> list[int]:
    return list(map(id, items_of(container)))


def array_contents(array: Any) -> Hashable:
    is_table = array.nbytes <= MAX_TABLE_BYTES
    return array.dtype, array.shape, array.tobytes() if is_table else Identity(array)


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


@lru_cache(maxsize=4096)
def names_read(code: CodeType) -> tuple[tuple[bool, str, tuple[str, ...]], ...]:
    """What a function reads from outside: whether from a global, the name, and its attributes."""
    # Staging reads the source, so not the names that a tool adds, as pytest does to an `assert`.
    spelled = (load for load in _loads(code) if load[1].isidentifier())
    loads = (load for load in spelled if load[0] or load[1] in code.co_freevars)
    return tuple(
        dict.fromkeys((is_global, name, tuple(path)) for is_global, name, path in list(loads))
    )


def _loads(code: CodeType) -> Iterator[tuple[bool, str, list[str]]]:
    path: list[str] = []
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        if operation in _GLOBAL_LOADS or operation in _CELL_LOADS:
            path = []
            yield operation in _GLOBAL_LOADS, instruction.argval, path
        elif operation in _ATTRIBUTE_LOADS:
            path.append(instruction.argval)
        elif operation != "EXTENDED_ARG":
            path = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads(constant)
