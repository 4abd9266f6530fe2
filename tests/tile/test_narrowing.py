import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.signature import SHORT_GRID
from tests.support.programs import refused
from tests.tile.harness import store

pytestmark = pytest.mark.usefixtures("one_target")

COPY = ck.named_distribution([{"lane": 64}], [["lane"]])


def window(view, start):
    return ck.make_tile_window(view, (64,), (start,), COPY)


def at_an_origin(view, far):
    return window(view, far)


def by_a_slice(view, far):
    return ck.make_tile_window(view, (128,), (far - 64,))[64:]


def by_a_slice_of_any_length(view, far):
    return by_a_slice(
        ck.transform_tensor_view(view, [ck.make_offset_transform(far % 2**31 + 64, 0)], [0], [0]),
        far,
    )


def by_an_offset(view, far):
    return window(ck.transform_tensor_view(view, [ck.make_offset_transform(64, far)], [0], [0]), 0)


def by_a_gather(view, far):
    return ck.make_gather_window(window(view, 0), ck.tile_indices(COPY)[0] + far)


@pytest.mark.parametrize(
    "place", [at_an_origin, by_a_slice, by_a_slice_of_any_length, by_an_offset, by_a_gather]
)
def test_what_lies_far_outside_does_not_wrap_into_the_view(place):
    @ck.tile_kernel
    def fetch(x, a, b, out):
        store(out, ck.load_tile(place(ck.make_naive_tensor_view(x), a * b), COPY))

    x = np.arange(1, 129, dtype=np.int32)
    for a, b in ((2**16, 2**16), (-(2**16), 2**16), (16, 4)):
        out = np.full(64, -1, np.int32)
        fetch[1](x, a, b, out)
        np.testing.assert_array_equal(out, x[64:] if a * b == 64 else 0)


def moving_too_far(x, n):
    own = window(ck.make_naive_tensor_view(x), 0)
    for _ in range(4):
        own = ck.move_tile_window(own, (n,))  # here
    store(x, ck.load_tile(own))


def spanning_too_much(x, n):
    view = ck.make_naive_tensor_view(x, (8, 64), (n, 1))  # here
    store(x, ck.load_tile(window(view[4], 0)))


@pytest.mark.parametrize(
    "function, pattern", [(moving_too_far, "must stay within"), (spanning_too_much, "spans 75")]
)
def test_the_simulator_checks_the_limits(function, pattern, simulated):
    with refused(pattern, function):
        ck.tile_kernel(function)[1](np.ones(64, np.int32), 2**30)


@ck.tile_kernel
def last_block(out):
    if ck.block_id() == ck.grid_size() - 1:
        ck.store_scalar(out, 0, ck.block_id() * 512 + 511)


def test_a_long_grid_gets_code_of_its_own():
    with ck.dry_run("gfx942") as run:
        for blocks in (SHORT_GRID, SHORT_GRID + 1):
            last_block[blocks](np.zeros(1, np.int64))
    short, long = (launch.kernel for launch in run.launches)
    assert (short.max_blocks, long.max_blocks) == (SHORT_GRID, None)
    assert "mul i64" in long.llvm_ir and "mul i64" not in short.llvm_ir


def test_a_saved_kernel_refuses_a_grid_that_it_is_not_for(tmp_path):
    out = np.zeros(1, np.int64)
    saved = last_block.compile(out, target="sm_90").save(tmp_path / "short")
    with pytest.raises(ck.TileError, match="long_grid=True"), ck.dry_run("sm_90"):
        ck.load_kernel(saved)[SHORT_GRID + 1](out)
    saved = last_block.compile(out, target="sm_90", long_grid=True).save(tmp_path / "long")
    assert ck.load_kernel(saved).program.max_blocks is None
