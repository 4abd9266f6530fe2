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


def composed(first, then):
    """Of two maps x -> a x + b. The order matters."""
    return first[0] * then[0], first[1] * then[0] + then[1]


@pytest.mark.parametrize("seed", range(16))
def test_any_distribution_along_any_axis_in_order(any_wave, seed):
    rng = np.random.default_rng(seed)
    distribution = random_distribution(rng, random_factors(rng), random_thread_primes(rng))
    axis = int(rng.integers(distribution.ndim))
    a, b = (small_integers(rng, distribution.lengths, np.int32) * 2 + 1 for _ in range(2))

    def recurrence(a, b):
        states = np.moveaxis(b.copy(), axis, 0)
        for i, factor in enumerate(np.moveaxis(a, axis, 0)[1:], 1):
            states[i] += states[i - 1] * factor
        return np.moveaxis(states, 0, axis) + b.cumsum(axis, np.int32)

    def scans(a, b):
        return ck.block_tile_scan((a, b), composed, axis)[1] + ck.block_tile_scan(b, ck.add, axis)

    assert_as_numpy(scans, distribution, a, b, reference=recurrence)


@pytest.mark.parametrize(
    ("op", "dtype", "reference"),
    [
        (ck.add, np.bool_, lambda x, _: x.cumsum(-1, np.int32)),
        (np.maximum, np.float16, lambda x, _: np.maximum.accumulate(x, -1)),
    ],
)
def test_types_are_those_of_a_reduction(one_target, op, dtype, reference):
    x = small_integers(np.random.default_rng(0), (2, 1024), dtype)
    x[1, 700] = np.nan
    assert_as_numpy(
        lambda a, _: ck.block_tile_scan(a, op, -1), rows(x.shape), x, reference=reference
    )


@pytest.mark.parametrize(("axis", "barriers"), [(0, True), (1, False)])
def test_only_an_axis_across_waves_takes_lds_and_it_makes_do_with_little(axis, barriers):
    @ck.tile_kernel
    def kernel(x):
        _ = ck.make_lds_view((62, 256), ck.float32)
        store(x, ck.block_tile_scan(load(x, rows((16, 256), 4)), ck.add, axis))

    x = small_integers(np.random.default_rng(0), (16, 256), np.float32)
    expected = x.cumsum(axis)
    with ck.simulate("gfx942") as run:
        kernel[1](x)
    assert np.array_equal(x, expected)
    assert ("s_barrier" in run.launches[0].kernel.asm) == barriers
