import math

import numpy as np
import pytest

from cktile_jit.errors import TileError, TileWarning
from cktile_jit.layout import coalesced_distribution
from cktile_jit.targets import get_target, targeting


@pytest.mark.parametrize(
    ("lengths", "dtype", "vector"),
    [
        ((128, 32), np.float16, 8),
        ((4, 1024), np.float32, 4),
        ((2, 32, 128), np.int8, 16),
        ((2048,), np.float64, 2),
        ((16, 32), np.float16, 2),
    ],
)
def test_threads_in_order_sweep_memory_in_order(lengths, dtype, vector):
    held = coalesced_distribution(lengths, dtype, 4, 64).coordinates()
    flat = np.ravel_multi_index(tuple(np.moveaxis(held, -1, 0)), lengths)
    by_access = flat.reshape(256, -1, vector).swapaxes(0, 1)
    assert by_access.ravel().tolist() == list(range(math.prod(lengths)))


@pytest.mark.filterwarnings("ignore::cktile_jit.errors.TileWarning")
@pytest.mark.parametrize("seed", range(60))
def test_any_shape_occupies_as_many_lanes_as_can_be(seed):
    rng = np.random.default_rng(seed)
    lengths = tuple(rng.choice([1, 3, 4, 6, 16, 24, 80, 96], rng.integers(1, 4)))
    waves, lanes = rng.integers(1, 7), rng.choice([32, 64])
    dist = coalesced_distribution(lengths, np.float16, waves, lanes)
    assert (dist.lengths, dist.p_lengths) == (lengths, (waves, lanes))
    assert dist.threads // dist.replicas == math.gcd(math.prod(lengths), waves * lanes)
    vector = math.gcd(8, lengths[-1], dist.elements)
    assert dist.element_offsets[:vector, -1].tolist() == list(range(vector))


def test_the_wave_size_is_the_kernels():
    with targeting(get_target("gfx1201")):
        assert coalesced_distribution((64, 64), "float16", (2, 2)).p_lengths == (4, 32)
    with pytest.raises(TileError, match="pass warp_size"):
        coalesced_distribution((64, 64), "float16", 4)


def test_a_large_tile_that_idles_lanes_earns_a_warning():
    with pytest.warns(TileWarning, match="only 8 of 256 threads, so each holds 125"):
        coalesced_distribution((1000,), np.float32, 4, 64)


@pytest.mark.parametrize(
    "lengths, rounded", [((1000,), (1024,)), ((20, 264), (24, 384)), ((3, 34, 66), (3, 40, 128))]
)
def test_the_warning_names_a_tile_that_keeps_every_lane_wide(lengths, rounded):
    with pytest.warns(TileWarning) as caught:
        coalesced_distribution(lengths, np.float32, 4, 64)
    assert f"round the tile up to {rounded}" in str(caught[0].message)
    spread = coalesced_distribution(rounded, np.float32, 4, 64)
    assert spread.replicas == 1 and spread.run_length(len(lengths) - 1) == 4
