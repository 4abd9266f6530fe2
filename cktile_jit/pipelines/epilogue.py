"""Storing a product's sums, whose lanes may each hold only a short run of a row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import cktile_jit as ck
from cktile_jit.pipelines.tables import VECTOR_BYTES

#: Narrower stores than this are worth an exchange between lanes to avoid.
_NARROWEST_STORE_BYTES = 8
#: Beside this many sums in a lane, an epilogue's own values soon run out of registers.
_MOST_ELEMENTS = 32


def in_pieces(tile: ck.DistributedTensor) -> Iterator[tuple[tuple[int, int], Any]]:
    """A large 2-D tile as small ones, each with its corner, if no element need move for that.

    The work on one piece ends before that on the next begins, so only one needs registers for it.
    """
    digits = [digit for digit in tile.distribution.element_digits if digit.length % 2 == 0]
    outermost = {(digit.dim, digit.stride * digit.length) for digit in digits}
    axes = [axis for axis in (0, 1) if (axis, tile.lengths[axis]) in outermost]
    if tile.distribution.elements <= _MOST_ELEMENTS or not axes:
        yield (0, 0), tile
        ck.sched_barrier()
        return
    half = tile.lengths[axes[0]] // 2
    for start in (0, half):
        part = slice(start, start + half)
        for (row, column), piece in in_pieces(tile[:, part] if axes[0] else tile[part, :]):
            yield ((row, start + column) if axes[0] else (start + row, column)), piece


def store_shuffled(window: ck.TileWindow, tile: ck.DistributedTensor) -> None:
    """`store_tile` for a 2-D tile. Lanes first trade elements, if that widens a narrow store."""
    own = ck.load_store_traits(window, tile.distribution).vector_width
    if own * window.dtype.itemsize < _NARROWEST_STORE_BYTES:
        wide = _with_longer_runs(tile.distribution, VECTOR_BYTES // window.dtype.itemsize)
        if ck.load_store_traits(window, wide).vector_width > own:
            with suppress(ck.TileError):  # Odd counts of waves would take it through LDS.
                tile = ck.convert_tile(tile, wide, at_most="lanes")
    ck.store_tile(window, tile)


def _with_longer_runs(distribution: ck.Distribution, run: int) -> ck.Distribution:
    """The lanes that share a row trade elements, until each holds runs of up to `run`."""
    threads, lanes, sharing = list(distribution.thread_digits), 1, []
    for place, digit in reversed(list(enumerate(threads))):
        if digit.dim == 1 and lanes < ck.get_warp_size():
            sharing.append(place)
        lanes *= digit.length
    # They trade within the columns that their wave has side by side.
    waves = [d for place, d in enumerate(threads) if d.dim == 1 and place not in sharing]
    span = min((digit.stride for digit in waves if digit.length > 1), default=math.inf)
    inner = [d for d in distribution.element_digits if d.dim == 1 and d.stride < span]
    held = math.prod(digit.length for digit in inner)
    run = stride = math.gcd(run, held)
    for place in sharing:
        threads[place] = threads[place]._replace(stride=stride)
        stride *= threads[place].length
    elements = [digit for digit in distribution.element_digits if digit not in inner]
    elements += ck.Digit(held // run, 1, stride), ck.Digit(run, 1, 1)
    return ck.Distribution.from_digits(2, threads, elements, distribution.p_lengths)
