"""Hopper's `wgmma`, by the PTX manual's fragments, descriptors and canonical layouts.

Each of the four waves is modelled alone, as the product of its 16 rows of A and all of B.
"""

from __future__ import annotations

import re

import numpy as np

from cktile_jit.dtypes import DType, DTypeTable, bit_width
from cktile_jit.sim.models.matrix import nvidia_indices
from cktile_jit.sim.models.registry import Call, Typed, UnmodelledError, model
from cktile_jit.sim.program import Program, Register
from cktile_jit.sim.routines import lds_operands, product
from cktile_jit.sim.routines.control import require_all_lanes, require_whole_warpgroup
from cktile_jit.sim.routines.lds_operands import Operand
from cktile_jit.sim.routines.product import Fragment, Shape

_DTYPES = DTypeTable(
    {
        "f16": "float16",
        "bf16": "bfloat16",
        "e4m3": "float8_e4m3fn",
        "e5m2": "float8_e5m2",
        "s8": "int8",
        "u8": "uint8",
        "f32": "float32",
        "s32": "int32",
    }
)
_ROWS = 16
#: The machine's matrices hold this many columns at a time.
_COLUMNS = 64


@model(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.(f32|s32)\.(\w+)\.(\w+) "
    r"\{[^}]*\}, (\{[^}]*\}|\$\d+), (\$\d+), ([01, ]+);"
)
def wgmma(program: Program, call: Call, *fields: str) -> list[Register]:
    n, k = int(fields[0]), int(fields[1])
    if not set(fields[2:5]) <= _DTYPES.keys():
        raise UnmodelledError("these types")
    c_type, a_type, b_type = (_DTYPES[name] for name in fields[2:5])

    def named(text: str) -> list[Typed]:
        return [call.operands[int(number) - n // 2] for number in re.findall(r"\d+", text)]

    a_words, (b_word,) = named(fields[5]), named(fields[6])
    adds, *flags = (flag == "1" for flag in fields[7].split(", "))
    # After the signs, the flags say which of the operands in LDS are transposed.
    *_, a_flipped, b_flipped = False, False, *flags[2:]
    require_whole_warpgroup(program, "wgmma")
    b = Operand(b_word.register, b_type, b_flipped, 0, n)
    lds_operands.take_into_use(program, b)
    if len(a_words) == 1:
        a = Operand(a_words[0].register, a_type, a_flipped, 0, _ROWS, by_wave=True)
        lds_operands.take_into_use(program, a)
        lds_operands.lay_out(program, a, product.A, (k, 1))
        left = _laid_out(a_type)
    else:
        elements = [x for word in a_words for x in word.regrouped(program, bit_width(a_type))]
        left = Fragment(elements, a_type, nvidia_indices(Shape(_ROWS, 8, k), len(elements) // 4)[0])

    zeros = [program.constant(0, 4)] * (n // 2)
    sums = [each.register for each in call.operands[: n // 2]] if adds else zeros
    for first in range(0, n, _COLUMNS):
        width = min(n - first, _COLUMNS)
        lds_operands.lay_out(program, b._replace(first=first, rows=width), product.B, (1, width))
        slot, lane = np.indices((width // 2, 32))
        row, column = lane // 4 + slot % 4 // 2 * 8, slot // 4 * 8 + lane % 4 * 2 + slot % 2
        own = slice(first // 2, (first + width) // 2)
        fragments = [left, _laid_out(b_type), Fragment(sums[own], c_type, row * width + column)]
        sums[own] = product.multiply(program, "wgmma", Shape(_ROWS, width, k), fragments)
    return sums


def _laid_out(dtype: DType) -> Fragment:
    return Fragment([], dtype, np.zeros((0, 32), np.int64))


@model(r"wgmma\.commit_group\.sync\.aligned;")
def commit(program: Program, call: Call) -> None:
    lds_operands.commit(program)


@model(r"wgmma\.wait_group\.sync\.aligned (\d+);")
def wait(program: Program, call: Call, pending: str) -> None:
    require_all_lanes(program, "a wait for products", whole_wave=True)
    lds_operands.wait(program, int(pending))


@model(r"wgmma\.fence\.sync\.aligned;|fence\.proxy\.async\.shared::cta;")
def fence(program: Program, call: Call) -> None:
    """The compiler places these, and the checks ask for the barrier that has one before it."""
