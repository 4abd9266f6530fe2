"""The type that a user's function of a tile gives, known before a result is allocated for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from cktile_jit.dtypes import DType
from cktile_jit.forks import USERS_CODE_SECONDS, delaying_forks
from cktile_jit.runtime.fingerprint import key_of
from cktile_jit.runtime.kernel import staging_lock
from cktile_jit.targets import Target

_MOST_REMEMBERED = 1024
_known: dict[Hashable, DType] = {}


def elementwise_type(
    function: Callable[[Any], Any], dtype: DType, target: Target, what: str
) -> DType:
    """What `function` makes of a tile of `dtype`. It is refused unless it goes by elements."""
    with delaying_forks():
        from cktile_jit.compile import stage
        from cktile_jit.tile.elementwise import try_out

    def trial(*, function: Callable[[Any], Any], dtype: DType, what: str) -> None:
        found.append(try_out(function, dtype, what))

    with staging_lock, delaying_forks(USERS_CODE_SECONDS):
        key = key_of(function), dtype, target
        if key not in _known:
            found: list[DType] = []
            stage(trial, (), {"function": function, "dtype": dtype, "what": what}, target)
            if len(_known) > _MOST_REMEMBERED:
                _known.clear()
            _known[key] = found[-1]
        return _known[key]
