"""`print` and `assert` in tile kernels."""

import numpy as np
import pytest

import cktile_jit as ck

SMALL = ck.named_distribution(
    hs=({"row": 2}, {"column": 2, "pair": 2}),
    rs={"copy": 16},
    ps=(("copy", "row", "column"),),
    ys=("pair",),
)


def printed(capsys, kernel, grid, *args, block=None):
    with ck.simulate("gfx1201"):
        kernel[grid, block](*args)
    return capsys.readouterr().out.splitlines()


def test_scalars_show_once_for_each_block_in_order(capsys):
    @ck.tile_kernel
    def kernel(scale):
        for step in range(2):
            print(f"step {step}: {scale * ck.block_id(0):.2f}")
        print("do", end="ne\n")

    assert printed(capsys, kernel, 2, 0.5, block=96) == [
        f"block ({block}, 0, 0): {text}"
        for block, value in enumerate(("0.00", "0.50"))
        for text in (f"step 0: {value}", f"step 1: {value}", "done")
    ]


def test_threads_that_differ_or_diverge_are_named(capsys):
    @ck.tile_kernel
    def kernel():
        print("group", ck.thread_id() // 40)
        if ck.thread_id() % 50 < 2:
            print("here")

    assert printed(capsys, kernel, 1, block=64) == [
        "block (0, 0, 0), threads 0-39: group 0",
        "block (0, 0, 0), threads 40-63: group 1",
        "block (0, 0, 0), threads 0-1, 50-51: here",
    ]


def test_a_tile_shows_whole(capsys):
    @ck.tile_kernel
    def kernel(x):
        tile = ck.load_tile(
            ck.make_tile_window(ck.make_naive_tensor_view(x), (2, 4), (0, 0)), SMALL
        )
        print("x =", tile)

    x = np.array([[1, -2.5, 3, 4], [5, 6, np.inf, 8]], ck.bfloat16)
    assert printed(capsys, kernel, 1, x) == [
        "block (0, 0, 0): x =",
        "[[   1 -2.5    3    4]",
        " [   5    6  inf    8]]",
    ]


def test_each_wave_shows_a_tile_of_its_own(capsys):
    @ck.tile_kernel
    def kernel(x):
        layout = ck.named_distribution(hs=({"n": 2},), rs={"r": 16}, ps=(("r", "n"),), ys=())
        ck.full(SMALL, 0, x.dtype)  # Of two waves.
        view = ck.make_naive_tensor_view(x)
        print(ck.load_tile(ck.make_tile_window(view, (2,), (ck.wave_id() * 2,), layout)))

    assert printed(capsys, kernel, 1, np.arange(4), block=64) == [
        "block (0, 0, 0), threads 0-31:",
        "[0 1]",
        "block (0, 0, 0), threads 32-63:",
        "[2 3]",
    ]


def test_a_format_that_does_not_suit_the_value_is_refused(capsys):
    @ck.tile_kernel
    def kernel(scale):
        print(f"{scale:d}")

    with pytest.raises(ck.TileError, match=r"(?s)format code 'd'.*test_printing\.py"):
        printed(capsys, kernel, 1, 0.5, block=32)


@pytest.mark.parametrize("checks", [True, False])
def test_a_failed_assertion_names_its_lane_after_the_prints_before_it(capsys, checks):
    @ck.tile_kernel
    def kernel(limit):
        if ck.thread_id() == 0:
            print("entered")
        assert ck.block_id(1) * 100 + ck.thread_id() < limit, "too far"

    with ck.simulate("gfx1201", checks=checks):
        kernel[(1, 2), 64](164)
        with pytest.raises(ck.TileError, match=r"test_printing\.py:\d+") as error:
            kernel[(1, 2), 64](135)
    assert "assertion failed in block (0, 1, 0), wave 1, lane 3: too far" in str(error.value)
    assert capsys.readouterr().out.count("entered") == 4


@pytest.mark.parametrize("limit, element", [(2.5, "[0, 3]: 3.0"), (5.5, "[1, 2]: 6.0")])
def test_an_assertion_quotes_values_and_names_a_tiles_element(limit, element):
    @ck.tile_kernel
    def kernel(x, limit):
        window = ck.make_tile_window(ck.make_naive_tensor_view(x), (2, 4), (0, 0))
        for scale in (0, 1):
            tile = ck.load_tile(window, SMALL) * scale
            assert (tile < limit) | (tile > limit + 1), f"{tile:.1f} is just past {limit}"

    with ck.simulate("gfx1201"), pytest.raises(ck.TileError) as error:
        kernel[1](np.arange(8, dtype=np.float16).reshape(2, 4), limit)
    assert error.value.message.endswith(f"at element {element} is just past {limit}")


def test_any_part_of_a_tile_can_be_printed(capsys):
    @ck.tile_kernel
    def kernel(x):
        tile = ck.load_tile(
            ck.make_tile_window(ck.make_naive_tensor_view(x), (2, 4), (0, 0), SMALL)
        )
        corner = tile[-1, 3]
        for _ in range(x.shape[0] - 1):
            print(tile[0, 1], f"{corner:.2f}")
        print(tile[1, 1::2])

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    lines = printed(capsys, kernel, 1, x)
    assert lines == ["block (0, 0, 0): 1.0 7.00", "block (0, 0, 0):", "[5.0 7.0]"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x + 1,
        lambda x: x > 1,
        lambda x: x.item(),
        lambda x: ck.block_tile_reduce(x, ck.add),
    ],
)
def test_a_part_across_lanes_has_no_other_use(use):
    @ck.tile_kernel
    def kernel():
        part = ck.full(SMALL, 1, ck.float32)[1, 2]
        print(part, use(part))

    with pytest.raises(ck.TileError, match=r"cuts across lanes: .* convert_tile"):
        kernel.compile(target="gfx1201")
