"""How long a product should take with one tile, before anything is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import cktile_jit as ck
from cktile_jit.ops.gemm.config import PARTS_IN_FLIGHT, STREAM_WAVES, piece_of
from cktile_jit.ops.gemm.problem import Sizes
from cktile_jit.pipelines import GemmTile, gemm_outline
from cktile_jit.timing import Outline

#: `timer(sizes, tiles, parts)`: of so many of the tiles, each with K in so many parts, in any unit.
Timer: TypeAlias = Callable[[Sizes, int, int], float]

#: In multiply-adds of one SM: to load an element, to write and read a partial sum, to launch, and
#: to add up one part.
_LOAD, _ROUND_TRIP, _LAUNCH, _PART = 32, 512, 4e6, 1e5


def modelled_timer(pipeline: ck.GemmPipeline) -> Timer:
    """By the timing model's outlines of the product, and of the sum of its parts."""
    product, (height, width, depth) = gemm_outline(pipeline), pipeline.block
    area = math.prod(piece_of((height, width)))
    operand, partial = pipeline.a_dtype.itemsize, pipeline.c_dtype.itemsize
    loaded = PARTS_IN_FLIGHT * area * partial
    adding = Outline(
        pipeline.target, waves=STREAM_WAVES, vgprs=64, results=area, arithmetic=0, loaded=loaded
    )

    def timer(sizes: Sizes, tiles: int, parts: int) -> float:
        batches, m, n, k = sizes
        results = min(tiles * height * width, batches * m * n)
        operands = min(tiles * (height + width), batches * (m + n)) * k * operand
        steps = -(-k // (depth * parts))
        if parts == 1:
            return product.cycles(tiles, steps, operands + results * operand)
        workspace = parts * results * partial
        added = adding.cycles(-(-results // area), parts / PARTS_IN_FLIGHT, workspace)
        return product.cycles(tiles * parts, steps, operands + workspace) + added

    return timer


def counted_timer(tile: GemmTile, units: int) -> Timer:
    """For PTX, which has no model: a rough count of the busiest SM's work."""
    area = tile.m * tile.n

    def timer(sizes: Sizes, tiles: int, parts: int) -> float:
        work, rounds = (
            (area + _LOAD * (tile.m + tile.n)) * (sizes.k or 1),
            -(-tiles * parts // units),
        )
        if parts == 1:
            return rounds * work + _LAUNCH
        return rounds * (work / parts + _ROUND_TRIP * area) + 2 * _LAUNCH + _PART * parts

    return timer
