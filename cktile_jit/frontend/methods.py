"""Properties and special methods. Python calls them unasked, so no rewritten call leads to them.

While a kernel is staged, each of the user's classes that it reaches holds a stand-in for them.
To other threads, that does just what the method does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from types import FunctionType
from typing import Any

from cktile_jit.frontend.calls import watched_callee
from cktile_jit.heap.origins import has_fixed_code
from cktile_jit.heap.reach import Reach, Root


@contextmanager
def watching_methods(roots: Iterable[Root]) -> Iterator[None]:
    """Inside, they are treated as any unmarked helper is."""
    with ExitStack() as stack:
        for kind in Reach(roots).classes():
            for name, member in list(vars(kind).items()):
                if (stand_in := _stand_in(name, member)) is not member:
                    with suppress(TypeError):  # A metaclass in C, as ctypes has, may forbid it.
                        type.__setattr__(kind, name, stand_in)
                        stack.callback(type.__setattr__, kind, name, member)
        yield


def _stand_in(name: str, member: Any) -> Any:
    if type(member) is property:
        return property(*map(_watching, (member.fget, member.fset, member.fdel)))
    # Staging's own look at an object goes through `__getattribute__`.
    return _watching(member) if name.startswith("__") and name != "__getattribute__" else member


def _watching(method: Any) -> Any:
    if type(method) is not FunctionType or has_fixed_code(method):
        return method
    return wraps(method)(lambda *args, **named: watched_callee(method)(*args, **named))
