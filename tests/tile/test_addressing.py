"""Buffer accesses come out the same however a GPU's range check treats the wave's offset."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.sim.routines import buffers
from cktile_jit.sim.routines.control import call_python

SIZE = 2**31
TILE = 16, 64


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


def padded(x):
    pads = [ck.make_right_pad_transform(length, 128) for length in x.shape[1:]]
    return ck.transform_tensor_view(plain(x), pads, [0, 1], [0, 1])


def far_plane(x):
    return ck.make_naive_tensor_view(x)[ck.block_id(0) * 2**29]


def walker(view, in_bounds):
    @ck.tile_kernel
    def walk(x, row, column, steps):
        shape = ck.coalesced_distribution(TILE, x.dtype, waves=2)
        lds = ck.make_lds_view(TILE, x.dtype)
        window = ck.make_tile_window(view(x), TILE, (row, column), shape, in_bounds=in_bounds)
        ck.store_tile(window, ck.load_tile(window))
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
        (far_plane, (True, False)),
    ],
)
def test_no_lane_is_inside_by_one_reading_and_outside_by_another(name, view, in_bounds, offsets):
    # The largest array that a buffer serves. Only the pages that are touched take memory.
    rows, columns = 2**17 - 1, 2**12
    x, walk = np.zeros((1, rows, columns), np.int32), walker(view, in_bounds)
    starts = [
        [0, length - size] if promised else [-size, 0, length - size // 2, 2**29 - size, 2**30]
        for length, size, promised in zip((rows, columns), (16, 64), in_bounds, strict=True)
    ]
    with ck.simulate(name):
        for row in starts[0]:
            for column in starts[1]:
                walk[2 if view is far_plane else 1](x, row - row % 16, column - column % 16, 2)
    own, shared, nbytes = np.concatenate(offsets, axis=1)
    inside, outside = own + shared + nbytes <= SIZE, own >= SIZE
    assert (inside | outside).all() and inside.any() and outside.any()
    # RDNA takes the wave's offset from the size, which must not go below zero.
    assert shared.max() < SIZE
    assert shared.max() > SIZE - 2**20 or in_bounds == (False, True)
