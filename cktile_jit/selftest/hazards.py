"""Kernels that would go wrong on a card if one of LLVM's known faults reached their machine code.

Each has the shape that provokes its fault. The simulator runs the module, so it gives the right
result whatever the back end does.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.selftest.check import Check
from cktile_jit.selftest.inputs import Inputs, whole

#: A race needs luck: enough blocks to give each compute unit several, and many turns.
BLOCKS, THREADS, TURNS = 1024, 256, 64
#: Words between lanes' elements. In LDS they then share a bank, and in memory no cache line, so a
#: wave's store is long in landing.
_SPREAD = 32
#: Neighbouring blocks, which a card with several dies runs on different ones.
_GROUP = 4
_STORE_TILE, _STORE_TURNS = (4, 1024), 4


@ck.tile_function
def _relay(cells: Any, value: Any, turns: Any, barrier: Any) -> Any:
    """At each turn, a thread takes what a thread of another wave has only just stored."""
    thread = ck.thread_id()
    ck.store_scalar(cells, (thread, 0), value)
    # With nothing in flight on the way in, the wait at the loop's head seems needless.
    barrier()
    for turn in range(turns):
        barrier()
        value = ck.load_scalar(cells, (thread ^ 64 * (1 + turn % 3), turn % 2)) + 1
        # A different wave is late each time, and the others are waiting for it.
        for _ in range(16 if (ck.wave_id() + turn) % 4 == 0 else 1):
            value = value * 5 ^ value >> 7
        ck.store_scalar(cells, (thread, 1 - turn % 2), value)
    return value


@ck.tile_kernel
def _relay_in_lds(x: Any, turns: Any, *, barrier: Any) -> None:
    cells, own = ck.make_lds_view((THREADS, _SPREAD), x.dtype), (ck.block_id(0), ck.thread_id())
    ck.store_scalar(x, own, _relay(cells, ck.load_scalar(x, own), turns, barrier))


@ck.tile_kernel
def _relay_in_memory(x: Any, turns: Any, scratch: Any) -> None:
    cells = ck.make_naive_tensor_view(scratch)[ck.block_id(0)]
    own = ck.block_id(0), ck.thread_id()
    ck.store_scalar(x, own, _relay(cells, ck.load_scalar(x, own), turns, ck.block_sync))


@ck.tile_kernel
def _sum_in_the_last(x: Any, parts: Any, arrivals: Any, out: Any) -> None:
    """Of each group of blocks, the last thread to arrive adds up what the others have published."""
    (group, own), thread = divmod(ck.block_id(0), _GROUP), ck.thread_id()
    ck.store_scalar(parts, (group, own, thread), ck.load_scalar(x, (ck.block_id(0), thread)))
    if ck.atomic_add(arrivals, 1, index=(group, thread), order="acq_rel") == _GROUP - 1:
        total = sum(ck.load_scalar(parts, (group, block, thread)) for block in range(_GROUP))
        ck.store_scalar(out, (group, thread), total)


@ck.tile_kernel
def _exchange_for_some(x: Any, out: Any, *, mask: int) -> None:
    """The lanes that are read are all off in the branch."""
    other = ck.shuffle_xor(ck.load_scalar(x, ck.thread_id()), mask)
    if ck.lane_id() < 8:
        ck.store_scalar(out, ck.thread_id(), other)


def _factors(a: Any, b: Any) -> tuple[Any, list[Any]]:
    k = 16 if a.dtype == ck.float16 else 128
    mma = ck.WaveWiseMma(a.dtype, b.dtype, ck.float32, (16, 16, k))
    tiles = [ck.load_tile(whole(a, (16, k)), mma.a), ck.load_tile(whole(b, (16, k)), mma.b)]
    return mma, [*tiles, ck.full(mma.c, 1, ck.float32)]


@ck.tile_kernel
def _product_for_some(a: Any, b: Any, powers: Any, c: Any, *, scaled: bool) -> None:
    (mma, operands), scales = _factors(a, b), {}
    if scaled:
        for name in ("a_scale", "b_scale"):
            # Arithmetic that would follow the product into the branch.
            power = ck.load_tile(whole(powers, (16, 4)), getattr(mma, name))
            scales[name] = (power + 127).astype(ck.uint8).view(ck.float8_e8m0fnu)
    product = mma(*operands, **scales)
    if ck.lane_id() < 8:
        ck.store_tile(whole(c, (16, 16)), product)


@ck.tile_kernel
def _uniform_scale(a: Any, b: Any, scale: Any, c: Any, *, constant: float | None) -> None:
    """B's scale is the implied 1."""
    mma, operands = _factors(a, b)
    scales = ck.full(mma.a_scale, constant or scale, ck.float8_e8m0fnu)
    ck.store_tile(whole(c, (16, 16)), mma(*operands, a_scale=scales))


@ck.tile_kernel
def _store_and_overwrite(x: Any, out: Any) -> None:
    """Each store's origin is the wave's offset, and its registers are free for the next value."""
    shape, view = ck.coalesced_distribution(_STORE_TILE, x.dtype, 4), ck.make_naive_tensor_view(out)
    tile = ck.load_tile(whole(x, _STORE_TILE), shape)
    for turn in ck.static_range(_STORE_TURNS):
        row = (ck.block_id(0) * _STORE_TURNS + turn) * _STORE_TILE[0]
        ck.store_tile(ck.make_tile_window(view, _STORE_TILE, (row, 0), in_bounds=True), tile)
        tile = tile * 3


@ck.tile_kernel
def _count_rows(out: Any) -> None:
    """It must not read `block_id(2)`."""
    ck.atomic_add(out, 1, index=ck.block_id(1))


def _barrier_checks(make: Inputs) -> Iterator[Check]:
    x = make.bits(ck.uint32, BLOCKS, THREADS)
    for barrier in (ck.block_sync_lds, ck.block_sync):
        launch = partial(_relay_in_lds[BLOCKS, THREADS], barrier=barrier)
        yield Check(f"{barrier.__name__} at a loop's head, in LDS", launch, (x, TURNS), output=0)
    arguments = x, TURNS, np.zeros((BLOCKS, THREADS, _SPREAD), x.dtype)
    launch = partial(_relay_in_memory[BLOCKS, THREADS])
    yield Check("block_sync at a loop's head, in memory", launch, arguments, output=0)
    sums = np.zeros((BLOCKS // _GROUP, THREADS), x.dtype)
    published = x, np.zeros((len(sums), _GROUP, THREADS), x.dtype), sums.copy(), sums
    yield Check("a release to other blocks", partial(_sum_in_the_last[BLOCKS, THREADS]), published)


def _branch_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for mask in (8, 16, 32):
        if mask < target.wave_size:
            x, launch = make.bits(ck.int32, THREADS), _exchange_for_some[1, THREADS]
            name = f"exchange with lane ^ {mask}, used in a branch"
            yield Check(name, partial(launch, mask=mask), (x, 0 * x))
    powers, c = make.integers(ck.int32, 16, 4), np.zeros((16, 16), ck.float32)
    launch = partial(_product_for_some[1], scaled=False)
    arguments = *make.integers(ck.float16, 2, 16, 16), powers, c
    yield Check("product, used in a branch", launch, arguments)
    if _has_scales(target):
        launch = partial(_product_for_some[1], scaled=True)
        arguments = *make.integers(ck.float8_e4m3fn, 2, 16, 128), powers, c
        yield Check("scaled product, used in a branch", launch, arguments)


def _register_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    blocks, x = BLOCKS // 4, make.reals(ck.float32, *_STORE_TILE)
    out = np.zeros((blocks * _STORE_TURNS * len(x), x.shape[1]), x.dtype)
    yield Check("wide store, overwritten at once", _store_and_overwrite[blocks], (x, out))
    if _has_scales(target):
        a, b = make.integers(ck.float8_e4m3fn, 2, 16, 128)
        for kind, constant in (("run-time", None), ("constant", 8.0)):
            launch, c = partial(_uniform_scale[1], constant=constant), np.zeros((16, 16), x.dtype)
            yield Check(f"uniform {kind} scale", launch, (a, b, 4.0, c))
    launch = partial(_count_rows[(2, 3, 4), target.wave_size])
    yield Check("block_id(1) on a grid of three axes", launch, (np.zeros(3, ck.int32),))


def _has_scales(target: ck.Target) -> bool:
    return any(op.a_scale for op in ck.mma_ops(target))


def hazard_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for group in (
        _barrier_checks(make),
        _branch_checks(target, make),
        _register_checks(target, make),
    ):
        yield from (check._replace(name=f"hazard: {check.name}") for check in group)
