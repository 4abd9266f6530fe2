"""Ready layouts for LDS, and what it costs a distribution to access one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import as_dtype
from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, as_ints, is_power_of_two
from cktile_jit.layout.banks import BankRule, bank_rule, conflict_cycles
from cktile_jit.layout.coalesced import WIDEST_ACCESS_BYTES
from cktile_jit.layout.descriptor import (
    TensorDescriptor,
    make_naive_tensor_descriptor_packed,
    row_major_strides,
    transform_tensor_descriptor,
)
from cktile_jit.layout.distribution import Distribution, as_distribution
from cktile_jit.layout.encoding import Encoding
from cktile_jit.layout.transforms import BitXor, Merge, PassThrough, Transform, Xor
from cktile_jit.targets import Target, get_target

# By the 16-byte chunks in a row: the bits of a chunk's place that each of the row's low bits flips.
# The usual `chunk ^ row % 8` is (1, 2, 4), which conflicts on gfx950, whose phases of 16 lanes on
# 64 banks mix rows 0-3 with 12-15 and 20-27. These come from an exhaustive search for masks that
# suit every family's phases at once, for plain and transposing reads of 16- and 32-row operands.
_ROW_MASKS = {2: (0, 0, 1, 1), 4: (0, 1, 2, 3), 8: (1, 7, 2, 4), 16: (9, 7, 2, 4)}


def make_padded_descriptor(lengths: Sequence[int], pad: int) -> TensorDescriptor:
    """A row-major tile with `pad` unused elements after each row.

    A pad of 16 bytes keeps accesses wide.
    """
    lengths, pad = as_ints(lengths, "lengths", minimum=1), as_int(pad, "pad", minimum=0)
    pitch = [length + pad for length in lengths[-1:]]
    return TensorDescriptor(lengths, row_major_strides((*lengths[:-1], *pitch)))


def make_swizzled_descriptor(
    lengths: Sequence[int],
    dtype: Any = None,
    *,
    vector: int | None = None,
    period: int | None = None,
    rows_per_phase: int = 1,
) -> TensorDescriptor:
    """A tile without gaps whose rows each keep their chunks in a different order.

    Given `dtype`, the chunks are 16 bytes, and the order is one in which row writes and matrix
    operand reads avoid bank conflicts on every target. Or spell it out: chunk c of `vector`
    elements lies at `c ^ (row // rows_per_phase % period)`. The last two dimensions are swizzled.

    By the bank model, the order that `dtype` chooses has no conflicts for 16-byte writes along
    rows, nor for 16-byte reads of matrix operands with 16 or 32 rows (tested on every family, for
    rows of 32 to 512 bytes). Nor has it any for gfx950's transposing reads of 16-bit operands (rows
    of 64 to 512 bytes). It does not cure narrower operand reads, and reading whole rows back can
    conflict. The textbook `vector=8, period=8` suits that better, but conflicts for 32-row operands
    on gfx950.
    """
    lengths = as_ints(lengths, "lengths", minimum=1)
    rows_per_phase = as_int(rows_per_phase, "rows_per_phase", minimum=1)
    if len(lengths) < 2:
        raise TileError(
            f"a swizzle needs rows and columns; give two or more lengths, not {lengths}"
        )
    if dtype is not None and (vector, period, rows_per_phase) == (None, None, 1):
        return _default_swizzle(lengths, as_dtype(dtype).itemsize)
    if dtype is not None or vector is None or period is None:
        raise TileError(
            f"make_swizzled_descriptor got dtype={dtype}, vector={vector} and period={period}; "
            "give either a dtype alone, or both vector and period"
        )
    vector, period = as_int(vector, "vector", minimum=1), as_int(period, "period", minimum=1)
    return _spelled_swizzle(lengths, vector, period, rows_per_phase)


def _default_swizzle(lengths: tuple[int, ...], itemsize: int) -> TensorDescriptor:
    *leading, rows, columns = lengths
    vector = WIDEST_ACCESS_BYTES // itemsize
    chunks, ragged = divmod(columns, vector)
    masks = _ROW_MASKS.get(math.gcd(chunks, max(_ROW_MASKS)))
    if ragged or masks is None:
        # Rows of an odd length start on different banks as they are.
        return make_naive_tensor_descriptor_packed(lengths)
    memory = make_naive_tensor_descriptor_packed((*leading, rows, chunks, vector))
    swizzled = _transform_last(memory, BitXor((rows, chunks), masks), PassThrough(vector))
    return _transform_last(swizzled, Merge((chunks, vector)))


def _spelled_swizzle(
    lengths: tuple[int, ...], vector: int, period: int, rows_per_phase: int
) -> TensorDescriptor:
    *leading, rows, columns = lengths
    if not is_power_of_two(period):
        raise TileError(
            f"a period of {period} would move chunks out of their row; use a power of 2"
        )
    if columns % (vector * period) or rows % rows_per_phase:
        raise TileError(
            f"a tile of {rows} x {columns} does not fit this swizzle; the columns must be a "
            f"multiple of vector * period = {vector * period}, and the rows a multiple of "
            f"rows_per_phase = {rows_per_phase}"
        )
    row_digits = (rows // rows_per_phase, rows_per_phase)
    column_digits = (columns // (vector * period), period, vector)
    memory = make_naive_tensor_descriptor_packed((*leading, *row_digits, *column_digits))
    pair = (len(leading), len(leading) + 3)
    others = [dim for dim in range(memory.ndim) if dim not in pair]
    transforms = [Xor((row_digits[0], period)), *(PassThrough(memory.lengths[d]) for d in others)]
    swizzled = transform_tensor_descriptor(memory, transforms, [pair, *others], [pair, *others])
    return _transform_last(swizzled, Merge(row_digits), Merge(column_digits))


def _transform_last(descriptor: TensorDescriptor, *last: Transform) -> TensorDescriptor:
    """Apply transforms to the last dimensions, in order, and pass the first ones through."""
    kept = descriptor.ndim - sum(len(transform.lower_lengths) for transform in last)
    transforms = [*map(PassThrough, descriptor.lengths[:kept]), *last]
    lower, upper = itertools.count(), itertools.count()
    return transform_tensor_descriptor(
        descriptor,
        transforms,
        [[next(lower) for _ in transform.lower_lengths] for transform in transforms],
        [[next(upper) for _ in transform.upper_lengths] for transform in transforms],
    )


class LdsAccesses(NamedTuple):
    """The instructions with which a distribution reads or writes a tile in LDS."""

    rule: BankRule
    #: [instruction, lane, element, dimension], over the instructions of every wave.
    coordinates: NDArray[np.int64]
    #: [instruction, lane], in bytes.
    addresses: NDArray[np.int64]

    @property
    def conflict_cycles(self) -> NDArray[np.int64]:
        return conflict_cycles(self.rule, self.addresses)


def lds_accesses(
    descriptor: TensorDescriptor,
    dtype: Any,
    distribution: Distribution | Encoding,
    target: str | Target,
    kind: str = "read",
) -> LdsAccesses:
    """The widest accesses that cover `distribution`, laid over the tile's first corner."""
    distribution, itemsize = as_distribution(distribution), as_dtype(dtype).itemsize
    lanes, lengths = get_target(target).wave_size, as_ints(descriptor.lengths, "lengths")
    missing = descriptor.ndim - distribution.ndim
    if missing < 0 or any(map(operator.gt, distribution.lengths, lengths[missing:])):
        raise TileError(f"{distribution} does not fit in a tile of {lengths}; use a smaller one")
    if distribution.threads % lanes:
        raise TileError(
            f"{distribution} does not fill the waves of {lanes} that {target} has; "
            "use a distribution made for that target"
        )
    coordinates = np.pad(distribution.coordinates(), ((0, 0), (0, 0), (missing, 0)))
    offsets = element_offsets(descriptor, coordinates)
    vector = widest_run(offsets, itemsize)

    def by_instruction(array: NDArray[np.int64]) -> NDArray[np.int64]:
        accesses, rest = distribution.elements // vector, array.shape[2:]
        split = array.reshape(-1, lanes, accesses, vector, *rest)
        return split.swapaxes(1, 2).reshape(-1, lanes, vector, *rest)

    rule = bank_rule(target, kind, 8 * vector * itemsize)
    return LdsAccesses(
        rule, by_instruction(coordinates), by_instruction(offsets)[..., 0] * itemsize
    )


def element_offsets(
    descriptor: TensorDescriptor, coordinates: NDArray[np.int64]
) -> NDArray[np.int64]:
    """The offsets of an array of coordinates [..., dimension]."""
    offsets = descriptor.offset(tuple(np.moveaxis(coordinates, -1, 0)))
    return np.broadcast_to(offsets, coordinates.shape[:-1])


def widest_run(offsets: NDArray[np.int64], itemsize: int) -> int:
    """How many neighbours along the last axis one aligned access can always take."""
    run = math.gcd(WIDEST_ACCESS_BYTES // itemsize, offsets.shape[-1])
    while run > 1:
        runs = offsets.reshape(-1, run)
        if (runs == runs[:, :1] // run * run + np.arange(run)).all():
            break
        run //= 2
    return run
