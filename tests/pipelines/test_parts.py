"""The parts that users build their own loops from."""

import re
from itertools import product

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit import pipelines

view = ck.make_naive_tensor_view


@ck.tile_kernel
def places(out, batches, rows, columns):
    for axis, index in enumerate(pipelines.place_tile([batches, rows, columns])):
        ck.store_scalar(out, (ck.block_id(), axis), index)


def test_every_tile_goes_to_one_block(any_wave):
    out = np.zeros((2 * 11 * 3, 3), np.int32)
    places[len(out), 1](out, 2, 11, 3)
    assert sorted(map(tuple, out.tolist())) == list(product(range(2), range(11), range(3)))


def test_a_chiplets_blocks_go_down_a_column():
    out = np.zeros((64, 3), np.int32)
    with ck.simulate("gfx942"):
        places[64, 1](out, 1, 8, 8)
    assert out[3::8].tolist() == [[0, row, 3] for row in range(8)]


def raised(values):
    for row in range(len(values)):
        values[row] = ck.fast_exp2(values[row])
        yield [values[row]]


@ck.tile_kernel
def woven(a, x, c, y):
    mma = ck.WaveWiseMma(a.dtype, a.dtype, ck.float32, (32, 32, 32), transposed_c=True)
    window = ck.make_tile_window(view(a), (32, 32), (0, 0))
    operands = ck.load_tile(window, mma.a), ck.load_tile(window, mma.b)
    values = [ck.load_scalar(x, (row, ck.lane_id())) for row in range(4)]
    sums = pipelines.weave(
        mma.in_steps(*operands, ck.full(mma.c, 0, ck.float32)), raised(values), 1
    )
    ck.store_tile(ck.make_tile_window(view(c), (32, 32), (0, 0)), sums)
    for row in ck.static_range(4):
        ck.store_scalar(y, (row, ck.lane_id()), values[row])


def test_weave_keeps_its_order_in_the_machine_code():
    rng = np.random.default_rng(0)
    a, x = rng.integers(-3, 4, (32, 32)).astype(np.float16), rng.random((4, 64), np.float32)
    c, y = np.empty((32, 32), np.float32), np.empty_like(x)
    with ck.simulate("gfx942") as run:
        woven[1](a, x, c, y)
    np.testing.assert_array_equal(c, a @ a.T)
    np.testing.assert_allclose(y, np.exp2(x), rtol=1e-6)
    assert re.findall("v_(mfma|exp)", run.launches[0].kernel.asm) == ["mfma", "exp"] * 4


@ck.tile_kernel
def votes(flags, out):
    ck.store_scalar(
        out, ck.thread_id(), int(ck.wave_any(ck.load_scalar(flags, ck.thread_id()) > 0))
    )


def test_each_wave_has_a_vote_of_its_own(target):
    flags, out = np.zeros((2, 3, target.wave_size), np.int32)
    flags[0, -1] = flags[2, 0] = 1
    votes[1, flags.size](flags.ravel(), out.ravel())
    assert (out.T == [1, 0, 1]).all()


def stream(**options):
    return pipelines.Stream(
        pipelines.straight_route((16, 64), ck.float16, 1), ck.float16, 1, **options
    )


@ck.tile_kernel
def calling(*, misuse):
    misuse()


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda: stream().deposit(0), "no tile to deposit"),
        (lambda: stream(direct=True, prepare=abs), "has no `prepare`"),
        (lambda: pipelines.PingPong(3), "two equal halves"),
        (lambda: ck.sched_pin(ck.cast(ck.lane_id(), ck.int16)), "only whole registers"),
    ],
)
def test_errors(misuse, message):
    with pytest.raises(ck.TileError, match=message):
        calling.compile(target="gfx942", misuse=misuse)


@pytest.mark.parametrize(
    "route",
    [
        lambda dtype: pipelines.choose_route((64, 64), dtype, 4, along_k=False),
        lambda dtype: pipelines.straight_route((64, 64), dtype, 4, pad=8),
        lambda dtype: pipelines.panelled_route((64, 64), dtype, 4),
        lambda dtype: pipelines.route_by_runs((64, 64), dtype, 4, 4),
    ],
)
def test_routes_take_numpys_types(route):
    with ck.simulate("gfx950"):
        assert route(np.float16) == route(ck.float16)
