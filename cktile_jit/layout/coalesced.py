"""The distribution for copying a row-major tile: wide accesses, neighbouring lanes side by side."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from cktile_jit.dtypes import as_dtype
from cktile_jit.errors import warn
from cktile_jit.layout.arguments import as_int, as_ints
from cktile_jit.layout.digits import Digit
from cktile_jit.layout.distribution import Distribution
from cktile_jit.layout.waves import resolve_wave_size

WIDEST_ACCESS_BYTES = 16

#: Replicas that leave a thread more elements than this cost enough registers to earn a warning.
_TOLERABLE_ELEMENTS = 32


def coalesced_distribution(
    lengths: Sequence[int], dtype: Any, waves: int | Sequence[int], warp_size: int | None = None
) -> Distribution:
    """Spread a tile over `waves` waves, with up to 16 bytes a lane along its last dimension.

    Neighbouring lanes lie side by side, so memory is read in whole lines. The tile may have any
    rank, and lengths need not be powers of two. `waves` is a count, or a grid of waves to multiply
    out. In a kernel, leave out `warp_size` to get the target's.

    For a small tile the vector narrows, so that every lane has work. If the tile's size is no
    multiple of the thread count, the lanes that are left over hold replicas. When that leaves a
    lane more than 32 elements it warns: round the tile up, since a window may overhang its view.

    Example:

        spread = ck.coalesced_distribution((64, 64), ck.float16, waves=4, warp_size=64)
        assert spread.elements == 16 and spread.run_length(1) == 8
    """
    lengths = as_ints(lengths, "lengths", minimum=1)
    is_grid = isinstance(waves, tuple | list)
    count = math.prod(as_ints(waves, "waves", minimum=1)) if is_grid else as_int(waves, "waves", 1)
    lanes = resolve_wave_size(warp_size, "coalesced_distribution")
    widest = WIDEST_ACCESS_BYTES // as_dtype(dtype).itemsize
    result = _coalesced(lengths, widest, count, lanes)
    if result.replicas > 1 and result.elements > _TOLERABLE_ELEMENTS:
        warn(
            f"a tile of {lengths} splits evenly over only {result.threads // result.replicas} of "
            f"{result.threads} threads, so each holds {result.elements} elements; round the tile "
            f"up to {_rounded_up(lengths, widest, result.threads)} (a window may overhang its view)"
        )
    return result


def _rounded_up(lengths: tuple[int, ...], widest: int, threads: int) -> tuple[int, ...]:
    """The smallest tile, grown in its last two dimensions, with whole vectors for all threads."""
    *outer, columns = lengths
    choices = [(*outer[:-1], outer[-1] + n) for n in range(threads)] if outer else [()]
    tiles = []
    for rows in choices:
        step = widest * threads // math.gcd(math.prod(rows), threads)
        tiles.append((*rows, columns + -columns % step))
    return min(tiles, key=math.prod)


@lru_cache(maxsize=1024)
def _coalesced(lengths: tuple[int, ...], widest: int, waves: int, lanes: int) -> Distribution:
    size = math.prod(lengths)
    per_thread = size // math.gcd(size, waves * lanes)
    covered = [1] * len(lengths)

    def take(dim: int, wanted: int) -> Digit:
        """The next digit of `dim`, as long as both it and `wanted` allow."""
        digit = Digit(math.gcd(lengths[dim] // covered[dim], wanted), dim, covered[dim])
        covered[dim] *= digit.length
        return digit

    def spread(count: int) -> list[Digit]:
        """Digits that count to `count`, filling the last dimensions first."""
        digits: list[Digit] = []
        for dim in reversed(range(len(lengths))):
            digits.insert(0, take(dim, count))
            count //= digits[0].length
        return [Digit(count, None, 0), *digits]

    vector = take(len(lengths) - 1, math.gcd(widest, per_thread)) if lengths else Digit(1, None, 0)
    lane_digits = spread(lanes)
    wave_digits = spread(waves)
    repeats = spread(per_thread // vector.length)
    return Distribution.from_digits(
        len(lengths), wave_digits + lane_digits, [*repeats, vector], (waves, lanes)
    )
