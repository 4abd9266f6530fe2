"""`ops.attention`: its speed beside torch's, and its AMD compile time beside Triton's."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.compile import _ours, _triton, milliseconds
from benchmarks.peers.modelled import matrix_use
from cktile_jit.backends.discovery import find_toolchain
from cktile_jit.ops.flash.call import choose
from cktile_jit.ops.flash.kernel import attention_kernel

TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
ROUNDS = 3
SHAPE = (4, 32, 4096, 128)
#: The shape of q, the heads and the length of k, the dtype and whether it is causal.
PROBLEMS = (
    (SHAPE, (32, 4096), "bfloat16", False),
    (SHAPE, (32, 4096), "bfloat16", True),
    ((16, 16, 1024, 64), (16, 1024), "bfloat16", True),
    ((4, 32, 4000, 128), (32, 4001), "bfloat16", False),
    ((32, 32, 512, 128), (32, 512), "bfloat16", True),
    ((4, 32, 4096, 64), (32, 4096), "bfloat16", False),
    ((4, 32, 4096, 96), (32, 4096), "bfloat16", False),
    ((4, 32, 4096, 256), (32, 4096), "bfloat16", False),
    ((1, 32, 1, 128), (8, 4096), "bfloat16", False),
    ((32, 32, 1, 128), (8, 4096), "bfloat16", False),
)


def run() -> Iterator[Figure | Skipped]:
    if why := missing("gpu", "torch"):
        yield Skipped("attention's speed", why)
    else:
        yield from (speed(*problem) for problem in PROBLEMS)
    if why := missing("triton", "psutil"):
        yield Skipped("attention's compile time", why)
    else:
        for target in TARGETS:
            yield from static_figures(target)


def speed(shape: tuple[int, ...], kv: tuple[int, int], dtype: str, causal: bool) -> Figure:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    (batch, heads, queries, dim), (kv_heads, keys) = shape, kv
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(batch, *lengths, dim, dtype=getattr(torch, dtype), device="cuda")
        for lengths in ((heads, queries), kv, kv)
    )
    peer = partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=causal,
        enable_gqa=heads > kv_heads,
    )

    def torch_with(back_end: Any) -> Any:
        with sdpa_kernel(back_end):
            return peer(q, k, v)

    calls = {
        "cktile_jit": partial(ck.ops.attention, q, k, v, causal=causal),
        "torch, flash back end": partial(torch_with, SDPBackend.FLASH_ATTENTION),
        "torch, its own choice": partial(peer, q, k, v),
    }
    last_group = q[-1:, -(heads // kv_heads) :], k[-1:, -1:], v[-1:, -1:]
    expected = peer(*(x.double() for x in last_group))
    operations, rates = 4 * math.prod(shape) * keys / (1 + causal), {}
    for name, call in calls.items():
        error = (call()[-1:, -expected.shape[1] :] - expected).norm() / expected.norm()
        assert error < torch.finfo(q.dtype).eps, (name, error)
        rates[name] = operations / ck.do_bench(call, like=q).seconds / 1e12
    title = f"attention {dtype} {'x'.join(map(str, shape))}, {kv_heads}x{keys} keys"
    return Figure(title + ", causal" * causal, "TFLOP/s", rates, "higher", "run")


def compile_attention(target: str) -> ck.CompiledKernel:
    """Stage, anew, the kernel that `ops.attention` launches for `SHAPE`."""
    q, kernel = np.empty(SHAPE, np.float16), ck.tile_kernel(attention_kernel.__wrapped__)
    config, variant, *_ = choose(ck.get_target(target), q.dtype, SHAPE, SHAPE, causal=False, sign=1)
    return kernel.compile(q, q, q, q, np.float32(1), target=target, config=config, variant=variant)


def static_figures(target: str) -> Iterator[Figure | Skipped]:
    from benchmarks.peers import triton_attention

    def use(settings: dict[str, int]) -> float:
        return matrix_use(triton_attention.compile_attention(target, SHAPE[3], **settings), target)

    settings = max(triton_attention.amd_settings(target), key=use)
    note = f"compiled; Triton's tile and stages with the busiest modelled matrix pipe: {settings}"
    title = f"attention's cold compile for {target}"
    try:
        compile_attention(target).code_object  # noqa: B018
    except ck.TileError as error:  # There is no linker.
        yield Skipped(title, error.message)
        return
    contenders = f"cktile_jit, {find_toolchain(ck.get_target(target)).name}", "Triton"
    # The contenders take turns, so that a busy spell hits them both.
    rounds = [[_in_new_process(x, target, settings) for x in contenders] for _ in range(ROUNDS)]
    times = map(statistics.median, zip(*rounds, strict=True))
    yield Figure(title, "CPU ms", dict(zip(contenders, times, strict=True)), note=note)


def _in_new_process(contender: str, target: str, settings: dict[str, int]) -> float:
    command = [sys.executable, "-m", __spec__.name, contender, target, json.dumps(settings)]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"CKTILE_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        env["TRITON_DEFAULT_FP_FUSION"] = "1"  # Its default, which it warns of if unsaid.
        return float(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def _cold_milliseconds(contender: str, target: str, settings: dict[str, int]) -> float:
    """CPU time from source to a linked code object, after a trivial kernel has paid for set-up."""
    from benchmarks.peers import triton_attention

    trivial, _ = _triton() if contender == "Triton" else _ours()
    trivial(target)
    _, start = milliseconds()
    if contender == "Triton":
        code_object = triton_attention.compile_attention(target, SHAPE[3], **settings).asm["hsaco"]
    else:
        code_object = compile_attention(target).code_object
    _, end = milliseconds()
    assert code_object.startswith(b"\x7fELF")
    return end - start


if __name__ == "__main__":
    print(_cold_milliseconds(sys.argv[1], sys.argv[2], json.loads(sys.argv[3])))
