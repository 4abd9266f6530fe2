"""The launches of one `matmul`: copies of awkward operands, the product, the sum of its parts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
from cktile_jit.ops.gemm.problem import EXTRAS, Axes, Sizes, Source, axes_of, read_sizes
from cktile_jit.ops.gemm.types import sums_type
from cktile_jit.pipelines import VECTOR_BYTES, accumulator_for, instructions_for
from cktile_jit.runtime.jobs import Given, Schedule, Shape, Step

#: An awkward operand is copied first if each of its elements is then used this many times,
_PACK_FROM_REUSE = 256
#: and the product has this many multiply-adds, which hide the launch.
_PACK_FROM_WORK = 2**28
_EPILOGUE, _ENDING = Given("epilogue"), ("bias", *EXTRAS)


@dataclass
class Launches:
    """A schedule that is being put together."""

    sizes: Sizes
    shape: Shape
    axes: Axes
    #: The bias and the epilogue's arguments: each a shape, a number or None.
    ending: Sequence[Any]
    #: What the product takes for `a` and `b`.
    names: list[str] = field(default_factory=lambda: ["a", "b"])
    steps: list[Step] = field(default_factory=list)
    grids: list[tuple[int, ...]] = field(default_factory=list)
    workspaces: dict[str, tuple[Shape, DType]] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=lambda: {"absent": 0})

    def named(self, given: Mapping[str, Any]) -> list[str]:
        """The arguments for some shapes, numbers and Nones."""
        self.numbers |= {name: x for name, x in given.items() if not isinstance(x, tuple | None)}
        return ["absent" if x is None else name for name, x in given.items()]

    def pack(self, target: ck.Target, sources: Sequence[Source], *shapes: Shape) -> list[Source]:
        """Narrow loads and widening cost once in a copy, and for every tile in the product."""
        (batches, m, n, k), found = self.sizes, list(sources)
        if batches * m * n * k < _PACK_FROM_WORK or min(m, n) < _PACK_FROM_REUSE:
            return found
        _, widened = instructions_for(target, sources[0].dtype, sources[1].dtype)
        for side, (name, source) in enumerate(zip("ab", sources, strict=True)):
            if source.is_wide and not widened:
                continue
            *leading, rows, columns = shapes[side]
            dtype, packed = widened or source.dtype, f"packed_{name}"
            columns += -columns % (VECTOR_BYTES // dtype.itemsize)
            self.workspaces[packed] = (*leading, rows, columns), dtype
            by_columns = source.along_k == bool(side)
            self.steps.append(Step(pack_kernel, (name, packed), {"by_columns": by_columns}))
            self.grids.append((tiles_of(math.prod(leading), rows, columns, PACK_TILE),))
            self.names[side], found[side] = packed, Source(dtype, not side, True, source.is_large)
        return found

    def multiply(
        self, kernel: Any, scales: Sequence[str], constants: Mapping[str, Any],
        block: Sequence[int], count: int, types: tuple[DType, DType],
    ) -> Schedule:  # fmt: skip
        """End with the product, in `count` parts of K. `types` are a part's, and their sum's."""
        (batches, m, n, _), operands = self.sizes, (*self.names, *scales)
        results = "out", *self.named(dict(zip(_ENDING, self.ending, strict=True)))
        product, last = (
            {**constants, "is_split": count > 1},
            {"axes": self.axes, "epilogue": _EPILOGUE},
        )
        blocks = tiles_of(batches, m, n, block)
        if count > 1:
            self.workspaces["parts"] = (count, *self.shape), types[0]
            plain = {**product, "axes": axes_of(self.axes.missing, None, ()), "epilogue": None}
            self.steps += (
                Step(kernel, (*operands, "parts", *["absent"] * len(_ENDING)), plain),
                Step(sum_parts_kernel, ("parts", *results), {"sums": types[1], **last}),
            )
            self.grids += (blocks, count), (tiles_of(batches, m, n, SUM_TILE),)
        else:
            self.steps.append(Step(kernel, (*operands, *results), product | last))
            self.grids.append((blocks,))
        return Schedule(
            self.shape, tuple(self.steps), tuple(self.grids), self.numbers, self.workspaces
        )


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
    launches, sources = Launches(sizes, shape, axes, ending), [a_source, b_source]
    if can_allocate:
        sources = launches.pack(target, sources, a, b)
    config, count = choose(
        target, sources[0], sources[1], sizes, asked, split_k if can_allocate else 1
    )
    require_workspace(count, can_allocate, sizes.k, a_source.dtype)
    types = accumulator_for(a_source.dtype), sums_type(a_source.dtype, b_source.dtype, sizes.k)
    return launches.multiply(
        matmul_kernel, (), {"config": config}, config.block or (), count, types
    )


def require_workspace(parts: int, can_allocate: bool, k: int, dtype: DType) -> None:
    """Without one, K is split only if integers' sums force it."""
    if parts > 1 and not can_allocate:
        raise ck.TileError(
            f"matmul's {k} products of {dtype} could pass 32 bits, so they are summed in "
            "parts, but these arrays' library cannot make the workspace; pass torch or CuPy arrays"
        )


def tiles_of(batches: int, rows: int, columns: int, tile: Sequence[int]) -> int:
    """How many tiles cover a stack of matrices."""
    return batches * -(-rows // tile[0]) * -(-columns // tile[1])
