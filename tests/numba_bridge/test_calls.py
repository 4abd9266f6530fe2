import math
import re

import numpy as np
import pytest
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

import cktile_jit as ck
from cktile_jit.dtypes import bfloat16, float16, float32
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import lanes
from cktile_jit.intrinsics.arithmetic import elementwise
from cktile_jit.numba_bridge.recognition import is_numba_function
from tests.intrinsics.harness import assert_same, compiled, evaluate, every_compiler, staged

X = np.linspace(-4, 4, 33, dtype=np.float32)
N = np.arange(1, 34, dtype=np.int32)


def calling(name, kind):
    @intrinsic
    def foreign(_, x):
        def codegen(context, builder, signature, args):
            declared = ir.FunctionType(args[0].type, [args[0].type])
            return builder.call(
                cgutils.get_or_insert_function(builder.module, declared, name), args
            )

        return kind(kind), codegen

    return foreign


popcount = calling("llvm.ctpop.i32", types.int32)
llvm_exp = calling("llvm.exp.f64", types.float64)


def halve(x):
    raise AssertionError("only the overload runs")


@overload(halve)
def _(x):
    return (lambda x: x >> 1) if isinstance(x, types.Integer) else lambda x: x / 2


def square(x):
    raise AssertionError("only the overload runs")


@overload(square, inline="always")
def _(x):
    return lambda x: x * x


@register_jitable
def clamp(x, low=0, high=1):
    return min(max(x, low), high)


@njit
def gelu(x):
    return 0.5 * x * (1 + math.erf(x / math.sqrt(2)))


@njit
def collatz(n):
    steps, peak = 0, n
    while n != 1:
        n = 3 * n + 1 if n % 2 else halve(n)
        steps, peak = steps + 1, max(peak, n)
    return steps, peak


@njit
def horner(x, n):
    total, weights = np.float32(0), (1.0, 0.5, 0.25)
    for i in range(n % 5):
        total = total * x + weights[i % 3]
    for k, weight in enumerate(weights):
        total += k * weight
    return total + clamp(square(x), high=2)


@njit
def assorted(x, n):
    return (
        x**3 + abs(x) ** 0.3 + n**2,
        x % 0.7 + x // 0.3 + divmod(n, -4)[0] + divmod(x, 0.75)[1],
        math.floor(x) + int(x) + round(x) + (n << 2) + math.isnan(x),
        np.exp(x) + math.log2(n) + math.log1p(x * x) + np.maximum(x, n) + math.tan(x),
    )


def test_what_counts_as_a_numba_function():
    assert all(map(is_numba_function, (popcount, halve, clamp, gelu, lanes.permute)))
    assert not any(map(is_numba_function, (calling, math.exp, np.sum, len, [], lambda: 0)))


@pytest.mark.parametrize(
    ("function", "arrays"), [(gelu, [X]), (collatz, [N]), (horner, [X, N]), (assorted, [X, N])]
)
def test_results_and_types_are_those_of_numba_on_the_cpu(function, arrays):
    (got,) = evaluate([(function, *arrays)])
    expected = np.array([function(*each) for each in zip(*arrays, strict=True)])
    np.testing.assert_allclose(np.transpose(got), expected, rtol=1e-6)


def test_intrinsics_and_overloads_are_called_directly():
    calls = [(popcount, N), (halve, N), (halve, X), (square, X), (clamp, X), (llvm_exp, X)]
    expected = [np.bitwise_count(N), N // 2, X / 2, X * X, X.clip(0, 1), np.exp(X.astype(float))]
    for got, wanted in zip(evaluate(calls), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-15)


def test_division_by_zero_is_numpys():
    divide = njit(lambda a, b: (a // b, a % b, a / b))
    ((quotient, remainder, ratio),) = evaluate([(divide, N, N * 0)])
    assert (set(quotient), set(remainder), set(ratio)) == ({0}, {0}, {math.inf})


def test_a_stated_signature_converts_the_arguments():
    (got,) = evaluate([(njit("float32(float32)")(lambda x: x / 3), N)])
    assert_same(got, (N / 3).astype(np.float32))


def test_narrow_floats_are_widened_only_for_functions_that_need_it():
    add = elementwise("add", float16)
    calls = [
        (njit(lambda x: x * x), X.astype(bfloat16)),
        (njit(lambda x: add(x, x)), X.astype(float16)),
    ]
    widened, kept = evaluate(calls, "gfx90a")
    assert_same(widened, X * X)
    assert_same(kept, (X + X).astype(float16))


@every_compiler
def test_nothing_is_left_of_calls_and_stack_slots(compiler):
    f32, i32 = types.float32, types.int32
    calls = [
        (gelu, (f32,)),
        (collatz, (i32,)),
        (horner, (f32, i32)),
        (assorted, (f32, i32)),
        (llvm_exp, (f32,)),
    ]
    (assembly,) = compiled(compiler, [calls])
    assert not re.search(r"s_swappc|\bcall\b|scratch_|buffer_store|\.local", assembly)


@njit
def recursive(n):
    return n if n < 2 else recursive(n - 1)


@njit
def checked(x):
    if x < 0:
        raise ValueError("negative")
    return x


@njit
def subscripts(x):
    return x[0]


TABLE = np.arange(4.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (recursive, "recursive calls itself, and a GPU has no stack; use a loop"),
        (checked, r'cannot raise an exception.*\n.*\n +raise ValueError\("negative"\)'),
        (njit(lambda x: subscripts(x)), r"no getitem\(float32, .*\n.*\n +return x\[0\]"),
        (njit(lambda x: math.gamma(x)), r"math\.gamma|gamma\(float32\)"),
        (njit(lambda x: TABLE[int(x)]), "takes scalars and tuples, not readonly array"),
        (njit(lambda x: [x, x][1] + len([x])), "list"),
        (njit(lambda x: x if x > 0 else None), "return a value on every path"),
        (njit(lambda x: print(x)), "print"),
        (njit(lambda x, y: x), "missing a required argument: 'y'"),
        (elementwise("add", float32), r"takes \(float32, float32\), not \(float32\)"),
        (calling("sinf", types.float32), "calls sinf, which does not exist on gfx942"),
        (calling("llvm.nvvm.sqrt.f", types.float32), r"calls llvm\.nvvm\.sqrt\.f, which does not"),
        (calling("llvm.atan.f32", types.float32), r"calls llvm\.atan\.f32, which does not"),
    ],
)
def test_what_a_gpu_cannot_run_gets_a_short_error(function, message):
    with pytest.raises(TileError, match=message) as caught:
        staged("gfx942", [[(function, (types.float32,))]])
    assert len(caught.value.message) < 200


@pytest.mark.numba_hip
def test_numba_hips_device_functions_and_overloads():
    from numba import hip

    def double(x):
        raise AssertionError("only the overload runs")

    overload(double, target="hip")(lambda x: lambda x: x + x)

    @hip.jit(device=True)
    def softplus(x):
        return math.log(1 + math.exp(double(x))) + gelu(x)

    assert is_numba_function(softplus)
    (got,) = evaluate([(softplus, X)])
    np.testing.assert_allclose(got, np.logaddexp(0, 2 * X) + [gelu(x) for x in X], rtol=1e-5)


def test_an_exception_of_numbas_own_stops_the_simulator(simulated):
    @njit
    def count(step):
        return len(range(0, 10, step))

    @ck.tile_kernel
    def kernel(step, out):
        ck.store_scalar(out, 0, count(step))

    out = np.zeros(1, np.int64)
    kernel[1](3, out)
    assert out[0] == 4
    with pytest.raises(ck.TileError, match=r"(?s)count would raise.*test_calls\.py"):
        kernel[1](0, out)
