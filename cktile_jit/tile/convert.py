"""`convert_tile`: the same tile in another distribution, by the cheapest route."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from cktile_jit.dtypes import bit_width, register_bits, uint32
from cktile_jit.emit.registers import Pack, bitcast, splat
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import call
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import arithmetic
from cktile_jit.layout import (
    Distribution,
    TensorDescriptor,
    make_naive_tensor_descriptor_packed,
    make_swizzled_descriptor,
)
from cktile_jit.tile import exchange
from cktile_jit.tile.alignment import broadcast_lengths, corresponding_elements
from cktile_jit.tile.lanes import shuffle, shuffle_xor
from cktile_jit.tile.lds import free_lds_bytes, scratch
from cktile_jit.tile.ordering import block_sync_lds
from cktile_jit.tile.tensor import DistributedTensor, as_tile, concatenate, registers_as
from cktile_jit.tile.threads import claim, get_warp_size, thread_id
from cktile_jit.tile.transfer import load_tile, store_tile

_ROUTES = {
    "free": "no instruction",
    "lanes": "an exchange between lanes",
    "lds": "a trip through LDS",
}


def convert_tile(
    tile: DistributedTensor, distribution: Any, *, at_most: Literal["free", "lanes", "lds"] = "lds"
) -> DistributedTensor:
    """The tile in another distribution, broadcast to its shape if need be.

    It takes the cheapest of three routes. A dearer one than `at_most` is an error, so that a change
    elsewhere cannot slow a kernel in silence.

    - "free", if each lane already holds its elements.
    - "lanes", if each wave does, and the lanes' digits are powers of two.
    - "lds" otherwise. That takes two barriers, and several rounds if the tile does not fit.

    Example:

        @ck.tile_kernel
        def symmetrise(x):
            spread = ck.coalesced_distribution((32, 32), x.dtype, waves=2)
            window = ck.make_tile_window(ck.make_naive_tensor_view(x), (32, 32), (0, 0), spread)
            tile = ck.load_tile(window)
            ck.store_tile(window, tile + ck.convert_tile(tile.T, spread))

        x = np.tri(32, dtype=np.float32)
        symmetrise[1](x)
        assert np.array_equal(x, 1 + np.eye(32))
    """
    tile, wanted = as_tile(tile, "what is converted"), claim(distribution)
    if at_most not in _ROUTES:
        raise TileError(f"at_most must be one of {', '.join(map(repr, _ROUTES))}, not {at_most!r}")
    if (
        broadcast_lengths(tile.distribution, wanted) != wanted.lengths
        or tile.distribution.threads != wanted.threads
    ):
        raise TileError(
            f"cannot convert a {tile!r} over {tile.distribution.threads} threads to {wanted}; "
            "the shapes and the numbers of threads must match"
        )
    if corresponding_elements(tile.distribution, wanted) is None:
        tile = tile[(None,) * (wanted.ndim - tile.ndim)]
        narrow = wanted
        for axis, length in enumerate(tile.lengths):
            narrow = narrow.reduced(axis).expanded(axis) if length == 1 else narrow
        plan = exchange.plan_exchange(tile.distribution, narrow, get_warp_size())
        route = "lanes" if plan else "lds"
        if list(_ROUTES).index(route) > list(_ROUTES).index(at_most):
            raise TileError(
                f"this conversion takes {_ROUTES[route]}, but at_most={at_most!r}; choose "
                "distributions that agree, or allow it:"
                f"\n    from {tile.distribution}\n    to {wanted}"
            )
        with current_trace().site():
            tile = _by_lanes(tile, narrow, plan) if plan else _through_lds(tile, narrow)
    return DistributedTensor(wanted, registers_as(tile, wanted))


def _by_lanes(
    tile: DistributedTensor, wanted: Distribution, plan: exchange.Exchange
) -> DistributedTensor:
    numbers = {tuple(x): i for i, x in enumerate(tile.distribution.element_offsets.tolist())}
    # Narrow elements that stay together move as one word, named by the first of them.
    firsts, within = list(numbers), [(0,) * tile.ndim]
    for label in plan.companions:
        if 2 * len(within) * register_bits(tile.dtype) <= 32:
            firsts = exchange.lower_halves(set(firsts), label) or []
            within += [exchange.shifted(offset, label) for offset in within]

    def members(first: exchange.Offset) -> list[exchange.Offset]:
        return [tuple(map(sum, zip(first, offset, strict=True))) for offset in within]

    # NVPTX would select each half of a pair apart, so whole words travel as integers.
    is_word = len(within) > 1 and len(within) * bit_width(tile.dtype) == 32
    carrier, count = (uint32, 1) if is_word else (tile.dtype, len(within))
    thread, where = thread_id(), arithmetic.elementwise("where", carrier, count)
    is_set = cache(lambda bit: splat(thread & 1 << bit != 0, count))
    lane = cache(lambda bits: exchange.source_lane(thread, bits, get_warp_size()))
    machine: exchange.Machine[Pack] = exchange.Machine(
        choose=lambda bit, a, b: call(where, is_set(bit), a, b),
        exchange=lambda bit, pack: shuffle_xor(pack, 1 << bit),
        permute=lambda bits, pack: shuffle(pack, lane(bits)),
    )
    words = {
        x: bitcast(tile.registers.pack([numbers[member] for member in members(x)]), carrier)
        for x in sorted(firsts)
    }
    slots = {
        member: (pack, position)
        for first, word in exchange.run(plan, words, machine).items()
        for pack in [bitcast(word, tile.dtype)]
        for position, member in enumerate(members(first))
    }
    ordered = tuple(slots[tuple(offset)] for offset in wanted.element_offsets.tolist())
    return DistributedTensor(wanted, replace(tile.registers, slots=ordered, unwrapped=None))


def _through_lds(tile: DistributedTensor, wanted: Distribution) -> DistributedTensor:
    """In as many rounds as it takes to fit, along a digit that both keep within each lane."""
    claim(wanted, whole_block=True)
    halves = _halves(tile, wanted)
    if halves is not None:
        axis, half = halves
        parts = [
            _through_lds(
                tile[(slice(None),) * axis + (slice(start, start + half),)],
                wanted.sliced(axis, start, start + half),
            )
            for start in (0, half)
        ]
        return concatenate(parts, axis)
    layout = (
        make_swizzled_descriptor(wanted.lengths, tile.dtype)
        if tile.ndim > 1
        else make_naive_tensor_descriptor_packed(wanted.lengths)
    )
    return by_way_of_lds(tile, layout, wanted)


def by_way_of_lds(
    tile: DistributedTensor, layout: TensorDescriptor, wanted: Distribution
) -> DistributedTensor:
    """One trip through scratch of this layout. All of the block's threads must make it."""
    with scratch(layout, tile.dtype) as lds:
        store_tile(lds, tile)
        block_sync_lds()
        converted = load_tile(lds, wanted)
        block_sync_lds()
    return converted


def _halves(tile: DistributedTensor, wanted: Distribution) -> tuple[int, int] | None:
    """An axis to halve the tile along, and half its length, if the whole would not fit."""
    if math.prod(tile.lengths) * tile.dtype.itemsize <= free_lds_bytes():
        return None
    for axis, length in enumerate(tile.lengths):
        both = tile.distribution.element_digits, wanted.element_digits
        tops = [
            [d for d in digits if d.dim == axis and d.stride * d.length == length]
            for digits in both
        ]
        if all(top and top[0].length % 2 == 0 for top in tops):
            return axis, length // 2
    return None
