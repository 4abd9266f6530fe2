"""A block's rows of an array, read and written a chunk of columns at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import cktile_jit as ck
from cktile_jit.ops.rows.config import RowConfig, compute_type
from cktile_jit.ops.rows.lanes import across_lanes, row_distribution
from cktile_jit.ops.scalars import is_given
from cktile_jit.pipelines import VECTOR_BYTES

#: The elements that a lane scales and stores at a time.
_STORED_TOGETHER = 8


class Piece(NamedTuple):
    """Some of a row, in the type that is computed in: a tile, or one scalar in each lane."""

    values: Any
    #: Which of them lie in the row. The others hold a fill value.
    inside: Any = True


#: Gives a piece's results, short of the weight and the bias.
Scaler: TypeAlias = Callable[[Piece], Any]


class Rows:
    """This block's rows of `x`, and the same rows of `out`. A lane works on one row only."""

    def __init__(self, x: Any, out: Any, config: RowConfig) -> None:
        self.config, self.length = config, x.shape[-1]
        self.stored_dtype, self.dtype = x.dtype, compute_type(x.dtype)
        #: The columns that the chunks cover.
        self.span = self.length
        self._x, self._out = _as_matrix(x), _as_matrix(out)
        #: The elements of the widest access.
        self.widest = VECTOR_BYTES // x.dtype.itemsize
        # Where rows are not aligned, narrow vectors keep neighbouring lanes side by side.
        traits = self._traits(self._x)
        self._vector, self._edge_width = traits.vector_width, traits.edge_width

    @property
    def has_narrow_accesses(self) -> bool:
        return min(self._traits(view).edge_width for view in (self._x, self._out)) < self.widest

    @property
    def distribution(self) -> ck.Distribution:
        """That of a chunk."""
        return row_distribution(self.config, self.config.width, self._vector)

    def _traits(self, view: ck.TensorView) -> ck.LoadStoreTraits:
        width = self.config.width
        return ck.load_store_traits(
            self._window(view, 0, width), row_distribution(self.config, width, self.widest)
        )

    def _window(self, view: ck.TensorView, column: Any, width: int) -> ck.TileWindow:
        rows = self.config.rows
        return ck.make_tile_window(view, (rows, width), (ck.block_id() * rows, column))

    def load(self, column: Any, fill: float) -> ck.DistributedTensor:
        """The chunk at `column`, in the type of `x`."""
        window = self._window(self._x, column, self.config.width)
        return ck.load_tile(window, self.distribution, fill)

    def piece(self, column: Any, chunk: ck.DistributedTensor) -> Piece:
        # A whole vector takes one comparison.
        columns = ck.tile_indices(self.distribution)[1] & -self._edge_width
        count = ck.minimum(self.span - column, self.config.width)
        return Piece(chunk.astype(self.dtype), columns < count)

    def load_ends(self, fill: float, *, only_if: Any = True) -> list[Piece]:
        """What the chunks leave out."""
        return []

    def store_ends(self, ends: Sequence[Piece], scale: Scaler, weight: Any, bias: Any) -> None:
        """The counterpart of `load_ends`."""

    def store(self, column: Any, chunk: Any, weight: Any, bias: Any) -> None:
        """Write `chunk * weight + bias`. Each is None, a scalar, or an array along the columns.

        It goes a slice at a time, or their values would take more registers than the rows do.
        """
        step = min(self.config.lanes * _STORED_TOGETHER, self.config.width)
        for start in range(0, self.config.width, step):
            part, at = chunk[:, start : start + step], column + start
            factors = (self._along(part, x, at) if is_given(x) else x for x in (weight, bias))
            self._store(at, affine(part, *factors).astype(self.stored_dtype))

    def _store(self, column: Any, tile: ck.DistributedTensor) -> None:
        ck.store_tile(self._window(self._out, column, tile.lengths[1]), tile)

    def _along(self, tile: ck.DistributedTensor, array: Any, column: Any) -> Any:
        """A 1-D array's values from `column` on, in the lanes that hold the tile's columns."""
        window = ck.make_tile_window(ck.make_naive_tensor_view(array), tile.lengths[1:], (column,))
        return ck.load_tile(window, tile.distribution.reduced(0)).astype(tile.dtype)[None, :]

    def fold(self, values: Any, op: Any) -> Any:
        """Reduce those of the values that are in this lane."""
        if not isinstance(values, ck.DistributedTensor):
            return values
        by_lane = values.reshape(self.config.rows, -1, self.config.lanes, self._vector)
        return ck.block_tile_reduce(by_lane, op, axis=(1, 3)).thread_buffer[0]

    def dot(self, a: Any, b: Any) -> Any:
        """This lane's sum of `a * b`, at one instruction for each element."""
        if not isinstance(a, ck.DistributedTensor):
            return a * b
        step = self.config.lanes * self._vector
        first, *others = (
            [x[:, at : at + step] if isinstance(x, ck.DistributedTensor) else x for x in (a, b)]
            for at in range(0, a.lengths[1], step)
        )
        sums = first[0] * first[1]
        for left, right in others:
            sums = ck.fma(left, right, sums)
        return self.fold(sums, ck.add)

    def across_lanes(self, op: Any, *values: Any) -> Sequence[Any]:
        return across_lanes(self.config, self.dtype, op, values)


def affine(values: Any, weight: Any, bias: Any) -> Any:
    if bias is not None:
        return ck.fma(values, weight, bias)
    return values if weight is None else values * weight


def _as_matrix(array: Any) -> ck.TensorView:
    """The array with all its leading axes as one, whatever their strides."""
    view, last = ck.make_naive_tensor_view(array), array.ndim - 1
    if array.ndim == 2:
        return view
    rows = ck.make_merge_transform(array.shape[:last]) if last else ck.make_replicate_transform([1])
    columns = ck.make_pass_through_transform(array.shape[last])
    return ck.transform_tensor_view(view, [rows, columns], [range(last), last], [0, 1])
