"""A check of each matrix, memory, atomic, cross-lane and arithmetic instruction of a card."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import FLOATS
from cktile_jit.intrinsics.block_products import block_ops
from cktile_jit.intrinsics.cooperative import CooperativeLoad, cooperative_loads
from cktile_jit.intrinsics.lds_copies import lds_copies
from cktile_jit.intrinsics.packed import HALVES
from cktile_jit.intrinsics.types import Space
from cktile_jit.layout import Digit, Distribution
from cktile_jit.selftest.check import Check
from cktile_jit.selftest.inputs import Inputs, two_rows, whole
from cktile_jit.sim.families import family_of


@ck.tile_kernel
def _product(a: Any, b: Any, a_scale: Any, b_scale: Any, c: Any, *, op: Any, scaled: bool) -> None:
    """With scales, four instructions each take a byte of one register."""

    def load(array: Any, distribution: Any) -> Any:
        return ck.load_tile(whole(array, distribution.lengths), distribution)

    dtypes, pack = (op.a_dtype, op.b_dtype, op.c_dtype), 4 if scaled else 1
    mma = ck.WaveWiseMma(*dtypes, (op.m, op.n, pack * op.k), op=op, scale_pack=pack)
    scales = {}
    if scaled:
        scales = {"a_scale": load(a_scale, mma.a_scale), "b_scale": load(b_scale, mma.b_scale)}
    result = mma(load(a, mma.a), load(b, mma.b), load(c, mma.c), **scales)
    ck.store_tile(whole(c, (op.m, op.n)), result)


@ck.tile_kernel
def _block_product(a: Any, b: Any, c: Any, *, block: Any, ways: tuple[str, str]) -> None:
    """Each operand comes in one of the ways "registers", "along k" and "along rows"."""
    gemm = ck.BlockGemm(a.dtype, b.dtype, c.dtype, block, waves=8)

    def operand(array: Any, rows: int, way: str) -> Any:
        source = whole(array, (rows, block[2]))
        if way == "registers":
            return ck.load_tile(source, gemm.a)
        source = source if way == "along k" else source.T
        layout = gemm.layout(source.lengths, array.dtype)
        lds = ck.make_lds_view(layout, array.dtype, align=gemm.alignment)
        lanes = ck.coalesced_distribution(source.lengths, array.dtype, gemm.waves)
        ck.store_tile(lds, ck.load_tile(source, lanes))
        return lds if way == "along k" else lds.T

    operands = operand(a, block[0], ways[0]), operand(b, block[1], ways[1])
    ck.block_sync_lds()
    window = whole(c, block[:2])
    sums = gemm.start(*operands, ck.load_tile(window, gemm.c))
    ck.store_tile(window, gemm.finish(gemm.start(*operands)) + gemm.finish(sums))


@ck.tile_kernel
def _load(x: Any, out: Any, *, row: CooperativeLoad) -> None:
    wanted = _loaded_by(row)
    lengths = wanted.lengths
    source = whole(x, lengths)
    if row.space is Space.LDS:
        tile = ck.load_tile(source, ck.coalesced_distribution(lengths, x.dtype, 1))
        source = ck.make_lds_view(lengths, x.dtype)
        ck.store_tile(source, tile)
        ck.block_sync_lds()
    if row.transposes:
        tile = ck.load_tile_transpose(source, wanted.permuted((1, 0))).T
    else:
        tile = ck.load_tile(source, wanted)
    ck.store_tile(whole(out, lengths), tile)


def _loaded_by(row: CooperativeLoad) -> Distribution:
    """The tile that is one such instruction: a row for each chunk."""
    lanes = [("lane", bit) for bit in range(ck.get_warp_size().bit_length() - 1)]
    elements = [("element", bit) for bit in range(row.count.bit_length() - 1)]
    higher = [bit for bit in lanes if bit not in row.address_bits + row.chunk_bits]
    digits = {
        bit: Digit(2, dim, 1 << place)
        for dim, bits in enumerate(([*row.address_bits, *higher], row.chunk_bits))
        for place, bit in enumerate(bits)
    }
    of_lanes, of_elements = ([digits[bit] for bit in bits[::-1]] for bits in (lanes, elements))
    return Distribution.from_digits(2, of_lanes, of_elements)


@ck.tile_kernel
def _copy_to_lds(x: Any, out: Any, *, vector: int) -> None:
    rows = two_rows(vector)
    lds = ck.make_lds_view(rows.lengths, x.dtype)
    ck.async_load_tile(lds, whole(x, rows.lengths), rows)
    ck.async_load_wait()
    ck.block_sync_lds()
    ck.store_tile(whole(out, rows.lengths), ck.load_tile(lds, rows))


@ck.tile_kernel
def _map(x: Any, out: Any, *, function: Any) -> None:
    """The arrays are a little shorter than the tile, which tries the range checks."""
    rows = two_rows(8)
    tile = function(ck.load_tile(whole(x, rows.lengths), rows))
    ck.store_tile(whole(out, rows.lengths), tile.astype(out.dtype))


@ck.tile_kernel
def _update(x: Any, out: Any, *, atomic: Any) -> None:
    rows = two_rows(2)
    view = ck.make_naive_tensor_view(x)[ck.block_id(0)]
    tile = ck.load_tile(ck.make_tile_window(view, rows.lengths, (0,)), rows)
    atomic(whole(out, rows.lengths), tile)


@ck.tile_kernel
def _update_lds(x: Any, out: Any, *, atomic: Any) -> None:
    """Each row of `x` lands a little further on, so that waves meet on the same elements."""
    rows = two_rows(2)
    lds, result = ck.make_lds_view(rows.lengths, x.dtype), whole(out, rows.lengths)
    ck.store_tile(lds, ck.load_tile(result, rows))
    ck.block_sync_lds()
    for i in range(x.shape[0]):
        source = ck.make_tile_window(ck.make_naive_tensor_view(x)[i], rows.lengths, (0,))
        atomic(ck.make_tile_window(lds, rows.lengths, (32 * i,)), ck.load_tile(source, rows))
    ck.block_sync_lds()
    ck.store_tile(result, ck.load_tile(lds, rows))


@ck.tile_kernel
def _exchange_apart(x: Any, out: Any) -> None:
    """Lanes take from others through LDS, in a branch and in a loop that they leave in turn."""
    lds, thread = ck.make_lds_view((256,), x.dtype), ck.thread_id()
    value = ck.load_scalar(x, thread)
    ck.store_scalar(lds, thread, value)
    if value % 4:
        for step in range(value % 7):
            value += ck.load_scalar(lds, thread ^ (5 * step + 1))
            ck.store_scalar(lds, thread, value)
    ck.store_scalar(out, thread, ck.load_scalar(lds, thread ^ 31))


def matrix_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for op in ck.mma_ops(target):
        k = op.k * (4 if op.a_scale else 1)
        a, b = make.integers(op.a_dtype, op.m, k), make.integers(op.b_dtype, op.n, k)
        scales = (2.0 ** make.integers(ck.int32, rows, max(k // 32, 1)) for rows in (op.m, op.n))
        a_scale, b_scale = (scale.astype(ck.float8_e8m0fnu) for scale in scales)
        arrays = a, b, a_scale, b_scale, make.integers(op.c_dtype, op.m, op.n)
        for scaled in (False, True) if op.a_scale else (False,):
            name = f"{op.name} {op.a_dtype} {op.b_dtype}{' scaled' if scaled else ''}"
            yield Check(name, partial(_product[1], op=op, scaled=scaled), arrays)
    # Their lines in LDS are of every width, and some operands are several lines wide.
    sizes = cycle(((128, 8), (32, 2), (48, 3), (96, 4), (16, 1)))
    for row in block_ops(target):
        lying = ("along k", "along rows")[: 1 + row.can_transpose]
        for way, (n, steps) in zip(product(("registers", *lying), lying), sizes, strict=False):
            m, k = 128, steps * row.k
            shapes = (row.a_dtype, m, k), (row.b_dtype, n, k), (row.c_dtype, m, n)
            launch = partial(_block_product[1], block=(m, n, k), ways=way)
            name = f"{row!r} of {n} columns, A {way[0]}, B {way[1]}"
            yield Check(name, launch, tuple(make.integers(*shape) for shape in shapes))


def memory_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for row in cooperative_loads(target):
        x = make.bits(np.dtype(f"uint{row.bits}"), 64, 64)
        yield Check(f"{row.name} of {x.dtype}", partial(_load[1], row=row), (x, 0 * x))
    for copier in lds_copies(target):
        x = make.bits(ck.int8, 512 * copier.bytes - 16)
        launch = partial(_copy_to_lds[1], vector=copier.bytes)
        name = f"{copier.name} of {copier.bytes} bytes to LDS"
        yield Check(name, launch, (x, np.ones(len(x) + 16, x.dtype)))


def atomic_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    for place, launch in (("memory", _update[16]), ("LDS", _update_lds[1])):
        for atomic in (ck.atomic_add, ck.atomic_min, ck.atomic_max):
            for dtype in (ck.int32, ck.uint64, ck.float16, ck.bfloat16, ck.float32, ck.float64):
                arrays = make.integers(dtype, 16, 1000, high=9), make.integers(dtype, 1000)
                name = f"{atomic.__name__} {dtype} in {place}"
                yield Check(name, partial(launch, atomic=atomic), arrays)
        if place == "memory" and family_of(target).atomics_flush.disputed:
            continue
        tiny = make.integers(ck.uint32, 16, 1000, high=9).view(ck.float32)
        name = f"atomic_add of subnormals in {place}"
        yield Check(name, partial(launch, atomic=ck.atomic_add), (tiny, tiny[0].copy()))


def lane_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    def each(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda tile: ck.sweep_tile(tile, lambda value, _: function(value))

    functions = {
        f"exchange with lane ^ {mask}": each(partial(ck.shuffle_xor, mask=mask))
        for mask in (1, 2, 3, 4, 7, 8, 15, 16, 32)
        if mask < target.wave_size
    }
    functions["permutation of lanes"] = each(
        lambda value: ck.shuffle(value, ck.lane_id() * 5 % ck.get_warp_size())
    )
    functions["reduction over waves"] = lambda tile: tile + ck.block_tile_reduce(tile, ck.add)
    for name, function in functions.items():
        x = make.bits(ck.int32, 4000)
        yield Check(name, partial(_map[1], function=function), (x, np.zeros_like(x)))
    x = make.bits(ck.uint32, 256)
    yield Check("exchange through LDS under divergence", _exchange_apart[1, 256], (x, 0 * x))


def _combined(name: str, x: Any) -> Any:
    return ck.fma(x, x, -x) if name == "fma" else getattr(np, name)(x, ck.fmax(x + x, 3) - 4)


def arithmetic_checks(target: ck.Target, make: Inputs) -> Iterator[Check]:
    maths = "sqrt rsqrt exp exp2 log log2 tanh sin cos erf rint"
    for name in [*maths.split(), "fast_exp2", "fast_log2", "fast_reciprocal", "fast_rsqrt"]:
        x = make.reals(ck.float32, 4000)
        launch = partial(_map[1], function=getattr(ck, name))
        yield Check(name, launch, (x, np.zeros_like(x)), 1e-5)
    for dtype, name in product(HALVES, ("subtract", "multiply", "fma", "copysign", "minimum")):
        x = make.reals(dtype, 4000)
        launch = partial(_map[1], function=partial(_combined, name))
        yield Check(f"{name} on pairs of {dtype}", launch, (x, np.zeros_like(x)))
    unchanged = partial(_map[1], function=lambda tile: tile)
    for dtype in FLOATS:
        x = make.reals(ck.float32, 4000)
        yield Check(f"float32 to {dtype}", unchanged, (x, np.zeros_like(x, dtype)))
        yield Check(f"{dtype} to float32", unchanged, (x.astype(dtype), np.zeros_like(x)))
