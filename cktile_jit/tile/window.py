"""Making windows and moving them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cktile_jit.dtypes import is_integer
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.unwrapped import as_index
from cktile_jit.errors import TileError
from cktile_jit.layout import Distribution
from cktile_jit.layout.arguments import as_axis, as_ints, as_tuple
from cktile_jit.tile.coordinate import move_anchors
from cktile_jit.tile.narrowing import indexing, narrowed, require_within_reach
from cktile_jit.tile.tensor import DistributedTensor, as_tile
from cktile_jit.tile.threads import claim
from cktile_jit.tile.view import TensorView, TileWindow, as_coordinates, as_view, as_window, moved


def make_tile_window(
    view: TensorView,
    lengths: Sequence[int],
    origin: Sequence[Any],
    distribution: Any = None,
    *,
    in_bounds: bool | Sequence[bool] = False,
) -> TileWindow:
    """A window of `lengths` whose corner is at `origin` in the view. It may hang over any edge.

    The `distribution` can wait until the load.

    `in_bounds`, for all dimensions or for each, promises that the window is inside the view
    whenever it is accessed, which saves the checks. A loop that moves it only along such a
    dimension changes a single scalar register. `in_bounds=True` covers the `i` of `view[i]` too,
    but padding from transforms is always checked. A window at 0 keeps the promise in a view that is
    empty along a checked dimension. The simulator checks the promise, and a GPU does not.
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
    """The window moved by `step`. Unlike CK's, it leaves its argument as it was.

    A window that moves through a merged dimension carries its digits along, and does not divide
    again.
    """
    current_trace().tally["moves"] += 1
    return moved(as_window(window), step)


def make_gather_window(window: TileWindow, indices: DistributedTensor, axis: int = 0) -> TileWindow:
    """The window with `origin[axis] + indices` as its coordinates along `axis`.

    Loads from it gather and stores to it scatter. `indices` is an integer tile: 1-D, with an index
    for each position along `axis`, or of any shape that broadcasts to the window's. Each lane must
    hold the indices of its own elements, as `distribution.reduced(other_axis)` arranges.

    Example:

        @ck.tile_kernel
        def take_rows(table, rows, out):
            def window(array, lengths):
                view = ck.make_naive_tensor_view(array)
                return ck.make_tile_window(view, lengths, (0,) * array.ndim)

            spread = ck.coalesced_distribution((8, 32), out.dtype, waves=1)
            indices = ck.load_tile(window(rows, (8,)), spread.reduced(1))
            source = ck.make_gather_window(window(table, (8, 32)), indices)
            ck.store_tile(window(out, (8, 32)), ck.load_tile(source, spread))

        table, out = np.arange(320).reshape(10, 32), np.zeros((3, 32), int)
        take_rows[1](table, np.int32([9, 0, 4]), out)
        assert np.array_equal(out, table[[9, 0, 4]])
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


def fitting(distribution: Any, lengths: tuple[int, ...]) -> Distribution:
    distribution = claim(distribution)
    if distribution.lengths != lengths:
        raise TileError(
            f"the window has lengths {lengths}, but the tile's distribution has "
            f"{distribution.lengths}; they must match, so slice one or change its lengths"
        )
    return distribution
