"""Buffer accesses come out the same however a GPU's range check treats the wave's offset."""

import math
from itertools import product

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.sim.routines import buffers
from cktile_jit.sim.routines.control import call_python

SIZE = 2**31
TILE, PADDING = (16, 64), 128


@pytest.fixture
def offsets(monkeypatch):
    """The lane's offset, the wave's and the width of each simulated buffer access."""
    seen, addresses = [], buffers.addresses

    def spy(program, descriptor, lane_offset, wave_offset, access):
        def note(worker, event, active, size, own, shared):
            assert (size[active] == SIZE).all()
            seen.append(np.int64([own, shared, 0 * own + access.nbytes])[:, active])

        call_python(program, "spy", note, (), [descriptor[2], lane_offset, wave_offset])
        return addresses(program, descriptor, lane_offset, wave_offset, access)

    monkeypatch.setattr(buffers, "addresses", spy)
    return seen


def plain(x):
    return ck.make_naive_tensor_view(x)[0]


def padded(x, before=0):
    pads = [ck.make_pad_transform(length, before, PADDING) for length in x.shape[1:]]
    return ck.transform_tensor_view(plain(x), pads, [0, 1], [0, 1])


def shifted(x):
    """The lanes' share of an offset may be negative, so the wave can be given none."""
    return padded(x, before=8)


def walker(view, in_bounds):
    @ck.tile_kernel
    def walk(x, row, column, steps):
        shape = ck.coalesced_distribution(TILE, x.dtype, waves=2)
        lds = ck.make_lds_view(TILE, x.dtype)
        window = ck.make_tile_window(view(x), TILE, (row, column), shape, in_bounds=in_bounds)
        ck.store_tile(window, ck.load_tile(window))
        ck.block_sync()
        for _ in range(steps):
            ck.async_load_tile(lds, window)
            ck.async_load_wait()
            ck.block_sync_lds()
            ck.atomic_add(window, ck.load_tile(lds, shape) + ck.load_tile(window))
            ck.block_sync_lds()
            window = ck.move_tile_window(window, (0, 64) if in_bounds[0] else (16, 0))

    return walk


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
@pytest.mark.parametrize(
    "view, in_bounds",
    [
        (plain, (False, False)),
        (plain, (True, False)),
        (plain, (False, True)),
        (padded, (False, False)),
        (padded, (True, False)),
        (shifted, (False, False)),
    ],
)
def test_no_lane_is_inside_by_one_reading_and_outside_by_another(name, view, in_bounds, offsets):
    # The largest array that a buffer serves. Only the pages that are touched take memory.
    rows, columns = 2**17 - 1, 2**12
    x, walk = np.zeros((1, rows, columns), np.int32), walker(view, in_bounds)

    def starts(length, size, promised):
        last = length - size + PADDING * (view is padded)
        anywhere = [-size, 0, 16, length - size // 2, 2**29 - size, 2**30]
        return [start // 16 * 16 for start in ([0, length - size, last] if promised else anywhere)]

    def overlap(start, size, length):
        start -= 8 * (view is shifted)
        return max(0, min(start + size, length) - max(start, 0))

    expected = 0
    with ck.simulate(name):
        for row, column in product(*map(starts, (rows, columns), TILE, in_bounds)):
            walk[1](x, row, column, 2)
            moved = (row, column + 64) if in_bounds[0] else (row + 16, column)
            for accesses, origin in ((5, (row, column)), (3, moved)):
                expected += accesses * 4 * math.prod(map(overlap, origin, TILE, (rows, columns)))
    own, shared, nbytes = np.concatenate(offsets, axis=1)
    inside, outside = own + shared + nbytes <= SIZE, own >= SIZE
    assert (inside | outside).all() and nbytes[inside].sum() == expected
    # RDNA takes the wave's offset from the size, which must not go below zero.
    assert shared.max() < SIZE
    assert shared.max() > SIZE - 2**20 or in_bounds[1] or view is shifted
