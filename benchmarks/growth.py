"""Whether the time to compile grows no faster than the kernel."""

from __future__ import annotations

import importlib.util
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from benchmarks.compile import milliseconds

TARGET, ROUNDS = "gfx942", 3


def nested_loops(depth: int) -> str:
    lines = ["total = 0"]
    for level in range(depth):
        indent = "    " * level
        lines += [
            f"{indent}i{level} = 0",
            f"{indent}while i{level} < n:",
            f"{indent}    i{level} += 1",
        ]
    lines += ["    " * depth + "total += ck.load_scalar(x, total)", "ck.store_scalar(x, 0, total)"]
    return "\n".join(lines)


def search(passes: int) -> str:
    return f"""found = -1
for i in ck.static_range({passes}):
    if ck.load_scalar(x, i) == n:
        found = i
        break
ck.store_scalar(x, 0, found)"""


def large_tile(elements: int, origin: str = "0") -> str:
    return f"""spread = ck.coalesced_distribution((64 * {elements},), x.dtype, 1)
window = ck.make_tile_window(ck.make_naive_tensor_view(x), spread.lengths, ({origin},), spread)
ck.store_tile(window, ck.load_tile(window) * 3)"""


#: Each with a kernel's body as a function of its size, and two sizes.
CASES: dict[str, tuple[Callable[[int], str], int, int]] = {
    "nested `while` loops": (nested_loops, 3, 7),
    "passes of a `static_range` with a run-time `break`": (search, 100, 1000),
    "elements of a tile in each lane": (large_tile, 80, 800),
    "the same, unaligned, so one element an access": (partial(large_tile, origin="n"), 80, 800),
}


def kernel_of(body: str, folder: Path) -> Any:
    path = folder / f"kernel_{len(list(folder.iterdir()))}.py"
    indented = body.replace("\n", "\n    ")
    path.write_text(f"import cktile_jit as ck\ndef kernel(x, n):\n    {indented}\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return ck.tile_kernel(module.kernel)


def run() -> Iterator[Figure | Skipped]:
    if why := missing("psutil"):
        yield Skipped("growth of the time to compile", why)
        return
    x = np.zeros(4096, np.int32)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):

        def cost(body: str) -> float:
            os.environ["CKTILE_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
            kernel, start = kernel_of(body, Path(folder)), milliseconds()[1]
            assert kernel.compile(x, 3, target=TARGET).asm
            return milliseconds()[1] - start

        for title, (body, *sizes) in CASES.items():
            small, large = (min(cost(body(size)) for _ in range(ROUNDS)) for size in sizes)
            values = {f"cktile_jit, {sizes[0]}": small, f"cktile_jit, {sizes[1]}": large}
            note = f"{large / small:.1f}x; source to assembly for {TARGET}, least of {ROUNDS}"
            yield Figure(title, "CPU ms", values, note=note)
