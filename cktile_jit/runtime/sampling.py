"""A few blocks of a launch, simulated on the side to count their work. No array is changed."""

from __future__ import annotations

import ctypes
import io
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import numpy as np

from cktile_jit.runtime.arguments import Argument, pack, stepping_strides
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.grid import Grid
from cktile_jit.runtime.host import redirected, regions

if TYPE_CHECKING:
    from cktile_jit.runtime.compiled import CompiledKernel
    from cktile_jit.sim import Profile

#: The first block, the last, and one near the middle that no period of the grid is likely to hit.
_PLACES = (0, 0.4907, 1)
#: A block that takes more of the simulator's steps may never end on zeros. Some seconds' worth.
_MOST_STEPS = 200_000_000
#: Linux refuses a mapping that is larger than its memory, unless told that it will stay untouched.
_UNRESERVED = 0x4000 * (sys.platform == "linux")


def sample(
    kernel: CompiledKernel, grid: Grid, arguments: Sequence[Argument], may_read: bool
) -> list[Profile]:
    """A profile for each block. Unless it `may_read` the arrays, zeros stand in for them."""
    held: list[mmap.mmap] = []

    def allocate(nbytes: int) -> int:
        held.append(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _UNRESERVED))
        return np.frombuffer(held[-1], np.uint8).ctypes.data

    moving = kernel.writes if may_read else range(len(arguments))
    working, copies = redirected(arguments, moving, allocate)
    for copy in copies if may_read else ():
        ctypes.memmove(*copy)
    simulator, kernargs = kernel.simulator(False), pack(kernel.specs, working)
    places = dict.fromkeys(tuple(round(p * (length - 1)) for length in grid) for p in _PLACES)
    blocks = (x + grid[0] * (y + grid[1] * z) for x, y, z in places)
    with redirect_stdout(io.StringIO()):
        runs = [simulator.run_block(grid, kernargs, block, _MOST_STEPS) for block in blocks]
    # A real fault shows when the kernel is launched.
    return [profile for profile, ended in runs if ended] or [profile for profile, _ in runs]


def footprint(arguments: Sequence[Argument]) -> int:
    """The bytes that the arrays hold. Those that overlap count once."""
    arrays = {n: a for n, a in enumerate(arguments) if isinstance(a, Array) and 0 not in a.shape}

    def nbytes(array: Array) -> int:
        lengths = (n for n, step in zip(array.shape, stepping_strides(array), strict=True) if step)
        return math.prod(lengths) * array.dtype.itemsize

    return sum(
        min(high - low, sum(map(nbytes, {arrays[n][:4]: arrays[n] for n in members}.values())))
        for low, high, members in regions(arrays)
    )
