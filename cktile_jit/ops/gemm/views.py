"""The matrices in arrays of any rank, by NumPy's rules, and their tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cktile_jit as ck
from cktile_jit import pipelines


def matrix_for(array: Any, batch: Sequence[Any]) -> Any:
    """One matrix of an array, of which a vector is a row. A number stays as it is."""
    if isinstance(array, ck.Scalar):
        return array
    return matrix_of(with_axes(ck.make_naive_tensor_view(array), range(-2, -array.ndim)), batch)


def matrix_of(view: ck.TensorView, batch: Sequence[Any]) -> Any:
    """One matrix of a stack, whose leading dimensions broadcast as in NumPy."""
    leading = view.lengths[:-2]
    own = zip(batch[len(batch) - len(leading) :], leading, strict=True)
    return view[tuple(ck.where(length == 1, 0, index) for index, length in own)]


def with_axes(view: ck.TensorView, axes: Sequence[int]) -> ck.TensorView:
    """The view with new dimensions of length 1, counted from the end, as `np.expand_dims`."""
    if not axes:
        return view
    ndim = view.ndim + len(axes)
    new = [axis % ndim for axis in axes]
    transforms = [*map(ck.make_pass_through_transform, view.lengths)]
    transforms += [ck.make_insert_transform(1)] * len(new)
    lower = [*range(view.ndim), *[()] * len(new)]
    upper = [*(dim for dim in range(ndim) if dim not in new), *new]
    return ck.transform_tensor_view(view, transforms, lower, upper)


def place_in_rows(shape: Sequence[Any], tile: Sequence[int]) -> tuple[Any, tuple[Any, Any]]:
    """This block's batch index and origin, with tiles in row-major order."""
    *batch, row, column = pipelines.unravel(ck.block_id(0), tile_counts(shape, tile))
    return batch, (row * tile[0], column * tile[1])


def tile_counts(shape: Sequence[Any], tile: Sequence[int]) -> list[Any]:
    """The batches, and the rows and columns of tiles."""
    return [*shape[:-2], *map(ck.ceil_div, shape[-2:], tile)]
