"""A number has the same bits and type whether it is known at JIT time or at run time."""

import math
from fractions import Fraction
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cktile_jit as ck
from cktile_jit.dtypes import BY_NAME, bit_width, is_float
from cktile_jit.emit.folding import converted
from cktile_jit.emit.operators import apply
from cktile_jit.intrinsics.arithmetic import OPERATIONS, elementwise, kind_of
from cktile_jit.intrinsics.casts import cast
from cktile_jit.intrinsics.interpreter import interpret
from cktile_jit.targets import get_target
from tests.intrinsics.harness import assert_same, evaluate, random_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = list(BY_NAME.values())
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@cache
def samples(dtype):
    """Special values, everyday ones, and those just beside a tie of each narrower float."""
    rng = np.random.default_rng(0)
    if not is_float(dtype):
        ties = [2**high + 2 ** (high - kept) + 1 for high in (30, 62) for kept in (8, 24)]
        numbers = np.int64([0, 1, -1, 2, 3, -7, 2 ** bit_width(dtype) // 4 * -2, *ties])
    else:
        ties = [1 + 2.0**-kept + nudge for kept in (2, 3, 4, 8, 11) for nudge in (0, 2.0**-40)]
        special = [0, -0.0, 0.5, -0.5, 2, -3, 1e10, -1e30, 1e-40, np.inf, -np.inf, np.nan]
        numbers = np.float64([*special, *ties, *rng.uniform(-9, 9, 8)])
    anything = random_bits(np.dtype(f"u{dtype.itemsize}"), 8) & (1 << bit_width(dtype)) - 1
    return np.concatenate([numbers.astype(dtype), anything.view(dtype)])


MAY_GIVE_NAN = [
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "power",
    "divide",
    "fast_log2",
    "fast_rsqrt",
    "remainder",
    "floor_divide",
]


def operands_for(name, dtypes, count):
    rng = np.random.default_rng(list(name.encode()))
    return [rng.choice(samples(each), count) for each in dtypes]


@every_dtype
def test_every_instruction_is_interpreted_as_it_runs(dtype):
    target, calls = get_target("gfx90a"), {}
    for name, operation in OPERATIONS.items():
        if kind_of(dtype) in operation.kinds and not (name[:5] == "fast_" and dtype == ck.float64):
            dtypes = [ck.bool_, dtype, dtype] if name == "where" else [dtype] * operation.arity
            calls[name] = elementwise(name, dtype), *operands_for(name, dtypes, 10)
    if dtype == ck.float16:  # A CPU needs a library for it. The simulator runs it below.
        del calls["fma"]
    results = evaluate(calls.values(), target)
    for (name, (function, *arrays)), run in zip(calls.items(), results, strict=True):
        got = [interpret(function, target, run.dtype, *row) for row in zip(*arrays, strict=True)]
        got = np.array(got, run.dtype)
        if dtype == ck.float4_e2m1fn and name in MAY_GIVE_NAN:
            # It has no NaN, and takes a zero by the NaN's sign, which IEEE 754 leaves open.
            got, run = (x.astype(np.float32) + 0 for x in (got, run))
        assert_same(got, run, f"{name} of {arrays}")


@every_dtype
def test_every_conversion_folds_as_it_runs(dtype):
    numbers = samples(dtype)
    results = evaluate([(cast(dtype, result), numbers) for result in DTYPES], "gfx90a")
    for result, run in zip(DTYPES, results, strict=True):
        assert_same(np.array([converted(x, result) for x in numbers]), run, f"to {result}")


@ck.tile_kernel
def compare(a, b, c, same, *, name, known):
    """Store whether `name` gives on these arguments what it gives on the numbers `known`."""
    run = apply(name, *(a, b, c)[: len(known)])
    result = getattr(ck, name)(*known)
    assert isinstance(result, np.generic) != run.weak or run.dtype == ck.bool_
    assert run.weak or result.dtype == run.dtype
    run, result = ck.cast(run, ck.float64), ck.cast(result, ck.float64)
    same_bits = run.view(ck.int64) == result.view(ck.int64)
    ck.store_scalar(same, 0, same_bits | (ck.isnan(run) & ck.isnan(result)))


numbers = st.one_of(
    st.sampled_from(DTYPES).flatmap(lambda dtype: st.sampled_from(list(samples(dtype)))),
    st.floats(),
    st.integers(0, 7),
    st.booleans(),
)


@pytest.mark.filterwarnings("ignore::cktile_jit.TileWarning")
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from([name for name in OPERATIONS if name in ck.__all__ and "fast" not in name]),
    st.tuples(numbers, numbers, numbers),
    st.sampled_from(["gfx942", "sm_90"]),
)
def test_functions_of_mixed_types_fold_as_they_run(name, operands, target):
    assume(name != "fma" or not isinstance(operands[0], bool | np.bool_))
    # An integer argument outgrows a typed integer, where a constant gives way as in NumPy.
    assume(not (int in map(type, operands) and any(isinstance(x, np.integer) for x in operands)))
    same = np.zeros(1, bool)
    with ck.simulate(target):
        compare[1](*operands, same, name=name, known=operands[: OPERATIONS[name].arity])
    assert same[0]


@pytest.mark.parametrize(
    "number, dtype, expected",
    [
        (1 + 2**-8 + 2**-40, ck.bfloat16, 1 + 2**-7),
        (2**62 + 2**38 + 1, ck.float32, 2**62 + 2**39),
        (1e10, ck.int32, 2**31 - 1),
        (-0.5, ck.uint8, 0),
        (math.nan, ck.int8, 0),
        (np.int32(300), ck.int8, 44),
    ],
    ids=str,
)
def test_a_constant_converts_as_an_argument_does(one_target, number, dtype, expected):
    @ck.tile_kernel
    def both(given, out):
        one = ck.named_distribution([{"x": 1}], "lane", "x", rs={"lane": 64})
        ck.store_scalar(out, 0, ck.full(one, number, dtype).item())
        ck.store_scalar(out, 1, ck.full(one, given, dtype).item())

    out = np.zeros(2, dtype)
    both[1](number, out)
    assert out.astype(float).tolist() == [expected] * 2


def nearest(exact, dtype):
    """The value of a narrow type that is nearest a fraction, and of two the even."""
    limits = ml_dtypes.finfo(dtype)
    exponent = max(math.floor(math.log2(abs(exact) or 1)), limits.minexp)
    step = Fraction(2) ** (exponent - limits.nmant)
    return np.float64(round(exact / step) * step).astype(dtype)


@pytest.mark.parametrize("dtype", [ck.float16, ck.bfloat16, ck.float8_e5m2], ids=str)
def test_fma_rounds_once(one_target, dtype):
    @ck.tile_kernel
    def fused(x, out):
        i = ck.block_id() * 64 + ck.thread_id()
        ck.store_scalar(out, i, ck.fma(*[ck.load_scalar(x, (row, i)) for row in range(3)]))

    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    # Short factors make many products ties, which only the addend can break.
    a, b = rng.integers(1, 2 ** (limits.nmant // 2 + 2), (2, 2048)) * 16.0
    c = rng.uniform(-1, 1, 2048) * 2.0 ** rng.integers(max(limits.minexp, -40), 14, 2048)
    x = np.stack([a, -b / 8, c]).astype(dtype)
    rows = [map(Fraction, row) for row in x.astype(float)]
    expected = np.array([nearest(a * b + c, dtype) for a, b, c in zip(*rows, strict=True)])
    out = np.zeros(2048, dtype)
    fused[32, 64](x, out)
    assert (out == expected).all()
    assert (np.array([ck.fma(*column) for column in x.T[:256]]) == expected[:256]).all()


def test_pythons_numbers_stay_pythons():
    results = ck.maximum(3, 2**40), ck.sqrt(4), ck.fma(0.1, 10, -1), ck.where(0, 1, 2.5)
    assert results == (2**40, 2.0, 2**-54, 2.5)
    assert list(map(type, results)) == [int, float, float, float]
    assert ck.fma(*np.float16([300, 300, -60000])) == np.float16(30000)
