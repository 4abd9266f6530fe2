"""Before attention on a cache: new keys and values join it, and keys and queries are rotated.

Arrays are (batch, head, row, dim), and a block takes one row of every head.
"""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.scalars import is_given

THREADS = 256


@ck.tile_kernel
def append_kernel(
    k: Any, v: Any, k_cache: Any, v_cache: Any, lengths: Any, entries: Any, cos: Any, sin: Any,
    *, interleaved: bool,
) -> None:  # fmt: skip
    """`entries` is as in `Rules`."""
    batch, token = divmod(ck.block_id(), k.shape[2])
    position = int(ck.load_scalar(lengths, batch)) + token
    entry, row = batch, position
    if is_given(entries) and entries.ndim == 2:
        page, row = divmod(position, k_cache.shape[2])
        entry = ck.load_scalar(entries, (batch, page), fill=-1)
    elif is_given(entries):
        entry = ck.load_scalar(entries, batch)
    has_room = 0 <= entry < k_cache.shape[0] and 0 <= row < k_cache.shape[2]
    assert has_room, "the cache has no room for the new keys"

    for new, cache, turns in ((k, k_cache, is_given(cos)), (v, v_cache, False)):
        for element in range(ck.thread_id(), new.shape[1] * new.shape[3], THREADS):
            head, column = divmod(element, new.shape[3])
            value = ck.load_scalar(new, (batch, head, token, column))
            if turns:
                value = _rotated(new, (batch, head, token), column, cos, sin, position, interleaved)
            ck.store_scalar(cache, (entry, head, row, column), value)


@ck.tile_kernel
def rotate_kernel(
    q: Any, out: Any, lengths: Any, cos: Any, sin: Any, *, interleaved: bool, advances: bool
) -> None:
    """Unless the position `advances`, all of a sequence's queries stand at its length."""
    batch, token = divmod(ck.block_id(), q.shape[2])
    position = int(ck.load_scalar(lengths, batch)) + token * advances
    for element in range(ck.thread_id(), q.shape[1] * q.shape[3], THREADS):
        head, column = divmod(element, q.shape[3])
        value = _rotated(q, (batch, head, token), column, cos, sin, position, interleaved)
        ck.store_scalar(out, (batch, head, token, column), value)


@ck.tile_function
def _rotated(
    x: Any, row: tuple[Any, ...], column: Any, cos: Any, sin: Any, position: Any, interleaved: bool
) -> Any:
    """One element. A pair is two neighbours, or else lies in both halves of the rotated columns."""
    value, pairs = ck.load_scalar(x, (*row, column)), cos.shape[1]
    assert 0 <= position < cos.shape[0], "a position lies outside `rotary_cos`"
    if column >= 2 * pairs:
        return value
    pair, second = divmod(column, 2) if interleaved else divmod(column, pairs)[::-1]
    other = ck.load_scalar(x, (*row, column + (1 - 2 * second) * (1 if interleaved else pairs)))
    c, s = (ck.cast(ck.load_scalar(table, (position, pair)), ck.float32) for table in (cos, sin))
    turned = ck.cast(other, ck.float32) * ck.where(second == 1, s, -s)
    return ck.cast(ck.fma(ck.cast(value, ck.float32), c, turned), x.dtype)
