"""The choice of a pipeline and a tile, for quantised operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import bit_width
from cktile_jit.ops.gemm.plan import Config, choose
from cktile_jit.ops.gemm.problem import Sizes
from cktile_jit.ops.gemm.quantised import Stored, format_of
from cktile_jit.pipelines import (
    FAMILIES,
    Format,
    ScaledPipeline,
    ThinPipeline,
    for_target,
    way_for,
)
from cktile_jit.pipelines.thin import THIN_TILES, can_stream
from cktile_jit.runtime.jobs import Shape

#: A step this deep suits every instruction that takes scales or fp4, and the usual groups.
_DEPTH = 128
#: Up to this many rows, weights are better unpacked again for each 32 than passed through LDS.
_THIN_ROWS = 64


class Product(NamedTuple):
    """How a kernel multiplies."""

    #: None for operands that `GemmPipeline` takes as they are.
    formats: tuple[Format, Format] | None
    config: Config
    has_zero: bool = False
    is_thin: bool = False

    def pipeline(self, a_dtype: Any, b_dtype: Any) -> Any:
        """For arrays of these types."""
        if self.formats is None:
            return ck.GemmPipeline(a_dtype, b_dtype, **self.config._asdict())
        if self.is_thin:
            return ThinPipeline(*self.formats, self.config.block or (), waves=self.config.waves)
        return ScaledPipeline(*self.formats, **self.config._asdict())


def formats_of(
    op: str, stored: Sequence[Stored], a: Shape, b: Shape, a_scale: Any, b_scale: Any, zero: Any
) -> tuple[Format, Format]:
    """From the shapes of the arrays. Each scale, and `zero`, may also be a number or None."""
    if isinstance(zero, tuple) and zero != b_scale:
        raise ck.TileError(
            f"the zero points of `b` of {op} have shape {zero}; make them one number, or give "
            f"them its scales' shape, which is {b_scale if isinstance(b_scale, tuple) else ()}"
        )
    return (
        format_of(op, 0, stored[0], stored[0].unpacked(a, 0), a_scale),
        format_of(op, 1, stored[1], stored[1].unpacked(b, 1), b_scale),
    )


def choose_product(
    target: ck.Target, stored: Sequence[Stored], formats: tuple[Format, Format], has_zero: bool,
    sizes: Sizes, asked: Config, split_k: int | None,
) -> tuple[Product, int]:  # fmt: skip
    """The product, and the parts of K."""
    rows = asked.block[0] * 2 if asked.block else sizes.m
    if rows <= _THIN_ROWS and not (asked.stages or asked.schedule) and can_stream(*formats):
        config, parts = _choose_thin(target, formats[1], sizes, asked, split_k)
        return Product(formats, config, has_zero, is_thin=True), parts

    way = way_for(target, *formats)
    # A scale for each column of a lane's sums takes a register, and so does one for each row.
    is_costly = way.name == "folded" or (
        way.name == "rescaled" and formats[1].varies and formats[1].rows < _DEPTH
    )
    a, b = (
        each.source._replace(dtype=dtype, is_costly=is_costly or each.dtype != multiplied)
        for each, dtype, multiplied in zip(stored, way.stand_ins, way.dtypes, strict=True)
    )
    if asked.block:
        asked = asked._replace(block=(*asked.block[:2], asked.block[2] // way.packing))
    config, parts = choose(target, a, b, sizes._replace(k=sizes.k // way.packing), asked, split_k)
    m, n, k = config.block or ()
    k *= way.packing
    if not asked.block and a.dtype.itemsize == 1 and (way.name != "plain" or way.packing > 1):
        k = max(k, _DEPTH)
    stage_bytes = (m + n) * k * a.dtype.itemsize // way.packing
    if not asked.block and way.name == "rescaled" and stage_bytes >= target.lds_bytes:
        n //= 2  # The scales need some of LDS too.
    return Product(formats, config._replace(block=(m, n, k)), has_zero), parts


def _choose_thin(
    target: ck.Target, weights: Format, sizes: Sizes, asked: Config, split_k: int | None
) -> tuple[Config, int]:
    """The widest tile that gives most units a block. If none does, K is split."""
    (batches, m, n, k), units = sizes, for_target(FAMILIES, target).compute_units
    tiles = for_target(THIN_TILES, target)[m > 16]
    counts = [batches * -(-m // tile.m) * -(-n // tile.n) for tile in tiles]
    place = next((place for place, count in enumerate(counts) if 4 * count >= 3 * units), -1)
    tile, blocks = tiles[place], max(counts[place], 1)
    depth = tile.k_bytes * 8 // bit_width(weights.dtype)
    config = Config(asked.block or (tile.m, tile.n, depth), asked.waves or tile.waves)
    most = max(k // (2 * depth * tile.waves), 1)
    return config, split_k or (1 if asked.block else max(min(units // blocks, most), 1))
