import math
import operator
import random

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.emit.facts import Facts, result_facts
from tests.support.programs import assert_as_python, assert_refused, refused, staged

pytestmark = pytest.mark.usefixtures("one_target")

OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": lambda a, b: a << b if 0 <= b < 8 else 0,
    "right_shift": lambda a, b: a >> (b if b >= 0 else 8),
    "power": lambda a, b: a**b if b >= 0 else int(a in (1, -1)) * a ** (b % 2),
    "minimum": min,
    "maximum": max,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_facts_hold_for_every_value_they_allow_even_past_overflow(name):
    rng = random.Random(0)

    def wrapped(value):
        return (value + 128) % 256 - 128

    def operand():
        multiple, low = rng.choice([1, 1, 2, 8]), rng.choice([0, 0, 1, -3, -40, 30])
        values = [multiple * (low + i) for i in range(rng.choice([1, 3, 20]))]
        return Facts(values[0], values[-1], multiple), map(wrapped, values)

    for _ in range(300):
        (a, a_values), (b, b_values) = operand(), operand()
        low, high, multiple = result_facts(name, ck.int8, [a, b]).in_type(ck.int8)
        b_values = list(b_values)
        for value in (wrapped(OPERATORS[name](x, y)) for x in a_values for y in b_values):
            assert low <= value <= high and value % multiple == 0, (a, b, value)


@pytest.mark.parametrize(
    "function, dtype",
    [
        (lambda t, n: t * 64 + n // 2, ck.int32),
        (lambda t, n: t * n + 1, ck.int64),
        (lambda t, n: t + 2**40, ck.int64),
        (lambda t, n: t / n, ck.float64),
        (lambda t, n: t.astype(ck.float32) / n * 0.5, ck.float32),
        (lambda t, n: t.astype(ck.bfloat16) * 0.5 + n, ck.bfloat16),
        (lambda t, n: t.astype(ck.int8) + 3, ck.int8),
        (lambda t, n: t.astype(ck.uint8) << n, ck.uint8),
        (lambda t, n: t.astype(ck.uint32) * n, ck.uint32),
        (lambda t, n: t.astype(ck.int8) * 0.5, ck.float64),
        (lambda t, n: t.astype(ck.float16) + np.float32(1), ck.float32),
        (lambda t, n: np.float32(1) + t.astype(ck.float16), ck.float32),
        (lambda t, n: t.astype(ck.float16) + t.astype(ck.bfloat16), ck.float32),
        (lambda t, n: (t > 1) + (t > 2), ck.int32),
    ],
)
def test_types_promote_as_in_numpy(function, dtype):
    seen = []
    staged(lambda t, n: seen.append(function(t, n).dtype) or 0)
    assert set(seen) == {dtype}


def test_a_comparison_does_not_wrap_an_index():
    assert staged(lambda t, n: t.astype(ck.int8) < n, n=300) == [1] * 64
    assert staged(lambda t, n: t.astype(ck.uint64) > n, n=-1) == [1] * 64
    assert staged(ck.tile_function(lambda t, n: max(t.astype(ck.uint8), n)), n=256) == [256] * 64


def test_division_rounds_down_after_an_overflow():
    expected = np.arange(64, dtype=np.int32) * np.int32(1103515245) // 7
    assert staged(lambda t, n: t.astype(ck.int32) * 1103515245 // 7) == expected.tolist()


def test_builtins_and_math_take_run_time_values():
    def function(t, n):
        x = (t - 20) / 8
        whole = (
            int(x)
            + round(x)
            + math.floor(x)
            + int(math.log10(t + 3.5) + math.log1p(t))
            + math.ceil(x)
            + divmod(t, n)[1]
            + pow(t, 2)
        )
        tests = any([t == 3, t == 9]) + all(t > k for k in (2, 5)) + bool(t) + (t not in [1, 4])
        return whole + tests + max(x, 0.5)

    assert_as_python(function, dtype=np.float64)


@pytest.mark.parametrize("divisor", [1, 7, 64, -3])
def test_ceil_div(divisor):
    assert_as_python(lambda t, n: ck.ceil_div(t - 30, divisor) + ck.ceil_div(n, t + 1), 2**31 - 99)


def overflowing_constant(t, n):
    return t.astype(ck.int8) + 300  # here


def adding_text(t, n):
    return t + "1"  # here


def shifting_a_float(t, n):
    return t * 0.5 << 1  # here


def through_numpy(t, n):
    return np.array([t, n]).sum()  # here


@pytest.mark.parametrize(
    "function, pattern",
    [
        (overflowing_constant, r"300 does not fit int8 \(-128 to 127\)"),
        (adding_text, "expected a number.*'1'"),
        (shifting_a_float, "left_shift takes .*integers, not float64"),
        (through_numpy, "NumPy cannot hold"),
    ],
)
def test_refusals(function, pattern):
    assert_refused(pattern, function)


@pytest.mark.parametrize(
    "function",
    [
        lambda byte, cast: cast(byte - 128, np.int8) in range(-100, 101, 5),
        lambda byte, cast: cast((byte - 128) << 24, np.int32) in range(-(2**31), 2**31 - 1, 3),
        lambda byte, cast: ck.ceil_div(cast((cast(byte, np.uint8) & 15) - 1, np.uint8), 4),
        lambda byte, cast: int(math.sqrt(cast(byte, np.uint8)) * 2**20),
    ],
)
def test_built_ins_do_not_wrap_or_round_in_a_narrow_type(one_target, function):
    def in_python(value, dtype):
        return np.array(value).astype(dtype).item()

    marked = ck.tile_function(function)
    found = staged(ck.tile_function(lambda t, n: marked(4 * t + t % 4, ck.cast)))
    assert found == [function(4 * t + t % 4, in_python) for t in range(64)]


UNSIGNED = np.array([0, 1, 5, 2**31, 2**63 - 1, 2**63, 2**63 + 2, 2**64 - 1], np.uint64).repeat(8)
SIGNED = np.tile(np.array([-(2**31), -7, -1, 0, 1, 3, 5, 2**31 - 1], np.int32), 8)


@ck.tile_kernel
def mixed_signs_kernel(unsigned, signed, bits, negative, *, function, weak):
    t = ck.thread_id()
    u, s = ck.load_scalar(unsigned, t), ck.load_scalar(signed, t)
    result = function(u, int(s) if weak else s)
    ck.store_scalar(bits, t, ck.cast(result, np.uint64))
    ck.store_scalar(negative, t, result < 0)


@pytest.mark.parametrize("weak", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda u, s: min(u, s),
        lambda u, s: max(s, u),
        lambda u, s: min(-1, u),
        lambda u, s: max(u, -1),
        lambda u, s: min(u, 2**62),
        lambda u, s: min(u, np.int64(2**62 + 1)),
        lambda u, s: min(s, 2**63 + 1),
        lambda u, s: max(s, 2**63 + 1),
        lambda u, s: u > -1,
        lambda u, s: s < 2**63 + 1,
        lambda u, s: u in (s, -1),
        lambda u, s: u in range(-5, 6, 2),
        lambda u, s: u in range(2**63, 2**64, 2),
        lambda u, s: s in range(-7, 2**64, 2),
        lambda u, s: int(u >> 1) - 9,
    ],
)
def test_a_uint64_and_a_signed_integer_meet_as_in_python(function, weak):
    bits, negative = np.zeros(64, np.uint64), np.zeros(64, bool)
    marked = ck.tile_function(function)
    mixed_signs_kernel[1, 64](UNSIGNED, SIGNED, bits, negative, function=marked, weak=weak)
    found = np.where(negative, bits.view(np.int64).astype(object), bits.astype(object))
    assert found.tolist() == list(map(function, UNSIGNED.tolist(), SIGNED.tolist()))


@pytest.mark.parametrize("reader", [int, round, math.floor, range])
def test_the_simulator_reports_a_uint64_that_an_index_cannot_hold(reader):
    def function(t, n):
        reader(t.astype(ck.uint64) << n)  # here
        return 0

    marked = ck.tile_function(function)
    with ck.simulate("gfx942"):
        staged(marked, n=57)
        with refused(f"cannot hold {2**63}", function):
            staged(marked, n=58)


def counting_truths(x):
    flags = bool(x), not x > 50, x in (1, 5), x in range(9), any([x > 5]), math.isfinite(x)
    return sum((flag + flag) * 4**place for place, flag in enumerate(flags))


def leaving_float16(x):
    return math.exp(x / 4) + math.pow(x, 3) + math.fabs(x) * 2000 + math.sqrt(x)


@pytest.mark.parametrize(
    "function, dtype", [(counting_truths, np.float32), (leaving_float16, np.float16)]
)
def test_built_ins_give_pythons_numbers_for_typed_ones(one_target, function, dtype):
    marked = ck.tile_function(function)
    found = staged(lambda t, n: marked(ck.cast(t, dtype)), dtype=np.float64)
    assert found == pytest.approx([function(dtype(t)) for t in range(64)], rel=1e-12)


def test_any_and_all_of_items_that_python_would_not_reach():
    def function(t, n):
        divides = any(n % t == 0 if k else t == 0 for k in (0, 1))
        return divides + 2 * all(t > k and t % k for k in (2, 3, n))

    assert_as_python(function)


def test_an_item_that_python_would_not_reach_may_not_assign():
    def function(t, n):
        found = any((last := k) > t for k in (1, 5))  # here
        return found + last

    with refused("first item that decides", function):
        staged(ck.tile_function(function))
