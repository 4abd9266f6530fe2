"""`matmul` with scales on the host: its arguments, and their checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cktile_jit as ck
from cktile_jit.ops.gemm.arguments import can_plan, read_choices, read_ending, read_result
from cktile_jit.ops.gemm.problem import EXTRAS, read_sizes
from cktile_jit.ops.gemm.quantised import Quantised, Stored, read_operand, read_zero, with_scale
from cktile_jit.ops.gemm.scaled_plan import formats_of
from cktile_jit.ops.gemm.scaled_schedule import schedule as schedule_launches
from cktile_jit.pipelines import asks_for
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job


def scaled_matmul(
    a: Any, b: Any, out: Any, a_scale: Any, b_scale: Any, bias: Any, extras: Sequence[Any],
    epilogue: Any, out_dtype: Any, choices: Sequence[Any],
) -> Any:  # fmt: skip
    """`matmul`, once it has found a scale or a `Quantised`."""
    a, b = paired("matmul", a, b, a_scale, b_scale)
    rows, batches = a.elements, ()
    # Each matrix of a batch would read all the weights again, so its rows are taken together.
    if getattr(rows, "ndim", 0) > 2 and getattr(b.elements, "ndim", 0) == 2:
        is_plain = out is a.scale is None and extras[0] is None and getattr(bias, "ndim", 0) < 2
        if is_plain and hasattr(rows, "reshape") and not (epilogue and asks_for(epilogue, "index")):
            *batches, k = rows.shape
            rows = rows.reshape(math.prod(batches), k)
    operands = a.scale, b.scale, b.zero, bias, *extras
    forms = a.dtype, b.dtype, a.block, b.block
    out = _matmul(rows, b.elements, out, *operands, *forms, epilogue, out_dtype, *choices)
    return out.reshape(*batches, out.shape[1]) if batches else out


def paired(op: str, a: Any, b: Any, a_scale: Any, b_scale: Any) -> tuple[Quantised, Quantised]:
    """Both operands, with the columns of `a` in the order of the rows of `b`."""
    a, b = with_scale(op, "a", a, a_scale), with_scale(op, "b", b, b_scale)
    if a.zero is not None or a.order is not None:
        raise ck.TileError(
            f"only `b` of {op} may have zero points or an order; put the weights there"
        )
    if b.order is None:
        return a, b
    if a.scale is not None or a.dtype is not None or a.elements.shape[-1:] != b.order.shape:
        raise ck.TileError(
            f"`b` of {op} has an order of {tuple(b.order.shape)}, so `a` must be a plain array "
            f"with that many columns, but its shape is {tuple(a.elements.shape)}"
        )
    return a._replace(elements=a.elements[..., b.order]), b


def read_operands(
    op: str, arrays: Sequence[Any], scales: Sequence[Any], zero: Any, *forms: Any
) -> tuple[dict[str, Any], tuple[Stored, Stored]]:
    """By the names of the kernels' parameters. `forms` are both dtypes, and then both blocks."""
    (a, a_scale, left), (b, b_scale, right) = (
        read_operand(op, side, arrays[side], scales[side], *forms[side::2]) for side in (0, 1)
    )
    zero = read_zero(op, left, right, zero)
    return {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "b_zero": zero}, (left, right)


@planned
def _matmul(
    a: Any, b: Any, out: Any, a_scale: Any, b_scale: Any, b_zero: Any, bias: Any, x0: Any, x1: Any,
    x2: Any, x3: Any, a_dtype: Any, b_dtype: Any, a_block: Any, b_block: Any, epilogue: Any,
    out_dtype: Any, block: Any, waves: Any, stages: Any, schedule: Any, split_k: Any,
) -> Job:  # fmt: skip
    forms = a_dtype, b_dtype, a_block, b_block
    operands, stored = read_operands("matmul", (a, b), (a_scale, b_scale), b_zero, *forms)
    operands |= read_ending("matmul", bias, (x0, x1, x2, x3), epilogue)
    facts = *stored, *read_choices(block, waves, stages, schedule, split_k)
    given = [x.shape if isinstance(x, Array) else x for x in operands.values()]
    _, shape, _ = read_sizes(*map(Stored.unpacked, stored, given, (0, 1)), *given[5:])
    formats_of("matmul", stored, *given[:5])
    element = stored[0].dtype
    out = read_result(
        "matmul", a, b, out, operands, shape, element, ck.float32, epilogue, out_dtype
    )
    return Job(out, operands, schedule_launches, facts, ("bias", *EXTRAS), can_plan(operands))
