"""What a user gives a pipeline's call: its steps, and functions of a tile."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Integral
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType, is_integer
from cktile_jit.emit.values import describe, kind_of


def asks_for(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name."""
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # It has no signature, as a ufunc may not.
        return False


def checked_result(name: str, tile: Any, result: Any, lengths: tuple[int, ...]) -> Any:
    """What the function `name` made of a tile, if it is a tile of these lengths."""
    if not isinstance(result, ck.DistributedTensor) or result.lengths != lengths:
        raise ck.TileError(
            f"`{name}` was given a {tile!r} and returned {describe(result)}; "
            f"it must return a tile of {lengths}"
        )
    return result


def check_steps(pipeline: Any, steps: Any) -> None:
    """Refuse a call in another target's kernel, or with steps that are no integer."""
    if (target := ck.current_target()) != pipeline.target:
        raise ck.TileError(
            f"this {type(pipeline).__name__} is for {pipeline.target}, but the kernel is for "
            f"{target}; make it inside the kernel, without `target=`"
        )
    if not isinstance(steps, Integral | ck.Scalar) or not is_integer(kind_of(steps).dtype):
        raise ck.TileError(f"`steps` must be an integer, but it is {describe(steps)}")


def prepared_operand(
    function: Callable[..., Any], name: str, dtype: DType, depth: int, tile: Any, window: Any
) -> Any:
    """What `prepare_a` or `prepare_b` makes of a tile, with zeros where k is outside the view."""
    result = function(tile, **({"origin": window.origin} if asks_for(function, "origin") else {}))
    result = checked_result(f"prepare_{name}", tile, result, (tile.lengths[0], depth)).astype(dtype)
    if window.in_bounds[1]:
        return result
    k = window.gathered[1]
    if k is None:
        k = ck.tile_indices(result.distribution)[1] // (depth // tile.lengths[1])
    k, (rows, end) = k + window.origin[1], window.view.lengths
    return ck.where((k >= 0) & (k < end) & (rows > 0), result, 0)
