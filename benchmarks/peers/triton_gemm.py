"""A Triton GEMM, with the hints and options that give its best code."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import cktile_jit as ck

_SIXTEEN = {"matrix_instr_nonkdim": 16}
#: By family, the options to try.
AMD_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "cdna2": [{}, _SIXTEEN, {**_SIXTEEN, "kpack": 2}],
    "cdna3": [{}, _SIXTEEN, {**_SIXTEEN, "kpack": 2}],
    "cdna4": [{}, _SIXTEEN, {**_SIXTEEN, "llvm_fn_attrs": (("amdgpu-agpr-alloc", "0,0"),)}],
    "rdna3": [{}],
    "rdna4": [{}],
}


def gemm(  # type: ignore[no-untyped-def]
    a, b, c, m, n, k, a_m, a_k, b_k, b_n, c_m, c_n,
    bm: tl.constexpr, bn: tl.constexpr, bk: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    """c = a @ b, where k is a multiple of bk: Triton is spared the checks along k."""
    tl.assume(a_m > 0)
    tl.assume(a_k > 0)
    tl.assume(b_k > 0)
    tl.assume(b_n > 0)
    tl.assume(c_m > 0)
    tl.assume(c_n > 0)
    block, per_group = tl.program_id(0), group * tl.cdiv(n, bn)
    top = block // per_group * group
    height = min(tl.cdiv(m, bm) - top, group)
    row, column = top + block % per_group % height, block % per_group // height
    tl.assume(row >= 0)
    tl.assume(column >= 0)
    rows, columns = row * bm + tl.arange(0, bm), column * bn + tl.arange(0, bn)
    a_tile = a + (rows % m)[:, None] * a_m + tl.arange(0, bk)[None, :] * a_k
    b_tile = b + tl.arange(0, bk)[:, None] * b_k + (columns % n)[None, :] * b_n
    acc = tl.zeros((bm, bn), tl.float32)
    steps = tl.cdiv(k, bk)
    tl.assume(steps > 1)
    for _ in range(steps):
        acc = tl.dot(tl.load(a_tile), tl.load(b_tile), acc)
        a_tile += bk * a_k
        b_tile += bk * b_k
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(
        c + rows[:, None] * c_m + columns[None, :] * c_n, acc.to(c.dtype.element_ty), mask=inside
    )


_kernel = triton.jit(gemm)


def compile_gemm(
    target: str, block: tuple[int, int, int], waves: int, b_contiguous: str = "n", **options: Any
) -> Any:
    """For an AMD target, with no GPU, specialised as a launch on aligned float16 arrays is."""
    constants = dict(zip(("bm", "bn", "bk"), block, strict=True))
    constants |= {"group": 4, "a_k": 1, "c_n": 1, f"b_{b_contiguous}": 1}
    signature, hints = {}, {}
    for place, name in enumerate(_kernel.arg_names):
        is_array = name in ("a", "b", "c")
        signature[name] = "constexpr" if name in constants else "*fp16" if is_array else "i32"
        if name not in constants:
            hints[place,] = [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * is_array]
    return triton.compile(
        ASTSource(_kernel, signature, constants, hints),
        GPUTarget("hip", target, ck.get_target(target).wave_size),
        {"num_warps": waves, "num_stages": 2, **options},
    )


def tuned_gemm(target: ck.Target) -> Any:
    """A new autotuned `launch(a, b, c)`. It compiles under the environment of its first call."""
    if target.family in AMD_OPTIONS:
        tiles = (128, 128, 32, 4), (128, 128, 32, 8), (128, 128, 64, 4), (256, 256, 64, 8)
        extras = [x for x in AMD_OPTIONS[target.family] if "llvm_fn_attrs" not in x]
        choices = [(tile, 2, extra) for tile in tiles for extra in extras]
    else:
        wide = (128, 256, 64, 8), (256, 128, 64, 8), (128, 256, 32, 8)
        narrow = (128, 128, 64, 4), (128, 128, 32, 4), (128, 128, 64, 8)
        choices = [(tile, stages, {}) for tile in (*wide, *narrow) for stages in (3, 4)]
    configs = [
        triton.Config(
            {"bm": bm, "bn": bn, "bk": bk, "group": 8, **extra}, num_warps=waves, num_stages=stages
        )
        for (bm, bn, bk, waves), stages, extra in choices
    ]
    kernel = triton.autotune(configs, key=["m", "n", "k", "b_k"])(triton.jit(gemm))

    def launch(a: Any, b: Any, c: Any) -> None:
        (m, k), n = a.shape, b.shape[1]
        kernel[lambda meta: (triton.cdiv(m, meta["bm"]) * triton.cdiv(n, meta["bn"]),)](
            a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride()
        )

    return launch
