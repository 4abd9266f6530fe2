"""Which functions are Numba's to compile. Every call in a kernel asks, so this stays light."""

from __future__ import annotations

from functools import lru_cache
from types import FunctionType
from typing import Any

from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.core.typing.templates import builtin_registry


def is_numba_function(candidate: Any) -> bool:
    """Whether calls to it with run-time arguments are Numba's to compile."""
    if isinstance(candidate, FunctionType):
        return not is_numbas_own(candidate) and candidate in _overloaded(
            len(builtin_registry.globals)
        )
    return isinstance(candidate, _Intrinsic | Dispatcher)


@lru_cache(maxsize=1)
def _overloaded(registrations: int) -> frozenset[FunctionType]:
    known = (value for value, _ in builtin_registry.globals[:registrations])
    return frozenset(f for f in known if isinstance(f, FunctionType))


def is_numbas_own(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("numba", "numpy")
