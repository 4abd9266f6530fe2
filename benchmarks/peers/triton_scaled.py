"""Triton GEMMs with scales. Sizes are multiples of the tile, so they are spared every check."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cktile_jit as ck


def scaled_gemm(  # type: ignore[no-untyped-def]
    a, b, a_scale, b_scale, c, n, k, scales,
    kind: tl.constexpr, bm: tl.constexpr, bn: tl.constexpr, bk: tl.constexpr,
):  # fmt: skip
    """c = a @ b.T, all row-major. `k` and `bk` count bytes, and `scales` a row's."""
    tl.assume(n > 0)
    tl.assume(scales > 0)
    tl.assume(k > bk)
    rows = tl.program_id(0) * bm + tl.arange(0, bm)
    columns = tl.program_id(1) * bn + tl.arange(0, bn)
    a_tile = a + rows[:, None] * k + tl.arange(0, bk)[None, :]
    b_tile = b + columns[None, :] * k + tl.arange(0, bk)[:, None]
    per_scale: tl.constexpr = 16 if kind == "e2m1" else 32
    groups = tl.arange(0, bk // per_scale)[None, :]
    acc = tl.zeros((bm, bn), tl.float32)
    for step in range(k // bk):
        x, y = tl.load(a_tile), tl.load(b_tile)
        if kind == "rows":
            acc = tl.dot(x, y, acc)
        elif kind == "blocks":
            x_scale = tl.load(a_scale + rows * scales + step)
            if bn == 128:
                y_scale = tl.load(b_scale + tl.program_id(1) * scales + step)
                acc += tl.dot(x, y) * (x_scale * y_scale)[:, None]
            else:
                y_scale = tl.load(b_scale + columns // 128 * scales + step)
                acc += tl.dot(x, y) * x_scale[:, None] * y_scale[None, :]
        else:
            first = step * (bk // per_scale) + groups
            x_scale = tl.load(a_scale + rows[:, None] * scales + first)
            y_scale = tl.load(b_scale + columns[:, None] * scales + first)
            acc = tl.dot_scaled(x, x_scale, kind, y, y_scale, kind, acc)
        a_tile += bk
        b_tile += bk
    if kind == "rows":
        acc *= tl.load(a_scale + rows)[:, None] * tl.load(b_scale + columns)[None, :]
    tl.store(c + rows[:, None] * n + columns[None, :], acc.to(tl.bfloat16))


_kernel = triton.jit(scaled_gemm)


def compile_scaled(
    target: str, kind: str, *, block: tuple[int, int, int], waves: int, **options: Any
) -> Any:
    """A product of `kind` "rows", "blocks", or MX's "e4m3" or "e2m1", with no GPU."""
    gpu = ck.get_target(target)
    fp8 = "*fp8e4b8" if "fp8_fnuz" in gpu.features else "*fp8e4nv"
    operand, scale = "*u8" if kind == "e2m1" else fp8, "*u8" if kind[0] == "e" else "*fp32"
    types = [operand, operand, scale, scale, "*bf16", *["i32"] * 3, *["constexpr"] * 4]
    constants = dict(zip(("kind", "bm", "bn", "bk"), (kind, *block), strict=True))
    hints = {
        (place,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (place < 5)]
        for place in range(8)
    }
    return triton.compile(
        ASTSource(_kernel, dict(zip(_kernel.arg_names, types, strict=True)), constants, hints),
        GPUTarget("hip", target, gpu.wave_size),
        {"num_warps": waves, "num_stages": 2, **options},
    )
