"""Reductions: first within each lane, then across a wave's lanes, and last across waves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from cktile_jit.dtypes import int32, is_float
from cktile_jit.emit.operators import apply
from cktile_jit.layout import Digit, Distribution
from cktile_jit.layout.arguments import as_axis
from cktile_jit.tile.combining import (
    EXTREMES,
    Combination,
    Combine,
    Item,
    Placed,
    Span,
    exchanged,
    from_each_lane,
    items_of,
    thread_digits,
    tiles_of,
)
from cktile_jit.tile.lanes import shuffle_xor
from cktile_jit.tile.sweep import tile_indices
from cktile_jit.tile.tensor import DistributedTensor, as_tile
from cktile_jit.tile.threads import get_warp_size


def block_tile_reduce(
    tile: Any, op: Callable[[Any, Any], Any], axis: int | Sequence[int] | None = None
) -> Any:
    """Reduce along `axis` (one, several or all), giving a tile of `distribution.reduced(axis)`.

    `op` combines two scalars, and must be associative and commutative. Given a tuple of tiles, it
    combines two tuples, and the result is a tuple. Every thread of the block must take part.

    Every lane that held part of a row gets that row's result. A sum of booleans or of narrow
    integers is exact, and weak like Python's integers. Any other result has the tile's type.

    Example:

        @ck.tile_kernel
        def greatest(x, out):
            window = ck.make_tile_window(ck.make_naive_tensor_view(x), (1024,), (0,))
            spread = ck.coalesced_distribution((1024,), x.dtype, waves=4)
            tile = ck.load_tile(window, spread, fill=-np.inf)
            ck.store_scalar(out, 0, ck.block_tile_reduce(tile, ck.maximum).item())

        out = np.zeros(1, np.float32)
        greatest[1](np.float32([-3, -1, -2]), out)
        assert out[0] == -1
    """
    combine = Combination(tile, op, axis, "reduced")
    tiles, axes, distribution = combine.tiles, combine.axes, combine.tiles[0].distribution
    fold: Callable[..., Item] = reduce if combine.op in EXTREMES else _tree
    items = _within_lanes(tiles, axes, partial(fold, combine))
    digits = [each for each in thread_digits(distribution) if each.digit.dim in axes]
    items = _butterfly(items, [mask for _, mask, span in digits if span is Span.LANE_BIT], combine)
    for placed in (each for each in digits if each.span is Span.WAVE):
        items = [_tree(combine, from_each_lane(item, placed)) for item in items]
    if across_waves := [each for each in digits if each.span is Span.BLOCK]:
        items = _through_lds(items, distribution, axes, across_waves, combine)
    return combine.result(items, distribution.reduced(axes))


def block_tile_argmax(
    tile: DistributedTensor, axis: int
) -> tuple[DistributedTensor, DistributedTensor]:
    """The greatest elements along `axis` and their int32 indices. As in NumPy, the first wins."""
    return _arg_extreme(tile, axis, "greater")


def block_tile_argmin(
    tile: DistributedTensor, axis: int
) -> tuple[DistributedTensor, DistributedTensor]:
    """The least elements along `axis` and their int32 indices. As in NumPy, the first wins."""
    return _arg_extreme(tile, axis, "less")


def _arg_extreme(tile: DistributedTensor, axis: int, better: str) -> Any:
    def pick(a: Item, b: Item) -> Item:
        wins, ties = apply(better, a[0], b[0]), a[0] == b[0]
        if is_float(a[0].dtype):  # A NaN beats every number.
            a_nan, b_nan = apply("isnan", a[0]), apply("isnan", b[0])
            wins, ties = wins | a_nan & ~b_nan, ties | a_nan & b_nan
        first = wins | ties & (a[1] < b[1])
        return tuple(apply("where", first, x, y) for x, y in zip(a, b, strict=True))

    axis = as_axis(axis, as_tile(tile, "what is reduced").ndim)
    indices = tile_indices(tile.distribution)[axis].astype(int32)
    return block_tile_reduce((tile, indices), pick, axis)


def _tree(combine: Combine, items: Sequence[Item]) -> Item:
    """A tree keeps chains of dependent instructions short and rounding errors small."""
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:])) if half else items[0]


def _within_lanes(
    tiles: Sequence[DistributedTensor], axes: Sequence[int], fold: Callable[[list[Item]], Item]
) -> list[Item]:
    """One item for each element of the reduced distribution."""
    distribution = tiles[0].distribution
    items = items_of(tiles)
    runs: dict[tuple[int, ...], list[Item]] = {
        tuple(offset): [] for offset in distribution.reduced(axes).element_offsets.tolist()
    }
    for element, kept in enumerate(np.delete(distribution.element_offsets, axes, axis=1).tolist()):
        runs[tuple(kept)].append(items[element])
    return [fold(run) for run in runs.values()]


def _through_lds(
    items: Sequence[Item],
    distribution: Distribution,
    axes: Sequence[int],
    digits: Sequence[Placed],
    combine: Combine,
) -> list[Item]:
    """Each wave writes its partial results along a new last dimension, and each reads all of it."""
    reduced = distribution.reduced(axes)
    last, kept = reduced.ndim, [dim for dim in range(distribution.ndim) if dim not in axes]
    writers, parts = [], 1
    for placed in thread_digits(distribution):
        digit = placed.digit
        if digit.dim in kept:
            writers.append(digit._replace(dim=kept.index(digit.dim)))
        elif placed in digits:
            writers.append(Digit(digit.length, last, parts))
            parts *= digit.length
        else:
            writers.append(Digit(digit.length, None, 0))
    written = Distribution.from_digits(last + 1, writers[::-1], reduced.element_digits)
    *upper, lowest = reduced.thread_digits
    sharers = _sharers(parts, lowest)
    each = parts // sharers
    readers = [*upper, lowest._replace(length=lowest.length // sharers), Digit(sharers, last, each)]
    read = Distribution.from_digits(
        last + 1, readers, [*reduced.element_digits, Digit(each, last, 1)]
    )
    own = _within_lanes(exchanged(tiles_of(items, written), read), [last], partial(_tree, combine))
    return _butterfly(own, [1 << bit for bit in range(sharers.bit_length() - 1)], combine)


def _sharers(parts: int, lowest: Digit) -> int:
    """The neighbouring lanes that share the reading of many parts, which would take many registers.

    They must all want the same result, and each still reads a vector of four.
    """
    if parts <= 8 or lowest.dim is not None:
        return 1
    return math.gcd(parts, lowest.length, get_warp_size(), 1 << (parts // 4).bit_length() - 1)


def _butterfly(items: list[Item], masks: Sequence[int], combine: Combine) -> list[Item]:
    for mask in masks:
        items = [combine(item, tuple(shuffle_xor(x, mask) for x in item)) for item in items]
    return items
