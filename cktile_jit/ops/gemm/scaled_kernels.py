"""The kernels of products with scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cktile_jit as ck
from cktile_jit import pipelines
from cktile_jit.ops.gemm.kernels import Epilogue, finish, matrix_of, part_of_k, with_axes
from cktile_jit.ops.gemm.problem import Axes
from cktile_jit.ops.gemm.scaled_plan import Product
from cktile_jit.ops.gemm.types import total_type
from cktile_jit.pipelines.walks import first_rows


@ck.tile_kernel
def scaled_kernel(
    a: Any, b: Any, a_scale: Any, b_scale: Any, b_zero: Any, out: Any, bias: Any,
    x0: Any, x1: Any, x2: Any, x3: Any,
    *, product: Product, is_split: bool, axes: Axes, epilogue: Epilogue,
) -> None:  # fmt: skip
    """`matmul_kernel`, with scales and zero points."""
    ck.set_waves_per_eu(1)
    bm, bn, _ = product.config.block or ()
    out_view = ck.make_naive_tensor_view(out)
    out_view = out_view[ck.block_id(1)] if is_split else out_view
    *batches, m, n = with_axes(out_view, axes.missing).lengths
    *batch, row, column = pipelines.place_tile([*batches, ck.ceil_div(m, bm), ck.ceil_div(n, bn)])
    b_view = with_axes(ck.make_naive_tensor_view(b), [-1] * (b.ndim == 1))
    matrices = [matrix_for(each, batch) for each in (a, a_scale, b_scale, b_zero)]
    matrices.insert(1, matrix_of(b_view, batch))
    origin = row * bm, column * bn
    sums = tile_of_sums(product, matrices, origin, out.shape[0] if is_split else None)
    finish(sums, out_view, (bias, x0, x1, x2, x3), batch, origin, axes, epilogue)


@ck.tile_kernel
def grouped_kernel(
    a: Any, b: Any, out: Any, a_scale: Any, b_scale: Any, b_zero: Any, ends: Any, bias: Any,
    x0: Any, x1: Any, x2: Any, x3: Any,
    *, product: Product, most_groups: int, axes: Axes, epilogue: Epilogue,
) -> None:  # fmt: skip
    """One tile of one group. Its views end where the group does."""
    ck.set_waves_per_eu(1)
    (bm, bn, _), (m, n), view = product.config.block or (), out.shape, ck.make_naive_tensor_view
    tile = pipelines.place_group_tile(ends, m, bm, ck.ceil_div(n, bn), most_groups)
    if not tile.exists:
        return
    origin, is_real = (tile.row, tile.column * bn), tile.group < ends.shape[0]
    matrices = [matrix_for(each, [tile.group]) for each in (a_scale, b_scale, b_zero)]
    if not isinstance(a_scale, ck.Scalar):  # Rows that are in no group may hold anything.
        matrices[0] = first_rows(matrices[0], ck.where(is_real, matrices[0].lengths[0], 0))
    matrices[:0] = first_rows(view(a), tile.end), view(b)[tile.group]
    sums = tile_of_sums(product, matrices, origin, is_real=is_real)
    if not isinstance(bias, ck.Scalar):
        columns = sums.distribution.reduced(0)
        row = ck.load_tile(ck.make_tile_window(view(bias)[tile.group], (bn,), origin[1:], columns))
        total = total_type(sums.dtype, bias.dtype, out.dtype, epilogue is not None)
        sums = sums.astype(total) + row.astype(total)[None, :]
    finish(sums, first_rows(view(out), tile.end), (0, x0, x1, x2, x3), (), origin, axes, epilogue)


def matrix_for(array: Any, batch: Sequence[Any]) -> Any:
    """One matrix of an array of any rank. A number stays as it is."""
    if isinstance(array, ck.Scalar):
        return array
    return matrix_of(with_axes(ck.make_naive_tensor_view(array), range(-2, -array.ndim)), batch)


def tile_of_sums(
    product: Product,
    matrices: Sequence[Any],
    origin: Sequence[Any],
    parts: Any = None,
    is_real: Any = True,
) -> Any:
    """`matrices` are `a`, `b`, their scales and the zero points, as the caller lays them out."""
    a, b, a_scale, *others = matrices
    pipeline = product.pipeline(a.dtype, b.dtype)
    (bm, bn, bk), scales, packings = pipeline.block, {}, [1, 1]
    if product.formats:
        packings = [x.packing(view.dtype) for x, view in zip(product.formats, (a, b), strict=True)]
        b_scale, b_zero = (x if isinstance(x, ck.Scalar) else x.T for x in others)
        scales = {
            "a_scale": None if product.formats[0].scale is None else a_scale,
            "b_scale": None if product.formats[1].scale is None else b_scale,
            "b_zero": b_zero if product.has_zero else None,
        }
    k, steps = part_of_k(a.lengths[1] * packings[0], bk, parts)
    windows = (
        ck.make_tile_window(view, (rows, bk // packing), (start, k // packing))
        for view, rows, start, packing in zip((a, b.T), (bm, bn), origin, packings, strict=True)
    )
    return pipeline(*windows, steps if is_real is True else ck.where(is_real, steps, 0), **scales)
