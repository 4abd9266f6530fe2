"""Atomic updates of global memory and LDS."""

from __future__ import annotations

from typing import Any

from cktile_jit.dtypes import bfloat16, float16
from cktile_jit.emit.control import fork
from cktile_jit.emit.registers import Pack, splat
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import call, constant
from cktile_jit.intrinsics import atomics
from cktile_jit.tile.addressing import Addressing, BufferAddressing
from cktile_jit.tile.plan import Access
from cktile_jit.tile.scalars import at_element, storable
from cktile_jit.tile.transfer import write_tile
from cktile_jit.tile.window import as_window


def atomic_add(destination: Any, value: Any, *, index: Any = None) -> Any:
    """Add a tile to a window. An element that several lanes hold is added once, by the first.

    With `index`, each thread instead adds a scalar to that element of a view or an array, and is
    given what it held before. Outside the view nothing happens, and that value is zero.
    """
    return _update("add", destination, value, index)


def atomic_min(destination: Any, value: Any, *, index: Any = None) -> Any:
    """As `atomic_add`, but keeps the lesser."""
    return _update("min", destination, value, index)


def atomic_max(destination: Any, value: Any, *, index: Any = None) -> Any:
    """As `atomic_add`, but keeps the greater."""
    return _update("max", destination, value, index)


def _update(operation: str, destination: Any, value: Any, index: Any) -> Any:
    def update(way: Addressing, access: Access, pack: Pack) -> Any:
        feature = atomics.buffer_feature(operation, pack.dtype, pack.count)
        if isinstance(way, BufferAddressing) and feature in current_trace().target.features:
            buffered = atomics.buffer_atomic(operation, pack.dtype, pack.count)
            return call(buffered, pack, *way.operands(access))
        instruction = atomics.atomic(operation, way.view.space, pack.dtype, pack.count)
        pointer = way.pointer(access.offset)
        (old,) = fork(
            way.is_inside(access),
            lambda: [call(instruction, pointer, pack)],
            lambda: [splat(constant(0, pack.dtype), pack.count)],
        )
        return old

    if index is not None:
        return at_element(
            destination, index, lambda way, at: update(way, at, storable(value, way.view))
        )
    dtype = as_window(destination).dtype
    write_tile(destination, value, update, 4 if dtype in (float16, bfloat16) else dtype.itemsize)
    return None
