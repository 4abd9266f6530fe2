"""The pipelines as the timing model's outlines, by which a tile is chosen before it is compiled."""

from __future__ import annotations

import math

import cktile_jit as ck
from cktile_jit.families.schema.machine import SIMDS
from cktile_jit.pipelines.attention import AttentionPipeline
from cktile_jit.pipelines.gemm import GemmPipeline
from cktile_jit.pipelines.products import instructions_for
from cktile_jit.timing import Outline, machine_of
from cktile_jit.timing.cards import overlapped

#: Registers besides the sums: half as many again for their operands, and these.
_OTHER_VGPRS = 64
#: For each score, besides its exponential: the maximum, scale, sum, conversion and so on.
_SOFTMAX_INSTRUCTIONS = 6
#: For each quantised element: to pick it out, widen, scale and round it.
_UNPACKING_INSTRUCTIONS = 6


def gemm_outline(pipeline: GemmPipeline, unpacked: int = 0) -> Outline:
    """The `timing.Outline` of a kernel that runs this `GemmPipeline`, on an AMD target.

    In each step, so many quantised elements are `unpacked` on their way to LDS.
    """
    (m, n, k), target, product = pipeline.block, pipeline.target, pipeline.product
    if isinstance(product, ck.BlockGemm):
        product = product.mma
    widened = instructions_for(target, pipeline.a_dtype, pipeline.b_dtype).widened
    stage_bytes = (m + n) * k * (widened or pipeline.a_dtype).itemsize
    threads = pipeline.waves * target.wave_size
    reads = m * _copies(product.a, threads) + n * _copies(product.b, threads)
    sums = m * n * pipeline.c_dtype.itemsize // (4 * threads)
    unpacking = unpacked / target.wave_size * _UNPACKING_INSTRUCTIONS * machine_of(target).slot
    return Outline(
        target,
        waves=pipeline.waves,
        vgprs=sums * 3 // 2 + _OTHER_VGPRS,
        results=m * n,
        arithmetic=_product_cycles(product, m * n * k, target) + unpacking / SIMDS,
        loaded=(m + n) * k * pipeline.a_dtype.itemsize,
        lds_bytes=pipeline.stages * stage_bytes,
        through_lds=stage_bytes * (1 + reads / (m + n)),
        overlaps=pipeline.schedule != "lockstep",
    )


def attention_outline(pipeline: AttentionPipeline) -> Outline:
    """The `timing.Outline` of a kernel that runs this `AttentionPipeline`. A pass is a step."""
    tile, target, width = pipeline.tile, pipeline.target, sum(pipeline.heads)
    threads = tile.waves * target.wave_size
    product = pipeline.qk.mma if isinstance(pipeline.qk, ck.BlockGemm) else pipeline.qk
    rows, machine = tile.waves * tile.queries, machine_of(target)
    step_bytes, scores = tile.keys * width * pipeline.dtype.itemsize, rows * tile.keys
    each_score = machine.vector("v_exp_f32").cycles + _SOFTMAX_INSTRUCTIONS * machine.slot
    softmax = scores / target.wave_size * each_score / SIMDS
    return Outline(
        target,
        waves=tile.waves,
        vgprs=(rows * width + scores) // threads + _OTHER_VGPRS,
        results=rows * pipeline.heads[1],
        arithmetic=overlapped(_product_cycles(product, scores * width, target), softmax),
        loaded=step_bytes,
        lds_bytes=2 * step_bytes,
        through_lds=step_bytes * (1 + tile.waves),
        overlaps=tile.schedule != "lockstep",
    )


def _copies(distribution: ck.Distribution, threads: int) -> float:
    """How many lanes of a block hold each element, and so read it from LDS."""
    return distribution.elements * threads / math.prod(distribution.lengths)


def _product_cycles(product: object, multiply_adds: int, target: ck.Target) -> float:
    """For which a block's multiply-adds keep each SIMD busy."""
    machine = machine_of(target)
    if isinstance(product, ck.WaveWiseMma):
        op = product.op
        return multiply_adds / (op.m * op.n * op.k) * machine.product(op.name).cycles / SIMDS
    return multiply_adds / target.wave_size * machine.slot / SIMDS
