"""Storing a product's sums, whose lanes may each hold only a short run of a row."""

from __future__ import annotations

import math

import cktile_jit as ck
from cktile_jit.pipelines.tables import VECTOR_BYTES

#: Narrower stores than this are worth an exchange between lanes to avoid.
_NARROWEST_STORE_BYTES = 8


def store_shuffled(window: ck.TileWindow, tile: ck.DistributedTensor) -> None:
    """`store_tile` for a 2-D tile. Lanes first trade elements, if that widens a narrow store."""
    own = ck.load_store_traits(window, tile.distribution).vector_width
    if own * window.dtype.itemsize < _NARROWEST_STORE_BYTES:
        wide = _with_longer_runs(tile.distribution, VECTOR_BYTES // window.dtype.itemsize)
        if ck.load_store_traits(window, wide).vector_width > own:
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
