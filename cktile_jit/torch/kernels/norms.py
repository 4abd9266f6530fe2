"""The backward passes of softmax and the norms."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.rows.config import RowConfig
from cktile_jit.ops.rows.lanes import shrinkage
from cktile_jit.ops.scalars import is_given
from cktile_jit.pipelines import tiles_for
from cktile_jit.torch.kernels.rows import (
    Rows,
    as_matrix,
    split_for,
    sums_dtype,
    within_lane,
)
from cktile_jit.torch.kernels.sums import sum_rows

#: Each block leaves partial gradients of the weight and the bias, so blocks take many rows.
_MOST_BLOCKS = 512


@ck.tile_kernel
def softmax_backward_kernel(y: Any, grad: Any, dx: Any, *, split: RowConfig) -> None:
    rows = Rows(y, ck.block_id() * split.rows, split)
    y_at, grad_at = rows.reader(y), rows.reader(grad)
    dot = 0
    for column in rows.columns():
        dot += within_lane(y_at(column) * grad_at(column))
    (dot,) = rows.across([dot])
    for column in rows.columns():
        rows.store(dx, column, y_at(column) * (grad_at(column) - dot))


def softmax_backward(y: Any, grad: Any) -> Any:
    dx, split = y.new_empty(y.shape), split_for(y)
    matrices = [as_matrix(each) for each in (y, grad, dx)]
    softmax_backward_kernel.launch(split.blocks(matrices[0].shape[0]), *matrices, split=split)
    return dx


@ck.tile_kernel
def norm_backward_kernel(
    x: Any, grad: Any, dx: Any, weight: Any, eps: Any, dweight: Any, dbias: Any,
    *, split: RowConfig, centred: bool,
) -> None:  # fmt: skip
    """`dweight` and `dbias` have rows for each block, which start as zeros unless `resident`."""
    own = Rows(x, ck.block_id() * split.rows, split)
    waves = tiles_for(ck.current_target()).rows.backward_waves
    if own.can_fetch and waves:
        ck.set_waves_per_eu(waves)
    parts = dweight, dbias
    totals = [ck.full(own.distribution, 0, own.dtype) for _ in parts]

    # The totals leave room for few blocks, so each has its next rows on their way as it works.
    stride = ck.grid_size(0) * split.rows
    ahead = [own.fetch(matrix) for matrix in (x, grad)]
    for first in range(own.first, x.shape[0], stride):
        rows = Rows(x, first, split)
        x_at, grad_at = rows.reader(x, fetched=ahead[0]), rows.reader(grad, fetched=ahead[1])
        ahead = [Rows(x, first + stride, split).fetch(matrix) for matrix in (x, grad)]
        pivot, mean, scale, offset, slope = _statistics(rows, x_at, grad_at, weight, eps, centred)
        scale = ck.where(rows.row < x.shape[0], scale, 0)
        for column in rows.columns():
            normed = (x_at(column) - pivot - mean if centred else x_at(column)) * scale
            g = grad_at(column)
            rest = ck.fma(normed, -slope * scale, ck.fma(g, rows.along(weight, column), -offset))
            rows.store(dx, column, rest * scale)
            for index, term in enumerate((g * normed, g)):
                if is_given(parts[index]) and split.resident:
                    totals[index] += term
                elif is_given(parts[index]):
                    own.store(parts[index], column, own.load(parts[index], column) + term)

    for part, total in zip(parts, totals, strict=True):
        if is_given(part) and split.resident:
            own.store(part, 0, total)


@ck.tile_function
def _statistics(rows: Rows, x_at: Any, grad_at: Any, weight: Any, eps: Any, centred: bool) -> Any:
    """The row is `pivot + mean + normed / scale`. With `h = grad * weight`, the last two results
    are the means of `h` and of `h * normed / scale`.

    Finding them again costs no traffic, and lets the forward pass save nothing.
    """
    share = 1 / ck.cast(rows.length, rows.dtype)
    # Measured from a pivot near the mean, a large mean cancels no digits.
    pivot = 0
    if centred:
        for column in rows.columns():
            pivot += within_lane(x_at(column) * share)
        (pivot,) = rows.across([pivot])

    # The squares of a shrunken copy take over if the others overflow.
    shrink = shrinkage(rows.dtype)
    sums = [0] * (5 if centred else 3)
    for column in rows.columns():
        c = rows.inside(column, x_at(column) - pivot) if centred else x_at(column)
        h = grad_at(column) * rows.along(weight, column)
        terms = c * c, (c * shrink) ** 2, h * c, c, h
        sums = [total + within_lane(term) for total, term in zip(sums, terms, strict=False)]
    squares, shrunken, product, *others = (total * share for total in rows.across(sums))
    mean, offset = others or (0, 0)

    overflows = ck.isinf(squares)
    unit = ck.where(overflows, ck.cast(shrink, rows.dtype), 1)
    variance = ck.maximum(ck.where(overflows, shrunken, squares) - (mean * unit) ** 2, 0)
    scale = ck.rsqrt(variance + eps * unit * unit) * unit
    return pivot, mean, scale, offset, product - mean * offset


def norm_backward(x: Any, grad: Any, weight: Any, eps: float, centred: bool, *dtypes: Any) -> Any:
    """The gradients of `x`, the weight and the bias. One whose type is None is left empty."""
    dx, split = x.new_empty(x.shape), split_for(x)
    matrices = [as_matrix(each) for each in (x, grad, dx)]
    count, length = matrices[0].shape
    blocks = min(split.blocks(count), _MOST_BLOCKS)
    new = x.new_empty if split.resident else x.new_zeros
    shape = min(blocks * split.rows, count), length
    parts = [new(shape, dtype=sums_dtype(x)) if dtype else 0.0 for dtype in dtypes]
    weight = 1.0 if weight is None else weight
    norm_backward_kernel.launch(
        blocks, *matrices, weight, eps, *parts, split=split, centred=centred
    )
    each = zip(parts, dtypes, strict=True)
    return dx, *(sum_rows(part, dtype) if dtype else x.new_empty(0) for part, dtype in each)
