"""A check of each conversion instruction of a card, and of the bit operations that replace one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype, bit_width
from cktile_jit.intrinsics.casts import EXACT_IN_HALVES
from cktile_jit.intrinsics.converters import converters
from cktile_jit.intrinsics.packed import HALVES
from cktile_jit.selftest.check import Check
from cktile_jit.selftest.inputs import Inputs, whole

_ROWS, _RUN = 256, 16
#: Asks for the same values, but lets NaNs differ in their bits.
_SAME_VALUES = sys.float_info.min


@ck.tile_kernel
def _convert(x: Any, scales: Any, out: Any, *, source: DType, scaled: bool) -> None:
    """Each thread has a row of `x`'s bytes, and one scale."""
    rows = ck.named_distribution(
        hs=({"thread": _ROWS}, {"byte": _RUN * bit_width(source) // 8}),
        ps=(("thread",),),
        ys=("byte",),
    )
    tile = ck.load_tile(whole(x, rows.lengths), rows).view(source)
    if scaled:
        scale = ck.load_tile(whole(scales, (_ROWS,)), rows.reduced(1))[:, None]
        tile = (ck.quantise if source == ck.float32 else ck.dequantise)(tile, scale, out.dtype)
    result = tile.astype(out.dtype)
    ck.store_tile(whole(out, result.lengths), result)


def _check(name: str, source: DType, result: DType, scaled: bool, make: Inputs) -> Check:
    powers = np.arange(_ROWS, dtype=np.uint8).view(ck.float8_e8m0fnu)
    x = make.bits(ck.uint8, _ROWS, _RUN * bit_width(source) // 8)
    if source == ck.float32:  # Each value of the narrow type, each tie, and some that overflow.
        with np.errstate(all="ignore"):
            values = make.bits(ck.uint8, _ROWS, _RUN) >> 8 - bit_width(result)
            values = values.view(result).astype(source) * (1 + make.bits(ck.uint8, _RUN) % 4 / 16)
            values *= powers.astype(source)[:, None] if scaled else 1
            x = values.astype(source).view(ck.uint8)
    launch = partial(_convert[1], source=source, scaled=scaled)
    return Check(name, launch, (x, powers, np.zeros((_ROWS, _RUN), result)), _SAME_VALUES)


def instruction_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for row in converters(target):
        yield _check(row.name, as_dtype(row.source), as_dtype(row.result), row.scales, make)


def widening_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for source, result in product(EXACT_IN_HALVES, HALVES):
        yield _check(f"{source} to {result}", source, result, False, make)
