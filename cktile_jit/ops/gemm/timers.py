"""How long a product should take with one tile, before anything is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import cktile_jit as ck
from cktile_jit.ops.gemm.kernels import PARTS_IN_FLIGHT, STREAM_WAVES, SUM_TILE
from cktile_jit.ops.gemm.problem import Sizes
from cktile_jit.pipelines import GemmTile, gemm_outline
from cktile_jit.timing import Outline

#: `timer(sizes, tiles, parts)`: of so many tiles, each with K in so many parts. Any unit will do.
Timer: TypeAlias = Callable[[Sizes, int, int], float]

#: In multiply-adds of one SM: to load an element, to write and read a partial sum, to launch, and
#: to add up one part.
_LOAD, _ROUND_TRIP, _LAUNCH, _PART = 32, 512, 4e6, 1e5


def modelled_timer(pipeline: ck.GemmPipeline) -> Timer:
    """By the timing model's outlines of the product, and of the sum of its parts."""
    product, depth, area = gemm_outline(pipeline), pipeline.block[2], math.prod(SUM_TILE)
    operand, partial = pipeline.a_dtype.itemsize, pipeline.c_dtype.itemsize
    loaded = PARTS_IN_FLIGHT * area * partial
    adding = Outline(
        pipeline.target, waves=STREAM_WAVES, vgprs=64, results=area, arithmetic=0, loaded=loaded
    )

    def timer(sizes: Sizes, tiles: int, parts: int) -> float:
        batches, m, n, k = sizes
        steps, operands = -(-k // (depth * parts)), batches * (m + n) * k * operand
        if parts == 1:
            return product.cycles(tiles, steps, operands + batches * m * n * operand)
        workspace = parts * batches * m * n * partial
        blocks = batches * -(-m // SUM_TILE[0]) * -(-n // SUM_TILE[1])
        added = adding.cycles(blocks, parts / PARTS_IN_FLIGHT, workspace)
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
            return rounds * work
        return rounds * (work / parts + _ROUND_TRIP * area) + _LAUNCH + _PART * parts

    return timer
