"""The time of a kernel that has not been compiled, from the work of its blocks.

It is the launch model with a formula in place of the modelled unit, and takes microseconds. So a
caller can choose among tiles for every new size, and compile only the one that wins.
"""

from __future__ import annotations

from cktile_jit.backends.toolchain import Resources
from cktile_jit.layout.arguments import as_int
from cktile_jit.targets import Target, get_target
from cktile_jit.timing.cards import compute_cycles, launch_cycles, memory_cycles, overlapped
from cktile_jit.timing.machines import card_of, machine_of
from cktile_jit.timing.occupancy import occupancy

# Both are fitted to the full model of matmul's tiles.
#: The trips to memory that a block makes one after another, outside its loop.
_ROUND_TRIPS = 4
#: What storing a result costs the path to memory, in bytes. A wave's stores fill no cache line.
_RESULT_BYTES = 11


class Outline:
    """A block of `waves` waves, which holds `lds_bytes` and `vgprs` and stores so many `results`.

    In each pass of its loop it keeps a SIMD busy for `arithmetic` cycles, loads `loaded` bytes, and
    moves `through_lds` bytes to and from LDS. `overlaps` says that one block does these at once.

    It estimates a launch's cycles by a formula, with no compile. The ready kernels pick their AMD
    tiles by it.
    """

    def __init__(
        self,
        target: str | Target,
        *,
        waves: int,
        vgprs: int,
        results: int,
        arithmetic: float,
        loaded: float,
        lds_bytes: int = 0,
        through_lds: float = 0,
        overlaps: bool = False,
    ) -> None:
        gpu = get_target(target)
        machine, self._card, self._loaded = machine_of(gpu), card_of(gpu), loaded
        threads = as_int(waves, "waves", 1) * gpu.wave_size
        self._resident = max(occupancy(gpu, threads, lds_bytes, Resources(vgprs)).blocks, 1)

        rate = min(machine.memory_bytes, machine.memory_flight / machine.memory_latency)
        lds, memory, stores = (
            through_lds / machine.lds_bytes,
            loaded / rate,
            results * _RESULT_BYTES / rate,
        )
        shared = overlapped(arithmetic, lds, memory)
        if overlaps:
            alone = max(shared, machine.memory_latency)
        else:
            alone = max(arithmetic + lds + memory / 2, machine.memory_latency + memory)
        ends = machine.dispatch + _ROUND_TRIPS * machine.memory_latency + stores
        #: By the number of blocks that share a unit: their prologue and epilogue, and one pass.
        self._paces = [
            (overlapped(ends, (count - 1) * stores), max(alone, count * shared))
            for count in range(self._resident + 1)
        ]

    def cycles(self, blocks: int, passes: float, footprint: float, longest: float = 0) -> float:
        """The modelled cycles of `blocks` blocks of so many `passes`, on `footprint` bytes.

        If blocks differ, `passes` are the mean one's, and `longest` the most that any makes.
        """
        card, resident = self._card, self._resident

        def together(count: int, passes: float = passes) -> float:
            ends, each_pass = self._paces[count]
            return ends + passes * each_pass

        traffic = max(blocks * passes * self._loaded, footprint)
        memory = memory_cycles(card, blocks, resident, traffic, footprint)
        compute = compute_cycles(card, blocks, resident, together)
        return launch_cycles(card, max(compute, longest and together(1, longest)), memory)
