"""What every ready kernel asks of its arguments before it launches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cktile_jit.dtypes import DType
from cktile_jit.errors import TileError
from cktile_jit.runtime import Array, describe, empty_like
from cktile_jit.runtime.arguments import same_elements
from cktile_jit.runtime.host import numpy_at

#: Whether two strided arrays meet is NP-complete. Slices of one buffer take a few steps.
_OVERLAP_STEPS = 100_000


def read(op: str, name: str, array: Any, dtypes: Collection[DType] | None = None) -> Array:
    """Describe the argument `name` of `op`, which must be an array of one of `dtypes`."""
    try:
        found = describe(array)
    except TileError as error:
        raise TileError(f"argument `{name}` of {op}: {error.message}") from None
    if dtypes is not None and found.dtype not in dtypes:
        raise TileError(
            f"argument `{name}` of {op} is {found.dtype}; "
            f"convert it to one of {', '.join(map(str, dtypes))}"
        )
    return found


def result(
    op: str,
    out: Any,
    like: Any,
    shape: Sequence[int],
    dtype: DType,
    inputs: Mapping[str, Array],
    *,
    dtypes: Collection[DType] | None = None,
    in_place: Collection[str] = (),
) -> Any:
    """The array for the result: `out` once checked, or else a new one of the same kind as `like`.

    `out` may have any of `dtypes` (by default, `dtype` alone). It shares no memory with `inputs`,
    except that it may be, element for element, one of those that `in_place` names.
    """
    if out is None:
        return empty_like(like, shape, dtype)
    found = read(op, "out", out, dtypes or (dtype,))
    if found.shape != tuple(shape):
        raise TileError(f"`out` of {op} has shape {found.shape}, but the result is {tuple(shape)}")
    if found.read_only:
        raise TileError(f"`out` of {op} is read-only; pass a writable array, or leave `out` out")
    if _overlaps_itself(found.shape, found.strides, found.dtype.itemsize):
        raise TileError(
            f"`out` of {op} has elements that share memory (shape {found.shape}, strides "
            f"{found.strides} bytes); pass an array that is not broadcast"
        )
    for name, array in inputs.items():
        if not (name in in_place and same_elements(found, array)) and _overlap(found, array):
            remedy = f"`{name}` itself or a separate" if name in in_place else "a separate"
            raise TileError(
                f"`out` of {op} overlaps `{name}`, which would be overwritten while it is still "
                f"being read; pass {remedy} array"
            )
    return out


def _overlap(x: Array, y: Array) -> bool:
    (x_low, x_high), (y_low, y_high) = x.extent, y.extent
    if max(x_low, y_low) >= min(x_high, y_high):
        return False
    return _meet(*(numpy_at(z.address, z.shape, z.strides, z.dtype.itemsize) for z in (x, y)))


@lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether, along some axis, the first slice meets the later ones at one index of the rest."""
    whole = numpy_at(itemsize, shape, tuple(map(abs, strides)), itemsize)
    parts = (whole[(0,) * axis] for axis in range(len(shape) if whole.size else 0))
    return any(_meet(part[:1], part[1:]) for part in parts)


def _meet(x: Any, y: Any) -> bool:
    try:
        return np.shares_memory(x, y, max_work=_OVERLAP_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
