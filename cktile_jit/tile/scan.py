"""Scans, a digit of the axis at a time.

The least significant digit cuts the axis into runs. Each run is scanned, the runs' totals are
scanned over the remaining digits, and what comes before a run is then combined into its elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from cktile_jit.emit.operators import apply
from cktile_jit.layout import Digit, Distribution
from cktile_jit.layout.arguments import as_int
from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.tile.combining import (
    COMMUTATIVE,
    Combination,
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
from cktile_jit.tile.lds import free_lds_bytes

#: An element's coordinates, less what the thread's number and the digits already scanned add.
Key: TypeAlias = tuple[int, ...]


class _Prefix(NamedTuple):
    """All that comes before some place, combined. An operator need have no identity."""

    item: Item
    #: Whether anything does, which may differ from thread to thread.
    exists: Any = True


def block_tile_scan(tile: Any, op: Callable[[Any, Any], Any], axis: int) -> Any:
    """The inclusive scan along `axis`, in the tile's own distribution: with `add`, running sums.

    `op(earlier, later)` combines two scalars, and must be associative. Given a tuple of tiles, it
    combines two tuples, and the result is a tuple. Every thread of the block must take part.

    Example:

        @ck.tile_kernel
        def running_sums(x):
            window = ck.make_tile_window(ck.make_naive_tensor_view(x), (256,), (0,))
            tile = ck.load_tile(window, ck.coalesced_distribution((256,), x.dtype, waves=2))
            ck.store_tile(window, ck.block_tile_scan(tile, ck.add, axis=0))

        x = np.ones(200, np.float32)
        running_sums[1](x)
        assert x[199] == 200
    """
    combine = Combination(tile, op, as_int(axis, "the axis"), "scanned")
    distribution = combine.tiles[0].distribution
    keys = [tuple(offset) for offset in distribution.element_offsets.tolist()]
    items = dict(zip(keys, items_of(combine.tiles), strict=True))
    return combine.result(_Scan(combine).inclusive(items), distribution)


class _Scan:
    def __init__(self, combine: Combination) -> None:
        distribution, (self.axis,) = combine.tiles[0].distribution, combine.axes
        self.combine, self.threads = combine, thread_digits(distribution)
        self.placed = {each.digit: each for each in self.threads if each.digit.dim == self.axis}
        own = [d for d in distribution.element_digits if d.dim == self.axis and d.length > 1]
        self.digits = sorted([*own, *self.placed], key=lambda digit: digit.stride)

    def inclusive(self, items: dict[Key, Item]) -> list[Item]:
        digits, sums, runs = self.digits, items, {key: key for key in items}
        if digits and digits[0] not in self.placed:  # A lane's own run takes one chain.
            sums, runs, totals = self._chains(items, digits[0])
            digits, items = digits[1:], totals
        before = self._exclusive(items, digits)
        return [self._after(before[runs[key]], sums[key]) for key in runs]

    def _exclusive(self, items: dict[Key, Item], digits: list[Digit]) -> dict[Key, _Prefix | None]:
        if not digits:
            return dict.fromkeys(items)
        digit, inner = digits[0], dict[Key, _Prefix | None].fromkeys(items)
        if digit in self.placed:
            placed, runs, totals = self.placed[digit], {key: key for key in items}, {}
            position = placed.position
            for key, run in zip(items, self._gathered([*items.values()], placed), strict=True):
                earlier, *middle, totals[key] = accumulate(run, self.combine)
                for step, sums in enumerate(middle, 2):
                    earlier = _where(position >= step, sums, earlier)
                inner[key] = _Prefix(earlier, position > 0)
        else:
            chains, runs, totals = self._chains(items, digit)
            for key in items:
                if key != runs[key]:
                    inner[key] = _Prefix(chains[self._moved(key, -digit.stride)])
        outer = self._exclusive(totals, digits[1:])
        return {key: self._joined(outer[runs[key]], inner[key]) for key in items}

    def _chains(
        self, items: dict[Key, Item], digit: Digit
    ) -> tuple[dict[Key, Item], dict[Key, Key], dict[Key, Item]]:
        """Along a digit of the lane's own: each sum so far, each run's start, and its total."""
        length, _, stride = digit
        runs = {k: self._moved(k, -(k[self.axis] // stride % length) * stride) for k in items}
        sums: dict[Key, Item] = {}
        totals = {}
        for start in dict.fromkeys(runs.values()):
            keys = [self._moved(start, step * stride) for step in range(length)]
            sums.update(
                zip(keys, accumulate(map(items.__getitem__, keys), self.combine), strict=True)
            )
            totals[start] = sums[keys[-1]]
        return sums, runs, totals

    def _moved(self, key: Key, step: int) -> Key:
        return tuple(x + step * (dim == self.axis) for dim, x in enumerate(key))

    def _after(self, prefix: _Prefix | None, item: Item) -> Item:
        if prefix is None:
            return item
        return _where(prefix.exists, self.combine(prefix.item, item), item)

    def _joined(self, first: _Prefix | None, second: _Prefix | None) -> _Prefix | None:
        if first is None or second is None:
            return first or second
        item = _where(second.exists, self._after(first, second.item), first.item)
        return _Prefix(
            item, first.exists is True or second.exists is True or first.exists | second.exists
        )

    def _gathered(self, items: list[Item], placed: Placed) -> list[Sequence[Item]]:
        """For each item, those of all the threads along a digit, in order."""
        if placed.span is Span.BLOCK:
            return self._through_lds(items, placed)
        if placed.span is Span.WAVE:
            return [from_each_lane(item, placed) for item in items]
        pairs = [(tuple(shuffle_xor(x, placed.place) for x in item), item) for item in items]
        if self.combine.op in COMMUTATIVE:  # The earlier lane, for which it is wrong, only sums.
            return [*pairs]
        is_later = placed.position > 0
        return [(_where(is_later, a, b), _where(is_later, b, a)) for a, b in pairs]

    def _through_lds(self, items: list[Item], placed: Placed) -> list[Sequence[Item]]:
        """The exchange is a tile of (position, item, thread), without threads that hold copies."""
        writers, readers, distinct = [], [], 1
        for each in reversed(self.threads):
            length, dim, stride = each.digit
            is_copy = dim is None or (dim == self.axis and stride <= placed.digit.stride)
            readers.append(Digit(length, None, 0) if is_copy else Digit(length, 2, distinct))
            writers.append(Digit(length, 0, 1) if each == placed else readers[-1])
            distinct *= 1 if is_copy else length
        parts, widest = placed.digit.length, max(x.dtype.itemsize for x in items[0])
        batch = max(1, (free_lds_bytes() - MAX_ACCESS_BYTES) // (parts * distinct * widest))
        gathered: list[Sequence[Item]] = []
        for start in range(0, len(items), batch):
            some = items[start : start + batch]
            written = Distribution.from_digits(3, writers, [Digit(len(some), 1, 1)])
            read = Distribution.from_digits(
                3, readers, [Digit(len(some), 1, 1), Digit(parts, 0, 1)]
            )
            found = items_of(exchanged(tiles_of(some, written), read))
            gathered += [found[i : i + parts] for i in range(0, len(found), parts)]
        return gathered


def _where(condition: Any, a: Item, b: Item) -> Item:
    if condition is True:
        return a
    return tuple(apply("where", condition, x, y) for x, y in zip(a, b, strict=True))
