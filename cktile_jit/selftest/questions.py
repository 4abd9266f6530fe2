"""Questions about an AMD card's arithmetic and range checks, which plain kernels can answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.emit.values import call
from cktile_jit.intrinsics.memory import buffer_load
from cktile_jit.selftest.inputs import buffer_over, whole
from cktile_jit.sim.families import family_of


class Question(NamedTuple):
    text: str
    #: Launches on the card. Starts with "yes", "no", "unclear" or "not asked".
    answer: Callable[[], str]


def _verdict(got: NDArray[Any], yes: Any, no: Any, simulated: bool) -> str:
    for word, expected, holds in (("yes", yes, True), ("no", no, False)):
        if np.array_equal(got, expected):
            return f"{word}, {'as in' if holds == simulated else 'UNLIKE'} the simulator"
    return f"unclear: the card gives {got.tolist()}, where yes is {yes} and no is {no}"


@ck.tile_kernel
def _load_past_the_end(x: Any, wave_offset: Any, out: Any) -> None:
    lane = ck.thread_id()
    value = call(buffer_load(x.dtype), buffer_over(x, 16), 4 * lane, wave_offset)
    ck.store_scalar(out, lane, value)


def _counts_wave_offset(simulated: bool) -> str:
    """The buffer is the first four words of an array that holds all that a lane could reach."""
    x, out = np.arange(1, 9, dtype=np.int32), np.full(6, -1, np.int32)
    _load_past_the_end[1, len(out)](x, 8, out)
    return _verdict(out, [3, 4, 0, 0, 0, 0], [3, 4, 5, 6, 0, 0], simulated)


@ck.tile_kernel
def _add_atomically(x: Any, sums: Any) -> None:
    ck.atomic_add(sums, ck.load_scalar(x, ck.thread_id()), index=ck.thread_id())


def _atomics_keep_subnormals(simulated: bool, step: int) -> str:
    """Subnormal are in turn the operand, the old value, the sum, and nothing."""
    least = np.finfo(np.float32).smallest_normal
    x, sums = np.array([[0.5, 1, 1.5, 1], [1, 0.5, -1, 1]], np.float32) * least
    _add_atomically[1, len(x)](x[::step], sums[::step])
    return _verdict(_in_units(sums, ck.float32), [1.5, 1.5, 0.5, 2], [1, 1, 0, 2], simulated)


@ck.tile_kernel
def _multiply(a: Any, b: Any, c: Any) -> None:
    mma = ck.WaveWiseMma(a.dtype, b.dtype, c.dtype, (16, 16, 16))
    pairs = (a, mma.a), (b, mma.b), (c, mma.c)
    tiles = [ck.load_tile(whole(array, (16, 16)), layout) for array, layout in pairs]
    ck.store_tile(whole(c, (16, 16)), mma(*tiles))


def _products_flush(simulated: bool, dtype: DType) -> str:
    """Subnormal are in turn A, B, C, nothing, and where the type is wide enough, the result."""
    small, least = (float(ml_dtypes.finfo(each).smallest_normal) for each in (dtype, ck.float32))
    cases = [(small / 2, 4, 0), (4, small / 2, 0), (0, 0, least / 2), (small, 4, 0)]
    cases += [(small, 0.5, 0)] * (small == least)
    a, b, c = (np.zeros((16, 16), each) for each in (dtype, dtype, ck.float32))
    for i, case in enumerate(cases):
        a[i, i], b[i, i], c[i, i] = case
    _multiply[1](a, b, c)
    kept = [(x * y + z) / small for x, y, z in cases]
    flushed = [0, 0, 0, 4, 0][: len(cases)]
    return _verdict(_in_units(c.diagonal()[: len(cases)], dtype), flushed, kept, simulated)


def _in_units(values: NDArray[Any], dtype: DType) -> NDArray[np.float64]:
    """As multiples of the type's least normal number."""
    return values.astype(np.float64) / float(ml_dtypes.finfo(dtype).smallest_normal)


def behaviour_questions(target: ck.Target) -> Iterator[Question]:
    if "buffer" not in target.features:
        return
    family = family_of(target)
    yield Question(
        "Does a buffer's range check count the wave's offset?",
        partial(_counts_wave_offset, family.counts_wave_offset.holds),
    )
    # An array with a negative stride is reached through pointers.
    for way, step in (("buffer", 1), ("pointer", -1)):
        yield Question(
            f"Does a float32 atomic addition through a {way} keep subnormals?",
            partial(_atomics_keep_subnormals, not family.atomics_flush.holds, step),
        )
    for dtype in (ck.float16, ck.bfloat16):
        yield Question(
            f"Does a {dtype} matrix product flush subnormals?",
            partial(_products_flush, dtype in family.flushing_products, dtype),
        )
