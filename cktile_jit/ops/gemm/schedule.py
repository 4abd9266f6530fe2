"""The launches of one `matmul`: copies of awkward operands, the product, the sum of its parts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.gemm.blocks import formats_of
from cktile_jit.ops.gemm.config import PACK_TILE, Config, piece_of
from cktile_jit.ops.gemm.kernels import matmul_kernel, pack_kernel, parts_kernel, sum_parts_kernel
from cktile_jit.ops.gemm.pipeline import choose_product
from cktile_jit.ops.gemm.problem import EXTRAS, OPERANDS, Sizes, Source, read_sizes
from cktile_jit.ops.gemm.quantised import Stored, sums_of
from cktile_jit.pipelines import VECTOR_BYTES, Format, instructions_for
from cktile_jit.runtime.jobs import Given, Schedule, Shape, Step

#: An awkward operand is copied first if each of its elements is then used this many times,
_PACK_FROM_REUSE = 256
#: and the product has this many multiply-adds, which hide the launch.
_PACK_FROM_WORK = 2**28
#: The kernels' parameters before `out`, but for the operands, and those after it.
SCALES, ENDING = ("a_scale", "b_scale", "b_zero"), ("bias", *EXTRAS)
EPILOGUE = Given("epilogue")


@dataclass
class Launches:
    """A schedule that is being put together."""

    steps: list[Step] = field(default_factory=list)
    grids: list[tuple[int, ...]] = field(default_factory=list)
    workspaces: dict[str, tuple[Shape, DType]] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=lambda: {"absent": 0})

    def named(self, names: Sequence[str], given: Sequence[Any]) -> list[str]:
        """The arguments for some shapes, numbers and Nones."""
        found = []
        for name, value in zip(names, given, strict=True):
            found.append("absent" if value is None else name)
            if value is not None and type(value) is not tuple:
                self.numbers[name] = value
        return found

    def add(
        self, kernel: Any, grid: Shape, arguments: tuple[str, ...], constants: Mapping[str, Any]
    ) -> None:
        self.steps.append(Step(kernel, arguments, constants))
        self.grids.append(grid)

    def done(self, shape: Shape) -> Schedule:
        return Schedule(shape, tuple(self.steps), tuple(self.grids), self.numbers, self.workspaces)


def schedule(
    left: Stored, right: Stored, asked: Config, split_k: int | None, target: ck.Target,
    a: Shape, b: Shape, *others: Any, can_allocate: bool = True,
) -> Schedule:  # fmt: skip
    """`others` are the `SCALES` and the `ENDING`: each a shape, a number or None."""
    sizes, shape, axes = read_sizes(left.unpacked(a, 0), right.unpacked(b, 1), *others[3:])
    formats, sums = (
        formats_of("matmul", left, right, a, b, *others[:3]),
        sums_of(left, right, sizes.k),
    )
    launches, stored, names = Launches(), [left, right], ["a", "b"]
    if can_allocate and _is_worth_packing(sizes, stored, formats):
        _, widened = instructions_for(target, left.dtype, right.dtype)
        for side, own in enumerate((a, b)):
            if widened or not stored[side].source.is_wide:
                names[side], stored[side] = _pack(launches, side, stored[side], own, widened)
        formats = formats_of("matmul", stored[0], stored[1], a, b, *others[:3])
    product, (parts, whole) = choose_product(
        target, stored, formats, others[2] is not None, sizes, asked, split_k if can_allocate else 1
    )
    if parts > 1 and not can_allocate:  # Only integers' sums force that.
        raise ck.TileError(
            f"matmul's {sizes.k} products of {left.dtype} could pass 32 bits, so are summed in "
            "parts, but these arrays' library cannot make the workspace; pass torch or CuPy arrays"
        )

    operands = *names, *launches.named(SCALES, others[:3])
    results, tile = ("out", *launches.named(ENDING, others[3:])), product.tile
    ending: dict[str, Any] = {"axes": axes, "epilogue": EPILOGUE}
    tiles = _tiles_of(*sizes[:3], tile)
    if parts == 1 or whole:
        grid = (tiles if parts == 1 else whole,)
        launches.add(matmul_kernel, grid, (*operands, *results), {"product": product, **ending})
    if parts > 1:
        # Launches follow each other on a stream, so no block waits for another or counts them.
        lengths = tiles - whole, min(tile[0], sizes.m), tile[1]
        launches.workspaces["parts"] = (parts, *lengths), ck.int32 if sums == ck.int64 else sums
        constants = {"product": product, "missing": axes.missing}
        launches.add(parts_kernel, (lengths[0], parts), (*operands, "out", "parts"), constants)
        grid, ending = (
            (_tiles_of(*lengths, piece_of(tile)),),
            {"tile": tile, "sums": sums, **ending},
        )
        launches.add(sum_parts_kernel, grid, ("parts", *results), ending)
    return launches.done(shape)


def _is_worth_packing(
    sizes: Sizes, stored: Sequence[Stored], formats: Sequence[Format] | None
) -> bool:
    """Narrow loads and widening cost once in a copy, and for every tile in the product."""
    if math.prod(sizes) < _PACK_FROM_WORK or min(sizes.m, sizes.n) < _PACK_FROM_REUSE:
        return False
    return formats is None or (
        all(x.packing == 1 and x.dtype in OPERANDS for x in stored)
        and stored[0].dtype.itemsize == stored[1].dtype.itemsize
        and not any(x.varies for x in formats)
    )


def _pack(
    launches: Launches, side: int, stored: Stored, shape: Shape, widened: DType | None
) -> tuple[str, Stored]:
    """Copy an operand to aligned rows. Gives the copy's name, and what it is like."""
    (*leading, rows, columns), source, name = shape, stored.source, "ab"[side]
    dtype, packed = widened or source.dtype, f"packed_{name}"
    columns += -columns % (VECTOR_BYTES // dtype.itemsize)
    launches.workspaces[packed] = (*leading, rows, columns), dtype
    grid = (_tiles_of(math.prod(leading), rows, columns, PACK_TILE),)
    launches.add(pack_kernel, grid, (name, packed), {"by_columns": source.along_k == bool(side)})
    return packed, stored._replace(
        source=Source(dtype, not side, True, source.is_large), dtype=dtype
    )


def _tiles_of(batches: int, rows: int, columns: int, tile: Sequence[int]) -> int:
    """How many tiles cover a stack of matrices."""
    return batches * -(-rows // tile[0]) * -(-columns // tile[1])
