"""Widths and bounds that the planner proves, on views where a careless proof would be wrong."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.emit.uniformity import Uniform
from tests.tile.harness import load, rows, store, window

keep = ck.make_pass_through_transform


def test_a_narrow_access_proves_nothing_for_a_wider_one(target):
    @ck.tile_kernel
    def kernel(narrow, wide, out):
        def first_halves(array):
            fours = ck.make_naive_tensor_view(array, (128, 4), (8, 1))
            merge = ck.make_merge_transform((128, 4))
            return ck.load_tile(ck.transform_tensor_view(fours, [merge], [[0, 1]], [0]), eights)

        eights = ck.named_distribution([{"thread": 64, "e": 8}], [["thread"]], ["e"])
        store(out, first_halves(narrow) + first_halves(wide))

    x, out = np.arange(1024, dtype=np.float32), np.zeros(512, np.float32)
    kernel[1](x, x.astype(np.float16), out)
    assert np.array_equal(out, 2 * x.reshape(128, 8)[:, :4].ravel())


def test_a_wide_access_that_fails_does_not_rule_out_a_narrower(one_target):
    @ck.tile_kernel
    def kernel():
        rows = ck.named_distribution([{"m": 16}, {"n": 4, "e": 8}], [["m", "n"]], ["e"])
        layout = ck.make_swizzled_descriptor((16, 32), vector=4, period=4, rows_per_phase=1)
        lds = ck.make_lds_view(layout, np.float16)
        widths.append(ck.load_store_traits(lds, rows).vector_width)

    widths = []
    kernel.compile()
    assert widths == [4]


def test_padding_below_dimensions_that_run_against_each_other(target):
    """As a convolution's flipped taps do. `ldmatrix` would take this tile, and checks nothing."""

    @ck.tile_kernel
    def kernel(x, out):
        digits = [{"tap": 2}, {"row": 8}, {"pair": 4, "e": 2}]
        threads = [["copy", "row", "pair"]]
        lanes = ck.named_distribution(
            digits, threads, ["tap", "e"], rs={"copy": ck.get_warp_size() // 32}
        )
        lds = ck.make_lds_view(x_shape, x.dtype)
        ck.store_tile(lds, load(x, lanes))
        steps = [ck.make_right_pad_transform(8, 1), keep(8)]
        padded = ck.transform_tensor_view(lds[1], steps, [0, 1], [0, 1])
        steps = [ck.make_embed_transform((2, 8), (-1, 1)), keep(8)]
        taps = ck.transform_tensor_view(padded, steps, [0, 1], [[0, 1], [2]])
        store(out, ck.load_tile(taps, lanes))

    x_shape = 2, 8, 8
    x, out = np.arange(1, 129, dtype=np.float16).reshape(x_shape), np.ones(x_shape, np.float16)
    kernel[1](x, out)
    assert np.array_equal(out, [x[1], np.pad(x[1, :-1], [(1, 0), (0, 0)])])


@pytest.mark.parametrize("merged", [False, True])
def test_no_promise_covers_padding(any_wave, merged):
    @ck.tile_kernel
    def kernel(x, out, row):
        steps = [ck.make_pad_transform(4, 1, 1), keep(64)]
        view = ck.transform_tensor_view(
            ck.make_naive_tensor_view(x, (4, 64)), steps, [0, 1], [0, 1]
        )
        if merged:
            view = ck.transform_tensor_view(view, [ck.make_merge_transform((6, 64))], [[0, 1]], [0])
        view, start = (view, 64 * row) if merged else (view[row], 0)
        lanes = ck.coalesced_distribution((64,), x.dtype, waves=1)
        store(out, ck.load_tile(ck.make_tile_window(view, (64,), (start,), lanes, in_bounds=True)))

    x, out = np.ones(512, np.float32), np.full(64, 9, np.float32)
    for row, expected in (4, 1), (5, 0):
        kernel[1](x, out, row)
        assert (out == expected).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("is_static", [False, True])
def test_terms_that_cancel_do_not_wrap_apart(any_wave, dtype, is_static):
    """A shard of a large table is gathered by the whole table's row numbers."""
    first = 40_000_000

    @ck.tile_kernel
    def kernel(table, ids, out, given):
        lanes, view = rows((8, 64), 1), ck.make_naive_tensor_view(table, (16, 64))
        shard = ck.make_tile_window(view, (8, 64), (-(first if is_static else given), 0), lanes)
        store(out, ck.load_tile(ck.make_gather_window(shard, load(ids, lanes.reduced(1)), 0)))

    table, out = np.arange(1024, dtype=np.float32), np.zeros((8, 64), np.float32)
    kernel[1](table, first + np.arange(8, dtype=dtype), out, first)
    assert np.array_equal(out.ravel(), table[:512])


@pytest.mark.parametrize("dtype", [np.int16, np.uint8])
def test_lengths_do_not_wrap_in_the_type_that_they_were_loaded_as(one_target, dtype):
    @ck.tile_kernel
    def kernel(x, sizes, out):
        size = ck.load_scalar(sizes, 0)
        cube = ck.make_naive_tensor_view(x, (2, size, size))
        flat = ck.make_naive_tensor_view(x, (1000,))
        padded = ck.transform_tensor_view(flat, [ck.make_left_pad_transform(1000, size)], [0], [0])
        ck.store_scalar(out, 0, ck.load_scalar(cube, (1, 0, 1)))
        ck.store_scalar(out, 1, ck.load_scalar(padded, 900))

    out = np.zeros(2, np.int32)
    kernel[1](np.arange(80_000, dtype=np.int32), np.array([200], dtype), out)
    assert out.tolist() == [40_001, 700]


def test_replicas_whose_windows_differ_are_all_stored(any_wave):
    @ck.tile_kernel
    def kernel(x, out):
        sums = ck.block_tile_reduce(load(x, rows((16, 64))), ck.add, 0)
        own_row = ck.make_naive_tensor_view(out)[ck.wave_id()]
        ck.store_tile(ck.make_tile_window(own_row, (64,), (0,)), sums)

    out = np.zeros((2, 64), np.float32)
    kernel[1](np.ones((16, 64), np.float32), out)
    assert (out == 16).all()


def test_a_fill_is_what_the_type_can_hold(one_target):
    @ck.tile_kernel
    def kernel(x, out, *, fill):
        store(out, ck.load_tile(window(x, (4, 64)), rows((4, 64), 1), fill))

    scales = np.ones((4, 64), ck.float8_e8m0fnu)
    kernel[1](scales[:2].copy(), scales, fill=0)
    assert not scales[2:].view(np.uint8).any()
    x = np.ones((4, 64), ck.float8_e4m3fn)
    with pytest.raises(ck.TileError, match="cannot hold the fill value, the int -1000"):
        kernel[1](x, x, fill=-1000)


def test_threads_need_not_agree_on_what_they_poll(one_target):
    @ck.tile_kernel
    def kernel(flag):
        loaded = (ck.load_scalar(flag, 0, cache=cache) for cache in (None, "bypass"))
        found.extend(value.uniform is Uniform.IN_BLOCK for value in loaded)

    found = []
    kernel.compile(np.zeros(1))
    assert found == [True, False]
