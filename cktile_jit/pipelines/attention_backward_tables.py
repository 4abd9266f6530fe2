"""How attention's backward pass is tiled on each family of GPUs."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import as_dtype
from cktile_jit.layout.arguments import as_int
from cktile_jit.pipelines.attention_tables import MAX_HEAD
from cktile_jit.pipelines.tables import for_target


class BackwardTile(NamedTuple):
    """A block of `waves` waves, each with `rows` rows of its own, takes `step` others at a time."""

    waves: int
    rows: int
    step: int
    #: Where each own array stays: in "registers", in "lds", or in "memory", whence each step reads.
    held_in: tuple[str, str] = ("registers", "registers")
    #: Whether dK and dV take a launch each, since both would not fit in registers.
    apart: bool = False
    #: Whether the products read LDS themselves, as `BlockGemm`'s do. The own rows then stay there.
    asynchronous: bool = False
    #: The rest are as in `AttentionTile`, whose `key_run` is `run`.
    direct: bool = False
    run: int = 8
    pad: int = 0
    transposed_c: bool = True
    registers: int | None = None
    reads_ahead: bool = True
    plain: bool = False
    lift: int = 0


_HALF, _LDS, _MEMORY = ("registers", "lds"), ("lds", "lds"), ("memory", "memory")
_mfma = partial(BackwardTile, run=4, pad=8)
_cdna4 = partial(BackwardTile, direct=True)
_wmma = partial(BackwardTile, pad=8)
_wide = partial(_wmma, held_in=_MEMORY, reads_ahead=False)
_nvidia = partial(BackwardTile, direct=True, pad=8, transposed_c=False)
_hopper = partial(BackwardTile, held_in=_LDS, asynchronous=True)
_plain = partial(BackwardTile, run=4, plain=True, held_in=_LDS, reads_ahead=False)

_Tiles = dict[int, tuple[BackwardTile, BackwardTile]]

_CDNA: _Tiles = {
    64: (_mfma(4, 32, 32, registers=256), _mfma(4, 32, 32, registers=256)),
    128: (_mfma(4, 32, 32, registers=256), _mfma(4, 32, 16, registers=256)),
    256: (_mfma(4, 16, 16), _mfma(8, 16, 16, registers=256, reads_ahead=False)),
}
_NVIDIA: _Tiles = {
    64: (_nvidia(4, 32, 32), _nvidia(4, 16, 64)),
    128: (_nvidia(4, 16, 32), _nvidia(4, 16, 32, _LDS)),
    256: (_nvidia(4, 16, 16, _LDS, pad=0), _nvidia(4, 16, 16, _LDS, apart=True, pad=0)),
}
#: By family, and then by the greatest head size: the tile for dQ, and that for dK and dV.
TILES: dict[str, _Tiles] = {
    "cdna2": {head: (dq, dkv._replace(lift=6)) for head, (dq, dkv) in _CDNA.items()},
    "cdna3": _CDNA,
    "cdna4": {
        64: (_cdna4(4, 32, 32, registers=256), _cdna4(4, 32, 32, registers=256)),
        128: (_cdna4(4, 32, 32, registers=256), _cdna4(4, 32, 32, _HALF, registers=256)),
        256: (_cdna4(4, 16, 32), _cdna4(4, 16, 32)),
    },
    "rdna3": {
        64: (_wmma(4, 16, 32), _wmma(4, 16, 16)),
        128: (_wmma(4, 16, 16, _HALF), _wmma(4, 16, 16, _LDS)),
        256: (_wide(8, 16, 16), _wide(8, 16, 16, apart=True)),
    },
    "rdna4": {
        64: (_wmma(4, 16, 32), _wmma(4, 16, 32)),
        128: (_wmma(8, 16, 32), _wmma(4, 16, 16, reads_ahead=False)),
        256: (_wmma(8, 16, 16, _MEMORY), _wmma(8, 16, 16, _MEMORY, apart=True)),
    },
    "ampere": _NVIDIA,
    "hopper": {
        128: (_hopper(4, 16, 64), _hopper(4, 16, 64)),
        256: (_hopper(4, 16, 32), _hopper(4, 16, 32, apart=True)),
    },
}

#: In place of the tiles that fill their registers, where a step has more to do.
ROOMY_TILES = {
    TILES["cdna2"][128][1]: _mfma(4, 16, 16, reads_ahead=False, lift=6),
    TILES["cdna3"][128][1]: _mfma(4, 16, 16, reads_ahead=False),
    TILES["cdna4"][128][1]: _cdna4(4, 16, 32, registers=256),
    TILES["rdna3"][128][0]: _wmma(4, 16, 16, _LDS),
    TILES["rdna4"][128][1]: _wmma(8, 16, 16, _HALF),
}

_CDNA_FLOAT32: _Tiles = {
    128: (_mfma(4, 16, 16, pad=0), _mfma(4, 16, 16, pad=0)),
    256: (_mfma(4, 16, 16, pad=0), _mfma(4, 16, 16, _MEMORY, apart=True, pad=0)),
}
_PLAIN: _Tiles = {
    128: (_plain(8, 4, 8), _plain(8, 4, 8)),
    256: (_plain(8, 4, 8, held_in=_MEMORY), _plain(8, 4, 8, held_in=_MEMORY)),
}
FLOAT32_TILES: dict[str, _Tiles] = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), _CDNA_FLOAT32),
    **dict.fromkeys(("rdna3", "rdna4", "ampere", "hopper"), _PLAIN),
}


def attention_backward_tiles(
    target: str | ck.Target, dtype: Any, head: int, *, roomy: bool = False
) -> tuple[BackwardTile, BackwardTile]:
    """The tile for dQ, and that for dK and dV. `roomy` ones leave `weigh` more registers."""
    if as_int(head, "the head size", 0) > MAX_HEAD:
        raise ck.TileError(f"attention takes heads of up to {MAX_HEAD}, not {head}")
    tables = FLOAT32_TILES if as_dtype(dtype) == ck.float32 else TILES
    table = for_target(tables, ck.get_target(target))
    for_q, for_kv = next(tiles for most, tiles in table.items() if head <= most)
    others = ROOMY_TILES if roomy else {}
    return others.get(for_q, for_q), others.get(for_kv, for_kv)
