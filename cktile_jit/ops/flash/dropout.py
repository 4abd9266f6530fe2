"""Which weights dropout keeps: a hash of the seed and the position, so no mask is stored.

The passes hold a tile's scores in different lanes, so each score has a hash of its own. A counter
generator such as Philox would cost ten rounds for it. Here a query's costly part is shared by its
keys, which then take one round of MurmurHash3's finaliser each.
"""

from __future__ import annotations

from typing import Any

import cktile_jit as ck

#: 2 ** 32 over the golden ratio, whose multiples lie far apart.
_STRIDE = 0x9E3779B9


def query_codes(seed: Any, batch: Any, head: Any, query: Any) -> Any:
    """A uint32 for each query."""
    code, second = (ck.cast(ck.load_scalar(seed, index), ck.uint32) for index in (0, 1))
    for number in (batch, second, head, query):
        code = _mixed(code + ck.cast(number, ck.uint32) * _STRIDE)
    return code


def is_kept(codes: Any, key: Any, probability: Any) -> Any:
    """For tiles of queries' codes and of keys, which broadcast."""
    threshold = ck.cast(ck.minimum(probability * 2**32, 2**32 - 1), ck.uint32)
    return _mixed(codes + ck.cast(key, ck.uint32) * _STRIDE) >= threshold


def gain(probability: Any) -> Any:
    """By which the kept weights make up for the others."""
    kept = ck.cast(1 - probability, ck.float32)
    return ck.where(kept > 0, 1 / kept, 0)


def _mixed(x: Any) -> Any:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
