"""The pipelines as the timing model's outlines, by which a tile is chosen before it is compiled."""

from __future__ import annotations

import math

import cktile_jit as ck
from cktile_jit.pipelines.gemm import GemmPipeline
from cktile_jit.pipelines.products import instructions_for
from cktile_jit.targets import SIMDS
from cktile_jit.timing import Outline, machine_of

#: Registers besides the sums: half as many again for their operands, and these.
_OTHER_VGPRS = 64


def gemm_outline(pipeline: GemmPipeline) -> Outline:
    """Of a kernel that runs `pipeline` and stores its sums, on an AMD target. A pass is a step."""
    (m, n, k), target, product = pipeline.block, pipeline.target, pipeline.product
    widened = instructions_for(target, pipeline.a_dtype, pipeline.b_dtype).widened
    stage_bytes = (m + n) * k * (widened or pipeline.a_dtype).itemsize
    threads = pipeline.waves * target.wave_size
    reads = m * copies(product.a, threads) + n * copies(product.b, threads)
    sums = m * n * pipeline.c_dtype.itemsize // (4 * threads)
    return Outline(
        target,
        waves=pipeline.waves,
        vgprs=sums * 3 // 2 + _OTHER_VGPRS,
        results=m * n,
        arithmetic=product_cycles(product, m * n * k, target),
        loaded=(m + n) * k * pipeline.a_dtype.itemsize,
        lds_bytes=pipeline.stages * stage_bytes,
        through_lds=stage_bytes * (1 + reads / (m + n)),
        overlaps=pipeline.schedule != "lockstep",
    )


def copies(distribution: ck.Distribution, threads: int) -> float:
    """How many lanes of a block hold each element, and so read it from LDS."""
    return distribution.elements * threads / math.prod(distribution.lengths)


def product_cycles(product: object, multiply_adds: int, target: ck.Target) -> float:
    """For which a block's multiply-adds keep each SIMD busy."""
    machine = machine_of(target)
    if isinstance(product, ck.WaveWiseMma):
        op = product.op
        return multiply_adds / (op.m * op.n * op.k) * machine.product(op.name).cycles / SIMDS
    return multiply_adds / target.wave_size * machine.slot / SIMDS
