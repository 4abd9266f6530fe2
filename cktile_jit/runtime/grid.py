"""Grids and blocks as users write them. The limits are the tightest of any target's."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, TypeAlias

from cktile_jit.errors import TileError
from cktile_jit.signature import MAX_BLOCKS_YZ

Grid: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class GridAndBlock:
    """What `launch` is given as its grid by `kernel[grid, block]`."""

    grid: Any
    block: Any


def grid_and_block(shape: Any) -> tuple[Any, Any]:
    return (shape.grid, shape.block) if type(shape) is GridAndBlock else (shape, None)


def grid_limits(block_size: int, max_blocks: int | None = None) -> Grid:
    # AMD's dispatch packet counts the threads along an axis in 32 bits.
    return min(max_blocks or 2**31 - 1, (2**32 - 1) // block_size), MAX_BLOCKS_YZ, MAX_BLOCKS_YZ


def read_grid(grid: Any, block_size: int) -> Grid:
    lengths = integers(grid)
    if lengths is None or not 1 <= len(lengths) <= 3:
        raise TileError(
            f"a grid is an integer or a tuple of one to three, not {grid!r}; "
            "`ck.ceil_div(size, tile)` counts the blocks that cover a size"
        )
    if min(lengths) < 0:
        raise TileError(f"the grid {grid!r} has a negative length; it counts blocks, from 0 up")
    x, y, z = (*lengths, 1, 1)[:3]
    limits = grid_limits(block_size)
    if x * y * z and any(map(operator.gt, (x, y, z), limits)):
        raise TileError(
            f"the grid {grid!r} is too large: with {block_size} threads a block, the limits are "
            f"{limits}. Put the longest axis first, or give each block more work"
        )
    return x, y, z


def read_block(block: Any) -> int:
    lengths = integers(block)
    if not lengths or lengths[0] < 1 or lengths[1:] not in ((), (1,), (1, 1)):
        raise TileError(
            f"a block is a positive number of threads, not {block!r}; "
            "pass None, since it follows from the kernel's distributions"
        )
    return lengths[0]


def is_single(grid: Any) -> bool:
    """Whether `kernel[grid, block]` could have been meant as `kernel[x, y]`."""
    return not isinstance(grid, tuple | list) and getattr(grid, "ndim", 0) == 0


def integers(value: Any) -> tuple[int, ...] | None:
    try:
        return tuple(map(operator.index, (value,) if is_single(value) else value))
    except TypeError:
        return None
