"""How long a product should take with one tile, before anything is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import cktile_jit as ck
from cktile_jit.ops.gemm.config import PARTS_IN_FLIGHT, STREAM_WAVES, piece_of
from cktile_jit.ops.gemm.problem import Sizes
from cktile_jit.pipelines import gemm_outline
from cktile_jit.timing import Outline

#: `timer(sizes, tiles, parts)`: of so many of the tiles, each with K in so many parts, in any unit.
Timer: TypeAlias = Callable[[Sizes, int, int], float]

#: Microseconds, fitted to an H100: for an SM to do a multiply-add, to load an element, and to write
#: and read a partial sum; for a load to arrive, a launch, adding one part, and a byte of memory.
_PRODUCT, _LOAD, _ROUND_TRIP = 1.4e-7, 1.8e-5, 4e-4
_LATENCY, _LAUNCH, _PART, _BYTE = 1, 4, 0.015, 3.3e-7
#: Likewise, for an SM to unpack a quantised element.
_UNPACK = 8e-5
#: The same for each of a tile's sums, after the loop.
_ENDING = 3e-5


def modelled_timer(pipeline: ck.GemmPipeline, unpacked: int) -> Timer:
    """By the timing model's outlines of the product, and of the sum of its parts."""
    product, (height, width, depth) = gemm_outline(pipeline, unpacked), pipeline.block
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


def counted_timer(pipeline: ck.GemmPipeline, unpacked: int, units: int) -> Timer:
    """For PTX, which has no model: the busiest SM's work or its waits, beside the memory's."""
    (height, width, depth), operand = pipeline.block, pipeline.a_dtype.itemsize
    lds_bytes = pipeline.stages * (height + width) * depth * operand
    resident = max(pipeline.target.unit.lds_bytes // lds_bytes, 1)
    work = (_PRODUCT * height * width + _LOAD * (height + width)) * depth + _UNPACK * unpacked

    def timer(sizes: Sizes, tiles: int, parts: int) -> float:
        batches, m, n, k = sizes
        rounds, steps = -(-tiles * parts // units), -(-k // (depth * parts))
        waits = -(-rounds // resident) * _LATENCY / max(pipeline.stages - 1, 1)
        memory = min(tiles * (height + width), batches * (m + n)) * k * operand * _BYTE
        time = math.hypot(steps * max(rounds * work, waits), memory) + _LAUNCH
        time += rounds * _ENDING * height * width
        if parts == 1:
            return time
        return time + rounds * _ROUND_TRIP * min(height, m) * width + _LAUNCH + _PART * parts

    return timer
