import re

import ml_dtypes
import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import refused
from tests.tile.harness import (
    POISON,
    load,
    random_distribution,
    random_factors,
    random_thread_primes,
    random_view,
    rows,
    small_integers,
    store,
    window,
)

DTYPES = [np.float16, np.float32, np.int8, np.float64, ml_dtypes.bfloat16, np.uint16]


@ck.tile_kernel
def shift_kernel(x, y, whole, shift, *, distribution, fill):
    """Loads at an origin; stores what it saw both at that origin and whole."""
    origin = (shift,) * x.ndim
    tile = ck.load_tile(window(x, distribution.lengths, origin), distribution, fill=fill)
    ck.store_tile(window(y, distribution.lengths, origin), tile)
    store(whole, tile)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("target", ["gfx942", "sm_90"], indirect=True)
def test_any_distribution_strides_size_and_origin(target, seed):
    rng = np.random.default_rng(seed)
    distribution = random_distribution(rng, random_factors(rng), random_thread_primes(rng))
    lengths, dtype = distribution.lengths, DTYPES[seed % len(DTYPES)]
    shift, fill = int(rng.choice([0, 0, 16, -16, 1, -3])), int(rng.choice([0, 5]))
    shape = [max(n + max(shift, 0) + rng.choice([0, 0, -1, -5, 16]), 1) for n in lengths]
    x, y = random_view(rng, shape, dtype), random_view(rng, shape, dtype)
    x[...] = rng.integers(1, 50, shape)
    whole = np.zeros(lengths, dtype)
    shift_kernel[1](x, y, whole, shift, distribution=distribution, fill=fill)

    margin = 16 + max(lengths)
    padded = np.pad(x.astype(float), margin, constant_values=fill)
    seen = padded[tuple(slice(margin + shift, margin + shift + n) for n in lengths)]
    assert np.array_equal(whole.astype(float), seen)
    covered = tuple(slice(max(shift, 0), max(shift + n, 0)) for n in lengths)
    assert np.array_equal(y[covered], x[covered])
    assert np.count_nonzero(y.base != POISON) == x[covered].size


@ck.tile_kernel
def copy_kernel(x, y, *, lengths=(16, 64)):
    origin = (ck.block_id(0) * lengths[0], 0)
    tile = ck.load_tile(window(x, lengths, origin, rows(lengths, 2, x.dtype)))
    ck.store_tile(window(y, lengths, origin), tile)


def test_a_broadcast_array_and_an_empty_one(any_wave):
    row, y = np.arange(64, dtype=np.float32), np.ones((16, 64), np.float32)
    copy_kernel[1](np.broadcast_to(row, (16, 64)), y)
    assert (y == row).all()
    copy_kernel[1](np.ones((16, 0), np.float32), y)
    assert not y.any()


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.int4, ml_dtypes.float8_e5m2])
def test_narrow_types_are_copied(any_wave, dtype):
    x = small_integers(np.random.default_rng(0), (15, 64), dtype)
    y = np.zeros_like(x)
    copy_kernel[1](x, y)
    assert np.array_equal(x, y)


@pytest.mark.parametrize("pitch", [2**27 - 64, 2**27 + 64, 2**28 + 2**26])
@pytest.mark.parametrize("backwards", [False, True])
def test_offsets_past_two_and_four_gibibytes(pitch, backwards):
    """Untouched pages of `zeros` cost no memory."""
    x, y = (np.zeros((17, pitch), np.int8)[:: -1 if backwards else 1, :64] for _ in range(2))
    x[...] = small_integers(np.random.default_rng(0), x.shape, np.int8)
    with ck.simulate("gfx942"):
        copy_kernel[2](x, y)
    assert np.array_equal(x, y)


@pytest.mark.parametrize(
    "array, width, edge_width, why",
    [
        (np.zeros((16, 64), np.float16), 8, 8, "at most 16 bytes"),
        (np.zeros((16, 68), np.float16)[:, :64], 4, 4, "not multiples of 16 bytes"),
        (np.zeros((16, 64), np.float16)[:, :62], 8, 2, "at most 16 bytes"),
        (np.zeros((16, 128), np.float16)[:, ::2], 1, 1, "not neighbours in memory"),
    ],
)
def test_traits_tell_the_width_and_why(array, width, edge_width, why):
    found = []

    @ck.tile_kernel
    def kernel(x):
        found.append(ck.load_store_traits(window(x, (16, 64)), rows((16, 64), 2, x.dtype)))

    kernel.compile(array, target="gfx942")
    (traits,) = found
    assert (traits.vector_width, traits.access_count) == (width, 8 // width)
    assert traits.edge_width == edge_width and why in traits.limit
    mnemonic = {8: "dwordx4", 4: "dwordx2", 1: "ushort"}[width]
    assert f"buffer_load_{mnemonic}" in copy_kernel.compile(array, array, target="gfx942").asm


@ck.tile_kernel
def walk_kernel(x, y, *, step, in_bounds):
    shape = rows((16, 64), 2, x.dtype)
    source = window(x, shape.lengths, (0, 0), shape, in_bounds=in_bounds)
    total = 0
    for _ in range(x.shape[1] // 128):
        total += ck.load_tile(source)
        source = ck.move_tile_window(source, (0, step))
    store(y, total)


def test_a_window_that_moves_in_a_loop_stays_as_wide_as_its_step_allows(one_target):
    x = small_integers(np.random.default_rng(0), (16, 512), np.float32)
    y = np.zeros((16, 64), np.float32)
    for step, load_of in ((64, "dwordx4"), (2, "dwordx2"), (3, "dword")):
        walk_kernel[1](x, y, step=step, in_bounds=False)
        assert np.array_equal(y, sum(x[:, i * step : i * step + 64] for i in range(4)))
        asm = walk_kernel.compile(x, y, step=step, in_bounds=False, target="gfx942").asm
        assert set(re.findall(r"buffer_load_(\w+)", asm)) == {load_of}


def test_a_promise_removes_the_checks_and_the_simulator_holds_you_to_it():
    x, y = np.ones((16, 512), np.float32), np.zeros((16, 64), np.float32)
    checked, promised = (
        walk_kernel.compile(x, y, step=64, in_bounds=p, target="gfx942").asm for p in (False, True)
    )
    assert promised.count("v_cndmask") < checked.count("v_cndmask")
    with ck.simulate("gfx942"):
        walk_kernel[1](x, y, step=64, in_bounds=(False, True))
        assert (y == 4).all()
        with pytest.raises(ck.TileError, match="leaves its view along dimension 1"):
            walk_kernel[1](x, y, step=152, in_bounds=(False, True))


@ck.tile_kernel
def transpose_kernel(x, y, *, side, through_lds, lengths=(64, 32)):
    operand = np.dtype(np.float16 if x.dtype.itemsize > 1 else np.int8)
    accumulator = np.float32 if operand == np.float16 else np.int32
    mma = ck.WaveWiseMma(operand, operand, accumulator, (16, 16, 64), waves=(2, 2))
    source = window(x, lengths)
    if through_lds:
        source = ck.make_lds_view(lengths, x.dtype, swizzle=True)
        ck.store_tile(source, load(x, rows(lengths, 4, x.dtype)))
        ck.block_sync_lds()
    store(y, ck.load_tile_transpose(source, getattr(mma, side)))


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float32])
@pytest.mark.parametrize("through_lds", [True, False])
def test_load_tile_transpose_gives_the_same_tile_everywhere(target, dtype, through_lds):
    for shape in ((64, 32), (48, 16)):
        x = np.random.default_rng(0).integers(1, 100, shape).astype(dtype)
        y = np.ones((32, 64), dtype)
        transpose_kernel[1](x, y, side="b", through_lds=through_lds)
        assert np.array_equal(y, np.pad(x.T, [(0, 32 - shape[1]), (0, 64 - shape[0])]))


@pytest.mark.parametrize(
    "name, dtype, through_lds, mnemonic",
    [
        ("gfx950", np.float16, True, "ds_read_b64_tr_b16"),
        ("gfx950", np.int8, True, "ds_read_b64_tr_b8"),
        ("gfx1201", np.float16, False, "global_load_tr_b128"),
        ("gfx1201", np.int8, False, "global_load_tr_b64"),
        ("sm_90", np.float16, True, "x4.trans"),
        ("gfx942", np.float16, True, None),
    ],
)
def test_transposing_loads_are_used_or_their_lack_is_reported(name, dtype, through_lds, mnemonic):
    x = np.zeros((64, 64), dtype)
    built = transpose_kernel.compile(x, x, side="a", through_lds=through_lds, target=name)
    reasons = [fallback.reason for fallback in built.staged.fallbacks]
    assert mnemonic in built.asm and not reasons if mnemonic else "one element" in reasons[0]


@pytest.mark.parametrize("target", ["gfx950", "gfx942"], indirect=True)
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
@pytest.mark.parametrize("lanes", [16, 32, 64])
def test_the_windows_own_distribution_may_address_a_transposing_load(target, dtype, lanes):
    """Quads of `lanes`, stacked until they fill a wave, twice over in each lane."""
    quad = ck.DefaultTranspose(dtype).quad_input_encoding(lanes)
    outer = ck.tile_distribution_encoding((), ((2, 64 // lanes), ()), ((1,),), ((1,),), (1,), (0,))
    addressing = ck.make_embed_tile_distribution_encoding(outer, quad)
    lengths = ck.make_static_tile_distribution(addressing).lengths

    @ck.tile_kernel
    def kernel(x, y):
        lds = ck.make_lds_view(lengths, x.dtype)
        ck.store_tile(lds, ck.load_tile(window(x, lengths), addressing))
        tile = ck.load_tile_transpose(ck.make_tile_window(lds, lengths, (0, 0), addressing))
        traits = ck.OutputTileDistributionTraits(addressing, x.dtype)
        assert tile.distribution.encoding == traits.transposed_encoding
        store(y, tile)

    x = np.random.default_rng(0).integers(-99, 99, lengths).astype(dtype)
    y = np.zeros(lengths[::-1], dtype)
    kernel[1](x, y)
    assert np.array_equal(y, x.T)
    assert kernel.compile(x, y).asm.count("_tr_b") == 2 * (target.name == "gfx950")


def storing_fractions_as_integers(x):
    halves = ck.tile_indices(rows((16, 64)))[0] * 0.5
    ck.store_tile(ck.make_lds_view((16, 64), ck.int32), halves)  # here


def storing_another_type(x):
    store(x, load(x, rows((16, 64))).astype(ck.float16))  # here


def storing_another_shape(x):
    ck.store_tile(window(x, (16, 32)), load(x, rows((16, 64))))  # here


def loading_without_a_distribution(x):
    ck.load_tile(window(x, (16, 64)))  # here


def filling_with_what_the_type_lacks(x):
    lds = ck.make_lds_view((16, 64), ck.float8_e4m3fnuz)
    ck.load_tile(lds, rows((16, 64)), fill=-np.inf)  # here


def loading_a_view(x):
    ck.load_tile(ck.make_naive_tensor_view(x), rows((16, 64)))  # here


def transposing_the_wrong_way(x):
    ck.load_tile_transpose(window(x, (16, 64)), rows((16, 64)))  # here


def using_too_many_threads(x):
    ck.full(ck.named_distribution(hs=({"t": 2048},), ps=(("t",),), ys=()), 0, x.dtype)  # here


@pytest.mark.parametrize(
    "body, pattern",
    [
        (storing_another_type, r"tile of float16 in a .* view of float32.*astype\(float32\)"),
        (storing_fractions_as_integers, "cannot store .* float64 in .* int32"),
        (storing_another_shape, r"\(16, 32\).*\(16, 64\)"),
        (loading_without_a_distribution, "has no distribution"),
        (filling_with_what_the_type_lacks, "cannot hold the fill value.*-inf.*nan"),
        (loading_a_view, "expected a window.*make_tile_window"),
        (transposing_the_wrong_way, r"has lengths \(64, 16\)"),
        (using_too_many_threads, "too many threads.*2048.*1024"),
    ],
)
def test_refusals(body, pattern):
    with refused(pattern, body):
        ck.tile_kernel(body).compile(np.zeros((16, 64), np.float32), target="gfx942")
