"""Loops sketched from ROCm/gfx950-gluon-tutorials' descriptions, against its thread traces."""

import pytest

from tests.timing.loops import (
    BARRIER,
    COPY,
    LOAD,
    PRODUCT,
    READ,
    SCALAR,
    WIDE_PRODUCT,
    WRITE,
    timed,
    wait,
)


def spread(products, others):
    """The others at even distances among the products."""
    places = [(n / len(products), [each]) for n, each in enumerate(products)]
    places += [((n + 0.5) / len(others), each) for n, each in enumerate(others)]
    return [text for _, each in sorted(places, key=lambda place: place[0]) for text in each]


def tile_loop(m, n):
    """A K step of 64 by four waves, with two buffers, in two halves that each end at a barrier."""
    products, loads, reads = m * n // 512, (m + n) // 32, (m + n) // 16
    others = spread(READ * (reads // 2), [COPY] * (loads // 2))
    others = [SCALAR * (text in COPY) + [text] for text in others]
    return 2 * (spread(WIDE_PRODUCT * (products // 2), others) + wait(loads, 0) + BARRIER)


#: docs/tcp_bound_tile_model.md. The latency of a load was fitted to these.
TILES = {(256, 256): 96, (256, 128): 83, (128, 128): 69, (256, 64): 55, (128, 64): 47}


def test_tiles_on_gfx950():
    found = {tile: 100 * timed(tile_loop(*tile), "gfx950").matrix_use for tile in TILES}
    assert sorted(found, key=found.get) == sorted(TILES, key=TILES.get)
    assert sum(abs(found[tile] - TILES[tile]) for tile in TILES) / len(TILES) < 4


def region(writes):
    """A quarter of a K step of kernels/gemm/gfx942/intra_wave: two products for each LDS access."""
    accesses = (READ + PRODUCT * 2) * 8 + (WRITE * writes + PRODUCT * 2) * 4
    return accesses + (LOAD + PRODUCT * 4) * 4 + PRODUCT * 24 + wait(12, 0) + BARRIER


@pytest.mark.parametrize(("writes", "published"), [(True, 90.9), (False, 98.1)])
def test_what_lds_writes_cost_on_gfx942(writes, published):
    assert 100 * timed(4 * region(writes)).matrix_use == pytest.approx(published, abs=3)


@pytest.mark.parametrize(("read", "cycles"), [(READ, 16), (["ds_read_b64 v[4:5], v1"], 8)])
def test_the_rate_of_lds_reads_on_gfx950(read, cycles):
    """docs/lds_throughput.md."""
    assert timed(read * 64, "gfx950").cycles == pytest.approx(64 * cycles, rel=0.03)
