"""Reductions: first within each lane, then across a wave's lanes, and last across waves."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import BuiltinFunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cktile_jit.dtypes import int32, int64, is_float
from cktile_jit.emit.facts import UNKNOWN, Facts, narrowest
from cktile_jit.emit.operators import apply
from cktile_jit.emit.promotion import category
from cktile_jit.emit.registers import Registers
from cktile_jit.emit.values import Scalar, convert, describe, kind_of
from cktile_jit.errors import TileError
from cktile_jit.frontend.calls import staged_callee
from cktile_jit.layout import Digit, Distribution, make_naive_tensor_descriptor_packed
from cktile_jit.layout.arguments import as_axes, as_axis
from cktile_jit.tile.lanes import shuffle, shuffle_xor
from cktile_jit.tile.lds import scratch
from cktile_jit.tile.maths import add, fmax, fmin, maximum, minimum, multiply
from cktile_jit.tile.ordering import block_sync_lds
from cktile_jit.tile.sweep import tile_indices
from cktile_jit.tile.tensor import DistributedTensor, as_tile, registers_as
from cktile_jit.tile.threads import claim, get_warp_size, lane_id, thread_id
from cktile_jit.tile.transfer import load_tile, store_tile

#: One element of each of the tiles that are reduced together.
Item: TypeAlias = tuple[Scalar, ...]
Combine: TypeAlias = Callable[[Item, Item], Item]

#: These round nothing, and only a chain of them becomes three-operand instructions.
_EXTREMES = (maximum, minimum, fmax, fmin)
_SYNONYMS: dict[Any, Any] = {
    operator.add: add,
    operator.mul: multiply,
    **{getattr(np, ours.__name__): ours for ours in (add, multiply, *_EXTREMES)},
}


class _Placed(NamedTuple):
    """A digit of the thread's number, and what one step of it adds to that number."""

    digit: Digit
    place: int


def block_tile_reduce(
    tile: Any, op: Callable[[Any, Any], Any], axis: int | Sequence[int] | None = None
) -> Any:
    """Reduce along `axis` (one, several or all), giving a tile of `distribution.reduced(axis)`.

    `op` combines two scalars, and must be associative and commutative. Given a tuple of tiles, it
    combines two tuples, and the result is a tuple. Every thread of the block must take part.
    """
    several = isinstance(tile, tuple | list)
    tiles = [as_tile(each, "what is reduced") for each in (tile if several else [tile])]
    op = _SYNONYMS.get(op, op) if isinstance(op, np.ufunc | BuiltinFunctionType) else op
    if not callable(op) or op is sum:
        raise TileError(f"`op` must combine two scalars, as `ck.add` does; {op!r} does not")
    distribution, op = tiles[0].distribution, staged_callee(op)
    axes = as_axes(range(distribution.ndim) if axis is None else axis, distribution.ndim)

    def combine(a: Item, b: Item) -> Item:
        results = op(a, b) if several else (op(*a, *b),)
        return tuple(_like(old, new) for old, new in zip(a, results, strict=True))

    count = math.prod(distribution.lengths[axis] for axis in axes)
    exact = [_exact_result(each, op, count) for each in tiles]
    tiles = [
        x.astype(narrowest(facts)) if facts else x for x, facts in zip(tiles, exact, strict=True)
    ]
    reduced = distribution.reduced(axes)
    fold: Callable[..., Item] = reduce if op in _EXTREMES else _tree
    items = _within_lanes(tiles, axes, partial(fold, combine))
    masks, within_wave, across_waves = _sort_digits(distribution, axes)
    for mask in masks:
        items = [combine(item, tuple(shuffle_xor(x, mask) for x in item)) for item in items]
    for placed in within_wave:
        items = [_tree(combine, _from_each_lane(item, placed)) for item in items]
    if across_waves:
        items = _through_lds(items, distribution, axes, across_waves, combine)
    results = tuple(
        replace(x, registers=replace(x.registers, weak=True, facts=facts)) if facts else x
        for x, facts in zip(_tiles(items, reduced), exact, strict=True)
    )
    return results if several else results[0]


def _exact_result(tile: DistributedTensor, op: Any, count: int) -> Facts | None:
    """The facts of a result that is exact, as a sum of booleans or bytes is in NumPy too."""
    is_narrow = op in (add, multiply) and tile.dtype.itemsize < 4
    if is_float(tile.dtype) or not (is_narrow or (tile.weak and tile.dtype in (int32, int64))):
        return None
    each = tile.registers.facts.in_type(tile.dtype)
    if op in _EXTREMES:
        return each
    return (each.times(Facts(1, count)) if op is add else Facts()).in_type(int64)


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


def _like(old: Scalar, new: Any) -> Scalar:
    """A Numba function may widen what it returns, but an operator must not change its kind."""
    if category(kind_of(new).dtype) > category(old.dtype):
        raise TileError(
            f"the operator turns two of {old.dtype} into {describe(new)}; "
            "convert the tile with `astype` before reducing it"
        )
    return convert(new, old.dtype).but(weak=False, facts=UNKNOWN)


def _tree(combine: Combine, items: Sequence[Item]) -> Item:
    """A tree keeps chains of dependent instructions short and rounding errors small."""
    half = len(items) // 2
    return combine(_tree(combine, items[:half]), _tree(combine, items[half:])) if half else items[0]


def _tiles(items: Sequence[Item], distribution: Distribution) -> list[DistributedTensor]:
    parts = map(Registers.of, zip(*items, strict=True))
    return [DistributedTensor(distribution, registers) for registers in parts]


def _within_lanes(
    tiles: Sequence[DistributedTensor], axes: Sequence[int], fold: Callable[[list[Item]], Item]
) -> list[Item]:
    """One item for each element of the reduced distribution."""
    distribution = tiles[0].distribution
    if any(tile.lengths != distribution.lengths for tile in tiles):
        raise TileError(f"tiles that are reduced together must have one shape, not {list(tiles)}")
    registers = [registers_as(tile, distribution) for tile in tiles]
    runs: dict[tuple[int, ...], list[Item]] = {
        tuple(offset): [] for offset in distribution.reduced(axes).element_offsets.tolist()
    }
    for element, kept in enumerate(np.delete(distribution.element_offsets, axes, axis=1).tolist()):
        runs[tuple(kept)].append(tuple(each.scalar(element).but(weak=False) for each in registers))
    return [fold(run) for run in runs.values()]


def _placed(digits: Sequence[Digit]) -> list[_Placed]:
    return [
        _Placed(d, math.prod(low.length for low in digits[i + 1 :])) for i, d in enumerate(digits)
    ]


def _sort_digits(
    distribution: Distribution, axes: Sequence[int]
) -> tuple[list[int], list[_Placed], list[_Placed]]:
    """The thread digits along `axes`: bits of the lane's number, others in a wave, and the rest."""
    wave, threads = get_warp_size(), np.arange(distribution.threads)
    masks: list[int] = []
    within_wave: list[_Placed] = []
    across_waves: list[_Placed] = []
    for (length, dim, stride), place in reversed(_placed(distribution.thread_digits)):
        if dim not in axes:
            continue
        while length % 2 == 0 and place < wave and wave % place == 0:
            masks.append(place)
            length, stride, place = length // 2, stride * 2, place * 2
        if length > 1:
            first = threads - threads // place % length * place
            stays = np.array_equal(first // wave, threads // wave)
            (within_wave if stays else across_waves).append(
                _Placed(Digit(length, dim, stride), place)
            )
    return masks, within_wave, across_waves


def _from_each_lane(item: Item, placed: _Placed) -> list[Item]:
    """For a digit whose length is no power of two, and so allows no butterfly."""
    length, place = placed.digit.length, placed.place
    first = lane_id() - thread_id() // place % length * place
    return [tuple(shuffle(x, first + step * place) for x in item) for step in range(length)]


def _through_lds(
    items: Sequence[Item],
    distribution: Distribution,
    axes: Sequence[int],
    digits: Sequence[_Placed],
    combine: Combine,
) -> list[Item]:
    """Each wave writes its partial results along a new last dimension, and all read all of it."""
    reduced = distribution.reduced(axes)
    last, kept = reduced.ndim, [dim for dim in range(distribution.ndim) if dim not in axes]
    writers, parts = [], 1
    for digit, place in reversed(_placed(distribution.thread_digits)):
        if digit.dim in kept:
            writers.append(digit._replace(dim=kept.index(digit.dim)))
            continue
        open_ = next((d.digit.length for d in digits if place <= d.place < place * digit.length), 1)
        writers += [Digit(digit.length // open_, None, 0), Digit(open_, last, parts)]
        parts *= open_
    written = Distribution.from_digits(last + 1, writers[::-1], reduced.element_digits)
    read = Distribution.from_digits(
        last + 1, reduced.thread_digits, [*reduced.element_digits, Digit(parts, last, 1)]
    )
    claim(written, whole_block=True)
    tiles = []
    for tile in _tiles(items, written):
        with scratch(make_naive_tensor_descriptor_packed(written.lengths), tile.dtype) as lds:
            store_tile(lds, tile)
            block_sync_lds()
            tiles.append(load_tile(lds, read))
            block_sync_lds()
    return _within_lanes(tiles, [last], partial(_tree, combine))
