"""Ways to score a compiled configuration. None of them writes to the user's arrays."""

from __future__ import annotations

import ctypes
import io
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout

import numpy as np

from cktile_jit.assembly.kinds import LDS_KINDS
from cktile_jit.backends.driver import Device
from cktile_jit.errors import TileError
from cktile_jit.report import Mix
from cktile_jit.runtime.arguments import Argument, pack
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.compiled import CompiledKernel
from cktile_jit.runtime.dry import current_dry_run
from cktile_jit.runtime.grid import Grid
from cktile_jit.runtime.host import mirrored, moved, regions
from cktile_jit.tuning.bench import stopwatch

#: How long each configuration is timed for.
SECONDS = 0.05
#: A copy keeps its original's place within this many bytes, and so its cache lines' boundaries.
_ALIGNMENT = 256
_PER = "other instructions and LDS conflict cycles per"
FLOP_UNIT, BYTE_UNIT = f"{_PER} matrix MFLOP", f"{_PER} KB of global memory"


@contextmanager
def timer(
    arguments: Sequence[Argument], writes: Collection[int], device: Device, stream: int
) -> Iterator[Callable[[CompiledKernel, Grid], float]]:
    """Gives a function that times a kernel. Each run starts from the arrays' present contents."""
    with ExitStack() as stack:
        watch = stack.enter_context(stopwatch(device, stream))
        resident = stack.enter_context(mirrored(arguments, (), device, stream))
        working, copies = _redirected(
            resident, writes, lambda n: stack.enter_context(device.memory(n))
        )

        def restore() -> None:
            for copy in copies:
                device.copy(*copy, stream)

        def time(kernel: CompiledKernel, grid: Grid) -> float:
            function, kernargs = kernel.loaded(device), pack(kernel.specs, working)
            return watch.time(
                lambda: function.launch(grid, stream, kernargs), SECONDS, restore
            ).seconds

        yield time


def cost_unit(mixes: Sequence[Mix]) -> str:
    """Matrix work where all have some to compare by, and otherwise memory traffic."""
    return FLOP_UNIT if all(mix.matrix_flops for mix in mixes) else BYTE_UNIT


def cost(mix: Mix, unit: str, conflict_rate: float) -> float:
    """What the hot loop spends on a unit of its work. A conflict cycle counts as an instruction."""
    conflicts = conflict_rate * sum(mix.kinds.get(kind, 0) for kind in LDS_KINDS)
    work = mix.matrix_flops / 1e6 if unit == FLOP_UNIT else max(mix.global_bytes, 1) / 1e3
    return (mix.besides_matrix + conflicts) / work


def conflict_rate(kernel: CompiledKernel, arguments: Sequence[Argument]) -> float:
    """Conflict cycles for each LDS instruction, in a simulation of the first block alone."""
    if not kernel.lds_bytes:
        return 0
    held = []

    def allocate(nbytes: int) -> int:
        held.append(np.zeros(nbytes + _ALIGNMENT, np.uint8))
        return held[-1].ctypes.data + -held[-1].ctypes.data % _ALIGNMENT

    if current_dry_run.get():  # The arrays may not be read, so zeros stand in for them.
        working, _ = _redirected(arguments, range(len(arguments)), allocate)
    else:
        working, copies = _redirected(arguments, kernel.writes, allocate)
        for copy in copies:
            ctypes.memmove(*copy)
    try:
        with redirect_stdout(io.StringIO()):
            profile = kernel.simulator(False).run((1, 1, 1), pack(kernel.specs, working))
    except TileError:
        return 0  # It may need its whole grid. A real fault shows when it is launched.
    return profile.lds_conflict_cycles / max(sum(n.lds_instructions for n in profile.lines), 1)


def _redirected(
    arguments: Sequence[Argument], writes: Collection[int], allocate: Callable[[int], int]
) -> tuple[list[Argument], list[tuple[int, int, int]]]:
    """The arguments, with new memory for what is written; and `(to, source, nbytes)` to fill it.

    Arrays that overlap move together, so that an operation in place stays one.
    """
    arrays = {n: a for n, a in enumerate(arguments) if isinstance(a, Array) and 0 not in a.shape}
    working, copies = list(arguments), []
    for low, high, members in regions(arrays):
        if any(index in writes for index in members):
            start = allocate(low % _ALIGNMENT + high - low) + low % _ALIGNMENT
            copies.append((start, low, high - low))
            for index in members:
                working[index] = moved(arrays[index], start - low, None)
    return working, copies
