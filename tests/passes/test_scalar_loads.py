import numpy as np
import pytest

import cktile_jit as ck
from tests.tile.harness import load, rows, store


def before_any_write(table, out):
    for i in range(3):
        out_of_range = ck.load_scalar(table, i + 2, fill=-1)
    ck.store_scalar(out, 0, ck.load_scalar(table, ck.block_id()) + out_of_range)


def after_a_write(table, out):
    ck.store_scalar(out, 1, 7)
    ck.store_scalar(out, 0, ck.load_scalar(table, 1))


def round_a_loop_that_writes(table, out):
    for i in range(2):
        ck.store_scalar(out, 1 - i, ck.load_scalar(table, i) + 2)


def from_an_array_that_is_written(table, out):
    ck.store_scalar(out, 0, ck.load_scalar(out, 1))


def after_a_write_to_lds(table, out):
    lds = ck.make_lds_view((1,), out.dtype)
    ck.store_scalar(lds, 0, 3)
    ck.block_sync_lds()
    ck.store_scalar(out, 0, ck.load_scalar(table, ck.load_scalar(lds, 0)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    "function, is_scalar, expected",
    [
        (before_any_write, True, 9),
        (after_a_write_to_lds, True, 13),
        (after_a_write, False, 7),
        (round_a_loop_that_writes, False, 14),
        (from_an_array_that_is_written, False, 11),
    ],
)
def test_a_load_is_scalar_only_where_no_write_comes_first(function, is_scalar, expected, dtype):
    x = np.arange(10, 14, dtype=dtype)
    with ck.simulate("gfx942") as run:
        ck.tile_kernel(function)[1, 1](x, x)  # One array, under two names.
    kernel = run.launches[0].kernel
    assert x[0] == expected and not kernel.hazards
    assert ("s_buffer_load" in kernel.asm) == is_scalar != bool(kernel.report().fallbacks)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_it_is_done_before_a_store_that_could_overtake_it(target):
    @ck.tile_kernel
    def swap(table, out):
        old = ck.load_scalar(table, 0)
        ck.store_scalar(out, 0, 5)
        ck.store_scalar(out, 1, old)

    asm = swap.compile(*np.zeros((2, 4), np.int32), target=target).asm
    between = asm[asm.index("s_buffer_load") : asm.index("buffer_store")]
    assert "lgkmcnt(0)" in between or "s_wait_kmcnt" in between


def test_a_fill_is_right_in_a_loop_that_reaches_the_edge(one_target):
    @ck.tile_kernel
    def product(x, out):
        spread, view = rows((4, 128)), ck.make_naive_tensor_view(x)
        total = load(out, spread)
        for start in range(0, x.shape[1], 128):
            total += ck.load_tile(ck.make_tile_window(view, (4, 128), (0, start)), spread, fill=1)
        store(out, total)

    x, out = np.full((3, 300), 2, np.float32), np.zeros((4, 128), np.float32)
    product[1](x, out)
    padded = np.pad(x, ((0, 1), (0, 84)), constant_values=1)
    np.testing.assert_array_equal(out, padded.reshape(4, 3, 128).sum(1))
