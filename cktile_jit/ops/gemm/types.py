"""The types that a `matmul` passes through, chosen so that no integer wraps unasked."""

from __future__ import annotations

from collections.abc import Sequence

import cktile_jit as ck
from cktile_jit.dtypes import DType, integer_range, is_float
from cktile_jit.ops.gemm.problem import BIASES, FLOATS, INTEGERS
from cktile_jit.pipelines import accumulator_for


def longest_exact_sum(a: DType, b: DType) -> int | None:
    """How many products an int32 is sure to hold. None for floats."""
    if is_float(a) or is_float(b):
        return None
    (a_low, a_high), (b_low, b_high) = integer_range(a), integer_range(b)
    return integer_range(ck.int32)[1] // (max(-a_low, a_high) * max(-b_low, b_high))


def sums_type(a: DType, b: DType, k: int) -> DType:
    """The type of `a @ b`."""
    return ck.int64 if k > (longest_exact_sum(a, b) or k) else accumulator_for(a)


def natural_type(sums: DType, bias: DType | None) -> DType:
    """The type of `a @ b + bias`, where the result's own does not ask for more."""
    if bias is None or is_float(sums):
        return sums
    return ck.float32 if is_float(bias) else ck.int64 if bias == ck.int64 else sums


def total_type(sums: DType, bias: DType | None, out: DType, has_epilogue: bool) -> DType:
    """The type in which the bias is added, and which the epilogue gets."""
    natural = natural_type(sums, bias)
    if is_float(natural):
        return out if out == ck.float64 and bias is not None else natural
    # An int32 bias can carry a sum past 32 bits, which a result of floats would hold.
    may_carry = bias is not None and bias == ck.int32 and is_float(out) and not has_epilogue
    return ck.int64 if may_carry or out == ck.int64 else natural


def result_type(operand: DType, natural: DType, ending: DType) -> DType:
    """Of a result that the caller leaves open. The epilogue makes `ending` of `natural`."""
    if is_float(natural):
        return natural if operand.itemsize == 1 else operand
    if is_float(ending) or ending == ck.uint64:
        return ending
    return ck.int64 if ending in (ck.int64, ck.uint32) else ck.int32


def allowed_types(natural: DType, has_epilogue: bool) -> Sequence[DType]:
    """Those that the caller may ask for. Only an epilogue may truncate."""
    if has_epilogue:
        return BIASES
    return (*(dtype for dtype in INTEGERS if not is_float(natural) and natural <= dtype), *FLOATS)
