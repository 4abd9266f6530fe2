"""How much `check_assembly` finds when the ready kernels' waits are damaged, and what it costs."""

from __future__ import annotations

import gc
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import cktile_jit as ck
from benchmarks import Figure, Skipped, missing
from cktile_jit import compile as compiler
from cktile_jit.assembly import pad_and_check
from cktile_jit.backends.discovery import find_toolchain

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
_WARM_UP = "gfx1102"
_WAIT = re.compile(r"\ts_wait(cnt(?!_depctr)|_\w+cnt)")
_COUNT = re.compile(r"(?<=cnt\()\d+|(?<=cnt )(0x)?[\da-f]+$|(?<=null, )\w+")
_NOP = re.compile(r"\ts_nop (\d+)")


def _deleted(line: str) -> Iterator[str]:
    if _WAIT.match(line):
        yield ""


def _loosened(line: str) -> Iterator[str]:
    """One more access may stay in flight, for each of its counters in turn."""
    for count in _COUNT.finditer(line) if _WAIT.match(line) else ():
        for step in (1, 256) if "cnt_dscnt" in line else (1,):
            yield f"{line[: count.start()]}{int(count[0], 0) + step}{line[count.end() :]}"


def _shortened(line: str) -> Iterator[str]:
    if found := _NOP.match(line):
        yield f"\ts_nop {int(found[1]) - 1}" if int(found[1]) else ""


DAMAGE = {
    "wait deleted": _deleted,
    "wait loosened by one": _loosened,
    "s_nop shortened": _shortened,
}


def mutants(asm: str, damage: Callable[[str], Iterator[str]]) -> Iterator[tuple[int, str]]:
    """The assembly with one line changed, and that line's number."""
    lines = asm.splitlines()
    for at, line in enumerate(lines):
        for changed in damage(line):
            yield at + 1, "\n".join([*lines[:at], changed, *lines[at + 1 :]])


def ready_kernels(target: str) -> list[Any]:
    x, heads = np.ones((256, 512), np.float16), np.ones((1, 1, 256, 128), np.float16)
    with ck.simulate(target, checks=False) as run:
        ck.ops.matmul(x, x.T)
        ck.ops.matmul(x[:67, :205], x[:205, :35])
        ck.ops.attention(heads, heads, heads, causal=True)
        ck.ops.softmax(x)
        ck.ops.rmsnorm(x, x[0])
        ck.ops.layernorm(x, x[0], x[0])
        ck.ops.transpose(x)
    return list(dict.fromkeys(launch.kernel for launch in run.launches))


def run() -> Iterator[Figure | Skipped]:
    yield _cost()
    why = missing("triton")
    yield Skipped("hazards in Triton's code", why) if why else _in_tritons_code()
    kernels = {target: ready_kernels(target) for target in TARGETS}
    for title, damage in DAMAGE.items():
        made, found = Counter[str](), Counter[str]()
        for target in TARGETS:
            for kernel in kernels[target]:
                assert not kernel.hazards
                for _, mutant in mutants(kernel.asm, damage):
                    made[target] += 1
                    found[target] += bool(ck.check_assembly(mutant, target))
        shares = {f"cktile_jit, {name}": 100 * found[name] / made[name] for name in made}
        note = f"{found.total()} of {made.total()}, compiled with {kernel.toolchain}"
        yield Figure(f"found: one {title}", "%", shares, "higher", note)


def _in_tritons_code() -> Figure:
    from benchmarks.peers.triton_attention import amd_settings, compile_attention
    from benchmarks.peers.triton_gemm import compile_gemm

    counts = {}
    for target in TARGETS[1:]:
        kernels = [compile_gemm(target, (128, 128, 32), 4, axis) for axis in "kn"]
        kernels += [compile_attention(target, 128, **each) for each in amd_settings(target)]
        found = [ck.check_assembly(kernel.asm["amdgcn"], target) for kernel in kernels]
        counts[f"Triton, {target}, {len(kernels)} kernels"] = float(sum(map(len, found)))
    return Figure("hazards in Triton's code", "count", counts, note="compiled")


def _cost() -> Figure:
    shares, seconds = {}, defaultdict[str, float](float)

    def timed(step: Callable[..., Any], *args: Any) -> Any:
        start, result = time.perf_counter(), step(*args)
        seconds[step.__name__] += time.perf_counter() - start
        return result

    for target in map(ck.get_target, (_WARM_UP, *TARGETS)):
        seconds.clear()
        with patch.object(compiler, "stage", partial(timed, compiler.stage)):
            kernels = ready_kernels(target.name)
        gc.freeze()  # One collection of all that Numba has imported outlasts every check.
        for kernel in kernels:
            asm = timed(find_toolchain(target).assembly, kernel.llvm_ir, target)
            timed(pad_and_check, asm, target)
        if target.name in TARGETS:
            shares[f"cktile_jit, {target}"] = 100 * seconds["pad_and_check"] / sum(seconds.values())
    note = "the ready kernels, from source to checked assembly"
    return Figure("the checker's share of a compile", "%", shares, note=note)
