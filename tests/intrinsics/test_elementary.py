import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from cktile_jit.dtypes import bfloat16, float16, float32, float64
from cktile_jit.intrinsics.arithmetic import elementwise
from tests.intrinsics.harness import assert_same, evaluate, every_value, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMPYS = ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sin", "cos", "tan")
REFERENCES = {
    **{name: getattr(np, name) for name in NUMPYS},
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float64)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30, np.inf, -np.inf, np.nan]


def samples(dtype):
    if dtype.itemsize == 2:
        return every_value(dtype)
    rng = np.random.default_rng(0)
    spreads = [rng.uniform(-size, size, 8000) for size in (1, 7, 110, 1100, 3e4, 3e8)]
    near_one, near_zeros = 1 + rng.normal(0, 1e-4, 1000), np.arange(1, 20000) * (np.pi / 2)
    numbers = np.concatenate([SPECIAL, *spreads, near_one, near_zeros]).astype(dtype)
    return np.concatenate([numbers, random_bits(dtype, 30000)])


def worst_error(got, exact):
    """In units in the last place. Zeros, infinities and NaNs must be just as NumPy has them."""
    rounded = exact.astype(got.dtype)
    special = ~np.isfinite(exact) | (exact == 0) | (np.isinf(got) & (got == rounded))
    assert_same(got[special], rounded[special])
    size = np.abs(rounded[~special])
    unit = size.astype(exact.dtype) - np.nextafter(size, -np.ones_like(size)).astype(exact.dtype)
    return np.max(np.abs(got[~special].astype(exact.dtype) - exact[~special]) / unit)


@pytest.mark.parametrize(
    ("target", "dtype", "limit"),
    [
        ("gfx90a", float16, 1.01),
        ("gfx90a", bfloat16, 1.01),
        ("gfx90a", float32, 4),
        ("sm_80", float32, 4),
        ("gfx90a", float64, 4),
    ],
    ids=str,
)
def test_functions_are_within_a_few_units_in_the_last_place(target, dtype, limit):
    x = samples(dtype)
    results = evaluate([(elementwise(name, dtype), x) for name in REFERENCES], target)
    wide = x.astype(float64).astype(np.longdouble)
    errors = {
        name: float(worst_error(got, reference(wide)))
        for (name, reference), got in zip(REFERENCES.items(), results, strict=True)
    }
    assert max(errors.values()) <= limit, errors


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_power_stays_accurate_up_to_overflow(dtype):
    rng = np.random.default_rng(1)
    x = np.concatenate([rng.uniform(0.5, 2, 30000), np.abs(random_bits(dtype, 10000))]).astype(
        dtype
    )
    y = rng.uniform(-1.1, 1.1, x.size) * np.log(np.finfo(dtype).max) / np.log(x)
    grid = np.meshgrid(SPECIAL, SPECIAL)
    x, y = (np.concatenate([a, b.ravel()]).astype(dtype) for a, b in zip((x, y), grid, strict=True))
    (got,) = evaluate([(elementwise("power", dtype), x, y)])
    assert worst_error(got, np.power(x.astype(np.longdouble), y.astype(np.longdouble))) <= 4


@pytest.mark.parametrize("target", ["gfx90a", "sm_80"])
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_powers_of_two_are_exact(target, dtype):
    limits = np.finfo(dtype)
    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    whole, powers = exponents.astype(dtype), np.ldexp(dtype.type(1), exponents)
    up, down = evaluate(
        [(elementwise("exp2", dtype), whole), (elementwise("log2", dtype), powers)], target
    )
    assert_same(up, powers)
    assert_same(down, whole)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64], ids=str)
def test_whole_powers_are_exact_where_the_type_holds_them(dtype):
    bases = [*range(-12, 100), 1000, 0.5, -0.25, 1.5, 2.0**-10, 0.375, 2**14]
    cases = []
    for x, y in product(np.array(bases).astype(dtype).astype(float).tolist(), range(-1080, 1030)):
        if x and (0 <= y < 40 or math.log2(abs(x)) % 1 == 0) and y * math.log2(abs(x)) < 1024:
            exact = Fraction(x) ** y
            if np.float64(exact).astype(dtype).astype(float).item() == exact:
                cases.append((x, y, float(exact)))
    x, y, expected = np.array(cases).astype(dtype).T
    held = y.astype(float) == np.array(cases)[:, 1]
    (got,) = evaluate([(elementwise("power", dtype), x[held], y[held])], "gfx90a")
    assert_same(got, expected[held])


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_small_whole_exponents_are_accurate(dtype):
    x = samples(dtype)
    y = np.random.default_rng(2).integers(-70, 70, x.size).astype(dtype)
    (got,) = evaluate([(elementwise("power", dtype), x, y)])
    assert worst_error(got, np.power(x.astype(np.longdouble), y.astype(np.longdouble))) <= 4


@pytest.mark.parametrize("dtype, most", [(float32, 10), (float64, 22)], ids=str)
def test_logarithms_of_powers_of_ten_are_whole(dtype, most):
    powers = np.array([10**n for n in range(most + 1)], dtype)
    (got,) = evaluate([(elementwise("log10", dtype), powers)])
    assert got.tolist() == list(range(most + 1))
