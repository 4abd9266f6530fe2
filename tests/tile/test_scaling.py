"""Conversions of whole tiles, with and without a scale, against NumPy and `ml_dtypes`."""

import re

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.dtypes import bit_width, value_range
from cktile_jit.intrinsics.casts import EXACT_IN_HALVES
from tests.intrinsics import test_casts
from tests.intrinsics.harness import assert_same, every_value
from tests.tile.harness import load, store, window

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FP4, E4M3, E5M2, POWER = ck.float4_e2m1fn, ck.float8_e4m3fn, ck.float8_e5m2, ck.float8_e8m0fnu
WIDE = ck.float16, ck.bfloat16, ck.float32


def a_row_each(columns, rows=64):
    return ck.named_distribution([{"row": rows}, {"run": columns}], [["row"]], ["run"])


@ck.tile_kernel
def by_rows(x, scales, first, second, third, *, function, columns, blocks, results):
    def own(array, columns):
        return window(array, (64, columns), (64 * ck.block_id(0), 0), a_row_each(columns))

    tile, scale = ck.load_tile(own(x, columns)), ck.load_tile(own(scales, blocks))
    for out in (first, second, third)[:results]:
        result = function(tile, scale, out.dtype)
        ck.store_tile(own(out, result.lengths[1]), result)


def run(target, function, x, dtypes, columns=None, scales=None):
    """The results for each of `dtypes`, and the kernel."""
    scales = np.ones((len(x), 1), POWER) if scales is None else scales
    outs = [np.zeros((len(x), columns or x.shape[1]), dtype) for dtype in dtypes]
    options = {"function": function, "columns": x.shape[1], "blocks": scales.shape[1]}
    with ck.simulate(target) as simulation:
        by_rows[ck.ceil_div(len(x), 64)](x, scales, *(outs * 3)[:3], results=len(outs), **options)
    return outs, simulation.launches[0].kernel


def every_byte(columns):
    """Each at each place of a row, with ever other neighbours."""
    rng = np.random.default_rng(0)
    return np.stack([rng.permutation(256) for _ in range(columns)], 1).astype(np.uint8)


def elements(octets, dtype):
    if bit_width(dtype) == 4:
        octets = np.stack([octets & 15, octets >> 4], -1).reshape(len(octets), -1)
    return octets.view(dtype)


def assert_equal(got, exact, label=""):
    assert_same(got.ravel(), exact.astype(got.dtype).ravel(), f"{label} to {got.dtype}")


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "sm_80", "sm_90"])
@pytest.mark.parametrize("source", EXACT_IN_HALVES, ids=str)
def test_every_bit_pattern_widens_exactly(target, source):
    x = every_byte(4)
    wanted = elements(x, source).astype(np.float32)
    outs, _ = run(target, lambda x, _, to: x.view(source).astype(to), x, WIDE, wanted.shape[1])
    for out in outs:
        assert_equal(out, wanted)


@pytest.mark.parametrize("target", ["gfx950", "gfx1201", "sm_80"])
@pytest.mark.parametrize("source", [ck.int4, FP4, E4M3], ids=str)
def test_odd_runs_of_unpacked_elements_widen_too(target, source):
    def widened(x, _, dtype):  # The high half of a 4-bit element's byte is not zero here.
        codes = x.astype(ck.uint4) if bit_width(source) == 4 else x
        return codes.view(source).astype(dtype)

    x = every_byte(3)
    for out in run(target, widened, x, WIDE)[0]:
        assert_equal(out, (x & (1 << bit_width(source)) - 1).view(source).astype(np.float32))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(("target", "dtypes"), [("gfx950", [FP4]), ("sm_90", [E4M3, E5M2])])
def test_saturating_instructions_round_as_ml_dtypes_does(target, dtypes, saturate):
    values = np.append(every_value(ck.bfloat16).astype(np.float32), np.float32([0] * 8))
    beside = [np.nextafter(values[::4], np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([values, *beside])
    x = x[: len(x) // 8 * 8].reshape(-1, 8)
    outs, _ = run(target, lambda x, _, to: x.astype(to, saturate=saturate), x, dtypes)
    for out in outs:
        assert_equal(out, test_casts.expected(x, out.dtype, saturate))


@pytest.mark.parametrize("target", ["gfx950", "gfx1100"])
@pytest.mark.parametrize("source", [FP4, E4M3, E5M2], ids=str)
def test_every_value_is_dequantised_with_every_power_of_two(target, source):
    x = np.tile(np.arange(256, dtype=np.uint8), 256).reshape(-1, 8)
    scales = np.repeat(every_value(POWER), 32)[:, None]
    wanted = elements(x, source).astype(np.float64) * scales.astype(np.float64)
    outs, kernel = run(
        target,
        lambda x, s, to: ck.dequantise(x.view(source), s, to),
        x,
        WIDE,
        wanted.shape[1],
        scales,
    )
    for out in outs:
        assert_equal(out, wanted.astype(np.float32))
    assert target != "gfx950" or not re.search(r"v_(pk_)?mul_f32", kernel.asm)


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
@pytest.mark.parametrize("scale_type", [POWER, ck.float16], ids=str)
def test_blocks_are_quantised_to_the_nearest_finite_value(target, scale_type):
    rng = np.random.default_rng(0)
    scales = rng.permuted(np.tile(every_value(POWER), 2)).reshape(256, 2)
    scales = scales if scale_type == POWER else rng.uniform(0.1, 9, (256, 2)).astype(scale_type)
    spread = scales.astype(np.float32).repeat(4, 1)
    x = (rng.integers(-40, 40, (256, 8)) / 4 * 16.0 ** rng.integers(-1, 3, (256, 1))) * spread
    x = x.astype(np.float32)
    x[::7, 3], x[::9, 4], x[::11, 5] = np.inf, -np.inf, np.nan
    outs, _ = run(target, ck.quantise, x, [FP4, E4M3, ck.int4], scales=scales)
    for out in outs:
        quotient = np.clip(x / spread, *value_range(out.dtype))
        if out.dtype != E4M3:
            quotient = np.nan_to_num(np.rint(quotient) if out.dtype == ck.int4 else quotient)
        wanted = quotient.astype(out.dtype)
        np.testing.assert_array_equal(out.astype(np.float32), wanted.astype(np.float32))


@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
@pytest.mark.parametrize(
    ("source", "scale_type", "blocks"),
    [(ck.int8, ck.float16, 2), (ck.int8, ck.bfloat16, 1), (E4M3, POWER, 8), (E4M3, POWER, 4)],
    ids=str,
)
def test_a_scale_stands_for_a_block(target, source, scale_type, blocks):
    x = every_byte(8).view(source)
    scales = np.random.default_rng(0).uniform(0.01, 9, (256, blocks)).astype(scale_type)
    for out in run(target, ck.dequantise, x, WIDE, scales=scales)[0]:
        assert_equal(out, x.astype(np.float32) * scales.astype(np.float32).repeat(8 // blocks, 1))


@ck.tile_kernel
def unpack(x, out, *, source, order):
    tile = load(x, a_row_each(16)).view(source).astype(out.dtype)
    if order == "across":
        tile = tile.reshape(64, 4, 2, 4).transpose(0, 1, 3, 2).reshape(64, 32)
    store(out, tile)


@pytest.mark.parametrize(
    ("target", "source", "result", "order", "limit"),
    [
        ("gfx942", ck.uint4, ck.float16, "across", 9),
        ("gfx1100", ck.uint4, ck.float16, "across", 9),
        ("gfx1100", ck.int4, ck.float16, "natural", 14),
        ("gfx1201", ck.uint4, ck.bfloat16, "across", 15),
        ("gfx1201", FP4, ck.bfloat16, "across", 15),
        ("gfx950", FP4, ck.bfloat16, "natural", 4),
    ],
    ids=str,
)
def test_a_word_of_nibbles_takes_few_instructions(target, source, result, order, limit):
    def count(source, result, order):
        arrays = np.zeros((64, 16), np.uint8), np.zeros((64, 32), result)
        kernel = unpack.compile(*arrays, source=source, order=order, target=target)
        assert not kernel.report().fallbacks
        return len(re.findall(r"^\s+v_", kernel.asm, re.MULTILINE))

    addresses_and_constants = 20
    assert count(source, result, order) <= 4 * limit + addresses_and_constants


def test_a_conversion_in_software_is_reported_with_its_line():
    def narrowed(x, _, dtype):
        return x.astype(dtype)

    x = np.ones((64, 8), np.float32)
    ((reason, where),) = run("gfx942", narrowed, x, [E4M3])[1].report().fallbacks
    assert "gfx942 has no instruction that rounds to float8_e4m3fn" in reason
    assert narrowed.__code__.co_firstlineno + 1 in [each.line for each in where]
    assert not run("gfx950", narrowed, x, [E4M3])[1].report().fallbacks


@pytest.mark.parametrize(
    ("function", "dtype", "blocks", "message"),
    [
        (ck.quantise, E4M3, 3, r"lengths divide \(64, 8\), but it is a 64x3 tile"),
        (ck.quantise, ck.float32, 1, "a type of 4 to 16 bits, not float32"),
        (ck.dequantise, ck.int32, 1, "a float of 16 bits or more, not int32"),
    ],
)
def test_what_cannot_be_scaled_is_refused(function, dtype, blocks, message):
    with pytest.raises(ck.TileError, match=message):
        run(
            "gfx950", function, np.ones((64, 8), E4M3), [dtype], scales=np.ones((64, blocks), POWER)
        )
