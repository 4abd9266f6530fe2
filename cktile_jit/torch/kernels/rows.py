"""A block's rows of several matrices of one shape. Each thread works on a single row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cktile_jit as ck
from cktile_jit.ops.rows.config import RowConfig, compute_type
from cktile_jit.ops.rows.lanes import across_lanes, exp_for, row_distribution
from cktile_jit.ops.scalars import is_given

_THREADS, _MOST_LANES, _LEAST_WIDTH = 256, 512, 64
#: The elements of each matrix in a lane. A backward pass holds five such tiles.
_PER_LANE = 16


def split_for(x: Any) -> RowConfig:
    return _split(max(1 << (x.shape[-1] - 1).bit_length(), _LEAST_WIDTH), x.itemsize)


@functools.cache
def _split(width: int, itemsize: int) -> RowConfig:
    per_lane = _PER_LANE // 2 if itemsize == 8 else _PER_LANE
    if width > _MOST_LANES * per_lane:
        return RowConfig(1, _MOST_LANES, _MOST_LANES * per_lane // 2, resident=False)
    lanes = max(width // per_lane, 8)
    return RowConfig(max(_THREADS // lanes, 1), lanes, width, resident=True)


def as_matrix(x: Any) -> Any:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def sums_dtype(x: Any) -> Any:
    """On the host, the type that a kernel computes in."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


class Rows:
    """In a kernel: the rows from `first` on. A value for each row is a scalar of its threads."""

    def __init__(self, x: Any, first: Any, split: RowConfig) -> None:
        self.split, self.first, self.length = split, first, x.shape[1]
        self.dtype = compute_type(x.dtype)
        self.row = first + ck.thread_id() // split.lanes
        self.is_leader = ck.thread_id() % split.lanes == 0
        self._stored = x.dtype
        # Where rows are not aligned, narrow vectors keep neighbouring lanes side by side.
        widest = row_distribution(split, split.width, 16 // x.dtype.itemsize)
        vector = ck.load_store_traits(self._window(x, 0), widest).vector_width
        self.distribution = row_distribution(split, split.width, vector)
        self.can_fetch = split.resident and x.dtype.itemsize == 2 and vector > 1

    @ck.tile_function
    def columns(self) -> Any:
        """Where each chunk starts."""
        return [0] if self.split.resident else range(0, self.length, self.split.width)

    def _window(self, matrix: Any, column: Any) -> ck.TileWindow:
        lengths = self.split.rows, self.split.width
        return ck.make_tile_window(ck.make_naive_tensor_view(matrix), lengths, (self.first, column))

    def load(self, matrix: Any, column: Any, fill: float = 0) -> ck.DistributedTensor:
        chunk = ck.load_tile(self._window(matrix, column), self.distribution, fill)
        return chunk.astype(self.dtype)

    def store(self, matrix: Any, column: Any, chunk: ck.DistributedTensor) -> None:
        ck.store_tile(self._window(matrix, column), chunk.astype(matrix.dtype))

    def fetch(self, matrix: Any) -> Any:
        """Start to load the rows, if they can wait in few registers."""
        return ck.load_tile(self._window(matrix, 0), self.distribution) if self.can_fetch else None

    def reader(
        self, matrix: Any, fill: float = 0, fetched: Any = None
    ) -> Callable[[Any], ck.DistributedTensor]:
        """`load` for several passes. A resident row is read once: here, unless it was `fetched`."""
        if self.split.resident:
            whole = self.load(matrix, 0, fill) if fetched is None else fetched.astype(self.dtype)
            return lambda column: whole
        return lambda column: self.load(matrix, column, fill)

    def along(self, vector: Any, column: Any) -> Any:
        """A chunk of a vector with a value for each column, or else the number in its place."""
        if not is_given(vector):
            return vector
        view = ck.make_naive_tensor_view(vector)
        window = ck.make_tile_window(view, (self.split.width,), (column,))
        return ck.load_tile(window, self.distribution.reduced(0)).astype(self.dtype)[None, :]

    def indices(self, column: Any) -> ck.DistributedTensor:
        return ck.tile_indices(self.distribution)[1] + column

    def inside(self, column: Any, chunk: Any) -> ck.DistributedTensor:
        """The chunk, with zeros past the end of the row."""
        return ck.where(ck.tile_indices(self.distribution)[1] < self.length - column, chunk, 0)

    def across(self, values: Sequence[Any], op: Any = ck.add) -> Sequence[Any]:
        return across_lanes(self.split, self.dtype, op, values)

    def exp(self, x: Any) -> Any:
        return exp_for(self._stored, x)


def within_lane(chunk: ck.DistributedTensor, op: Any = ck.add) -> Any:
    """Reduce a thread's own elements, which takes no exchange."""
    return functools.reduce(op, chunk.thread_buffer)
