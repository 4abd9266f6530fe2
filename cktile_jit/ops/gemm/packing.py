"""Which operands a large product copies first, to align, widen or unpack them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.gemm.blocks import formats_of
from cktile_jit.ops.gemm.config import PACK_TILE, UNPACK_TILE
from cktile_jit.ops.gemm.copies import pack_kernel, unpack_kernel
from cktile_jit.ops.gemm.launches import SCALES, Launches, tiles_of
from cktile_jit.ops.gemm.problem import OPERANDS, Sizes, Source
from cktile_jit.ops.gemm.quantised import Stored
from cktile_jit.pipelines import HALVES, VECTOR_BYTES, Format, instructions_for, tiles_for, way_for
from cktile_jit.runtime.jobs import Shape
from cktile_jit.signature import LONG_STRIDE

#: A copy pays if the product has this many multiply-adds, which hide its launch,
_FROM_WORK = 2**28
#: and uses each element this many times.
_FROM_REUSE = 256


class Operand(NamedTuple):
    """As the product finds it. The scale and the zero points are each a shape, a number or None."""

    name: str
    stored: Stored
    shape: Shape
    scale: Any
    zero: Any = None


def formats_in(a: Operand, b: Operand) -> tuple[Format, Format] | None:
    return formats_of("matmul", a.stored, b.stored, a.shape, b.shape, a.scale, b.scale, b.zero)


def packed(
    launches: Launches, target: ck.Target, a: Operand, b: Operand, sizes: Sizes
) -> tuple[Operand, Operand]:
    """The operands, or the copies that have been added to `launches`."""
    reuse = min(sizes.m, sizes.n)
    if reuse < _FROM_REUSE or math.prod(sizes) < _FROM_WORK:
        return a, b
    if (formats := formats_in(a, b)) is None:
        _, widened = instructions_for(target, a.stored.dtype, b.stored.dtype)
        return _aligned(launches, a, widened), _aligned(launches, b, widened)
    way, has_weights = way_for(target, *formats), any(form.dtype in HALVES for form in formats)

    def prepared(operand: Operand, form: Format, dtype: DType) -> Operand:
        folds = way.name == "folded" and (form.varies or operand.zero is not None)
        if not folds and form.dtype == dtype:
            is_unpacked = dtype in OPERANDS and operand.stored.packing == 1
            return _aligned(launches, operand, None) if is_unpacked else operand
        if has_weights and reuse < tiles_for(target).unpack_from:
            return operand
        form = form if folds else Format(form.dtype)
        return _unpacked(launches, operand, form, dtype, is_fallback=not has_weights)

    return prepared(a, formats[0], way.dtypes[0]), prepared(b, formats[1], way.dtypes[1])


def _aligned(launches: Launches, operand: Operand, widened: DType | None) -> Operand:
    source = operand.stored.source
    if source.is_wide and not widened:
        return operand
    copy = _copy_of(launches, operand, widened or source.dtype)
    grid, by_columns = (tiles_of(copy.shape, PACK_TILE),), source.along_k == (operand.name == "b")
    launches.add(pack_kernel, grid, (operand.name, copy.name), {"by_columns": by_columns})
    return copy


def _unpacked(
    launches: Launches, operand: Operand, form: Format, dtype: DType, *, is_fallback: bool
) -> Operand:
    """The scales go into the copy if `form` has them."""
    side, has_zero = "ab".index(operand.name), operand.zero is not None
    copy = _copy_of(launches, operand, dtype)
    scale, tile = None if form.scale is None else operand.scale, UNPACK_TILE[:: -1 if side else 1]
    scales = launches.named((SCALES[side], "b_zero"), (scale, operand.zero))
    grid = (tiles_of(copy.shape, tile),)
    constants = {"form": form, "has_zero": has_zero, "side": side, "is_fallback": is_fallback}
    launches.add(unpack_kernel, grid, (operand.name, *scales, copy.name), constants)
    if scale is None and operand.scale is not None:
        return copy
    stored = copy.stored._replace(scale=None, block=None, is_plain=True)
    return copy._replace(stored=stored, scale=None, zero=None)


def _copy_of(launches: Launches, operand: Operand, dtype: DType) -> Operand:
    """A workspace for the operand's elements, whose rows are aligned."""
    side, name = "ab".index(operand.name), f"packed_{operand.name}"
    *leading, rows, columns = shape = operand.stored.unpacked(operand.shape, side)
    padded = *leading, rows, columns + -columns % (VECTOR_BYTES // dtype.itemsize)
    launches.workspaces[name] = padded, dtype
    is_large = math.prod(padded) * dtype.itemsize >= 2**31
    has_large_tiles = is_large and padded[-1] * dtype.itemsize >= LONG_STRIDE
    source = Source(dtype, not side, True, is_large, has_large_tiles)
    stored = operand.stored._replace(source=source, dtype=dtype, packing=1)
    return operand._replace(name=name, stored=stored, shape=shape)
