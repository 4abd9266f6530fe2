"""Cold compile of the example's GEMM beside Triton's, from source to a linked code object.

Each measurement has a new process and empty caches. It has three phases: the imports; a trivial
kernel, which pays for what a compiler sets up once; and the GEMM. A bare script that stops at its
first GEMM's assembly is timed whole.
"""

from __future__ import annotations

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import Figure, Skipped, missing

TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
BLOCK, THREADS, ROUNDS = (128, 128, 64), 256, 3
PHASES = ("imports", "first trivial kernel", "GEMM")
CLOCKS = ("wall", "CPU")

_SCRIPTS = {
    "cktile_jit": f"""
import numpy as np
from examples.gemm import gemm_kernel
x = np.empty((512, 512), np.float16)
assert "v_mfma" in gemm_kernel.compile(x, x, x, block={BLOCK}, waves=(2, 2), target="gfx942").asm
""",
    "Triton": f"""
from benchmarks.peers.triton_gemm import compile_gemm
assert "v_mfma" in compile_gemm("gfx942", {BLOCK}, 4).asm["amdgcn"]
""",
}
#: Ends a script. Shutting Python down is no part of the wait.
_LEAVE = "import atexit, os; atexit._run_exitfuncs(); os._exit(0)"

#: Given a target, each gives a code object: the trivial kernel's, and the GEMM's.
Compilers = tuple[Callable[[str], bytes], Callable[[str], bytes]]


def run() -> Iterator[Figure | Skipped]:
    if why := missing("psutil"):
        yield Skipped("cold compile", why)
        return
    contenders = []
    for name in ("cktile_jit, llvmlite", "cktile_jit, numba-hip", "Triton"):
        try:
            _in_new_process(name, TARGETS[0])  # This also brings its files into the page cache.
            contenders.append(name)
        except ChildProcessError as error:
            yield Skipped(f"cold compile, {name}", str(error))

    # The contenders take turns, so that a busy spell hits them all.
    samples: dict[tuple[str, str], list[Any]] = {}
    for target in TARGETS:
        for name in contenders * ROUNDS:
            samples.setdefault((name, target), []).append(_in_new_process(name, target))

    def figure(title: str, phase: str, clock: str, targets: tuple[str, ...]) -> Figure:
        runs = {name: [s for t in targets for s in samples[name, t]] for name in contenders}
        values = {name: statistics.median(s[phase][clock] for s in runs[name]) for name in runs}
        return Figure(title, f"{clock} ms", values, note=f"median of {ROUNDS * len(targets)}")

    for clock in CLOCKS if contenders else ():
        for target in TARGETS:
            title = f"cold compile of a {'x'.join(map(str, BLOCK))} GEMM, {target}"
            yield figure(title, "GEMM", clock, (target,))
        for phase in PHASES[:2]:
            yield figure(phase, phase, clock, TARGETS)
    if contenders:
        yield first_gemm(contenders)


def first_gemm(contenders: list[str], rounds: int = 7) -> Figure:
    """With bytecode at hand, as in an installed package. The first round writes it."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as bytecode:
        for name in contenders * (1 + rounds):
            script, before = _SCRIPTS[name.partition(",")[0]] + _LEAVE, _ended_children_seconds()
            _run(name, "-c", script, PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")
            times[name].append(1e3 * (_ended_children_seconds() - before))
    values = {name: statistics.median(each[1:]) for name, each in times.items()}
    title = "a fresh process to its first GEMM's assembly, gfx942"
    return Figure(title, "CPU ms", values, note=f"median of {rounds}")


def _run(contender: str, *arguments: str, **settings: str) -> bytes:
    """What a new Python with empty caches prints."""
    with tempfile.TemporaryDirectory() as cache:
        settings |= {"CKTILE_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        settings["CKTILE_TOOLCHAIN"] = contender.partition(", ")[2]
        settings["TRITON_DEFAULT_FP_FUSION"] = "1"  # Its default, which it warns of if unsaid.
        return subprocess.check_output([sys.executable, *arguments], env=os.environ | settings)


def _in_new_process(contender: str, target: str) -> Any:
    found = json.loads(_run(contender, "-m", __spec__.name, contender, target))
    if isinstance(found, str):
        raise ChildProcessError(found)
    return found


def _ours() -> Compilers:
    import numpy as np

    import cktile_jit as ck
    import cktile_jit.compile  # Or the first kernel would import it.
    from examples.gemm import gemm_kernel

    @ck.tile_kernel
    def copy(source: Any, to: Any) -> None:
        ck.store_scalar(to, (ck.block_id(0),), ck.load_scalar(source, (ck.block_id(0),)))

    x = np.empty((512, 512), np.float16)

    def gemm(target: str) -> bytes:
        waves = (THREADS // ck.get_target(target).wave_size // 2, 2)
        return gemm_kernel.compile(x, x, x, block=BLOCK, waves=waves, target=target).code_object

    return lambda target: copy.compile(x[0], x[1], target=target).code_object, gemm


def _triton() -> Compilers:
    from benchmarks.peers.triton_copy import compile_copy
    from benchmarks.peers.triton_gemm import compile_gemm
    from cktile_jit.targets import get_target

    def gemm(target: str) -> bytes:
        return compile_gemm(target, BLOCK, THREADS // get_target(target).wave_size).asm["hsaco"]

    return lambda target: compile_copy(target).asm["hsaco"], gemm


def _ended_children_seconds() -> float:
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ended.ru_utime + ended.ru_stime


def milliseconds() -> tuple[float, float]:
    """By the wall clock, and of CPU: this process's, a linker's, and that of ROCm's LLVM."""
    import psutil

    running = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())
    cpu = time.process_time() + _ended_children_seconds() + running
    return 1e3 * time.perf_counter(), 1e3 * cpu


def _measure(contender: str, target: str) -> dict[str, dict[str, float]] | str:
    """Each phase's times, or why this machine cannot have them."""
    from cktile_jit.errors import TileError

    if contender == "Triton" and (why := missing("triton")):
        return why
    marks = [milliseconds()]
    trivial, gemm = _triton() if contender == "Triton" else _ours()
    marks.append(milliseconds())
    try:
        trivial(target)
    except TileError as error:  # The toolchain or the linker is not installed.
        return error.message
    marks.append(milliseconds())
    code_object = gemm(target)
    marks.append(milliseconds())
    assert code_object.startswith(b"\x7fELF") and target.encode() in code_object
    return {
        phase: {clock: after[n] - before[n] for n, clock in enumerate(CLOCKS)}
        for phase, before, after in zip(PHASES, marks, marks[1:], strict=False)
    }


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
