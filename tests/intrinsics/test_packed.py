import re

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.intrinsics.arithmetic import OPERATIONS, elementwise
from tests.intrinsics.harness import assert_same, compiled, every_compiler, random_bits
from tests.intrinsics.test_arithmetic import pairs
from tests.tile.test_scaling import run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIGNS = ["negative", "absolute", "copysign"]
SUMS = ["add", "subtract", "multiply"]
EXTREMES = ["minimum", "maximum", "fmin", "fmax"]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]


def in_runs(target, function, run_length, *operands):
    """`function` on tiles in which each lane has `run_length` of each operand."""
    x = np.hstack(
        [each[: len(each) // run_length * run_length].reshape(-1, run_length) for each in operands]
    )

    def split(tile, *_):
        return function(*(tile[:, i : i + run_length] for i in range(0, x.shape[1], run_length)))

    return run(target, split, x, [x.dtype], run_length)[0][0].ravel()


@pytest.mark.parametrize(
    ("dtype", "names", "run_length"),
    [
        (ck.float16, ["subtract", *SIGNS], 8),
        (ck.bfloat16, [*SUMS, *SIGNS, *EXTREMES], 4),
        (ck.int16, [*BITS, "left_shift"], 4),
        (ck.uint16, ["right_shift"], 2),
        (ck.uint8, BITS, 6),
    ],
    ids=str,
)
def test_words_give_what_numpy_does(dtype, names, run_length):
    operands = pairs(dtype)
    for name in names:
        given = operands[: OPERATIONS[name].arity]
        got = in_runs("sm_80", getattr(np, name), run_length, *given)
        wide = [x.astype(np.float32) if dtype == ck.bfloat16 else x for x in given]
        expected = getattr(np, name)(*wide).astype(dtype)[: len(got)]
        assert_same(got, np.where((got == expected) & (name in EXTREMES), got, expected), name)


def test_a_packed_bfloat16_fma_rounds_once():
    a, b, c = (random_bits(ck.bfloat16, 4096, seed) for seed in range(3))
    a[:2], b[:2], c[:2] = 1.5, 1 + 2**-7, [2.0**-120, -(2.0**-120)]  # The product is a tie.
    packed, widened = (in_runs(target, ck.fma, 4, a, b, c) for target in ("sm_80", "gfx942"))
    assert packed[0] > packed[1]
    assert_same(packed, widened)


@every_compiler
def test_sixteen_elements_take_an_instruction_for_each_pair(compiler):
    cases = [(name, ck.float16) for name in (*SUMS, "fma", *SIGNS)]
    cases += [(name, ck.bfloat16) for name in SIGNS] + [(name, ck.int16) for name in BITS]
    if on_nvidia := compiler.startswith("sm"):
        cases += [(name, ck.bfloat16) for name in (*SUMS, "fma", *EXTREMES)]
    else:
        cases += [(name, ck.int16) for name in (*SUMS, "fma", "minimum")]
    kernels = [[elementwise(name, dtype, 16)] for name, dtype in cases]
    for (name, dtype), assembly in zip(cases, compiled(compiler, kernels), strict=True):
        pattern = r"^\s+(?!ld|st|mov|cvta|add\.s64)\w+\.\w" if on_nvidia else r"^\s+v_"
        each = 3 if on_nvidia and name == "copysign" else 1  # `ptxas` makes one `lop3` of them.
        assert len(re.findall(pattern, assembly, re.MULTILINE)) <= 8 * each + 3, (name, dtype)
