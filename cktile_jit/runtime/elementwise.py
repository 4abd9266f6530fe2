"""The type that a user's function of a tile gives, known before a result is allocated for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from cktile_jit.dtypes import DType
from cktile_jit.forks import USERS_CODE_SECONDS, delaying_forks
from cktile_jit.runtime.fingerprint import key_of
from cktile_jit.runtime.kernel import staging_lock
from cktile_jit.targets import Target

_MOST_REMEMBERED = 1024
_known: dict[Hashable, DType] = {}


def elementwise_type(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    axes: tuple[int, int] | None,
    target: Target,
    what: str,
) -> DType:
    """What `function` makes of `arguments`, as `try_out` says. It must go by elements."""
    with delaying_forks():
        from cktile_jit.compile import stage
        from cktile_jit.tile.elementwise import try_out

    def trial(*, function: Callable[..., Any], kinds: Any, axes: Any, what: str) -> None:
        found.append(try_out(function, kinds, axes, what))

    kinds = tuple(x if isinstance(x, np.dtype) else type(x) for x in arguments)
    with staging_lock, delaying_forks(USERS_CODE_SECONDS):
        key = key_of(function), repr(kinds), axes, target
        if key not in _known:
            found: list[DType] = []
            constants = {"function": function, "kinds": kinds, "axes": axes, "what": what}
            stage(trial, (), constants, target)
            if len(_known) > _MOST_REMEMBERED:
                _known.clear()
            _known[key] = found[-1]
        return _known[key]
