"""The launches of one `matmul`: copies of awkward operands, the product, the sum of its parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.gemm.kernels import (
    PACK_TILE,
    SUM_TILE,
    matmul_kernel,
    pack_kernel,
    sum_parts_kernel,
)
from cktile_jit.ops.gemm.plan import Config, choose
from cktile_jit.ops.gemm.problem import EXTRAS, Source, axes_of, read_sizes
from cktile_jit.ops.gemm.types import sums_type
from cktile_jit.pipelines import VECTOR_BYTES, accumulator_for, instructions_for
from cktile_jit.runtime.jobs import Given, Schedule, Shape, Step

#: An awkward operand is copied first if each of its elements is then used this many times,
_PACK_FROM_REUSE = 256
#: and the product has this many multiply-adds, which hide the launch.
_PACK_FROM_WORK = 2**28
_EPILOGUE, _ENDING = Given("epilogue"), ("bias", *EXTRAS)


def schedule(
    a_source: Source,
    b_source: Source,
    asked: Config,
    split_k: int | None,
    target: ck.Target,
    a: Shape,
    b: Shape,
    *ending: Any,
    can_allocate: bool = True,
) -> Schedule:
    """`ending` is the bias and the epilogue's arguments: each a shape, a number or None."""
    sizes, shape, axes = read_sizes(a, b, *ending)
    batches, m, n, k = sizes
    names, sources = ["a", "b"], [a_source, b_source]
    steps: list[Step] = []
    grids: list[tuple[int, ...]] = []
    workspaces: dict[str, tuple[Shape, DType]] = {}

    # Narrow loads and widening cost once in a copy, and for every tile in the product.
    if can_allocate and batches * m * n * k >= _PACK_FROM_WORK and min(m, n) >= _PACK_FROM_REUSE:
        _, widened = instructions_for(target, a_source.dtype, b_source.dtype)
        for side, source in enumerate(sources):
            if source.is_wide and not widened:
                continue
            *leading, rows, columns = (a, b)[side]
            dtype, packed = widened or source.dtype, f"packed_{names[side]}"
            columns += -columns % (VECTOR_BYTES // dtype.itemsize)
            workspaces[packed] = (*leading, rows, columns), dtype
            by_columns = source.along_k == bool(side)
            steps.append(Step(pack_kernel, (names[side], packed), {"by_columns": by_columns}))
            grids.append((_tiles(math.prod(leading), rows, columns, PACK_TILE),))
            names[side], sources[side] = packed, Source(dtype, not side, True, source.is_large)

    config, count = choose(
        target, sources[0], sources[1], sizes, asked, split_k if can_allocate else 1
    )
    if count > 1 and not can_allocate:
        raise ck.TileError(
            f"matmul's {k} products of {a_source.dtype} could pass 32 bits, so they are summed in "
            "parts, but these arrays' library cannot make the workspace; pass torch or CuPy arrays"
        )
    given = dict(zip(_ENDING, ending, strict=True))
    numbers = {name: x for name, x in given.items() if not isinstance(x, tuple | None)}
    results = "out", *("absent" if x is None else name for name, x in given.items())
    product, last = {"config": config, "is_split": count > 1}, {"axes": axes, "epilogue": _EPILOGUE}
    blocks = _tiles(batches, m, n, config.block or ())
    if count > 1:
        workspaces["parts"] = (count, *shape), accumulator_for(a_source.dtype)
        plain = {**product, "axes": axes_of(axes.missing, None, ()), "epilogue": None}
        steps.append(Step(matmul_kernel, (*names, "parts", *["absent"] * len(_ENDING)), plain))
        sums = sums_type(a_source.dtype, b_source.dtype, k)
        steps.append(Step(sum_parts_kernel, ("parts", *results), {"sums": sums, **last}))
        grids += (blocks, count), (_tiles(batches, m, n, SUM_TILE),)
    else:
        steps.append(Step(matmul_kernel, (*names, *results), product | last))
        grids.append((blocks,))
    return Schedule(shape, tuple(steps), tuple(grids), {"absent": 0, **numbers}, workspaces)


def _tiles(batches: int, rows: int, columns: int, tile: Sequence[int]) -> int:
    return batches * -(-rows // tile[0]) * -(-columns // tile[1])
