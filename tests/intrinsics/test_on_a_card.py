"""Every operation and cast, on the hard inputs of their own tests, through a real back end.

Those tests run the same LLVM on the CPU, and so cannot see what a GPU's code generator gets wrong.
"""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.dtypes import BY_NAME, bit_width, float32, float64, is_float
from cktile_jit.intrinsics.arithmetic import OPERATIONS, kind_of
from tests.intrinsics import test_arithmetic, test_casts, test_elementary
from tests.intrinsics.harness import assert_same
from tests.tile.harness import window

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

#: One element a lane, and four, for which LLVM has packed instructions.
SPREADS = [
    ck.named_distribution(hs=({"thread": 128, "vector": n},), ps=[("thread",)], ys=("vector",))
    for n in (1, 4)
]
DTYPES = [dtype for dtype in BY_NAME.values() if bit_width(dtype) != 4]


@ck.tile_kernel
def apply_each(x, y, out, *, functions, spread):
    origin = (ck.block_id() * spread.lengths[0],)
    a, b = (ck.load_tile(window(array, spread.lengths, origin, spread)) for array in (x, y))
    for row, function in enumerate(functions):
        result = function(a, b)
        bits = result if result.dtype == bool else result.view(f"u{result.dtype.itemsize}")
        place = ck.make_tile_window(ck.make_naive_tensor_view(out)[row], spread.lengths, origin)
        ck.store_tile(place, bits.astype(out.dtype))


def results(functions, dtypes, x, y, spread):
    out = np.zeros((len(functions), len(x)), np.uint64)
    blocks = ck.ceil_div(len(x), spread.lengths[0])
    apply_each[blocks](x, y, out, functions=functions, spread=spread)
    return [row.astype(f"u{d.itemsize}").view(d) for row, d in zip(out, dtypes, strict=True)]


def assert_as_simulated(target, functions, dtypes, x, y):
    with ck.simulate(target, checks=False):
        expected = results(list(functions.values()), dtypes, x, y, SPREADS[1])
    for spread in SPREADS:
        found = results(list(functions.values()), dtypes, x, y, spread)
        for name, got, wanted in zip(functions, found, expected, strict=True):
            if name in ("minimum", "maximum", "fmin", "fmax"):  # Either zero is right for 0 and -0.
                wanted = np.where(got == wanted, got, wanted)
            assert_same(got, wanted, name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_operations(target, dtype):
    def call(name):
        if name == "power":  # The simulator refuses an integer's negative powers.
            return lambda base, exponent: base ** ck.maximum(exponent, 0)
        return lambda *tiles: getattr(np, name)(*tiles[: OPERATIONS[name].arity]).astype(dtype)

    names = [name for name in test_arithmetic.EXACT if kind_of(dtype) in OPERATIONS[name].kinds]
    functions = {name: call(name) for name in names if name != "power" or not is_float(dtype)}
    assert_as_simulated(target, functions, [dtype] * len(functions), *test_arithmetic.pairs(dtype))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(target, source, saturate):
    x = test_casts.samples(source)
    functions = {f"to {d}": lambda a, _, d=d: a.astype(d, saturate=saturate) for d in DTYPES}
    assert_as_simulated(target, functions, DTYPES, x, x)


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [(ck.float16, 1.01), (ck.bfloat16, 1.01), (float32, 6), (float64, 4)],
    ids=str,
)
def test_functions_are_within_a_few_units_in_the_last_place(target, dtype, limit):
    """The limit for float32 allows two units to the hardware's approximations."""
    x, names = test_elementary.samples(dtype), list(test_elementary.REFERENCES)
    functions = [lambda a, _, n=n: (getattr(np, n, None) or getattr(ck, n))(a) for n in names]
    found = results(functions, [dtype] * len(names), x, x, SPREADS[0])
    wide = x.astype(float64).astype(np.longdouble)
    errors = {
        name: test_elementary.worst_error(got, test_elementary.REFERENCES[name](wide))
        for name, got in zip(names, found, strict=True)
    }
    assert max(errors.values()) <= limit, errors
