"""The kernels: which tile a block takes, and what becomes of its sums."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cktile_jit as ck
from cktile_jit.ops.gemm.operands import make_operands
from cktile_jit.ops.gemm.pipelines import Steps, straight_to_lds, through_registers
from cktile_jit.ops.gemm.plan import Plan
from cktile_jit.ops.gemm.problem import VECTOR_BYTES, Axes
from cktile_jit.ops.gemm.products import make_product
from cktile_jit.ops.gemm.types import total_type

#: The tile of one block of the kernels that only stream through memory, and its waves.
SUM_TILE, PACK_TILE, _STREAM_WAVES = (8, 128), (64, 64), 4
#: Blocks that run together cover this many rows of tiles, so they share both operands in L2.
_GROUP_ROWS = 8
_PARTS_IN_FLIGHT = 8
#: Narrower stores than this are worth an exchange between lanes to avoid.
_NARROWEST_STORE_BYTES = 8


Epilogue: TypeAlias = Callable[[Any], Any] | None


@ck.tile_kernel
def matmul_kernel(
    a: Any, b: Any, out: Any, bias: Any, *, plan: Plan, axes: Axes, epilogue: Epilogue
) -> None:
    """One tile of `epilogue(a @ b + bias)`. If K is split, `out[block_id(1)]` gets one part."""
    # NVIDIA's assembler would otherwise spill registers to fit more blocks than LDS allows.
    ck.set_waves_per_eu(1)
    bm, bn, bk = plan.block
    out_view = ck.make_naive_tensor_view(out)
    out_view = out_view[ck.block_id(1)] if plan.is_split else out_view
    *batches, m, n = _with_axes(out_view, axes.missing).lengths
    block = _gathered_by_chiplet(ck.block_id(0), ck.grid_size(0), plan.chiplets)
    batch, row, column = _place(block, batches, ck.ceil_div(m, bm), ck.ceil_div(n, bn))
    origin = row * bm, column * bn

    a_view = _matrix(_with_axes(ck.make_naive_tensor_view(a), [-2] * (a.ndim == 1)), batch)
    b_view = _matrix(_with_axes(ck.make_naive_tensor_view(b), [-1] * (b.ndim == 1)), batch)
    operands = make_operands(a_view, b_view.T, origin, plan)

    first, end = 0, max(ck.ceil_div(a_view.lengths[1], bk), 1)
    if plan.is_split:
        share = ck.ceil_div(end, out.shape[0])
        first = ck.assume(ck.block_id(1) * share, low=0, high=2**30 // bk)
        end = min(first + share, end)
    steps = Steps(first * bk, ck.assume(end - 1, low=0) * bk, bk)
    pipeline = straight_to_lds if plan.direct else through_registers
    acc = pipeline(*operands, make_product(a.dtype, b.dtype, plan), steps, plan)
    _finish(acc, out_view, bias, batch, origin, axes, epilogue)
    if plan.direct:
        ck.async_load_wait()


@ck.tile_kernel
def sum_parts_kernel(
    parts: Any, out: Any, bias: Any, *, sums: Any, axes: Axes, epilogue: Epilogue
) -> None:
    """Add up the parts of a split K, always in one order, so that results repeat bit for bit."""
    out_view = ck.make_naive_tensor_view(out)
    batch, origin = _place_in_rows(_with_axes(out_view, axes.missing), SUM_TILE)
    distribution = ck.coalesced_distribution(SUM_TILE, parts.dtype, _STREAM_WAVES)
    acc = ck.full(distribution, 0, sums)

    def load(part: Any) -> ck.DistributedTensor:
        view = _matrix(_with_axes(ck.make_naive_tensor_view(parts)[part], axes.missing), batch)
        return ck.load_tile(ck.make_tile_window(view, SUM_TILE, origin, distribution))

    # Several loads are in flight at once. Those past the last part give zeros.
    for first in range(0, parts.shape[0], _PARTS_IN_FLIGHT):
        acc = sum([load(first + part) for part in range(_PARTS_IN_FLIGHT)], acc)
    _finish(acc, out_view, bias, batch, origin, axes, epilogue)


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
    source, destination = (ck.make_tile_window(_matrix(v, batch), PACK_TILE, origin) for v in views)
    rows = ck.coalesced_distribution(PACK_TILE, packed.dtype, _STREAM_WAVES)
    tile = ck.load_tile(source, rows.permuted((1, 0)) if by_columns else rows)
    ck.store_tile(destination, ck.convert_tile(tile.astype(packed.dtype), rows))


def _finish(
    acc: Any,
    out: Any,
    bias: Any,
    batch: Sequence[Any],
    origin: Sequence[Any],
    axes: Axes,
    epilogue: Epilogue,
) -> None:
    """Store `epilogue(acc + bias)`."""
    bias_dtype = None if axes.bias_varies is None else bias.dtype
    acc = acc.astype(total_type(acc.dtype, bias_dtype, out.dtype, epilogue is not None))
    if axes.bias_varies is not None:
        view = _with_axes(ck.make_naive_tensor_view(bias), range(-out.ndim, -bias.ndim))
        view = _matrix(_with_axes(view, axes.missing), batch)
        distribution, corner = acc.distribution, list(origin)
        for axis in (axis for axis, varies in enumerate(axes.bias_varies) if not varies):
            distribution, corner[axis] = distribution.reduced(axis).expanded(axis), 0
        window = ck.make_tile_window(view, distribution.lengths, corner, distribution)
        acc += ck.load_tile(window).astype(acc.dtype)
    if epilogue is not None:
        acc = epilogue(acc)

    tile, matrix = acc.astype(out.dtype), _matrix(_with_axes(out, axes.missing), batch)
    destination = ck.make_tile_window(matrix, tile.lengths, origin)
    own = ck.load_store_traits(destination, tile.distribution).vector_width
    if own * out.dtype.itemsize < _NARROWEST_STORE_BYTES:
        wide = _with_longer_runs(tile.distribution, VECTOR_BYTES // out.dtype.itemsize)
        if ck.load_store_traits(destination, wide).vector_width > own:
            tile = ck.convert_tile(tile, wide, at_most="lanes")
    ck.store_tile(destination, tile)


def _with_longer_runs(distribution: ck.Distribution, run: int) -> ck.Distribution:
    """The lanes that share a row trade elements, until each holds runs of up to `run`."""
    held = math.prod(digit.length for digit in distribution.element_digits if digit.dim == 1)
    run = stride = math.gcd(run, held)
    threads, lanes = list(distribution.thread_digits), 1
    for place, digit in reversed(list(enumerate(threads))):
        if digit.dim == 1 and lanes < ck.get_warp_size():
            threads[place], stride = digit._replace(stride=stride), stride * digit.length
        lanes *= digit.length
    elements = [digit for digit in distribution.element_digits if digit.dim == 0]
    elements += ck.Digit(held // run, 1, stride), ck.Digit(run, 1, 1)
    return ck.Distribution.from_digits(2, threads, elements, distribution.p_lengths)


def _gathered_by_chiplet(block: Any, blocks: Any, chiplets: int) -> Any:
    """Blocks are dealt to chiplets in turn, and each has its own L2: give each a run of tiles."""
    if chiplets == 1:
        return block
    share, spare = divmod(blocks, chiplets)
    turn, chiplet = divmod(block, chiplets)
    return ck.assume(chiplet * share + ck.minimum(chiplet, spare) + turn, low=0)


def _place(block: Any, batches: Sequence[Any], rows: Any, columns: Any) -> tuple[Any, Any, Any]:
    """A block's batch index, and its tile's row and column: down a group of rows, then across."""
    batch, tile = _unravelled(block, batches, rows * columns)
    group, within = _divide(tile, _GROUP_ROWS * columns)
    top = group * _GROUP_ROWS
    column, below = _divide(within, ck.minimum(rows - top, _GROUP_ROWS))
    return batch, ck.assume(top + below, low=0), column


def _place_in_rows(view: ck.TensorView, tile: tuple[int, int]) -> tuple[Any, tuple[Any, Any]]:
    """A block's batch index and origin, with tiles in row-major order."""
    *batches, m, n = view.lengths
    rows, columns = ck.ceil_div(m, tile[0]), ck.ceil_div(n, tile[1])
    (*batch, row), column = _unravelled(ck.block_id(0), [*batches, rows], columns)
    return batch, (row * tile[0], column * tile[1])


def _unravelled(number: Any, outer: Sequence[Any], inner: Any) -> tuple[list[Any], Any]:
    """The index of `number` in the row-major shape `(*outer, inner)`."""
    digits = []
    for length in reversed([*outer, inner][1:]):
        number, digit = _divide(number, length)
        digits.append(digit)
    index = [number, *reversed(digits)]
    return index[:-1], index[-1]


def _divide(number: Any, length: Any) -> Any:
    """With both signs known, Python's rounding costs nothing."""
    return divmod(number, ck.assume(length, low=1))


def _matrix(view: ck.TensorView, batch: Sequence[Any]) -> Any:
    """One matrix of a stack, whose leading dimensions broadcast as in NumPy."""
    leading = view.lengths[:-2]
    own = zip(batch[len(batch) - len(leading) :], leading, strict=True)
    return view[tuple(ck.where(length == 1, 0, index) for index, length in own)]


def _with_axes(view: ck.TensorView, axes: Sequence[int]) -> ck.TensorView:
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
