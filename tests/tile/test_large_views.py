"""Slices and windows of large arrays, and gathers, go through buffers and straight to LDS."""

import mmap

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime.arguments import broken_assumptions, read_arguments, specialise
from tests.tile.harness import store


@pytest.fixture(scope="module")
def experts():
    array = np.zeros((160, 2048, 7168), np.float16)  # 4.4 GiB, of which little is touched.
    array[159, :64, :64] = np.arange(4096).reshape(64, 64) % 999
    return array


def far_apart(rows, columns, dtype):
    """Zeros whose rows lie just under 4 MiB apart, in small pages."""
    stride, size = 2**22 - 16, np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, rows * stride, mmap.MAP_PRIVATE)
    return np.ndarray((rows, columns), dtype, memory, strides=(stride, size))


def through_lds(source, out):
    lds = ck.make_lds_view(source.lengths, source.dtype, swizzle=True)
    ck.async_load_tile(lds, source)
    ck.async_load_wait()
    ck.block_sync_lds()
    store(out, ck.load_tile(lds, source.distribution))


@ck.tile_kernel
def one_expert(x, chosen, out, *, pick):
    spread = ck.coalesced_distribution((64, 64), x.dtype, 4)
    matrix = pick(ck.make_naive_tensor_view(x), ck.load_scalar(chosen, 0))
    through_lds(ck.make_tile_window(matrix, (64, 64), (0, 0), spread), out)


@pytest.mark.parametrize("index", [159, 160, -1, 2**31 - 1])
@pytest.mark.parametrize("pick", [lambda x, i: x[i], lambda x, i: x.transpose(1, 0, 2)[:, i]])
def test_a_slice_is_rebased_and_still_checked(experts, pick, index):
    out = np.ones((64, 64), np.float16)
    with ck.simulate("gfx950") as run:
        one_expert[1](experts, np.int32([index]), out, pick=pick)
    np.testing.assert_array_equal(out, experts[159, :64, :64] * (index == 159))
    assert not run.launches[0].kernel.report().fallbacks


def test_a_slice_across_the_experts_says_what_would_be_faster(experts):
    out = np.ones((64, 64), np.float16)
    with ck.simulate("gfx942") as run:
        one_expert[1](experts[96:], np.int32([5]), out, pick=lambda x, i: x[:, i])
        one_expert[1](experts[::-1][::-1], np.int32([5]), out.copy(), pick=lambda x, i: x[:, i])
    np.testing.assert_array_equal(out[63], experts[159, 5, :64])
    assert "axes (0,) would not be" in str(run.launches[1].kernel.report().fallbacks)


@ck.tile_kernel
def copy_right(x, row):
    spread = ck.coalesced_distribution((16, 64), x.dtype, 2)
    view = ck.make_naive_tensor_view(x)
    window = ck.make_tile_window(view, (16, 64), (row, 0), spread)
    for _ in range(2):
        ck.store_tile(ck.move_tile_window(window, (0, 128)), ck.load_tile(window))
        window = ck.move_tile_window(window, (0, 64))


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_a_window_of_a_large_matrix_has_a_buffer_of_its_own(target):
    x = far_apart(1200, 256, np.int32)
    x[:, :128] = np.arange(1200 * 128).reshape(1200, 128)
    with ck.simulate(target) as run:
        for row in (-(2**29), -8, 504, 1192, 2**29):
            copy_right[1](x, row)
    copied = np.isin(np.arange(1200), np.r_[:8, 504:520, 1192:1200])
    np.testing.assert_array_equal(x[:, 128:], x[:, :128] * copied[:, None])
    assert not any(launch.kernel.staged.fallbacks for launch in run.launches)
    near, far = read_arguments("kernel", "ab", [x, x[::2]])
    assert "needs strides under" in next(broken_assumptions(specialise(near), far))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_product_of_large_matrices_goes_through_buffers(target):
    x = far_apart(600, 72, np.float16)
    x[...] = np.random.default_rng(0).integers(-2, 3, x.shape)
    with ck.simulate(target) as run:
        np.testing.assert_array_equal(ck.ops.matmul(x.T, x, split_k=1), x.T @ x)
    assert not run.launches[0].kernel.staged.fallbacks


def test_a_large_batch_takes_the_tile_of_its_matrices(experts):
    with ck.dry_run("gfx950") as run:
        ck.ops.matmul(experts, experts[0].T)
    assert run.launches[0].grid == (160 * (2048 // 256) ** 2, 1, 1)


def test_code_for_small_slices_refuses_large_ones(experts):
    small, large = read_arguments("kernel", "ab", [experts, experts.reshape(2, -1, 7168)])
    assert (specialise(small).outer_axes, specialise(large).outer_axes) == ((0,), (0, 1))
    assert "at each index of axes (0,)" in next(broken_assumptions(specialise(small), large))


def test_its_assumption_is_saved(experts, tmp_path):
    out = np.ones((64, 64), np.float16)
    kernel = one_expert.compile(experts, np.int32([0]), out, pick=lambda x, i: x[i], target="sm_90")
    assert ck.load_kernel(kernel.save(tmp_path / "expert")).program.specs == kernel.specs


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(
    "lengths, waves", [((64, 64), 4), ((128, 128), 8), ((32, 64), 1), ((64, 16), 2)]
)
def test_gathered_rows_reach_lds(target, lengths, waves):
    @ck.tile_kernel
    def gather(x, chosen, out):
        spread = ck.coalesced_distribution(lengths, x.dtype, waves)
        view = ck.make_naive_tensor_view
        indices = ck.load_tile(
            ck.make_tile_window(view(chosen), lengths[:1], (0,)), spread.reduced(1)
        )
        window = ck.make_tile_window(view(x), lengths, (0, 0), spread)
        through_lds(ck.make_gather_window(window, indices), out)

    rng = np.random.default_rng(0)
    x = rng.integers(1, 99, (100, lengths[1])).astype(np.float16)
    chosen, out = rng.integers(-5, 105, lengths[0], np.int32), np.ones(lengths, np.float16)
    with ck.simulate(target) as run:
        gather[1](x, chosen, out)
    inside = (chosen >= 0) & (chosen < 100)
    np.testing.assert_array_equal(out, x[chosen % 100] * inside[:, None])
    if target == "gfx950" and lengths[1] >= 64:
        assert "ds_write" not in run.launches[0].kernel.asm


@pytest.mark.parametrize("early", [False, True])
def test_lds_indexed_by_wave_has_no_branch(early):
    @ck.tile_kernel
    def per_wave(x):
        wave = ck.wave_id() if early else None
        spread = ck.named_distribution([{"lane": 64}], [["lane"]])
        ck.full(ck.coalesced_distribution((192,), x.dtype, 3), 0, x.dtype)
        own = ck.make_lds_view((3, 64), x.dtype)[wave if early else ck.wave_id()]
        ck.store_tile(own, ck.full(spread, 1, x.dtype))
        store(x, ck.load_tile(own, spread))

    assert "s_cbranch" not in per_wave.compile(np.zeros(64, np.float32), target="gfx942").asm


def test_an_origin_from_three_minima_is_not_searched_for_lane_by_lane():
    @ck.tile_kernel
    def fetch(x, a, b, c):
        spread = ck.coalesced_distribution((8, 256), x.dtype, 1)
        row = max(min(a, b, c), 1) * 8
        window = ck.make_tile_window(ck.make_naive_tensor_view(x), (8, 256), (row, 0), spread)
        store(x, ck.load_tile(window))

    asm = fetch.compile(np.zeros((8, 256), np.float32), 1, 2, 3, target="gfx942").asm
    assert "s_cbranch_execnz" not in asm
