"""A launch whose result on the card must be the simulator's."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import is_float


class Check(NamedTuple):
    name: str
    #: Launches on copies of the arguments. It is called for the card and for the simulator.
    launch: Callable[..., object]
    arguments: tuple[Any, ...]
    #: Relative to the largest element; 0 asks for the same bits.
    tolerance: float = 0
    #: Which argument to compare.
    output: int = -1


def difference(check: Check, target: ck.Target) -> str | None:
    """How the card's result differs from the simulator's, if it does."""
    on_card, simulated = (list(map(copy, check.arguments)) for _ in range(2))
    check.launch(*on_card)
    with ck.simulate(target):
        check.launch(*simulated)
    got, want = on_card[check.output], simulated[check.output]
    got_bits, want_bits = (x.view(f"u{x.itemsize}") for x in (got, want))
    wrong = got_bits != want_bits
    if check.tolerance and is_float(want.dtype):
        got, want = got.astype(np.float64), want.astype(np.float64)
        largest = np.abs(want).max(where=np.isfinite(want), initial=0)
        wrong = ~np.isclose(got, want, rtol=0, atol=check.tolerance * largest, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{wrong.sum()} of {wrong.size} elements differ; at {first} the card gives "
        f"{got[first]} and the simulator {want[first]} "
        f"({got_bits[first]:#x} and {want_bits[first]:#x})"
    )
