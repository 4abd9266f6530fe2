"""Wide accesses to a row that starts or ends in the middle of a vector.

The chunks cover a body of whole vectors, which is aligned in `out`, if possible to a cache line.
The two ends are short, and a lane takes one element of them. An array whose vectors begin at other
columns is read as the two aligned vectors around each one that is wanted:

    out      . . . . . .|a b c d|e f g h|. . . .
    weight   . . .|. . . a|b c d e|f g h .|. . .
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import cktile_jit as ck
from cktile_jit.ops.rows.access import Piece, Rows, Scaler, affine
from cktile_jit.ops.rows.config import RowConfig
from cktile_jit.ops.scalars import is_given

_LINE_BYTES = 128
_WORD_BYTES = 4


def rows_of(x: Any, out: Any, config: RowConfig) -> Rows:
    """The quickest way to this block's rows. Several short ones would each need their own body."""
    rows = Rows(x, out, config)
    if config.rows == 1 and rows.has_narrow_accesses and _is_dense(x) and _is_dense(out):
        return UnalignedRow(x, out, config)
    return rows


class UnalignedRow(Rows):
    """A block's one row, whose columns are counted from the start of its body."""

    def __init__(self, x: Any, out: Any, config: RowConfig) -> None:
        super().__init__(x, out, config)
        self._x_row, self._out_row = _row_of(x), _row_of(out)
        vector = self._vector = self._edge_width = self.widest
        # Another array's vectors reach up to one vector further at each end, and stay in its row.
        # The ends then have under `line + 3 * vector` elements, and each needs a lane.
        line = _LINE_BYTES // x.dtype.itemsize
        line = line if line + 3 * vector <= config.lanes else vector
        self._start = vector + (-_place(self._out_row, vector, line) & line - 1)
        self.span = ck.assume((self.length - line - 2 * vector) & -vector, multiple=vector, low=0)

    def _around(self, row: Any) -> tuple[Any, Any]:
        """The column where the body's first aligned vector starts in `row`, and how early it is."""
        early = _place(row, self._start, self._vector)
        return self._start - early, early

    def _body(self, row: Any, start: Any, column: Any, width: int) -> ck.TileWindow:
        """A window on the `span` elements from `start`, which is aligned."""
        address = row.address + ck.cast(start * row.dtype.itemsize, ck.uint64)
        address = ck.assume(address, multiple=self._vector * row.dtype.itemsize)
        body = replace(row, address=address, shape=(1, self.span), strides=(0, 1))
        return ck.make_tile_window(ck.make_naive_tensor_view(body), (1, width), (0, column))

    def _load_shifted(self, row: Any, column: Any, spread: ck.Distribution, fill: float) -> Any:
        start, early = self._around(row)
        low, high = (
            ck.load_tile(self._body(row, start + by, column, spread.lengths[1]), spread, fill)
            for by in (0, self._vector)
        )
        return _shifted(low, high, early, self._vector)

    @ck.tile_function
    def load(self, column: Any, fill: float) -> Any:
        start, early = self._around(self._x_row)
        if early != 0:
            return self._load_shifted(self._x_row, column, self.distribution, fill)
        window = self._body(self._x_row, start, column, self.config.width)
        return ck.load_tile(window, self.distribution, fill)

    def _store(self, column: Any, tile: ck.DistributedTensor) -> None:
        ck.store_tile(self._body(self._out_row, self._start, column, tile.lengths[1]), tile)

    def _along(self, tile: ck.DistributedTensor, array: Any, column: Any) -> Any:
        if not _is_dense(array):
            return super()._along(tile, array, self._start + column)
        return self._load_shifted(array, column, tile.distribution, 0).astype(tile.dtype)

    def _end_column(self, only_if: Any = True) -> Any:
        lane = ck.thread_id()
        return ck.where(only_if, ck.where(lane < self._start, lane, lane + self.span), self.length)

    def load_ends(self, fill: float, *, only_if: Any = True) -> list[Piece]:
        column = self._end_column(only_if)
        value = ck.load_scalar(self._x_row, column, fill)
        return [Piece(value.astype(self.dtype), column < self.length)]

    def store_ends(self, ends: Sequence[Piece], scale: Scaler, weight: Any, bias: Any) -> None:
        (piece,) = ends
        column = self._end_column(piece.inside)
        factors = (
            ck.load_scalar(x, column).astype(self.dtype) if is_given(x) else x
            for x in (weight, bias)
        )
        result = affine(scale(piece), *factors)
        ck.store_scalar(self._out_row, column, result.astype(self.stored_dtype))


def _is_dense(array: Any) -> bool:
    return not isinstance(array.strides[-1], ck.Scalar)  # Only a stride of 1 is known.


def _row_of(array: Any) -> Any:
    """This block's row, as a 1-D array."""
    rest: Any = ck.block_id()
    offset = 0
    for axis in reversed(range(array.ndim - 1)):
        rest, index = divmod(rest, array.shape[axis]) if axis else (0, rest)
        offset += index * array.strides[axis]
    return replace(
        array,
        address=array.address + ck.cast(offset * array.dtype.itemsize, ck.uint64),
        shape=array.shape[-1:],
        strides=(1,),
        backwards=False,
        large=array.large and array.ndim - 1 in (array.outer_axes or range(array.ndim)),
        outer_axes=(),
    )


def _place(row: Any, column: Any, count: int) -> Any:
    """The place of the row's element at `column` in an aligned run of `count`, a power of two."""
    first = (row.address // row.dtype.itemsize & count - 1).astype(ck.int32)
    return first + column & count - 1


def _shifted(low: Any, high: Any, by: Any, vector: int) -> ck.DistributedTensor:
    """Of each vector of `low` followed by that of `high`, the elements from `by` on."""
    itemsize, lows, highs = low.dtype.itemsize, low.view(ck.uint32), high.view(ck.uint32)
    nbytes, count = by * itemsize, vector * itemsize // _WORD_BYTES
    pairs = lows.thread_buffer, highs.thread_buffer
    shifted = []
    for first in range(0, len(pairs[0]), count):
        words = [word for each in pairs for word in each[first : first + count]]
        # Registers cannot be indexed, so each bit of the distance is a round of choices.
        step = count // 2
        while step * _WORD_BYTES >= itemsize:
            moves = nbytes & step * _WORD_BYTES != 0
            words = [ck.where(moves, b, a) for a, b in zip(words, words[step:], strict=False)]
            step //= 2
        if itemsize < _WORD_BYTES:
            bits = ck.cast(nbytes % _WORD_BYTES * 8, ck.uint64)
            words = [
                ((b.astype(ck.uint64) << 32 | a) >> bits).astype(ck.uint32)
                for a, b in pairwise(words)
            ]
        shifted += words[:count]
    return ck.make_static_distributed_tensor(ck.uint32, lows.distribution, shifted).view(low.dtype)
