"""Products with scales, groups and narrow weights: modelled for AMD, and timed on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.matmul import SIZE
from benchmarks.pipe import figure
from cktile_jit.runtime import target_for

CDNA, RDNA = ("gfx942", "gfx950"), ("gfx1100", "gfx1201")
GROUPS, GROUP_ROWS = 8, 1024
#: The up projection of an 8-billion-parameter Llama, and the rows that share a scale.
K, N, GROUP = 4096, 14336, 128
#: Triton's name for each, its title, and the blocks of `a` and `b` along (rows, k).
SCALED = {
    "rows": ("fp8, a scale for each row and column", (1, SIZE), (1, SIZE)),
    "blocks": ("fp8, scales of 1x128 and 128x128", (1, 128), (128, 128)),
    "e4m3": ("MXFP8", (1, 32), (1, 32)),
    "e2m1": ("MXFP4", (1, 32), (1, 32)),
}
WEIGHTS = "GPTQ", "MXFP4, repacked"


def run() -> Iterator[Figure | Skipped]:
    if why := missing("gpu", "torch"):
        yield Skipped("the speed of 4-bit weights and of fp8", why)
    else:
        yield from speeds()
        yield fp8_speeds()
    if why := missing("triton"):
        yield Skipped("Triton's matrix pipe", why)
    for target, kind in product(CDNA, SCALED):
        if kind in ("rows", "blocks") or any(op.a_scale for op in ck.mma_ops(target)):
            peers = [] if why else triton_settings(target, kind)
            title = f"{SCALED[kind][0]}, {target}"
            yield figure(title, target, partial(scaled, target, kind), peers, f"{SIZE}^3")
    yield from map(grouped, CDNA + RDNA)
    for target, kind in product(RDNA + CDNA, WEIGHTS):
        yield weights(target, kind)
    yield from map(many_rows, RDNA + CDNA)


def scaled(target: str, kind: str) -> None:
    is_fnuz = "fp8_fnuz" in ck.get_target(target).features
    a = np.empty((SIZE, SIZE), ck.float8_e4m3fnuz if is_fnuz else ck.float8_e4m3fn)
    a = np.empty((SIZE, SIZE // 2), np.uint8) if kind == "e2m1" else a
    dtype = ck.float32 if kind in ("rows", "blocks") else ck.float8_e8m0fnu
    a_scale, b_scale = (np.empty((SIZE // x, SIZE // y), dtype) for x, y in SCALED[kind][1:])
    ck.ops.matmul(a, a.T, a_scale=a_scale, b_scale=b_scale.T, out_dtype=ck.bfloat16)


def triton_settings(target: str, kind: str) -> list[Any]:
    from benchmarks.peers.triton_gemm import AMD_OPTIONS
    from benchmarks.peers.triton_scaled import compile_scaled

    tiles = ((256, 256, 128), 8), ((256, 128, 128), 8), ((128, 128, 128), 4)
    return [
        partial(compile_scaled, target, kind, block=block, waves=waves, **options)
        for (block, waves), options in product(tiles, AMD_OPTIONS[ck.get_target(target).family][:2])
    ]


def launch_of(target: str, call: Callable[[], Any]) -> Any:
    with ck.dry_run(target) as dry:
        call()
    [launch] = dry.launches
    assert not launch.kernel.spills and not launch.kernel.hazards
    return launch


def grouped(target: str) -> Figure:
    a = np.empty((GROUPS * GROUP_ROWS, SIZE), ck.bfloat16)
    b = np.empty((GROUPS, SIZE, SIZE), ck.bfloat16).swapaxes(1, 2)
    ends = np.arange(1, GROUPS + 1, dtype=np.int32) * GROUP_ROWS
    calls = {
        "cktile_jit grouped_matmul": partial(ck.ops.grouped_matmul, a, b, ends),
        "cktile_jit matmul": partial(ck.ops.matmul, a, b[0]),
    }
    timings = {name: launch_of(target, call).kernel.report().timing for name, call in calls.items()}
    return Figure(
        f"{GROUPS} groups of {GROUP_ROWS} rows, {target}",
        "per cent of cycles with the matrix pipe busy",
        {name: 100 * timing.matrix_use for name, timing in timings.items()},
        "higher",
        f"modelled, and no speed; bfloat16; n and k are {SIZE}",
    )


def narrow(kind: str) -> ck.ops.Quantised:
    words = np.empty((K // 8, N), np.int32)
    if kind != "GPTQ":
        scales = np.empty((K // 32, N), ck.float8_e8m0fnu)
        return ck.ops.Quantised(words, scales, None, ck.float4_e2m1fn)
    scales = np.empty((K // GROUP, N), ck.bfloat16)
    return ck.ops.Quantised(words, scales, np.empty(scales.shape, np.uint8), ck.uint4)


def cycles(target: str, rows: int, b: Any = None) -> float:
    """Of all of a product's launches. By default the weights are bfloat16."""
    with ck.dry_run(target) as dry:
        b = np.empty((N, K), ck.bfloat16).T if b is None else b
        ck.ops.matmul(np.empty((rows, K), ck.bfloat16), b)
    return sum(launch.timing.cycles for launch in dry.launches)


def weights(target: str, kind: str, rows: int = 16) -> Figure:
    a = np.empty((rows, K), ck.bfloat16)
    timing = launch_of(target, partial(ck.ops.matmul, a, narrow(kind))).timing
    values = {
        "cktile_jit, unpacking and products": timing.compute_cycles,
        "cktile_jit, memory": timing.memory_cycles,
        "cktile_jit, whole launch": timing.cycles,
        "cktile_jit, bfloat16 weights": cycles(target, rows),
    }
    title, thousands = f"{kind}, {rows}x{K}x{N}, {target}", {x: y / 1000 for x, y in values.items()}
    return Figure(title, "thousand cycles", thousands, note="modelled")


def many_rows(target: str) -> Figure:
    values = {
        f"cktile_jit, {rows} rows": cycles(target, rows, narrow("GPTQ")) / cycles(target, rows)
        for rows in (512, 4096)
    }
    unit = "cycles over those with bfloat16 weights"
    return Figure(f"GPTQ, {K}x{N}, {target}", unit, values, note="modelled")


def speeds() -> Iterator[Figure]:
    import torch

    torch.manual_seed(0)
    w = torch.randn(N, K, device="cuda").bfloat16()
    stored = ck.ops.quantise(w, ck.uint4, (1, GROUP), scale_dtype=ck.bfloat16)
    codes = torch.stack([stored.elements & 15, stored.elements >> 4], -1).reshape(N, -1, GROUP)
    exact = ((codes.double() - stored.zero[..., None]) * stored.scale[..., None]).reshape(N, K)
    layouts = {
        "cktile_jit, GPTQ's layout": ck.ops.repack(stored.T),
        "cktile_jit, along k": stored.T,
    }
    for rows in (1, 4, 16, 32):
        a, out = torch.randn(rows, K, device="cuda").bfloat16(), w.new_empty(rows, N)
        calls = {name: partial(ck.ops.matmul, a, b, out) for name, b in layouts.items()}
        expected = a.double() @ exact.T
        for call in calls.values():
            out.fill_(torch.nan)
            assert (call() - expected).abs().max() < 2**-8 * expected.abs().max()
        calls["torch, bfloat16"] = partial(torch.matmul, a, w.T, out=out)
        values = {name: 1e6 * ck.do_bench(call, like=a).seconds for name, call in calls.items()}
        note = f"run on {target_for(a)}; zero points and groups of {GROUP}; caches flushed"
        yield Figure(f"4-bit weights, {rows}x{K}x{N}", "us", values, note=note)


def fp8_speeds() -> Figure:
    import torch

    x, w = torch.randn(2, SIZE, SIZE, device="cuda").bfloat16()
    out, calls = torch.empty_like(x), {}
    is_fnuz = "fp8_fnuz" in target_for(x).features
    dtype = ck.float8_e4m3fnuz if is_fnuz else ck.float8_e4m3fn

    def exact(stored: ck.ops.Quantised, block: tuple[int, int]) -> Any:
        scales = stored.scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return stored.elements.double() * scales

    for title, *blocks in (SCALED["rows"], SCALED["blocks"]):
        a, b = map(ck.ops.quantise, (x, w), (dtype, dtype), blocks)
        call = calls[f"cktile_jit, {title}"] = partial(ck.ops.matmul, a, b.T, out)
        expected = exact(a, blocks[0]) @ exact(b, blocks[1]).T
        out.fill_(torch.nan)
        assert (call() - expected).abs().max() < 2**-8 * expected.abs().max()
    calls["torch, bfloat16"] = partial(torch.matmul, x, w.T, out=out)
    values = {name: 1e6 * ck.do_bench(call, like=x).seconds for name, call in calls.items()}
    return Figure(f"fp8, {SIZE}^3", "us", values, note=f"run on {target_for(x)}; caches flushed")
