"""How rows are shared out among blocks and lanes."""

from __future__ import annotations

from typing import NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.families.schema.family import KIB
from cktile_jit.ops.checks import for_target
from cktile_jit.pipelines import FAMILIES


class Chunking(NamedTuple):
    """How a block walks along a row that is too long for its registers."""

    lanes: int
    #: What it reads in one step.
    nbytes: int
    #: The chunks that wait in LDS for the second pass. The others are read again.
    kept: int = 0


class RowLimits(NamedTuple):
    #: Bytes of a row that a lane holds, while there are lanes to spare.
    lane_bytes: int
    #: The least and the greatest size of a block.
    threads: tuple[int, int]
    #: The longest row that stays in registers, as bytes of the type that is computed in.
    resident_bytes: int
    #: For longer rows of up to `LONG_BYTES`, for those beyond, and for a part of a split row.
    long: Chunking
    longest: Chunking
    part: Chunking


LONG_BYTES = 128 * KIB
#: Up to this width, a finer choice of it would leave a block with part of a wave.
_FINE_FROM = 4096
#: The blocks that split rows aim to give each compute unit.
_BLOCKS_PER_UNIT = 4

_PLAIN = Chunking(512, 16 * KIB)
_AMD = RowLimits(32, (256, 1024), 128 * KIB, _PLAIN, _PLAIN, _PLAIN)
_AMPERE = RowLimits(64, (128, 512), 128 * KIB, _PLAIN, _PLAIN, _PLAIN)
LIMITS = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4", "rdna3", "rdna4"), _AMD),
    "ampere": _AMPERE,
    # Three blocks share LDS, or for the longest rows, two. These were timed on an H200.
    "hopper": _AMPERE._replace(
        resident_bytes=64 * KIB,
        long=Chunking(512, 16 * KIB, kept=4),
        longest=Chunking(512, 16 * KIB, kept=7),
        part=Chunking(256, 8 * KIB),
    ),
}


class RowConfig(NamedTuple):
    """A block takes `rows` rows, each over `lanes` threads, and `width` columns at a time."""

    rows: int
    lanes: int
    width: int
    #: Whether one chunk is a whole row.
    resident: bool
    #: As in `Chunking`.
    kept: int = 0


def compute_type(dtype: DType) -> DType:
    return ck.float64 if dtype == ck.float64 else ck.float32


def width_for(length: int) -> int:
    """Rounded up, so that few lengths need new code: to a power of two, or eighths of one."""
    power = max(1 << (length - 1).bit_length(), 8)
    step = power // 8 if power > _FINE_FROM else power
    return max(-(-length // step), 1) * step


def for_whole_rows(target: ck.Target, width: int, dtype: DType, is_aligned: bool) -> RowConfig:
    limits = for_target(LIMITS, target)
    nbytes, (least, most) = width * dtype.itemsize, limits.threads
    if width * compute_type(dtype).itemsize > limits.resident_bytes:
        config = _chunked(limits.long if nbytes <= LONG_BYTES else limits.longest, dtype)
        return config._replace(kept=min(config.kept, -(-width // config.width)))
    # Short rows take 16 bytes a lane, or neighbouring lanes would not cover a cache line.
    lanes = max(nbytes // limits.lane_bytes, min(nbytes // 16, 8), 1)
    while lanes > most:
        lanes //= 2
    # An unaligned row needs a block of its own for wide accesses, and must fill a wave of it.
    rows = max(least // lanes, 1) if is_aligned or lanes < target.wave_size else 1
    return RowConfig(rows, lanes, width, resident=True)


def for_parts(target: ck.Target, dtype: DType) -> RowConfig:
    return _chunked(for_target(LIMITS, target).part, dtype)


def count_parts(target: ck.Target, config: RowConfig, rows: int, length: int) -> int:
    """The blocks that share each of these long rows: one, if the rows alone fill the card."""
    units = for_target(FAMILIES, target).compute_units
    if not 0 < rows < units:
        return 1
    chunks = -(-length // config.width)
    # Each lane fetches one part's summary.
    most = min(_BLOCKS_PER_UNIT * units // rows, config.lanes)
    return -(-chunks // -(-chunks // most))


def _chunked(chunking: Chunking, dtype: DType) -> RowConfig:
    lanes, nbytes, kept = chunking
    return RowConfig(1, lanes, nbytes // dtype.itemsize, False, kept)
