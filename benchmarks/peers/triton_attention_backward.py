"""Attention's backward pass in Triton, in two passes or in one, spared all masks."""

from __future__ import annotations

from itertools import product
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cktile_jit as ck


@triton.jit
def backward(  # type: ignore[no-untyped-def]
    q, k, v, grad, dq, dk, dv, logs, dots, shares, head_stride, row_stride, seq, rate,
    own: tl.constexpr, step: tl.constexpr, dim: tl.constexpr, part: tl.constexpr,
):  # fmt: skip
    """On (head, sequence, dim). `part` is "dQ", "dK and dV", or "one pass", which has atomics."""
    tl.assume(head_stride > 0)
    tl.assume(row_stride > 0)
    tl.assume(seq > step)
    start, noted = tl.program_id(1) * head_stride, tl.program_id(1) * seq
    rows, others, dims = (
        tl.program_id(0) * own + tl.arange(0, own),
        tl.arange(0, step),
        tl.arange(0, dim),
    )
    held = start + rows[:, None] * row_stride + dims[None, :]
    streamed = start + others[:, None] * row_stride + dims[None, :]
    first, second = tl.zeros((own, dim), tl.float32), tl.zeros((own, dim), tl.float32)
    if part == "dQ":
        queries, grads = tl.load(q + held), tl.load(grad + held)
        log, dot = tl.load(logs + noted + rows), tl.load(dots + noted + rows)
        for _ in range(0, seq, step):
            keys = tl.load(k + streamed)
            weights = tl.exp2(tl.fma(tl.dot(queries, keys.T), rate, -log[:, None]))
            slopes = weights * (tl.dot(grads, tl.load(v + streamed).T) - dot[:, None])
            first = tl.dot(slopes.to(tl.float16), keys, first)
            streamed += step * row_stride
        tl.store(dq + held, first.to(tl.float16))
    else:
        keys, values = tl.load(k + held), tl.load(v + held)
        for at in range(0, seq, step):
            queries, grads = tl.load(q + streamed), tl.load(grad + streamed)
            log, dot = tl.load(logs + noted + at + others), tl.load(dots + noted + at + others)
            weights = tl.exp2(tl.fma(tl.dot(keys, queries.T), rate, -log[None, :]))
            second = tl.dot(weights.to(tl.float16), grads, second)
            slopes = (weights * (tl.dot(values, grads.T) - dot[None, :])).to(tl.float16)
            first = tl.dot(slopes, queries, first)
            if part == "one pass":
                tl.atomic_add(shares + streamed, tl.dot(slopes.T, keys), sem="relaxed")
            streamed += step * row_stride
        tl.store(dk + held, first.to(tl.float16))
        tl.store(dv + held, second.to(tl.float16))


def amd_settings(target: str, part: str) -> list[dict[str, int]]:
    """Tiles, waves and stages to try. Larger tiles for dK and dV spill hundreds of registers."""
    is_wide = ck.get_target(target).wave_size == 64
    tiles = [(64, 16, 4), (128, 16, 8), *[(64, 32, 4)] * (part == "dQ")]
    if is_wide:
        tiles = [(64, 32, 4), (128, 16, 4), (128, 32, 4), (128, 64, 4)]
    occupancies = [{}, {"waves_per_eu": 2}] if is_wide else [{}]
    return [
        {"own": own, "step": step, "num_warps": waves, "num_stages": stages, **occupancy}
        for (own, step, waves), stages, occupancy in product(tiles, (1, 2), occupancies)
        if not occupancy or step < 64
    ]


def compile_backward(target: str, dim: int, part: str, own: int, step: int, **options: int) -> Any:
    """For an AMD target, with no GPU, specialised as a launch on aligned float16 arrays is."""
    constants = {"own": own, "step": step, "dim": dim, "part": part}
    types = [*["*fp16"] * 7, *["*fp32"] * 3, *["i32"] * 3, "fp32", *["constexpr"] * 4]
    hints = {
        (i,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (i < 10)] for i in range(13)
    }
    signature = dict(zip(backward.arg_names, types, strict=True))
    gpu = GPUTarget("hip", target, ck.get_target(target).wave_size)
    return triton.compile(ASTSource(backward, signature, constants, hints), gpu, options)
