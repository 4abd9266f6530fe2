"""Where one sequence's queries and keys lie: in a batch, packed, in a cache or in pages."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.flash.rules import Options, Rules
from cktile_jit.ops.scalars import is_given

#: Positions, and their sums with a window's reach, then fit 32 bits.
_LONGEST = 2**29


class Queries:
    """In a kernel: one sequence's rows of any array that is (batch, head, query, ...) like `q`."""

    @ck.tile_function
    def __init__(self, q: Any, bounds: Any, batch: Any) -> None:
        self.batch, self.is_packed = batch, is_given(bounds)
        self.start, self.count = 0, q.shape[2]
        if self.is_packed:
            start, end = (ck.load_scalar(bounds, batch + side) for side in (0, 1))
            self.start, self.count = _span(start, end, q.shape[2])

    def of(self, array: Any, head: Any, stack: int = 1) -> ck.TensorView:
        """As (row, column). A `stack` of heads is dealt out along the rows, query by query."""
        view = _view(array)[0 if self.is_packed else self.batch]
        view = _sliced(view, 1, self.start, self.count) if self.is_packed else view
        if stack == 1:
            return view[head]
        view = _sliced(view, 0, head, stack)
        merge = ck.make_merge_transform((view.lengths[1], stack))
        kept = ck.make_pass_through_transform(view.lengths[2])
        return ck.transform_tensor_view(view, [merge, kept], [(1, 0), 2], [0, 1])


class Keys:
    """In a kernel: one sequence's rows of K, V and their gradients. No others are ever loaded."""

    @ck.tile_function
    def __init__(self, k: Any, rules: Rules, options: Options, batch: Any) -> None:
        self.batch, self.pages, self.page_size = batch, rules.entries, options.page_size
        self.entry, self.start, self.count = batch, 0, k.shape[2]
        if self.page_size:
            self.count = self.pages.shape[1] * self.page_size
        elif is_given(rules.entries):
            self.entry = ck.load_scalar(rules.entries, batch)
            assert 0 <= self.entry < k.shape[0], "a sequence's index lies outside the cache"
        self.is_part = is_given(rules.key_bounds) or is_given(rules.key_starts)
        if not self.is_part:
            return
        start = ck.load_scalar(rules.key_starts, batch) if is_given(rules.key_starts) else 0
        end = self.count
        if is_given(rules.query_bounds):
            start, end = (ck.load_scalar(rules.key_bounds, batch + side) for side in (0, 1))
            self.entry, start, end = (0, 0, end - start) if self.page_size else (0, start, end)
        elif is_given(rules.key_bounds):
            end = ck.load_scalar(rules.key_bounds, batch) + rules.appended
        self.start, self.count = _span(start, end, self.count)

    def of(self, array: Any, head: Any) -> ck.TensorView:
        """As (row, column), unless they are in pages."""
        view = _view(array)[self.entry, head]
        return _sliced(view, 0, self.start, self.count) if self.is_part else view

    @ck.tile_function
    def gathered(
        self, array: Any, head: Any, lengths: tuple[int, int], first: Any, spread: ck.Distribution
    ) -> ck.TileWindow:
        """A window on the keys from `first` on, which are in pages."""
        size, view = self.page_size, _view(array)[:, head]

        def row(offset: Any, _: Any) -> Any:
            key = ck.cast(first + offset, ck.uint32)
            page = ck.load_scalar(self.pages, (self.batch, (self.start + key) // size))
            is_used = key < self.count
            assert not is_used or 0 <= page < array.shape[0], "a page lies outside the cache"
            slot = ck.cast((self.start + key) % size, ck.int32)
            return ck.where(is_used, ck.cast(page, ck.int32) * size + slot, -1)

        merge = ck.make_merge_transform((view.lengths[0], size))
        kept = ck.make_pass_through_transform(view.lengths[2])
        rows = ck.transform_tensor_view(view, [merge, kept], [(0, 1), 2], [0, 1])
        indices = ck.sweep_tile(ck.tile_indices(spread)[0], row)
        return ck.make_gather_window(ck.make_tile_window(rows, lengths, (0, 0)), indices)


@ck.tile_function
def _span(start: Any, end: Any, room: Any) -> tuple[Any, Any]:
    """The start and the length. On a GPU, bounds that are out of range are brought into it."""
    assert 0 <= start <= end <= room, "a sequence's bounds lie outside its array, or decrease"
    room = min(room, _LONGEST)
    start = ck.assume(min(max(int(start), 0), room), low=0, high=_LONGEST)
    return start, ck.assume(max(min(int(end), room) - start, 0), low=0, high=_LONGEST)


def _view(array: Any) -> ck.TensorView:
    return array if isinstance(array, ck.TensorView) else ck.make_naive_tensor_view(array)


def _sliced(view: ck.TensorView, axis: int, start: Any, count: Any) -> ck.TensorView:
    transforms = [*map(ck.make_pass_through_transform, view.lengths)]
    transforms[axis] = ck.make_slice_transform(view.lengths[axis], start, start + count)
    return ck.transform_tensor_view(view, transforms, range(view.ndim), range(view.ndim))
