"""Transposition through LDS, so that both the reads and the writes are wide and side by side."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.ops import checks
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job, Schedule, Shape, Step

_LDS_LINE_BYTES = 128


class TransposeConfig(NamedTuple):
    #: The rows and columns of a block's tile of `x`.
    tile: tuple[int, int]
    threads: int


_BY_ITEMSIZE = {
    1: TransposeConfig((128, 128), 256),
    2: TransposeConfig((128, 128), 256),
    4: TransposeConfig((64, 64), 256),
    8: TransposeConfig((32, 32), 256),
}


@ck.tile_kernel
def transpose_kernel(x: Any, out: Any, *, config: TransposeConfig) -> None:
    """A lane loads a few rows, and writes each of their columns to LDS in one piece."""
    (rows, columns), threads = config
    *leading, m, n = x.shape
    place, index = ck.block_id(), []
    for length in (ck.ceil_div(m, rows), ck.ceil_div(n, columns), *leading[::-1]):
        place, digit = divmod(place, length)
        index.append(digit)
    m0, n0, batch = index[0] * rows, index[1] * columns, tuple(index[:1:-1])
    source = ck.make_tile_window(ck.make_naive_tensor_view(x)[batch], (rows, columns), (m0, n0))
    result = ck.make_tile_window(ck.make_naive_tensor_view(out)[batch], (columns, rows), (n0, m0))

    def spread(lengths: tuple[int, ...], height: int, width: int) -> ck.Distribution:
        across = min(lengths[1] // width, threads)
        down = threads // across
        return ck.named_distribution(
            hs=(
                {"repeat": lengths[0] // (down * height), "down": down, "height": height},
                {"again": lengths[1] // (across * width), "across": across, "width": width},
            ),
            ps=[("down", "across")],
            ys=("repeat", "again", "height", "width"),
        )

    # Where rows are not aligned, narrow vectors keep neighbouring lanes side by side.
    widest = min(16 // x.dtype.itemsize, 8)
    read, written = (
        ck.load_store_traits(window, spread(window.lengths, 1, widest)).vector_width
        for window in (source, result)
    )
    # Neighbouring lanes write rows of LDS that lie `read` apart. Each gets another order of chunks.
    period = min(rows, _LDS_LINE_BYTES // x.dtype.itemsize) // written
    layout = ck.make_swizzled_descriptor(
        (columns, rows), vector=written, period=period, rows_per_phase=read
    )
    lds = ck.make_lds_view(layout, x.dtype)
    ck.store_tile(lds, ck.load_tile(source, spread(source.lengths, written, read)).T)
    ck.block_sync_lds()
    ck.store_tile(result, ck.load_tile(lds, spread(result.lengths, 1, written)))


def transpose(x: Any, *, out: Any = None) -> Any:
    """A row-major copy of `x` with its last two axes swapped. Any axes before them are a batch."""
    return _transpose(x, out)


@planned
def _transpose(x: Any, out: Any) -> Job:
    found = checks.read("transpose", "x", x)
    if found.ndim < 2:
        raise ck.TileError(
            f"transpose swaps the last two axes, but `x` has shape {found.shape}; "
            "add an axis, as in `x[None]`"
        )
    *leading, m, n = found.shape
    out = checks.result("transpose", out, found, (*leading, n, m), found.dtype, {"x": found})
    return Job(out, {"x": found}, _schedule, (found.dtype.itemsize,))


def _schedule(itemsize: int, target: ck.Target, x: Shape) -> Schedule:
    config, (*leading, m, n) = _BY_ITEMSIZE[itemsize], x
    blocks = math.prod(leading) * -(-m // config.tile[0]) * -(-n // config.tile[1])
    step = Step(transpose_kernel, ("x", "out"), {"config": config})
    return Schedule((*leading, n, m), (step,), ((blocks,),))
