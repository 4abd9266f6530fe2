"""What softmax and the norms share: a block's rows of an array, a chunk of columns at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DTypes
from cktile_jit.ops import checks
from cktile_jit.runtime import Array

FLOATS = DTypes("float16", "bfloat16", "float32", "float64")

#: The elements that a lane scales and stores at a time.
_PIECE = 8


class RowLimits(NamedTuple):
    #: Bytes of a row that a lane holds, while there are lanes to spare.
    lane_bytes: int
    #: The least and the greatest size of a block.
    threads: tuple[int, int]
    #: The longest row that stays in registers, as bytes of the type that is computed in.
    resident_bytes: int
    #: The bytes of a longer row that are read in one step, and the threads that read them.
    chunk: tuple[int, int]


_AMD = RowLimits(32, (256, 1024), 128 << 10, (16 << 10, 512))
_NVIDIA = RowLimits(64, (128, 1024), 128 << 10, (16 << 10, 512))
LIMITS = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4", "rdna3", "rdna4"), _AMD),
    **dict.fromkeys(("ampere", "hopper"), _NVIDIA),
}


class RowConfig(NamedTuple):
    """A block takes `rows` rows, each over `lanes` threads, and `width` columns at a time."""

    rows: int
    lanes: int
    width: int
    #: Whether one chunk is a whole row, which is then read only once.
    resident: bool


def compute_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return ck.float64 if dtype == ck.float64 else ck.float32


def configure(limits: RowLimits, length: int, dtype: np.dtype[Any]) -> RowConfig:
    """Lengths are rounded up to a power of two, so that few of them need code of their own."""
    width = max(1 << (length - 1).bit_length(), 8)
    if width * compute_type(dtype).itemsize > limits.resident_bytes:
        nbytes, lanes = limits.chunk
        return RowConfig(1, lanes, nbytes // dtype.itemsize, resident=False)
    # Short rows take 16 bytes a lane, or neighbouring lanes would not cover a cache line.
    nbytes, (least, most) = width * dtype.itemsize, limits.threads
    lanes = min(max(nbytes // limits.lane_bytes, min(nbytes // 16, 8), 1), most)
    return RowConfig(max(least // lanes, 1), lanes, width, resident=True)


def read_rows(op: str, x: Any) -> Array:
    found = checks.read(op, "x", x, FLOATS)
    if found.ndim == 0:
        raise ck.TileError(f"{op} works along the last axis, but `x` is 0-D; pass `x[None]`")
    return found


class Rows:
    """Inside a kernel: this block's rows of `x`, and the same rows of `out`."""

    def __init__(self, x: Any, out: Any, config: RowConfig) -> None:
        self.config, self.length, self.dtype = config, x.shape[-1], compute_type(x.dtype)
        #: Whether a row's squares can pass the range of the type that is computed in.
        self.may_overflow = x.dtype != ck.float16
        self._x, self._out = _as_matrix(x), _as_matrix(out)
        # Where rows are not aligned, narrow vectors keep neighbouring lanes side by side.
        widest = self._distribution(16 // x.dtype.itemsize)
        traits = ck.load_store_traits(self._window(self._x, 0), widest)
        self.distribution = self._distribution(traits.vector_width)
        self._edge_width = traits.edge_width

    def _distribution(self, vector: int) -> ck.Distribution:
        rows, lanes, width, _ = self.config
        columns = {"repeat": width // (lanes * vector), "lane": lanes, "vector": vector}
        return ck.named_distribution(
            hs=({"row": rows}, columns), ps=[("row", "lane")], ys=("repeat", "vector")
        )

    def _window(self, view: ck.TensorView, column: Any) -> ck.TileWindow:
        rows, _, width, _ = self.config
        return ck.make_tile_window(view, (rows, width), (ck.block_id() * rows, column))

    def full(self, value: Any) -> ck.DistributedTensor:
        """One value for each row, which broadcasts against a chunk."""
        return ck.full(self.distribution.reduced(1), value, self.dtype)[:, None]

    def is_before(self, count: Any) -> Any:
        """The mask of a chunk's first `count` columns. A whole vector takes one comparison."""
        column = ck.tile_indices(self.distribution)[1]
        return (column & -self._edge_width) < count

    def reduce(self, chunk: ck.DistributedTensor, op: Any) -> ck.DistributedTensor:
        return ck.block_tile_reduce(chunk, op, axis=1)[:, None]

    def sums(self, *chunks: ck.DistributedTensor) -> list[ck.DistributedTensor]:
        """The sums of each one's rows. Stacked, they share their barriers."""
        sums = ck.block_tile_reduce(ck.stack(chunks), ck.add, axis=2)
        return [sums[number][:, None] for number in range(len(chunks))]

    def load(self, column: Any, fill: float = 0) -> ck.DistributedTensor:
        chunk = ck.load_tile(self._window(self._x, column), self.distribution, fill)
        return chunk.astype(self.dtype)

    def store(self, column: Any, chunk: Any, weight: Any = None, bias: Any = None) -> None:
        """Write `chunk * weight + bias`, given scalars or 1-D arrays with a value for each column.

        It goes a piece at a time, or their values would take more registers than the rows do.
        """
        step = min(self.config.lanes * _PIECE, self.config.width)
        for start in range(0, self.config.width, step):
            piece = chunk[:, start : start + step]
            if bias is not None:
                piece = ck.fma(piece, *(_along(piece, x, column + start) for x in (weight, bias)))
            elif weight is not None:
                piece *= _along(piece, weight, column + start)
            window = self._window(self._out, column)[:, start : start + step]
            ck.store_tile(window, piece.astype(window.dtype))


def _along(tile: ck.DistributedTensor, array: Any, start: Any) -> Any:
    """A 1-D array's values from `start` on, in the lanes that hold the tile's columns."""
    if isinstance(array, ck.Scalar):
        return array
    window = ck.make_tile_window(ck.make_naive_tensor_view(array), tile.lengths[1:], (start,))
    return ck.load_tile(window, tile.distribution.reduced(0)).astype(tile.dtype)[None, :]


def _as_matrix(array: Any) -> ck.TensorView:
    """The array with all its leading axes as one, whatever their strides."""
    view, last = ck.make_naive_tensor_view(array), array.ndim - 1
    if array.ndim == 2:
        return view
    rows = ck.make_merge_transform(array.shape[:last]) if last else ck.make_replicate_transform([1])
    columns = ck.make_pass_through_transform(array.shape[last])
    return ck.transform_tensor_view(view, [rows, columns], [range(last), last], [0, 1])
