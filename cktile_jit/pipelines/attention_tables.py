"""How attention is tiled on each family of GPUs."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DTypes, as_dtype
from cktile_jit.layout.arguments import as_int
from cktile_jit.pipelines.tables import for_target

TYPES = DTypes("float16", "bfloat16", "float32")
#: The largest head size.
MAX_HEAD = 256
#: Head sizes are rounded up to a multiple of this. The columns beyond them load as zeros.
HEAD_STEP = 32
#: Up to this many queries, as in decoding, take tiles of their own.
FEW_QUERIES = 64


class AttentionTile(NamedTuple):
    """A block of `waves` waves, each with `queries` rows, takes `keys` keys in one step."""

    waves: int
    queries: int
    keys: int
    #: The largest head size and the most queries that it is chosen for.
    max_head: int = MAX_HEAD
    max_seq: float = math.inf
    #: "lockstep", "ping_pong" or "asynchronous".
    schedule: str = "lockstep"
    #: Whether K and V go straight to LDS, and not by way of registers.
    direct: bool = False
    #: By way of registers: how many keys of one column of V a lane reads from LDS at once.
    key_run: int = 8
    #: Elements after each row in LDS; 0 swizzles. Padding takes more LDS and fewer addresses.
    pad: int = 0
    #: Whether Q is read from LDS in every step, which frees its registers.
    q_in_lds: bool = False
    #: On AMD's GPUs, only a transposed C is laid out like the next product's A.
    transposed_c: bool = True
    #: The most that a lane may take, where more would cost a SIMD one of its waves.
    registers: int | None = None
    #: Whether each operand is read from LDS while the one before it is multiplied.
    reads_ahead: bool = False
    #: Whether plain multiply-adds stand in for a matrix instruction.
    plain: bool = False
    #: A row's greatest weight is at least 2 ** this, which keeps more of its least ones normal.
    lift: int = 0


_mfma = partial(AttentionTile, key_run=4, registers=256, reads_ahead=True)
_cdna4 = partial(AttentionTile, direct=True, registers=256, reads_ahead=True)
_nvidia = partial(AttentionTile, direct=True, pad=8, transposed_c=False)
_hopper = partial(_nvidia, schedule="asynchronous", q_in_lds=True, reads_ahead=True)
_plain = partial(AttentionTile, key_run=4, q_in_lds=True, plain=True, registers=256)

_CDNA = (
    _mfma(4, 16, 32, max_seq=FEW_QUERIES, registers=None),
    _mfma(4, 32, 64, max_head=32, pad=8),
    _mfma(4, 32, 64, max_head=64, max_seq=128, pad=8),
    _mfma(8, 32, 64, max_head=64, schedule="ping_pong", pad=8),
    _mfma(8, 32, 32, max_head=128, schedule="ping_pong", pad=8),
    _mfma(8, 16, 32, schedule="ping_pong"),
)
_NVIDIA = (
    _nvidia(4, 16, 32, max_seq=FEW_QUERIES),
    _nvidia(4, 32, 64, max_head=64),
    _nvidia(4, 32, 32, max_head=96, reads_ahead=True),
    _nvidia(4, 32, 32, max_head=128, q_in_lds=True, reads_ahead=True),
)

#: By target or family. The first that takes the head size and the number of queries is chosen.
TILES: dict[str, tuple[AttentionTile, ...]] = {
    # Its matrix instructions flush subnormal weights, which over many keys add up.
    "cdna2": tuple(config._replace(lift=6) for config in _CDNA),
    "cdna3": _CDNA,
    "cdna4": (
        _cdna4(4, 16, 32, max_seq=FEW_QUERIES),
        _cdna4(4, 32, 64, max_head=32),
        _cdna4(4, 32, 64, max_head=64, max_seq=128),
        _cdna4(8, 32, 64, max_head=128, schedule="ping_pong"),
        _cdna4(8, 16, 32, schedule="ping_pong"),
    ),
    "rdna3": (
        AttentionTile(4, 16, 64, max_head=64, pad=8),
        AttentionTile(4, 16, 32, max_head=96, pad=8),
        AttentionTile(8, 16, 32, max_head=128, pad=8, registers=240),
        AttentionTile(4, 16, 16, max_head=224, q_in_lds=True),
        AttentionTile(4, 16, 16, q_in_lds=True, pad=8),
    ),
    "rdna4": (
        AttentionTile(4, 16, 64, max_head=64, pad=8),
        AttentionTile(8, 16, 32, max_head=128, pad=8),
        AttentionTile(4, 16, 16, q_in_lds=True, pad=8),
    ),
    "ampere": (*_NVIDIA, _nvidia(8, 16, 32)),
    "hopper": (
        _NVIDIA[0],
        _hopper(4, 16, 64, max_head=64),
        _hopper(4, 16, 64, max_head=128, max_seq=512),
        _hopper(8, 16, 128, max_head=128),
        _hopper(8, 16, 32),
    ),
}

_CDNA_FLOAT32 = _mfma(4, 16, 32, max_head=128), _mfma(4, 16, 16, registers=None)
_PLAIN = _plain(4, 16, 32, max_head=32), _plain(8, 8, 16, max_head=128), _plain(8, 4, 16)
#: The same for float32. Nothing is rounded to a narrower type, so only CDNA has an instruction.
FLOAT32_TILES: dict[str, tuple[AttentionTile, ...]] = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), _CDNA_FLOAT32),
    **dict.fromkeys(("rdna3", "rdna4", "ampere", "hopper"), _PLAIN),
}


def attention_tiles(target: str | ck.Target, dtype: Any, head: int) -> list[AttentionTile]:
    """The tiles for a head size, by the most queries that they take. The last takes any number."""
    if as_int(head, "the head size", 0) > MAX_HEAD:
        raise ck.TileError(f"attention takes heads of up to {MAX_HEAD}, not {head}")
    tables = FLOAT32_TILES if as_dtype(dtype) == ck.float32 else TILES
    table = for_target(tables, ck.get_target(target))
    fitting = [tile for tile in table if head <= tile.max_head]
    last = next(place for place, tile in enumerate(fitting) if tile.max_seq == math.inf)
    return fitting[: last + 1]
