"""How rows are shared out among blocks and lanes."""

from __future__ import annotations

from typing import NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.checks import for_target
from cktile_jit.pipelines import FAMILIES
from cktile_jit.targets import KIB


class Chunking(NamedTuple):
    """How a block walks along a row that is too long for its registers."""

    lanes: int
    #: What it reads in one step.
    nbytes: int
    #: The chunks that wait in LDS for the second pass. The others are read again.
    kept: int = 0
    #: The waves that must fit a SIMD, for as many blocks to run as LDS allows.
    waves: int | None = None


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
#: The blocks that split rows aim to give each compute unit.
_BLOCKS_PER_UNIT = 4

_PLAIN = Chunking(512, 16 * KIB)
_AMD = RowLimits(32, (256, 1024), 128 * KIB, _PLAIN, _PLAIN, _PLAIN)
_AMPERE = RowLimits(64, (128, 1024), 128 * KIB, _PLAIN, _PLAIN, _PLAIN)
LIMITS = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4", "rdna3", "rdna4"), _AMD),
    "ampere": _AMPERE,
    "hopper": _AMPERE._replace(
        long=Chunking(512, 32 * KIB, kept=3, waves=8), longest=Chunking(1024, 64 * KIB, kept=3)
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
    waves: int | None = None


def compute_type(dtype: DType) -> DType:
    return ck.float64 if dtype == ck.float64 else ck.float32


def for_whole_rows(target: ck.Target, width: int, dtype: DType) -> RowConfig:
    """For rows of up to `width` columns. It is a power of two, so few lengths need new code."""
    limits, width = for_target(LIMITS, target), max(width, 8)
    nbytes, (least, most) = width * dtype.itemsize, limits.threads
    if width * compute_type(dtype).itemsize > limits.resident_bytes:
        return _chunked(limits.long if nbytes <= LONG_BYTES else limits.longest, dtype)
    # Short rows take 16 bytes a lane, or neighbouring lanes would not cover a cache line.
    lanes = min(max(nbytes // limits.lane_bytes, min(nbytes // 16, 8), 1), most)
    return RowConfig(max(least // lanes, 1), lanes, width, resident=True)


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
    lanes, nbytes, kept, waves = chunking
    return RowConfig(1, lanes, nbytes // dtype.itemsize, False, kept, waves)
