"""The kernels: which tile a block takes, and what becomes of its sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import cktile_jit as ck
from cktile_jit import pipelines
from cktile_jit.ops.gemm.problem import Axes, Varies
from cktile_jit.ops.gemm.types import total_type

if TYPE_CHECKING:
    from cktile_jit.ops.gemm.plan import Config

#: The tile of one block of the kernels that only stream through memory, and its waves.
SUM_TILE, PACK_TILE, STREAM_WAVES = (8, 128), (64, 64), 4
PARTS_IN_FLIGHT = 8

Epilogue: TypeAlias = Callable[..., Any] | None


@ck.tile_kernel
def matmul_kernel(
    a: Any, b: Any, out: Any, bias: Any, x0: Any, x1: Any, x2: Any, x3: Any,
    *, config: Config, is_split: bool, axes: Axes, epilogue: Epilogue,
) -> None:  # fmt: skip
    """One tile of `epilogue(a @ b + bias, x0, ...)`. If K is split, `out` has the parts."""
    # NVIDIA's assembler would otherwise spill registers to fit more blocks than LDS allows.
    ck.set_waves_per_eu(1)
    pipeline = ck.GemmPipeline(a.dtype, b.dtype, **config._asdict())
    bm, bn, bk = pipeline.block
    out_view = ck.make_naive_tensor_view(out)
    out_view = out_view[ck.block_id(1)] if is_split else out_view
    *batches, m, n = with_axes(out_view, axes.missing).lengths
    *batch, row, column = pipelines.place_tile([*batches, ck.ceil_div(m, bm), ck.ceil_div(n, bn)])

    a_view = matrix_of(with_axes(ck.make_naive_tensor_view(a), [-2] * (a.ndim == 1)), batch)
    b_view = matrix_of(with_axes(ck.make_naive_tensor_view(b), [-1] * (b.ndim == 1)), batch)
    k, steps = part_of_k(a_view.lengths[1], bk, out.shape[0] if is_split else None)
    a_window = ck.make_tile_window(a_view, (bm, bk), (row * bm, k))
    b_window = ck.make_tile_window(b_view.T, (bn, bk), (column * bn, k))
    sums = pipeline(a_window, b_window, steps)
    finish(sums, out_view, (bias, x0, x1, x2, x3), batch, (row * bm, column * bn), axes, epilogue)


@ck.tile_kernel
def sum_parts_kernel(
    parts: Any, out: Any, bias: Any, x0: Any, x1: Any, x2: Any, x3: Any,
    *, sums: Any, axes: Axes, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Add up the parts of a split K, always in one order, so that results repeat bit for bit."""
    out_view = ck.make_naive_tensor_view(out)
    batch, origin = _place_in_rows(with_axes(out_view, axes.missing), SUM_TILE)
    distribution = ck.coalesced_distribution(SUM_TILE, parts.dtype, STREAM_WAVES)
    acc = ck.full(distribution, 0, sums)

    def load(part: Any) -> ck.DistributedTensor:
        view = matrix_of(with_axes(ck.make_naive_tensor_view(parts)[part], axes.missing), batch)
        return ck.load_tile(ck.make_tile_window(view, SUM_TILE, origin, distribution))

    # Several loads are in flight at once. Those past the last part give zeros.
    for first in range(0, parts.shape[0], PARTS_IN_FLIGHT):
        acc = sum([load(first + part) for part in range(PARTS_IN_FLIGHT)], acc)
    finish(acc, out_view, (bias, x0, x1, x2, x3), batch, origin, axes, epilogue)


@ck.tile_kernel
def pack_kernel(operand: Any, packed: Any, *, by_columns: bool) -> None:
    """Copy an operand to aligned rows, which end in zeros, and widen it if `packed` is wider."""
    if packed.dtype != operand.dtype:
        ck.note_fallback(
            f"the target has no matrix instruction for {operand.dtype}, "
            f"so `matmul` widens it, exactly, to {packed.dtype}"
        )
    views = [ck.make_naive_tensor_view(array) for array in (operand, packed)]
    batch, origin = _place_in_rows(views[1], PACK_TILE)
    source, destination = (
        ck.make_tile_window(matrix_of(v, batch), PACK_TILE, origin) for v in views
    )
    rows = ck.coalesced_distribution(PACK_TILE, packed.dtype, STREAM_WAVES)
    tile = ck.load_tile(source, rows.permuted((1, 0)) if by_columns else rows)
    ck.store_tile(destination, ck.convert_tile(tile.astype(packed.dtype), rows))


def part_of_k(length: Any, depth: int, parts: Any = None) -> tuple[Any, Any]:
    """Where a block starts along K, and its steps. Blocks along axis 1 take the `parts`, if any."""
    steps = ck.maximum(ck.ceil_div(length, depth), 1)
    if parts is None:
        return 0, steps
    steps = ck.assume(ck.ceil_div(steps, parts), low=1)
    return ck.assume(ck.block_id(1) * steps, low=0, high=2**30 // depth) * depth, steps


def finish(
    sums: Any,
    out: Any,
    operands: Sequence[Any],
    batch: Sequence[Any],
    origin: Sequence[Any],
    axes: Axes,
    epilogue: Epilogue,
) -> None:
    """Store `epilogue(sums + bias, *extras)`, where `operands` are the bias and the extras."""
    is_light = epilogue is None and axes.bias != (True, True)
    for (top, left), piece in [((0, 0), sums)] if is_light else pipelines.in_pieces(sums):
        corner = origin[0] + top, origin[1] + left
        _finish_piece(piece, out, operands, batch, corner, axes, epilogue)


def _finish_piece(
    sums: Any, out: Any, operands: Sequence[Any], batch: Sequence[Any], origin: Sequence[Any],
    axes: Axes, epilogue: Epilogue,
) -> None:  # fmt: skip
    def broadcast(array: Any, varies: Varies | None) -> Any:
        if varies is None:
            return array  # A number.
        view = with_axes(ck.make_naive_tensor_view(array), range(-out.ndim, -array.ndim))
        view = matrix_of(with_axes(view, axes.missing), batch)
        distribution, corner = sums.distribution, list(origin)
        for axis in (axis for axis in (0, 1) if not varies[axis]):
            distribution, corner[axis] = distribution.reduced(axis).expanded(axis), 0
        return ck.load_tile(ck.make_tile_window(view, distribution.lengths, corner, distribution))

    bias, *extras = operands
    bias_dtype = None if axes.bias is None else bias.dtype
    sums = sums.astype(total_type(sums.dtype, bias_dtype, out.dtype, epilogue is not None))
    if axes.bias is not None:
        sums += broadcast(bias, axes.bias).astype(sums.dtype)
    if epilogue is not None:
        place = {}
        if pipelines.asks_for(epilogue, "index"):
            within = zip((-2, -1), origin, ck.tile_indices(sums.distribution), strict=True)
            kept = [start + index for axis, start, index in within if axis not in axes.missing]
            place["index"] = (*batch, *kept)
        result = epilogue(sums, *map(broadcast, extras, axes.extras), **place)
        if result.lengths != sums.lengths:  # It was made of a row or a column alone.
            result = ck.where(ck.full(sums.distribution, True, ck.bool_), result, result)
        sums = result

    matrix = matrix_of(with_axes(out, axes.missing), batch)
    window = ck.make_tile_window(matrix, sums.lengths, origin)
    pipelines.store_shuffled(window, sums.astype(out.dtype))


def _place_in_rows(view: ck.TensorView, tile: tuple[int, int]) -> tuple[Any, tuple[Any, Any]]:
    """A block's batch index and origin, with tiles in row-major order."""
    *batches, m, n = view.lengths
    counts = *batches, ck.ceil_div(m, tile[0]), ck.ceil_div(n, tile[1])
    *batch, row, column = pipelines.unravel(ck.block_id(0), counts)
    return batch, (row * tile[0], column * tile[1])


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
