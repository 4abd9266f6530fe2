import re

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.emit.facts import Facts
from cktile_jit.tile.index import Index, emit
from tests.support.programs import refused
from tests.tile.harness import load, rows, small_integers, store, window

TILE = (16, 32)


def whole(view, origin=(0, 0)):
    return ck.make_tile_window(view, TILE, origin, rows(TILE))


def test_leading_indices_are_checked_like_any_other(any_wave):
    @ck.tile_kernel
    def kernel(x, y, i, j):
        store(y, ck.load_tile(whole(ck.make_naive_tensor_view(x)[i, j]), fill=-1))

    x, y = small_integers(np.random.default_rng(0), (2, 3, *TILE), np.float32), np.zeros(TILE, "f")
    for i, j in ((1, 2), (0, 3), (-1, 1)):
        kernel[1](x, y, i, j)
        assert (y == (x[i, j] if (i, j) == (1, 2) else -1)).all()


def test_a_flat_array_takes_lengths_and_strides_and_keeps_its_end(one_target):
    @ck.tile_kernel
    def kernel(x, y, pitch):
        store(y, ck.load_tile(whole(ck.make_naive_tensor_view(x, TILE[::-1], (pitch, 1)).T)))

    memory, y = np.arange(1, 1000, dtype=np.float32), np.zeros(TILE, np.float32)
    kernel[1](memory[:600], y, 20)
    expected = 1 + np.arange(16)[:, None] + 20 * np.arange(32)
    assert np.array_equal(y, np.where(expected <= 600, expected, 0))


def test_a_view_may_take_another_type_of_its_size(one_target):
    @ck.tile_kernel
    def kernel(x, *, dtype):
        ck.store_scalar(ck.make_naive_tensor_view(x).view(dtype), 0, 1.0)

    x = np.zeros(1, np.uint32)
    kernel[1](x, dtype=ck.float32)
    assert x[0] == 0x3F800000
    with pytest.raises(ck.TileError, match="as float16, of another size"):
        kernel[1](x, dtype=ck.float16)


def test_a_promise_covers_leading_indices_but_not_padding():
    @ck.tile_kernel
    def kernel(x, y, i):
        pads = [ck.make_pad_transform(length, 1, 1) for length in x.shape[1:]]
        padded = ck.transform_tensor_view(ck.make_naive_tensor_view(x)[i], pads, [0, 1], [0, 1])
        store(
            y, ck.load_tile(ck.make_tile_window(padded, TILE, (0, 0), rows(TILE), in_bounds=True))
        )

    x, y = np.ones((3, 14, 30), np.float32), np.ones(TILE, np.float32)
    with ck.simulate("gfx942"):
        kernel[1](x, y, 1)
        assert np.array_equal(y, np.pad(x[1], 1))
        with pytest.raises(ck.TileError, match="index is outside, despite `in_bounds`"):
            kernel[1](x, y, 3)


@ck.tile_kernel
def patches_kernel(x, y, taps, start, step):
    """Row i of the view is the `taps` padded rows of x from i on, end to end."""
    length, channels = x.shape
    view = ck.make_naive_tensor_view(x)
    keep = ck.make_pass_through_transform
    view = ck.transform_tensor_view(
        view, [ck.make_pad_transform(length, 2, 2), keep(channels)], [0, 1], [0, 1]
    )
    slide = ck.make_embed_transform((length, taps), (1, 1))
    view = ck.transform_tensor_view(view, [slide, keep(channels)], [0, 1], [(0, 1), 2])
    merge = ck.make_merge_transform((taps, channels))
    view = ck.transform_tensor_view(view, [keep(length), merge], [0, (1, 2)], [0, 1])
    source, result = whole(view, (0, start)), ck.make_naive_tensor_view(y)
    for i in range(y.shape[0]):
        ck.store_tile(whole(result[i]), ck.load_tile(source))
        source = ck.move_tile_window(source, (0, step))


@pytest.mark.parametrize(
    "channels, start, step", [(8, 0, 32), (24, 0, 32), (7, 3, 11), (20, 96, -48), (1, -5, 2)]
)
def test_a_window_moves_through_merged_dimensions(any_wave, channels, start, step):
    x = small_integers(np.random.default_rng(0), (13, channels), np.float32)
    y = np.full((5, *TILE), np.nan, np.float32)
    patches_kernel[1](x, y, 5, start, step)
    padded = np.pad(x, [(2, 2), (0, 0)])
    patches = np.pad([padded[i : i + 5].ravel() for i in range(13)], [(0, 3), (200, 200)])
    for i, tile in enumerate(y):
        assert np.array_equal(tile, patches[:, 200 + start + i * step :][:, :32])


def test_no_descriptor_call_or_scratch_array_is_left(target):
    x, y = np.zeros((13, 24), np.float32), np.zeros((5, *TILE), np.float32)
    asm = patches_kernel.compile(x, y, 5, 0, 32, target=target).asm
    assert not re.search(r"s_swappc|\bcall\b|scratch_(load|store)|\.local|flat_load", asm)
    assert not re.search(r"private_segment_fixed_size:? [1-9]", asm)


def test_moving_does_not_divide_again_and_stays_wide():
    x, y = np.zeros((13, 24), np.float32), np.zeros((5, *TILE), np.float32)
    asm = patches_kernel.compile(x, y, 5, 0, 32, target="gfx942").asm
    before, loop = asm.split("Loop Header")
    assert "mul_hi" in before and not re.search("mul_hi|v_rcp", loop)
    assert set(re.findall(r"buffer_load_(\w+)", loop)) == {"dwordx4"}


@pytest.mark.parametrize("seed", range(8))
def test_the_index_algebra_agrees_with_integers(one_target, seed):
    def expressions(t, n):
        rng, found = np.random.default_rng(seed), [t, n, t * 8 + 3, n * 4 + t % 4]
        for _ in range(60):
            a, b = (found[i] for i in rng.integers(len(found), size=2))
            k = int(rng.choice([2, 3, 4, 6, 8, 16, 32]))
            found.append(
                [
                    lambda a, b, k: a + b - k,
                    lambda a, b, k: a % 64 * k + b % k,
                    lambda a, b, k: a // k,
                    lambda a, b, k: (a - b) % k,
                    lambda a, b, k: a ^ (b % k * 2),
                    lambda a, b, k: a % 16 * (b % 8),
                    lambda a, b, k: a // (b % 4 * 4 + 4),
                ][rng.integers(7)](a, b, k)
            )
        return found

    @ck.tile_kernel
    def kernel(out, n):
        t = ck.thread_id().but(facts=Facts(0, 63))
        for row, index in enumerate(expressions(Index.of(t), Index.of(n))):
            ck.store_scalar(out, (row, t), emit(index))

    for n in (48, -7):
        out = np.zeros((64, 64), np.int32)
        kernel[1, 64](out, n)
        assert np.array_equal(out, expressions(np.arange(64), np.full(64, n)))


@ck.tile_kernel
def gather_kernel(x, indices, y, z, *, axis):
    shape = rows(TILE)
    picks = load(indices, shape if indices.ndim == 2 else shape.reduced(1 - axis))
    tile = ck.load_tile(ck.make_gather_window(window(x, TILE), picks, axis), shape, fill=-1)
    store(y, tile)
    ck.store_tile(ck.make_gather_window(window(z, TILE), picks, axis), tile)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.int8])
@pytest.mark.parametrize("axis, each", [(0, False), (1, False), (0, True)])
def test_gathers_fill_and_scatters_drop_what_is_outside(any_wave, axis, each, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 99, (40, 32) if axis == 0 else (16, 40)).astype(np.float32)
    picks = np.stack([rng.permutation(50)[: TILE[axis]] - 5 for _ in range(32)], 1)
    picks[0] = 2**32 + 3 if dtype == np.int64 else -100
    indices = (picks if each else picks[:, 0]).astype(dtype)
    y, z = np.zeros(TILE, np.float32), np.zeros_like(x)
    gather_kernel[1](x, indices, y, z, axis=axis)

    where = list(np.indices(TILE))
    where[axis] = np.broadcast_to(picks if each else np.expand_dims(picks[:, 0], 1 - axis), TILE)
    inside = (where[axis] >= 0) & (where[axis] < 40)
    at = tuple(w[inside] for w in where)
    assert np.array_equal(y[inside], x[at]) and (y[~inside] == -1).all()
    assert np.array_equal(z[at], x[at]) and np.count_nonzero(z) == inside.sum()


def test_one_index_for_all_repeats_one_column(one_target):
    @ck.tile_kernel
    def kernel(x):
        fourth = ck.make_gather_window(window(x, TILE), ck.full(rows(TILE), 4, ck.int32), axis=1)
        tile = ck.load_tile(fourth, rows(TILE))
        ck.block_sync()
        store(x, tile)

    x = np.tile(np.arange(32, dtype=np.float32), (16, 1))
    kernel[1](x)
    assert (x == 4).all()


def test_gathered_rows_are_still_read_wide():
    x, indices = np.zeros(TILE, np.float32), np.zeros(16, np.int32)
    assert (
        "buffer_load_dwordx4"
        in gather_kernel.compile(x, indices, x, x, axis=0, target="gfx942").asm
    )


def test_a_view_may_be_chosen_at_run_time(one_target):
    @ck.tile_kernel
    def kernel(x, y, first):
        view = ck.make_naive_tensor_view(x) if first else ck.make_naive_tensor_view(y)
        ck.store_tile(whole(view), ck.full(rows(TILE), 1, x.dtype))

    x, y = np.zeros(TILE, np.float32), np.zeros((9, 31), np.float32)
    kernel[1](x, y, False)
    assert y.all() and not x.any()
    x.flags.writeable = False
    with pytest.raises(ck.TileError, match="read-only"):
        kernel[1](x, y, True)


def gathering_by_floats(x):
    ck.make_gather_window(window(x, TILE), load(x, rows(TILE)))  # here


def placing_at_a_float(x):
    ck.make_tile_window(ck.make_naive_tensor_view(x), TILE, (x.shape[0] / 2, 0))  # here


def sizing_at_run_time(x):
    ck.make_tile_window(ck.make_naive_tensor_view(x), x.shape, (0, 0))  # here


def windowing_an_array(x):
    ck.make_tile_window(x, TILE, (0, 0))  # here


def missing_a_dimension(x):
    ck.make_tile_window(ck.make_naive_tensor_view(x), (16,), (0,))  # here


@pytest.mark.parametrize(
    "body, pattern",
    [
        (gathering_by_floats, r"indices must be integers.*astype\(int32\)"),
        (placing_at_a_float, "origin must be integers.*`//`"),
        (sizing_at_run_time, "JIT-time value is needed.*keyword-only"),
        (windowing_an_array, "expected a view.*make_naive_tensor_view"),
        (missing_a_dimension, "must have 2 items"),
    ],
)
def test_refusals(body, pattern):
    with refused(pattern, body):
        ck.tile_kernel(body).compile(np.zeros(TILE, np.float32), target="gfx942")


def test_a_key_that_may_flip_any_bit_leaves_a_negative_constant_alone(one_target):
    @ck.tile_kernel
    def kernel(out, column, key):
        ck.store_scalar(out, 0, int(emit((Index.of(column) - 8) ^ Index.of(key))))

    out = np.zeros(1, np.int64)
    kernel[1](out, 9, 3)
    assert out[0] == 2
