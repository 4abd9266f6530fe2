"""The time of a whole launch, and the tuner's choice by it."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime import sampling
from tests.support.kernels import add, window

pytestmark = pytest.mark.filterwarnings("ignore:.*timed nothing")


def timing_of(call, target="gfx942"):
    with ck.dry_run(target) as run:
        call()
    return run.launches[0].timing


@ck.tile_kernel
def product(a, b, c, *, tile, is_triangular=False):
    def window(array, lengths, origin):
        return ck.make_tile_window(ck.make_naive_tensor_view(array), lengths, origin)

    mma = ck.WaveWiseMma(a.dtype, b.dtype, c.dtype, (tile // 2, tile // 2, 32), waves=(2, 2))
    m, n, acc = ck.block_id(0) * tile, ck.block_id(1) * tile, ck.full(mma.c, 0, c.dtype)
    for k in range(0, m + tile if is_triangular else a.shape[1], 32):
        a_tile = ck.load_tile(window(a, (tile, 32), (m, k)), mma.a)
        acc = mma(a_tile, ck.load_tile(window(b, (tile, 32), (n, k)), mma.b), acc)
    ck.store_tile(window(c, (tile, tile), (m, n)), acc)


def operands(m, n, k):
    return np.empty((m, k), np.float16), np.empty((n, k), np.float16), np.empty((m, n), np.float32)


def grid(named):
    return tuple(ck.ceil_div(length, named["tile"]) for length in named["c"].shape)


def multiply(*sizes, **constants):
    return timing_of(lambda: product[grid](*operands(*sizes), tile=64, **constants))


def test_time_follows_the_trips_of_the_loop():
    short, long = multiply(64, 64, 1024), multiply(64, 64, 4096)
    assert long.passes == 4 * short.passes
    assert long.compute_cycles == pytest.approx(4 * short.compute_cycles, rel=0.1)


def test_one_block_too_many_costs_a_round():
    one, full, over = (multiply(64 * blocks, 64, 1024) for blocks in (1, 304, 305))
    assert (full.fill, round(over.fill, 2)) == (1, 0.5)
    assert full.compute_cycles == one.compute_cycles < over.compute_cycles / 1.3


def test_the_longest_block_bounds_an_uneven_launch():
    uneven, even = multiply(2048, 64, 2048, is_triangular=True), multiply(2048, 64, 2048)
    assert uneven.passes == pytest.approx(even.passes / 2, rel=0.05)
    assert uneven.compute_cycles == pytest.approx(even.compute_cycles, rel=0.1)


def test_a_persistent_block_pays_for_each_tiles_ending():
    @ck.tile_kernel
    def persistent(a, b, c):
        pipeline, view = ck.GemmPipeline(a.dtype, b.dtype, (64, 64, 32)), ck.make_naive_tensor_view
        for row in range(0, a.shape[0], 64):
            left = ck.make_tile_window(view(a), (64, 32), (row, 0))
            sums = pipeline(left, ck.make_tile_window(view(b), (64, 32), (0, 0)), a.shape[1] // 32)
            ck.store_tile(ck.make_tile_window(view(c), (64, 64), (row, 0)), sums)

    one, ten = (timing_of(lambda m=m: persistent[1](*operands(m, 64, 64))) for m in (64, 640))
    assert (one.passes, ten.passes) == (2, 20)
    assert ten.compute_cycles == pytest.approx(10 * one.compute_cycles)


def test_a_stream_is_bound_by_the_cards_memory():
    x, y, z = (np.empty((2**18, 256), np.float32) for _ in range(3))
    timing = timing_of(lambda: add[2**16](x, y, z))
    assert timing.memory_cycles == pytest.approx(3 * x.nbytes / (5.3e12 / 2.1e9))
    assert timing.compute_cycles < timing.memory_cycles < timing.cycles
    assert "modelled for MI300X" in str(timing)


def test_a_loop_of_arithmetic_alone_counts_too():
    @ck.tile_kernel
    def iterate(x, times):
        tile = ck.load_tile(window(x))
        for _ in range(times):
            tile = tile * tile + 1
        ck.store_tile(window(x), tile)

    x = np.empty((4, 256), np.float32)
    few, many = (timing_of(lambda n=n: iterate[1](x, n)).compute_cycles for n in (1024, 4096))
    assert 3.5 < many / few < 4.1


def test_a_simulated_launch_has_the_time_of_its_dry_run():
    arrays = [np.zeros_like(array) for array in operands(128, 128, 256)]
    with ck.simulate("gfx942") as run:
        product[grid](*arrays, tile=64)
    assert run.launches[0].timing == multiply(128, 128, 256)


def test_a_block_that_waits_for_another_is_left_out():
    @ck.tile_kernel
    def in_turn(turn):
        while ck.atomic_add(ck.make_naive_tensor_view(turn), 0, index=0) != ck.block_id(0):
            pass

    assert timing_of(lambda: in_turn[8, 64](np.zeros(1, np.int32))).passes < 2


def test_a_block_that_only_waits_is_soon_given_up():
    @ck.tile_kernel
    def wait(flag):
        while ck.atomic_add(flag, 0, index=0, order="acquire") == 0:
            pass

    assert timing_of(lambda: wait[1, 64](np.zeros(1, np.int32))).passes < 100_000


def test_a_dry_run_says_that_it_cannot_see_lengths_in_arrays():
    @ck.tile_kernel
    def count(length, total):
        for _ in range(ck.load_scalar(length, 0)):
            ck.atomic_add(total, 1, index=0)

    found = []
    for way in (ck.dry_run, ck.simulate):
        with way("gfx942") as run:
            count[1, 64](np.full(1, 50, np.int32), np.zeros(1, np.int32))
        found.append(run.launches[0].timing)
    assert found[0].passes <= 1 and "counts as 0" in repr(found[0])
    assert found[1].passes > 10 and "counts as 0" not in repr(found[1])


def test_a_loop_that_never_ends_is_cut_short(monkeypatch):
    @ck.tile_kernel
    def count(total):
        while True:
            ck.atomic_add(total, 1, index=0)

    monkeypatch.setattr(sampling, "_MOST_STEPS", 100_000)
    assert timing_of(lambda: count[1, 64](np.zeros(1, np.int32))).passes > 1


@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_the_tuner_takes_small_tiles_for_a_card_that_would_stand_empty(name):
    tuned = ck.autotune({"tile": [32, 128]}, remember=False)(product)
    with ck.dry_run(name):
        best = [tuned.tune(grid, *operands(m, 2048, 1024)).best["tile"] for m in (16, 4096)]
    assert best == [32, 128]
