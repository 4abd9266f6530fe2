"""Loads straight to LDS give what a load and a store would, whatever the windows and the paths."""

import numpy as np
import pytest

import cktile_jit as ck
from tests.tile.harness import load, rows, store, window
from tests.tile.test_lds import TILE, data


@ck.tile_kernel
def copy_with_hint(x, y, *, cache):
    lds = ck.make_lds_view(TILE, x.dtype)
    ck.async_load_tile(lds, window(x, TILE), rows(TILE), cache=cache)
    ck.async_load_wait()
    ck.block_sync_lds()
    store(y, ck.load_tile(lds, rows(TILE)))


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("pitch", "load_name"), [(64, "cp.async.cg"), (65, "ld.volatile")])
def test_a_copy_that_must_bypass_the_cache_does(target, pitch, load_name):
    x, y = data((32, pitch))[:, :64], np.zeros(TILE, np.float32)
    copy_with_hint[1](x, y, cache="bypass")
    assert np.array_equal(x, y)
    assembly = copy_with_hint.compile(x, y, cache="bypass").asm
    assert load_name in assembly and "cp.async.ca" not in assembly


def test_a_copy_refuses_an_unknown_hint(target):
    with pytest.raises(ck.TileError, match="'nonsense' is not a cache hint"):
        copy_with_hint.compile(data(), data(), cache="nonsense")


def test_a_copy_follows_its_destinations_indices(target):
    @ck.tile_kernel
    def kernel(x, order, y):
        lds, lanes = ck.make_lds_view(TILE, x.dtype), rows(TILE)
        whole = ck.make_tile_window(lds, TILE, (0, 0), in_bounds=True)
        scattered = ck.make_gather_window(whole, load(order, lanes.reduced(1)), 0)
        ck.async_load_tile(scattered, window(x, TILE), lanes)
        ck.async_load_wait()
        ck.block_sync_lds()
        store(y, ck.load_tile(lds, lanes))

    x, y = data(), np.zeros(TILE, np.float32)
    kernel[1](x, np.arange(31, -1, -1, dtype=np.int32), y)
    assert np.array_equal(y, x[::-1])


@ck.tile_kernel
def copy_from(x, starts, y, *, start):
    """Each of two waves holds half of the rows, which is not how CDNA's copies share them out."""
    across = ck.get_warp_size() // 16
    digits = [{"wave": 2, "repeat": 16 // across, "row": across}, {"lane": 16, "e": 4}]
    halves = ck.named_distribution(digits, [["wave"], ["row", "lane"]], ["repeat", "e"])
    lds = ck.make_lds_view(TILE, x.dtype)
    ck.async_load_tile(lds, window(x, TILE, (start(starts), 0)), halves)
    ck.async_load_wait()
    ck.block_sync_lds()
    store(y, ck.load_tile(lds, halves))


@ck.tile_function
def counted_by_wave(starts):
    start = 0
    for _ in range(ck.wave_id()):
        start += 40
    return start


@pytest.mark.parametrize(
    "start",
    [
        lambda starts: ck.load_scalar(starts, ck.wave_id()),
        ck.tile_function(lambda starts: 40 if ck.wave_id() else 0),
        counted_by_wave,
        lambda starts: ck.thread_id() // ck.get_warp_size() * 40,
    ],
)
def test_each_wave_copies_its_own_elements_from_its_own_origin(target, start):
    x, y = data((80, 64)), np.zeros(TILE, np.float32)
    copy_from[1](x, np.int32([0, 40]), y, start=start)
    assert np.array_equal(y, np.vstack([x[:16], x[56:72]]))


def test_an_origin_that_the_block_shares_keeps_the_copy_direct():
    def start(starts):
        ck.store_scalar(starts, 2 + ck.wave_id(), 0)
        return ck.load_scalar(starts, ck.block_id())

    built = copy_from.compile(data(), np.zeros(4, np.int32), data(), start=start, target="gfx950")
    assert "ds_write" not in built.asm and " lds\n" in built.asm


def test_strides_may_differ_between_waves(target):
    @ck.tile_kernel
    def kernel(x, direct, plain):
        view = ck.make_naive_tensor_view(x, TILE, (64 * (1 + ck.wave_id()), 1))
        source, lds = ck.make_tile_window(view, TILE, (0, 0)), ck.make_lds_view(TILE, x.dtype)
        ck.async_load_tile(lds, source, rows(TILE))
        ck.async_load_wait()
        ck.block_sync_lds()
        store(direct, ck.load_tile(lds, rows(TILE)))
        store(plain, ck.load_tile(source, rows(TILE)))

    direct, plain = np.zeros((2, *TILE), np.float32)
    kernel[1](np.arange(1, 4097, dtype=np.float32), direct, plain)
    assert plain.all() and np.array_equal(direct, plain)


def test_a_swizzle_follows_an_origin_that_only_its_bounds_fix(target):
    @ck.tile_kernel
    def kernel(x, y):
        lanes = rows((8, 64), 1)
        lds = ck.make_lds_view(TILE, x.dtype, swizzle=True)
        for stage in range(1, 2):
            part = ck.make_tile_window(lds, (8, 64), (8 * stage, 0))
            ck.async_load_tile(part, window(x, (8, 64)), lanes)
        ck.async_load_wait()
        store(y, ck.load_tile(lds[8:16], lanes))

    x, y = np.arange(512, dtype=np.float16).reshape(8, 64), np.zeros((8, 64), np.float16)
    kernel[1](x, y)
    assert np.array_equal(x, y)


@ck.tile_function
def waits_in_either_arm(copy, flag):
    copy(0)
    ck.async_load_commit()
    copy(1)
    if flag:
        ck.async_load_wait(1)
    else:
        ck.async_load_wait(1)
    return 0


@ck.tile_function
def commits_in_a_later_loop(copy, flag):
    for index in range(2):
        copy(index)
    for _ in range(2):
        ck.async_load_commit()
    ck.async_load_wait(1)
    return 1


@pytest.mark.parametrize("script", [waits_in_either_arm, commits_in_a_later_loop])
def test_groups_are_counted_along_the_path_taken(target, script):
    @ck.tile_kernel
    def kernel(x, y, flag):
        lds = ck.make_lds_view((2, *TILE), x.dtype)
        landed = script(lambda i: ck.async_load_tile(lds[i], window(x, TILE), rows(TILE)), flag)
        ck.block_sync_lds()
        store(y, ck.load_tile(lds[landed], rows(TILE)))
        ck.async_load_wait()

    for flag in False, True:
        x, y = data(), np.zeros(TILE, np.float32)
        kernel[1](x, y, flag)
        assert np.array_equal(x, y)
