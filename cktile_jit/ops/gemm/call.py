"""`matmul` on the host: its arguments, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm.arguments import (
    NO_EXTRAS,
    can_plan,
    read_choices,
    read_ending,
    read_result,
    spread_extras,
)
from cktile_jit.ops.gemm.problem import EXTRAS, OPERANDS, read_sizes, read_source
from cktile_jit.ops.gemm.quantised import Quantised
from cktile_jit.ops.gemm.scaled_call import scaled_matmul
from cktile_jit.ops.gemm.schedule import schedule as schedule_launches
from cktile_jit.ops.gemm.types import sums_type
from cktile_jit.pipelines import check_types
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    bias: Any = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: Any = None,
    block: Sequence[int] | None = None,
    waves: int | None = None,
    stages: int | None = None,
    schedule: str | None = None,
    split_k: int | None = None,
) -> Any:
    """`epilogue(a @ b + bias, *epilogue_args)`, with NumPy's rules for batches and 1-D operands.

    Sums are float32, float64 for float64, and for integers int32, or int64 if that might not hold
    them. The result has the operands' type, or the sums' for 8-bit ones, unless `out`, `out_dtype`
    or an epilogue on integers says otherwise. `bias` broadcasts to it, and `epilogue` is a function
    of a tile of sums, element by element. It gets a tile of each array in `epilogue_args`, which
    broadcast too, and each number as it is. A parameter named `index` gets each element's place in
    the result, with one item for each axis.

    `a_scale` and `b_scale` have a scale for each block of their operand: one for all, one for each
    row of `a` or column of `b`, or one for each tile such as 1x128. Either operand may instead be a
    `Quantised`, which can also be packed or have zero points. The sums are then float32.

    `block` (m, n, k), `waves`, `stages` and `schedule` are `GemmPipeline`'s, and `split_k` is how
    many blocks share a tile's K.
    """
    bias = np.asarray(bias) if isinstance(bias, np.generic) else bias
    is_plain = type(epilogue_args) is tuple and not epilogue_args
    extras = NO_EXTRAS if is_plain else spread_extras(epilogue_args, epilogue)
    choices = block, waves, stages, schedule, split_k
    if a_scale is b_scale is None and type(a) is not Quantised is not type(b):
        return _matmul(a, b, out, bias, *extras, epilogue, out_dtype, *choices)
    return scaled_matmul(a, b, out, a_scale, b_scale, bias, extras, epilogue, out_dtype, choices)


@planned
def _matmul(
    a: Any, b: Any, out: Any, bias: Any, x0: Any, x1: Any, x2: Any, x3: Any, epilogue: Any,
    out_dtype: Any, block: Any, waves: Any, stages: Any, schedule: Any, split_k: Any,
) -> Job:  # fmt: skip
    left, right = read("matmul", "a", a, OPERANDS), read("matmul", "b", b, OPERANDS)
    operands = {"a": left, "b": right, **read_ending("matmul", bias, (x0, x1, x2, x3), epilogue)}
    choices = read_choices(block, waves, stages, schedule, split_k)
    check_types("matmul", left.dtype, right.dtype)
    sizes, shape, _ = read_sizes(
        *(x.shape if isinstance(x, Array) else x for x in operands.values())
    )
    sums = sums_type(left.dtype, right.dtype, sizes.k)
    out = read_result("matmul", a, b, out, operands, shape, left.dtype, sums, epilogue, out_dtype)
    facts = read_source(left, -1), read_source(right, -2 if right.ndim > 1 else -1), *choices
    return Job(out, operands, schedule_launches, facts, ("bias", *EXTRAS), can_plan(operands))
