"""Cross entropy, forward and backward, with no array of probabilities in between.

A row's loss is `-sum(mass * log_softmax(x))`. The mass is a `peak` at the row's class, and what
smoothing or a target of probabilities spreads over all classes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.ops.rows.config import RowConfig
from cktile_jit.ops.scalars import is_given
from cktile_jit.torch.kernels.rows import Rows, split_for, sums_dtype, within_lane
from cktile_jit.torch.kernels.sums import sum_rows

#: The most rows whose losses one block adds up by itself.
_FEW_ROWS = 1 << 16
_TOTAL_TILE = 2048, 2


class _Target:
    """In a kernel: the mass of this thread's row."""

    def __init__(
        self, rows: Rows, truth: Any, weight: Any, ignored: Any, smoothing: Any, smooth: bool
    ) -> None:
        self.rows, self.truth, self.weight = rows, truth, weight
        self.has_label, self.smoothing = truth.ndim == 1, ck.cast(smoothing, rows.dtype)
        self.is_spread = smooth or not self.has_label
        #: `share` is the row's part of a mean's divisor.
        self.counts, self.share = True, ck.cast(1, rows.dtype)
        if self.has_label:
            label = ck.cast(ck.load_scalar(truth, rows.row), ck.int64)
            is_class = (label >= 0) & (label < rows.length)
            self.counts = label != ignored
            self.label = ck.cast(ck.where(is_class, label, 0), ck.int32)
            if is_given(weight):
                self.share = ck.cast(ck.load_scalar(weight, self.label), rows.dtype)
            self.share = ck.where(self.counts, ck.where(is_class, self.share, math.nan), 0)
            self.peak = self.share * (1 - self.smoothing)

    def spread(self, column: Any) -> ck.DistributedTensor:
        rows = self.rows
        mass = ck.full(rows.distribution, self.smoothing / rows.length, rows.dtype)
        if not self.has_label:
            mass += rows.load(self.truth, column) * (1 - self.smoothing)
        return rows.inside(column, mass * rows.along(self.weight, column))


@ck.tile_kernel
def cross_entropy_kernel(
    x: Any, truth: Any, weight: Any, ignored: Any, smoothing: Any, losses: Any, statistics: Any,
    *, split: RowConfig, smooth: bool,
) -> None:  # fmt: skip
    """A row of `losses` is the loss and, if there is room, its share of the divisor."""
    rows = Rows(x, ck.block_id() * split.rows, split)
    x_at = rows.reader(x, fill=-math.inf)
    wanted = _Target(rows, truth, weight, ignored, smoothing, smooth)

    # Each lane keeps a maximum of its own, so the loop has no barrier. It starts finite, so that a
    # chunk that is all -inf weighs 0 and not NaN.
    own_top, total = ck.cast(np.finfo(rows.dtype).min, rows.dtype), 0
    for column in rows.columns():
        chunk = x_at(column)
        new_top = ck.fmax(own_top, within_lane(chunk, ck.fmax))
        total = total * rows.exp(own_top - new_top) + within_lane(rows.exp(chunk - new_top))
        own_top = new_top
    (top,) = rows.across([own_top], ck.fmax)
    log_total = ck.log(*rows.across([total * rows.exp(own_top - top)]))

    loss, mass = 0, 0
    if wanted.is_spread:
        for column in rows.columns():
            spread = wanted.spread(column)
            loss += within_lane(spread * rows.inside(column, top - x_at(column) + log_total))
            mass += within_lane(spread)
        loss, mass = rows.across([loss, mass])
    if wanted.has_label:
        logit = ck.cast(ck.load_scalar(x, (rows.row, wanted.label)), rows.dtype)
        loss, mass = loss + wanted.peak * (top - logit + log_total), mass + wanted.peak
    if rows.is_leader:
        for index, value in enumerate((ck.where(wanted.counts, loss, 0), wanted.share)):
            ck.store_scalar(losses, (rows.row, index), ck.cast(value, losses.dtype))
        for index, value in enumerate((top, log_total, mass)):
            ck.store_scalar(statistics, (rows.row, index), value)


@ck.tile_kernel
def total_kernel(losses: Any, out: Any, divisor: Any, *, mean: bool) -> None:
    spread = ck.named_distribution(
        hs=({"repeat": _TOTAL_TILE[0] // 256, "lane": 256}, {"pair": 2}),
        ps=[("lane",)],
        ys=("repeat", "pair"),
    )
    view, sums = ck.make_naive_tensor_view(losses), ck.full(spread, 0, losses.dtype)
    for row in range(0, losses.shape[0], _TOTAL_TILE[0]):
        sums += ck.load_tile(ck.make_tile_window(view, _TOTAL_TILE, (row, 0)), spread)
    loss, shares = ck.block_tile_reduce(sums, ck.add, axis=0).thread_buffer
    if ck.thread_id() == 0:
        ck.store_scalar(out, 0, ck.cast(loss / shares if mean else loss, out.dtype))
        if mean:
            ck.store_scalar(divisor, 0, shares)


@ck.tile_kernel
def cross_entropy_backward_kernel(
    grad: Any, x: Any, truth: Any, weight: Any, statistics: Any, divisor: Any, ignored: Any,
    smoothing: Any, dx: Any, dtarget: Any, *, split: RowConfig, smooth: bool,
) -> None:  # fmt: skip
    """A block takes one chunk of its rows."""
    group, chunk = divmod(ck.block_id(), ck.ceil_div(x.shape[1], split.width))
    rows, column = Rows(x, group * split.rows, split), chunk * split.width
    wanted = _Target(rows, truth, weight, ignored, smoothing, smooth)
    top, log_total, mass = (ck.load_scalar(statistics, (rows.row, index)) for index in range(3))
    g = ck.cast(ck.load_scalar(grad, rows.row), rows.dtype)
    if is_given(divisor):
        g /= ck.load_scalar(divisor, 0)

    log_softmax = rows.load(x, column) - top - log_total
    slope = rows.exp(log_softmax) * mass
    if wanted.is_spread:
        slope -= wanted.spread(column)
    if wanted.has_label:
        slope -= ck.where(rows.indices(column) == wanted.label, wanted.peak, 0)
    rows.store(dx, column, ck.where(wanted.counts, slope * g, 0))
    if is_given(dtarget):
        factor = rows.along(weight, column) * (g * (wanted.smoothing - 1))
        rows.store(dtarget, column, log_softmax * factor)


def new_results(x: Any, reduction: str, dtype: Any) -> tuple[Any, Any, Any]:
    """The loss, each row's maximum, logarithm of its sum and mass, and a mean's divisor."""
    loss = x.new_empty(x.shape[:1] if reduction == "none" else (), dtype=dtype)
    shapes = (x.shape[0], 3), (1 if reduction == "mean" else 0,)
    statistics, divisor = (x.new_empty(shape, dtype=sums_dtype(x)) for shape in shapes)
    return loss, statistics, divisor


def new_gradients(x: Any, target: Any, for_target: bool) -> tuple[Any, Any]:
    return x.new_empty(x.shape), target.new_empty(x.shape if for_target else 0)


def cross_entropy(
    x: Any, target: Any, weight: Any, ignored: int, smoothing: float, reduction: str, dtype: Any
) -> tuple[Any, Any, Any]:
    count = x.shape[0]
    if target.ndim == 1 and target.is_cpu:  # A GPU would have to be waited for.
        _check_labels(target.long(), x.shape[1], ignored)
    (loss, statistics, divisor), split = new_results(x, reduction, dtype), split_for(x)
    losses = loss[:, None] if reduction == "none" else statistics.new_empty((count, 2))
    weight = 1.0 if weight is None else weight
    args = x, target, weight, ignored, smoothing, losses, statistics
    cross_entropy_kernel.launch(split.blocks(count), *args, split=split, smooth=smoothing > 0)
    if reduction != "none":
        if count > _FEW_ROWS:
            losses = sum_rows(losses, losses.dtype)[None]
        is_mean = reduction == "mean"
        total_kernel.launch(1, losses, loss[None], divisor if is_mean else 1.0, mean=is_mean)
    return loss, statistics, divisor


def cross_entropy_backward(
    grad: Any, x: Any, target: Any, weight: Any, statistics: Any, divisor: Any, ignored: int,
    smoothing: float, for_target: bool,
) -> tuple[Any, Any]:  # fmt: skip
    (dx, dtarget), split = new_gradients(x, target, for_target), split_for(x)
    cross_entropy_backward_kernel.launch(
        split.blocks(x.shape[0]) * -(-x.shape[1] // split.width),
        *(grad.expand(x.shape[0]), x, target, 1.0 if weight is None else weight),
        *(statistics, divisor if divisor.shape[0] else 1.0, ignored, smoothing),
        *(dx, dtarget if for_target else 0.0),
        split=split,
        smooth=smoothing > 0,
    )
    return dx, dtarget


def _check_labels(labels: Any, classes: int, ignored: int) -> None:
    for label in labels[((labels < 0) | (labels >= classes)) & (labels != ignored)][:1].tolist():
        raise ck.TileError(
            f"`target` of cross_entropy holds {label}, but the classes are 0 to {classes - 1}, and "
            f"`ignore_index` is {ignored}"
        )
