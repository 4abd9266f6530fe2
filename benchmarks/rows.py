"""The bandwidth of softmax, the norms and transpose, beside torch's and that of a plain copy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing

PROBLEMS = (
    # Rows that stay in registers.
    ((32768, 4096), "bfloat16"),
    ((32768, 4096), "float16"),
    ((32768, 4096), "float32"),
    ((1048576, 128), "bfloat16"),
    ((24576, 5120), "bfloat16"),
    ((4096, 32768), "bfloat16"),
    # Long rows: many, and too few to fill the card.
    ((1024, 131072), "bfloat16"),
    ((32, 128256), "bfloat16"),
    # Rows that are not aligned.
    ((2048, 50257), "bfloat16"),
    ((32768, 4099), "bfloat16"),
    ((131072, 1001), "bfloat16"),
)


def run() -> Iterator[Figure | Skipped]:
    if why := missing("gpu", "torch"):
        yield Skipped("softmax, rmsnorm, layernorm and transpose", why)
        return
    for shape, dtype in PROBLEMS:
        yield from bandwidths(shape, dtype)


def bandwidths(shape: tuple[int, int], dtype: str) -> Iterator[Figure]:
    import torch
    from torch.nn import functional

    torch.manual_seed(0)
    x = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
    weight, bias = torch.randn_like(x[0]), torch.randn_like(x[0])
    peers: dict[str, tuple[Any, ...]] = {
        "softmax": (lambda x: x.softmax(-1), x),
        "rmsnorm": (lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), x, weight),
        "layernorm": (lambda x, w, b: functional.layer_norm(x, w.shape, w, b), x, weight, bias),
        "transpose": (lambda x: x.T.contiguous(), x),
    }

    def bandwidth(call: Any, *arrays: Any) -> float:
        return (
            2 * x.nbytes / ck.do_bench(partial(call, *arrays), like=x, seconds=0.03).seconds / 1e9
        )

    copy = bandwidth(torch.empty_like(x).copy_, x)
    for name, (peer, *arrays) in peers.items():
        ours, expected = getattr(ck.ops, name), peer(*(array.double() for array in arrays))
        error = (ours(*arrays) - expected).norm() / expected.norm()
        # A long row's softmax is subnormal in float16, so allow what rounding alone would do.
        rounding = (expected.to(x.dtype) - expected).norm() / expected.norm()
        assert error <= 2 * rounding + 1e-6, (name, error)
        rates = {"cktile_jit": bandwidth(ours, *arrays), "torch": bandwidth(peer, *arrays)}
        title, note = f"{name} {dtype} {shape[0]}x{shape[1]}", "run; x is read and written once"
        yield Figure(title, "GB/s", {**rates, "device copy": copy}, "higher", note)
