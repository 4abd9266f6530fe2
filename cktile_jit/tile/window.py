"""Windows: a tile-sized part of a view, which can move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cktile_jit.dtypes import DType, is_integer
from cktile_jit.emit.carried import Carried
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.unwrapped import as_index
from cktile_jit.emit.values import Scalar, describe
from cktile_jit.errors import TileError
from cktile_jit.layout import Distribution
from cktile_jit.layout.arguments import as_axis, as_int, as_ints, as_tuple
from cktile_jit.layout.transforms import is_static
from cktile_jit.tile.coordinate import Anchors, move_anchors
from cktile_jit.tile.reach import advanced, indexing, narrowed, require_within_reach
from cktile_jit.tile.slicing import read_subscript
from cktile_jit.tile.tensor import DistributedTensor, as_tile
from cktile_jit.tile.threads import claim
from cktile_jit.tile.view import TensorView, as_view


@dataclass(frozen=True, eq=False, repr=False)
class TileWindow(Carried):
    """Static lengths at a run-time origin in a view. It is immutable, and takes static slices."""

    view: TensorView
    lengths: tuple[int, ...]
    origin: tuple[Any, ...]
    distribution: Distribution | None
    #: For each dimension, whether the user promises that the window stays inside the view.
    in_bounds: tuple[bool, ...]
    anchors: Anchors
    #: For each dimension, the tile whose elements replace the coordinates along it, if any.
    gathered: tuple[DistributedTensor | None, ...]

    carried = ("view", "origin", "anchors", "gathered")

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths

    @property
    def ndim(self) -> int:
        return len(self.lengths)

    def __getitem__(self, key: Any) -> TileWindow:
        parts = [
            part
            for part in read_subscript(key, self.lengths)
            if isinstance(part, range) and part.step == 1
        ]
        if len(parts) != self.ndim or any(item is None for item in np.index_exp[key]):
            raise TileError(
                "a window takes only slices without a step; to drop a dimension, index its view"
            )
        distribution = self.distribution
        for axis, part in enumerate(parts):
            try:
                distribution = distribution and distribution.sliced(axis, part.start, part.stop)
            except TileError:  # The slice can still be loaded, with a distribution of its own.
                distribution = None
        step = [
            part.start * (tile is None) for part, tile in zip(parts, self.gathered, strict=True)
        ]
        return replace(
            moved(self, step, checked=False),
            lengths=tuple(map(len, parts)),
            distribution=distribution,
            gathered=tuple(
                tile if tile is None else _sliced(tile, parts) for tile in self.gathered
            ),
        )

    def fields_of(self, other: Any) -> dict[str, Any] | None:
        """An LDS view that meets a window is the window onto all of itself."""
        whole = isinstance(other, TensorView) and is_static(*other.lengths)
        return dict(vars(as_window(other))) if whole else None

    def __repr__(self) -> str:
        return f"{'x'.join(map(str, self.lengths))} window on a {self.view!r}"


def _sliced(indices: DistributedTensor, parts: Sequence[range]) -> DistributedTensor:
    pairs = zip(parts, indices.lengths, strict=True)
    return indices[tuple(slice(p.start, p.stop) if n > 1 else slice(None) for p, n in pairs)]


def make_tile_window(
    view: TensorView,
    lengths: Sequence[int],
    origin: Sequence[Any],
    distribution: Any = None,
    *,
    in_bounds: bool | Sequence[bool] = False,
) -> TileWindow:
    """A window of `lengths` whose corner is at `origin` in the view.

    It may hang over any edge. `in_bounds`, for all dimensions or for each, promises that it does
    not whenever it is accessed, which saves the checks. The simulator holds you to the promise.
    """
    if isinstance(view, TileWindow):
        raise TileError(f"this is a {view!r}; slice it, move it, or make a window on its `.view`")
    view = as_view(view)
    lengths = as_ints(lengths, f"the lengths of a window on a {view!r}", 1, view.ndim)
    origin = as_coordinates(origin, "the origin", view.ndim)
    promises = [in_bounds] * view.ndim if isinstance(in_bounds, bool) else in_bounds
    promises = tuple(map(bool, as_tuple(promises, "in_bounds", view.ndim)))
    if distribution is not None:
        distribution = fitting(distribution, lengths)
    with indexing(view.compact):
        origin = tuple(map(narrowed, origin, view.lengths))
        anchors = move_anchors(view.descriptor, None, origin, origin)
    return TileWindow(view, lengths, origin, distribution, promises, anchors, (None,) * view.ndim)


def move_tile_window(window: TileWindow, step: Sequence[Any]) -> TileWindow:
    """The window moved by `step`. Unlike CK's, it leaves its argument as it was."""
    current_trace().tally["moves"] += 1
    return moved(as_window(window), step)


def moved(window: TileWindow, step: Sequence[Any], *, checked: bool = True) -> TileWindow:
    step = as_coordinates(step, "the step", window.ndim)
    view, advance = window.view, partial(advanced, checked=checked)
    with indexing(view.compact):
        origin = tuple(map(advance, window.origin, step, view.lengths))
        anchors = move_anchors(view.descriptor, window.anchors, window.origin, step)
    return replace(window, origin=origin, anchors=anchors)


def make_gather_window(window: TileWindow, indices: DistributedTensor, axis: int = 0) -> TileWindow:
    """The window with `origin[axis] + indices` as its coordinates along `axis`.

    Loads from it gather and stores to it scatter. `indices` is an integer tile: 1-D, with an index
    for each position along `axis`, or of any shape that broadcasts to the window's. Each lane must
    hold the indices of its own elements, as `distribution.reduced(other_axis)` arranges.
    """
    window, indices = as_window(window), as_tile(indices, "`indices`")
    axis = as_axis(axis, window.ndim)
    if not is_integer(indices.dtype):
        raise TileError(
            f"indices must be integers, but this is a {indices!r}; convert it with `astype(int32)`"
        )
    indices = as_index(indices) if indices.unwrapped else indices
    if indices.ndim == 1:
        indices = indices[tuple(slice(None) if dim == axis else None for dim in range(window.ndim))]
    if indices.ndim != window.ndim or any(
        n not in (1, m) for n, m in zip(indices.lengths, window.lengths, strict=True)
    ):
        raise TileError(
            f"indices of shape {indices.lengths} do not fit a {window!r} along axis {axis}"
        )
    with indexing(window.view.compact):
        require_within_reach(window.origin[axis], window.view.lengths[axis])
    return replace(
        window, gathered=(*window.gathered[:axis], indices, *window.gathered[axis + 1 :])
    )


def as_window(window: Any) -> TileWindow:
    """A window; or a view of static lengths, as the window onto all of it."""
    if isinstance(window, TileWindow):
        return window
    if isinstance(window, TensorView) and is_static(*window.lengths):
        return make_tile_window(window, window.lengths, (0,) * window.ndim)
    raise TileError(
        f"expected a window, but this is {describe(window)}; "
        "make one with `make_tile_window(view, lengths, origin)`"
    )


def as_coordinates(values: Any, what: str, ndim: int) -> tuple[Any, ...]:
    def coordinate(value: Any) -> Any:
        if not isinstance(value, Scalar):
            return as_int(value, f"each item of {what}")
        if not is_integer(value.dtype):
            raise TileError(
                f"{what} must be integers, but one is {describe(value)}; divide with `//`"
            )
        return as_index(value)

    return tuple(map(coordinate, as_tuple(values, what, ndim)))


def fitting(distribution: Any, lengths: tuple[int, ...]) -> Distribution:
    distribution = claim(distribution)
    if distribution.lengths != lengths:
        raise TileError(
            f"the window has lengths {lengths}, but the tile's distribution has "
            f"{distribution.lengths}; they must match, so slice one or change its lengths"
        )
    return distribution
