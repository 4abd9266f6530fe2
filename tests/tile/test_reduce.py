import numpy as np
import pytest

import cktile_jit as ck
from tests.tile.harness import (
    assert_as_numpy,
    load,
    random_distribution,
    random_factors,
    random_thread_primes,
    rows,
    small_integers,
    store,
)


@pytest.mark.parametrize("seed", range(24))
def test_any_distribution_along_any_axes(any_wave, seed):
    rng = np.random.default_rng(seed)
    distribution = random_distribution(rng, random_factors(rng), random_thread_primes(rng))
    axes = tuple(rng.permutation(distribution.ndim)[: rng.choice([1, 1, 2])].tolist())
    dtype = [np.float32, np.int64, np.int16][seed % 3]
    x = small_integers(rng, distribution.lengths, dtype)
    kept = tuple(None if dim in axes else slice(None) for dim in range(x.ndim))
    # Broadcasting back checks every replica of the result, and not only the one that is stored.
    assert_as_numpy(
        lambda a, _: a - ck.block_tile_reduce(a, ck.add, axes)[kept],
        distribution,
        x,
        reference=lambda a, _: (
            a - a.sum(axes, np.int32 if dtype is np.int16 else dtype, keepdims=True)
        ),
    )


@pytest.mark.parametrize("waves", [9, 12, 16])
def test_lanes_share_the_results_of_many_waves(any_wave, waves):
    distribution = ck.named_distribution(
        hs=({"row": 2}, {"lane": waves * any_wave.wave_size}), ps=[("lane",)], ys=("row",)
    )
    assert_as_numpy(
        lambda a, _: a - ck.block_tile_reduce(a, ck.add, 1)[:, None],
        distribution,
        small_integers(np.random.default_rng(waves), distribution.lengths, np.float32),
        reference=lambda a, _: a - a.sum(1, keepdims=True),
    )


@pytest.mark.parametrize("dtype, add", [(np.bool_, ck.add), (np.int8, ck.add), (np.bool_, np.add)])
def test_narrow_integers_are_counted_without_overflow(one_target, dtype, add):
    assert_as_numpy(
        lambda a, _: ck.block_tile_reduce(a, add, 1),
        rows((2, 512)),
        np.ones((2, 512), dtype),
        reference=lambda a, _: a.sum(1, np.int32),
    )


def test_maximum_keeps_a_nan_and_fmax_drops_it(target):
    x = small_integers(np.random.default_rng(0), (8, 512), np.float16)
    x[1, 300], x[2], x[3, 7] = np.nan, -np.inf, np.inf
    for ours, theirs in ((ck.maximum, np.maximum), (ck.fmax, np.fmax)):
        assert_as_numpy(
            lambda a, _, op=ours: ck.block_tile_reduce(a, op, axis=-1),
            rows(x.shape, 4),
            x,
            reference=lambda a, _, op=theirs: op.reduce(a, -1),
        )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "ours, theirs", [(ck.block_tile_argmax, np.argmax), (ck.block_tile_argmin, np.argmin)]
)
def test_the_first_extreme_or_nan_wins(any_wave, axis, ours, theirs):
    x = small_integers(np.random.default_rng(0), (32, 64), np.float32)
    x[5, [9, 40]] = x[20, 9] = np.nan
    assert_as_numpy(
        lambda a, _: ours(a, axis)[1],
        rows(x.shape, 4),
        x,
        reference=lambda a, _: theirs(a, axis).astype(np.int32),
    )


def test_a_users_operator_may_branch(any_wave):
    @ck.tile_function
    def gcd(a, b):
        while b:
            a, b = b, a % b
        return a

    x = np.random.default_rng(0).integers(1, 9, (4, 64), np.int32) * np.int32([[6], [1], [35], [8]])
    assert_as_numpy(
        lambda a, _: ck.block_tile_reduce(a, gcd, 1),
        rows(x.shape),
        x,
        reference=lambda a, _: np.gcd.reduce(a, 1),
    )


@ck.tile_kernel
def sum_kernel(x, y, *, threads):
    shape = ck.Generic2dBlockShape((4, 512), threads, (1, 4))
    total = 0
    for _ in range(3):
        total += ck.block_tile_reduce(load(x, shape.distribution), ck.add, 1)
    store(y, total)


def test_within_a_wave_there_is_no_lds_and_no_barrier(target):
    x = small_integers(np.random.default_rng(0), (4, 512), np.float32)
    for threads, crosses in (((4, 32), False), ((2, 128), True)):
        y = np.zeros(4, np.float32)
        sum_kernel[1](x, y, threads=threads)
        assert np.array_equal(y, 3 * x.sum(1))
        built = sum_kernel.compile(x, y, threads=threads)
        assert (
            bool(built.lds_bytes)
            == ("s_barrier" in built.asm or "bar.sync" in built.asm)
            == crosses
        )
