"""How attention's backward pass is tiled on each family of GPUs."""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.pipelines.tables import for_target


class BackwardTile(NamedTuple):
    """A block of `waves` waves, each with `rows` rows of its own, takes `step` others at a time."""

    waves: int
    rows: int
    step: int
    #: Where the own rows stay: in "registers", in "lds", or in "memory", whence each step reads.
    held_in: str = "registers"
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


_mfma = partial(BackwardTile, run=4, pad=8)
_cdna4 = partial(BackwardTile, direct=True)
_wmma = partial(BackwardTile, pad=8)
_nvidia = partial(BackwardTile, direct=True, pad=8, transposed_c=False)
_hopper = partial(BackwardTile, held_in="lds", asynchronous=True)
_plain = partial(BackwardTile, run=4, plain=True, held_in="memory")

_Tiles = dict[int, tuple[BackwardTile, BackwardTile]]

_CDNA: _Tiles = {
    64: (_mfma(4, 32, 32, registers=256), _mfma(4, 32, 32, registers=256)),
    128: (_mfma(4, 32, 32, registers=256), _mfma(4, 32, 32)),
    256: (_mfma(4, 16, 16), _mfma(4, 16, 16)),
}
_NVIDIA: _Tiles = {
    64: (_nvidia(4, 32, 32), _nvidia(4, 16, 64)),
    128: (_nvidia(4, 16, 32), _nvidia(4, 16, 32, "lds")),
    256: (_nvidia(4, 16, 16, "lds"), _nvidia(4, 16, 16, "lds", apart=True)),
}
#: By family, and then by the greatest head size: the tile for dQ, and that for dK and dV.
TILES: dict[str, _Tiles] = {
    "cdna2": {head: (dq, dkv._replace(lift=6)) for head, (dq, dkv) in _CDNA.items()},
    "cdna3": _CDNA,
    "cdna4": {
        64: (_cdna4(4, 32, 32, registers=256), _cdna4(4, 32, 32, registers=256)),
        128: (_cdna4(4, 32, 32, registers=256), _cdna4(4, 16, 32, registers=256)),
        256: (_cdna4(4, 16, 32), _cdna4(4, 16, 32)),
    },
    "rdna3": {
        64: (_wmma(4, 16, 32), _wmma(4, 16, 16)),
        128: (_wmma(4, 16, 16, "lds"), _wmma(4, 16, 16, "lds")),
        256: (_wmma(4, 16, 16, "memory"), _wmma(4, 16, 16, "memory", apart=True)),
    },
    "rdna4": {
        64: (_wmma(4, 16, 32), _wmma(4, 16, 32)),
        128: (_wmma(4, 16, 32), _wmma(4, 16, 16, "lds")),
        256: (_wmma(8, 16, 16, "memory"), _wmma(8, 16, 16, "memory", apart=True)),
    },
    "ampere": _NVIDIA,
    "hopper": {
        128: (_hopper(4, 16, 64), _hopper(4, 16, 64)),
        256: (_hopper(4, 16, 32), _hopper(4, 16, 32, apart=True)),
    },
}

_CDNA_FLOAT32: _Tiles = {
    128: (_mfma(4, 16, 16, pad=0), _mfma(4, 16, 16, pad=0)),
    256: (_mfma(4, 16, 16, pad=0), _mfma(4, 16, 16, "memory", apart=True, pad=0)),
}
_PLAIN: _Tiles = {
    64: (_plain(4, 8, 16), _plain(4, 8, 16)),
    256: (_plain(8, 4, 8), _plain(8, 4, 8)),
}
FLOAT32_TILES: dict[str, _Tiles] = {
    **dict.fromkeys(("cdna2", "cdna3", "cdna4"), _CDNA_FLOAT32),
    **dict.fromkeys(("rdna3", "rdna4", "ampere", "hopper"), _PLAIN),
}


@cache
def attention_backward_tiles(
    target: ck.Target, dtype: DType, head: int
) -> tuple[BackwardTile, BackwardTile]:
    """The tile for dQ, and that for dK and dV."""
    table = for_target(FLOAT32_TILES if dtype == ck.float32 else TILES, target)
    return next(tiles for most, tiles in table.items() if head <= most)


#: The same for one pass, on the families that have LDS for it.
ONE_PASS_TILES: dict[str, dict[int, BackwardTile]] = {
    "hopper": {128: _nvidia(8, 16, 64), 256: _nvidia(8, 8, 64)},
}


@cache
def one_pass_backward_tile(
    target: ck.Target, dtype: DType, heads: tuple[int, int]
) -> BackwardTile | None:
    """None where two passes are the only way."""
    table = ONE_PASS_TILES.get(target.family, {}) if dtype.itemsize == 2 else {}
    fitting = (tile for most, tile in table.items() if heads[0] == heads[1] <= most)
    return next(fitting, None)
