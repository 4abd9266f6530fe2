"""CK's `Generic2dBlockShape`: a block's tile, cut into repeats, waves, lanes and vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_ints
from cktile_jit.layout.distribution import Distribution
from cktile_jit.layout.named import named_distribution
from cktile_jit.layout.waves import MAX_BLOCK_SIZE, WAVE_SIZES, resolve_wave_size

M, N = 0, 1


@dataclass(frozen=True, init=False)
class Generic2dBlockShape:
    """A block of `thread_per_block` threads over `block_tile`, each holding runs of `vector`.

    Without `warp_size`, one shape serves wave32 and wave64 kernels, and each reads it with its own
    wave size. Outside a kernel or `simulate`, the members that count waves then raise, as do
    `block_size` and `distribution`.

    As in CK, every row of threads gets whole waves, even a row shorter than a wave. So 16 x 16
    threads make a block of 1,024 on wave64, in which three lanes in four hold replicas.
    `coalesced_distribution` puts every lane to work.

    Example:

        shape = ck.Generic2dBlockShape((2, 1024), (2, 128), (1, 2), warp_size=64)
        assert (shape.warp_per_block_n, shape.repeat_n, shape.block_size) == (2, 4, 256)
    """

    block_tile: tuple[int, ...]
    thread_per_block: tuple[int, ...]
    vector: tuple[int, ...]
    warp_size: int | None

    def __init__(
        self,
        block_tile: Sequence[int],
        thread_per_block: Sequence[int],
        vector: Sequence[int],
        warp_size: int | None = None,
    ) -> None:
        vars(self).update(
            block_tile=as_ints(block_tile, "block_tile", minimum=1, count=2),
            thread_per_block=as_ints(thread_per_block, "thread_per_block", minimum=1, count=2),
            vector=as_ints(vector, "vector", minimum=1, count=2),
            warp_size=None if warp_size is None else resolve_wave_size(warp_size, "a block shape"),
        )
        for name, tile, threads, run in zip(
            "MN", self.block_tile, self.thread_per_block, self.vector, strict=True
        ):
            if tile % (threads * run):
                raise TileError(
                    f"block_tile {self.block_tile} is not covered evenly along {name}: {threads} "
                    f"threads with vectors of {run} need a multiple of {threads * run}, not {tile}"
                )
        # Threads that fill large waves fill small ones too, so this refuses only what fits none.
        self._waves(self.warp_size or min(WAVE_SIZES))

    @property
    def block_m(self) -> int:
        return self.block_tile[M]

    @property
    def block_n(self) -> int:
        return self.block_tile[N]

    @property
    def thread_per_block_m(self) -> int:
        return self.thread_per_block[M]

    @property
    def thread_per_block_n(self) -> int:
        return self.thread_per_block[N]

    @property
    def vector_m(self) -> int:
        return self.vector[M]

    @property
    def vector_n(self) -> int:
        return self.vector[N]

    @property
    def repeat_m(self) -> int:
        return self.block_m // (self.thread_per_block_m * self.vector_m)

    @property
    def repeat_n(self) -> int:
        return self.block_n // (self.thread_per_block_n * self.vector_n)

    @property
    def warp_per_block_m(self) -> int:
        return self.get_warp_per_block_m()

    @property
    def warp_per_block_n(self) -> int:
        return self.get_warp_per_block_n()

    @property
    def thread_per_warp_m(self) -> int:
        return self.thread_per_block_m // self.warp_per_block_m

    @property
    def thread_per_warp_n(self) -> int:
        return self.thread_per_block_n // self.warp_per_block_n

    @property
    def warp_m(self) -> int:
        return self.thread_per_warp_m * self.vector_m

    @property
    def warp_n(self) -> int:
        return self.thread_per_warp_n * self.vector_n

    @property
    def block_size(self) -> int:
        return self.get_block_size()

    def get_warp_per_block_m(self, host_wave32: bool = False) -> int:
        return self._waves(self._wave_size(host_wave32))[M]

    def get_warp_per_block_n(self, host_wave32: bool = False) -> int:
        return self._waves(self._wave_size(host_wave32))[N]

    def get_block_size(self, host_wave32: bool = False) -> int:
        """The threads to launch; with `host_wave32`, on a wave32 GPU whatever `warp_size` is."""
        wave_size = self._wave_size(host_wave32)
        waves_m, waves_n = self._waves(wave_size)
        return waves_m * waves_n * wave_size

    @property
    def distribution(self) -> Distribution:
        """Each dimension split as (repeat, wave, lane, vector)."""
        return _distribution(self, self._wave_size())

    def _wave_size(self, host_wave32: bool = False) -> int:
        return (
            32 if host_wave32 else resolve_wave_size(self.warp_size, "this part of a block shape")
        )

    def _waves(self, wave_size: int) -> tuple[int, int]:
        rows, columns = self.thread_per_block
        if wave_size % columns and columns % wave_size:
            raise TileError(
                f"thread_per_block {self.thread_per_block} has rows of {columns} threads, which do "
                f"not fit waves of {wave_size}; use a divisor or a multiple of {wave_size} along N"
            )
        if rows * columns % wave_size:
            raise TileError(
                f"thread_per_block {self.thread_per_block} is {rows * columns} threads, which do "
                f"not fill waves of {wave_size}; use a multiple of {wave_size} in all"
            )
        return rows, max(columns // wave_size, 1)


@lru_cache(maxsize=1024)
def _distribution(shape: Generic2dBlockShape, wave_size: int) -> Distribution:
    waves_m, waves_n = shape._waves(wave_size)
    lanes_n = shape.thread_per_block_n // waves_n
    if waves_m * waves_n * wave_size > MAX_BLOCK_SIZE:
        raise TileError(
            f"thread_per_block {shape.thread_per_block} takes {waves_m * waves_n} waves of "
            f"{wave_size}, as each row of threads gets whole waves, and a block holds at most "
            f"{MAX_BLOCK_SIZE} threads; use fewer rows, or coalesced_distribution"
        )
    spare = {"spare": wave_size // lanes_n} if lanes_n < wave_size else {}
    return named_distribution(
        hs=(
            {"repeat_m": shape.repeat_m, "wave_m": waves_m, "lane_m": 1, "vec_m": shape.vector_m},
            {
                "repeat_n": shape.repeat_n,
                "wave_n": waves_n,
                "lane_n": lanes_n,
                "vec_n": shape.vector_n,
            },
        ),
        rs=spare,
        ps=(("wave_m", "wave_n"), (*spare, "lane_m", "lane_n")),
        ys=("repeat_m", "vec_m", "repeat_n", "vec_n"),
    )
