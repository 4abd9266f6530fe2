"""The host's time for a small call of each ready kernel, with its checks and allocation.

With numba-hip but no AMD GPU, calls go to the tests' stand-in for the HIP runtime.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.launch import host_time
from cktile_jit.backends.discovery import AMD_DEVICE_FILE
from tests.support import rocm

#: The arrays' shapes for n rows, or for attention, n queries and keys.
SHAPES: dict[str, Callable[[int], list[tuple[int, ...]]]] = {
    "softmax": lambda n: [(n, 256)],
    "rmsnorm": lambda n: [(n, 256), (256,)],
    "layernorm": lambda n: [(n, 256), (256,), (256,)],
    "matmul": lambda n: [(n, 256), (256, 256)],
    "attention": lambda n: [(1, 4, n, 64)] * 3,
}
ROWS = 128
#: torch's attention can take tens of milliseconds over a new size, so there are few of them.
NEW_SIZES, TURN = 100, 20


def on_gpu() -> Iterator[Figure]:
    import torch
    from torch.nn import functional

    peers: dict[str, Callable[..., Any]] = {
        "softmax": lambda x: torch.softmax(x, -1),
        "rmsnorm": lambda x, w: functional.rms_norm(x, (256,), w, 1e-6),
        "layernorm": lambda x, w, b: functional.layer_norm(x, (256,), w, b),
        "matmul": torch.matmul,
        "attention": functional.scaled_dot_product_attention,
    }

    def arrays(name: str, rows: int) -> list[Any]:
        return [torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in SHAPES[name](rows)]

    torch.manual_seed(0)
    for name, peer in peers.items():
        contenders, same = {"cktile_jit": getattr(ck.ops, name), "torch": peer}, arrays(name, ROWS)
        expected = peer(*(array.double() for array in same))
        for _ in range(2):  # The second call follows the plan.
            error = (contenders["cktile_jit"](*same) - expected).norm() / expected.norm()
            assert error < 1e-2, (name, error)
        calls = {who: partial(call, *same) for who, call in contenders.items()}
        note = "run, on bfloat16 torch tensors, with no `out`"
        yield host_time(f"Host time of {name}", calls, torch.cuda.synchronize, note)

        # Even sizes compile all the code that the odd ones between them need.
        seen, new = ([arrays(name, ROWS + 2 * n + odd) for n in range(NEW_SIZES)] for odd in (0, 1))
        times = _median_calls(contenders, seen, new)
        yield Figure(
            f"Host time of {name}, a new size each time",
            "us",
            times,
            note=f"{note}; median of {NEW_SIZES} calls",
        )


def _median_calls(
    contenders: dict[str, Callable[..., Any]], seen: list[Any], new: list[Any]
) -> dict[str, float]:
    """The contenders take turns of a few calls, so that a busy spell hits them all."""
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for first in range(0, len(seen) + len(new), TURN):
        for who, call in contenders.items():
            for arrays in [*seen, *new][first : first + TURN]:
                start = time.perf_counter()
                call(*arrays)
                times[who].append(time.perf_counter() - start)
    return {who: float(np.median(found[len(seen) :]) * 1e6) for who, found in times.items()}


def on_stand_in(folder: str) -> Iterator[Figure]:
    """With `out`, since the stand-in allocates in Python."""
    from tests.support.stand_in import StandIn

    rocm.adapt_old_release()
    runtime = StandIn(folder)
    runtime.plug_in()
    from numba import hip

    calls, random = {}, np.random.default_rng(0)
    for name, shapes in SHAPES.items():
        op, values = getattr(ck.ops, name), [random.random(s).astype("f2") for s in shapes(ROWS)]
        with ck.simulate("gfx942"):
            expected = op(*values)
        for _ in range(2):
            out = hip.to_device(np.zeros_like(expected))
            call = calls[f"cktile_jit {name}"] = partial(op, *map(hip.to_device, values), out=out)
            assert np.array_equal(call().copy_to_host(), expected), name
    runtime.ignore_launches(True)
    note = "with `out`, on numba-hip arrays and a stand-in for HIP that returns at once"
    yield host_time("Host time of a call", calls, lambda: None, note)


def run() -> Iterator[Figure | Skipped]:
    if rocm.is_installed() and not os.path.exists(AMD_DEVICE_FILE):
        with tempfile.TemporaryDirectory() as folder:
            yield from on_stand_in(folder)
    elif why := missing("gpu", "torch"):
        yield Skipped("Host time of the ready kernels", why)
    else:
        yield from on_gpu()
