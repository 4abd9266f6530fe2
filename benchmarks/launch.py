"""Host time per launch, an elementwise kernel beside a device copy, and a hit in the disk cache.

With numba-hip but no AMD GPU, launches go to the tests' stand-in for the HIP runtime.
"""

from __future__ import annotations

import gc
import os
import statistics
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from cktile_jit.backends.discovery import AMD_DEVICE_FILE
from cktile_jit.tuning import do_bench
from tests.support import rocm

Call = Callable[[], object]

TILE = 2048
ROW = ck.named_distribution(hs=({"thread": 256, "vector": 8},), ps=(("thread",),), ys=("vector",))
#: Few enough launches that the device's queue never fills, so that only the host is timed.
BATCH, ROUNDS = 200, 101
PER_LAUNCH = "Host time per launch, three device arrays"


@ck.tile_kernel
def add(a: Any, b: Any, out: Any) -> None:
    def window(array: Any) -> Any:
        view = ck.make_naive_tensor_view(array)
        return ck.make_tile_window(view, (TILE,), (ck.block_id(0) * TILE,), ROW)

    ck.store_tile(window(out), ck.load_tile(window(a)) + ck.load_tile(window(b)))


if not missing("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def triton_add(a, b, out, n, size: tl.constexpr):  # Triton reads annotations as its own types.
        i = tl.program_id(0) * size + tl.arange(0, size)
        tl.store(out + i, tl.load(a + i, mask=i < n) + tl.load(b + i, mask=i < n), mask=i < n)


def host_time(title: str, calls: dict[str, Call], drain: Call, note: str) -> Figure:
    """The contenders take turns, so that a busy spell hits them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            drain()
            start = time.perf_counter()
            for _ in range(BATCH):
                call()
            times[name].append((time.perf_counter() - start) / BATCH * 1e6)
    medians = {name: statistics.median(found) for name, found in times.items()}
    note += f"; median of {ROUNDS} batches of {BATCH}"
    return Figure(title, "us", medians, note=note)


def new_sizes(launches: dict[str, Callable[[Any], object]], arrays: list[Any]) -> Figure:
    times = {}
    for name, launch in launches.items():
        launch(arrays[0])
        start = time.perf_counter()
        for array in arrays[1:]:
            launch(array)
        times[name] = (time.perf_counter() - start) / (len(arrays) - 1) * 1e6
    note = f"run, on torch tensors; mean of {len(arrays) - 1}"
    return Figure("Host time per launch, a new size each time", "us", times, note=note)


def retained(call: Call) -> Figure:
    tracemalloc.start()
    for _ in range(10_000):
        call()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return Figure("Python memory held after 10,000 launches", "bytes", {"cktile_jit": held})


def on_gpu() -> Iterator[Figure]:
    import torch

    a, b, out = (torch.randn(TILE, dtype=torch.float16, device="cuda") for _ in range(3))
    calls: dict[str, Call] = {"cktile_jit": lambda: add[1](a, b, out)}
    if not missing("cupy"):
        import cupy

        x, y, z = map(cupy.from_dlpack, (a, b, out))
        calls["cktile_jit on CuPy arrays"] = lambda: add[1](x, y, z)
    if not missing("triton"):
        calls["Triton"] = lambda: triton_add[(1,)](a, b, out, TILE, size=TILE)
    calls["torch.add"] = lambda: torch.add(a, b, out=out)
    for name, call in calls.items():
        out.zero_()
        call()
        assert torch.equal(out, a + b), name
    yield host_time(PER_LAUNCH, calls, torch.cuda.synchronize, "run, on torch tensors")
    yield retained(calls["cktile_jit"])

    a, b, out = (torch.randn(32768 * 4096, dtype=torch.float16, device="cuda") for _ in range(3))
    launches: dict[str, Callable[[Any], object]] = {"cktile_jit": lambda x: add[1](x, x, x)}
    if not missing("triton"):
        launches["Triton"] = lambda x: triton_add[(1,)](x, x, x, TILE, size=TILE)
    yield new_sizes(launches, [out[: TILE + 16 * n] for n in range(2001)])

    blocks = ck.ceil_div(len(a), TILE)
    add[blocks](a, b, out)
    assert torch.equal(out, a + b)
    rates = {
        name: arrays * a.nbytes / do_bench(call, like=a).seconds / 1e9
        for name, arrays, call in (
            ("cktile_jit", 3, lambda: add[blocks](a, b, out)),
            ("torch.add", 3, lambda: torch.add(a, b, out=out)),
            ("device copy", 2, lambda: out.copy_(a)),
        )
    }
    yield Figure("add, f16 32768x4096", "GB/s", rates, "higher", "run; bytes read and written")


def on_stand_in(folder: str) -> Iterator[Figure]:
    from tests.support.stand_in import StandIn

    rocm.adapt_old_release()
    runtime = StandIn(folder)
    runtime.plug_in()
    from numba import hip

    @hip.jit
    def numba_add(a: Any, b: Any, out: Any) -> None:
        i = hip.threadIdx.x
        out[i] = a[i] + b[i]

    values = np.arange(TILE, dtype=np.float32)
    a, b, out = (hip.to_device(values) for _ in range(3))
    add[1](a, b, out)
    assert np.array_equal(out.copy_to_host(), 2 * values)
    runtime.ignore_launches(True)
    calls: dict[str, Call] = {
        "cktile_jit": lambda: add[1](a, b, out),
        "numba-hip": lambda: numba_add[1, 256](a, b, out),
    }
    with warnings.catch_warnings(action="ignore"):  # numba-hip finds one block too few.
        figure = host_time(
            PER_LAUNCH, calls, lambda: None, "on a stand-in for HIP that returns at once"
        )
    yield figure
    yield retained(calls["cktile_jit"])


def disk_cache(folder: str) -> Figure:
    """From a newly decorated function to its code. Staging runs each time; LLVM, on a miss."""
    x, target = np.zeros(TILE, np.float16), "gfx942"

    def milliseconds(cache: int) -> float:
        os.environ["CKTILE_CACHE_DIR"] = os.path.join(folder, str(cache))
        start = time.perf_counter()
        ck.tile_kernel(add.__wrapped__).compile(x, x, x, target=target)
        return (time.perf_counter() - start) * 1e3

    miss, hit = (statistics.median(map(milliseconds, range(9))) for _ in range(2))
    note = f"compiled for {target} by {add.compile(x, x, x, target=target).toolchain}"
    values = {"cktile_jit, disk hit": hit, "cktile_jit, miss": miss}
    return Figure("compile of add", "ms", values, note=note)


def run() -> Iterator[Figure | Skipped]:
    with tempfile.TemporaryDirectory() as folder:
        if rocm.is_installed() and not os.path.exists(AMD_DEVICE_FILE):
            yield from on_stand_in(folder)
        elif why := missing("gpu", "torch"):
            yield Skipped("Host time per launch, and an elementwise kernel's bandwidth", why)
        else:
            yield from on_gpu()
        yield disk_cache(folder)
