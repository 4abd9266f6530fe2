"""`matmul` on the host: its arguments, and their checks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.ops.checks import read, result
from cktile_jit.ops.gemm.plan import Choices
from cktile_jit.ops.gemm.problem import (
    BIASES,
    OPERANDS,
    check_types,
    read_sizes,
    read_source,
)
from cktile_jit.ops.gemm.schedule import schedule
from cktile_jit.ops.gemm.types import (
    allowed_types,
    natural_type,
    result_type,
    sums_type,
)
from cktile_jit.runtime.arguments import stepping_strides
from cktile_jit.runtime.elementwise import elementwise_type
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job
from cktile_jit.runtime.placement import target_for

#: The most blocks along y on any target.
_MAX_PARTS = 65535
_DEFAULTS = Choices(None, None, None, None)


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    bias: Any = None,
    epilogue: Callable[[Any], Any] | None = None,
    out_dtype: Any = None,
    block: Sequence[int] | None = None,
    waves: int | None = None,
    stages: int | None = None,
    split_k: int | None = None,
) -> Any:
    """`epilogue(a @ b + bias)`, with NumPy's rules for batches and 1-D operands.

    Sums are float32, float64 for float64, and for integers int32, or int64 if that might not hold
    them. The result has the operands' type, or the sums' for 8-bit ones, unless `out`, `out_dtype`
    or an epilogue on integers says otherwise. `bias` broadcasts to it, and `epilogue` is a function
    of a tile of sums, element by element.

    `block` (m, n, k), `waves`, the LDS `stages` and the `split_k` parts override the defaults.
    """
    bias = np.asarray(bias) if isinstance(bias, np.generic) else bias
    return _matmul(a, b, out, bias, epilogue, out_dtype, block, waves, stages, split_k)


@planned
def _matmul(
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    epilogue: Any,
    out_dtype: Any,
    block: Any,
    waves: Any,
    stages: Any,
    split_k: Any,
) -> Job:
    left, right = read("matmul", "a", a, OPERANDS), read("matmul", "b", b, OPERANDS)
    added = None if bias is None else read("matmul", "bias", bias, BIASES)
    if epilogue is not None and not callable(epilogue):
        raise ck.TileError(
            f"the epilogue of matmul must be a function of a tile, not {epilogue!r}; "
            "for example, `lambda x: ck.maximum(x, 0)`"
        )
    choices = _read_choices(block, waves, stages, split_k)
    out_dtype = None if out_dtype is None else _read_dtype(out_dtype)
    check_types(left.dtype, right.dtype)
    (*_, k), shape, _ = read_sizes(left.shape, right.shape, added.shape if added else None)
    natural = ending = natural_type(sums_type(left.dtype, right.dtype, k), added and added.dtype)
    if epilogue is not None:
        ending = elementwise_type(epilogue, natural, target_for(a, b), "the epilogue of matmul")
    dtype = result_type(left.dtype, natural, ending) if out_dtype is None else out_dtype
    dtypes = allowed_types(natural, epilogue is not None)
    if out_dtype is not None:
        _check_out_dtype(out_dtype, dtypes, natural, "`out_dtype`")
        dtypes = (out_dtype,)
    elif out is not None:
        _check_out_dtype(read("matmul", "out", out).dtype, dtypes, natural, "`out`")
    inputs = {"a": left, "b": right, **({"bias": added} if added else {})}
    out = result("matmul", out, a, shape, dtype, inputs, dtypes=dtypes, in_place=("bias",))
    sources = read_source(left, -1), read_source(right, -2 if right.ndim > 1 else -1)
    return Job(
        out,
        {**inputs, "bias": added},
        schedule,
        (*sources, choices),
        in_place=("bias",),
        can_plan=all(x.dtype.itemsize in stepping_strides(x)[-2:] for x in (left, right)),
    )


def _check_out_dtype(dtype: DType, allowed: Sequence[DType], sums: DType, name: str) -> None:
    if dtype not in allowed:
        why = " (with this K or this bias, they may pass 32 bits)" if sums == ck.int64 else ""
        raise ck.TileError(
            f"{name} of matmul is {dtype}, but it cannot give its {sums} sums as {dtype}{why}; "
            f"make it one of {', '.join(map(str, allowed))}, or convert in an epilogue"
        )


def _read_dtype(dtype: Any) -> DType:
    is_torch = type(dtype).__module__ == "torch"
    return as_dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)


def _read_choices(block: Any, waves: Any, stages: Any, split_k: Any) -> Choices:
    if block is waves is stages is split_k is None:
        return _DEFAULTS

    def count(name: str, value: Any, most: int) -> int:
        is_integer = hasattr(value, "__index__") and not isinstance(value, bool)
        if not is_integer or not 1 <= operator.index(value) <= most:
            raise ck.TileError(
                f"{name} of matmul must be an integer from 1 to {most}, not {value!r}"
            )
        return operator.index(value)

    if block is not None:
        if np.shape(block) != (3,):
            raise ck.TileError(f"`block` of matmul must be three lengths (m, n, k), not {block!r}")
        block = tuple(count("each length in `block`", length, 1024) for length in block)
        if any(length % 8 for length in block):
            raise ck.TileError(f"each length in `block` of matmul must be a multiple of 8: {block}")
    limits = ("`waves`", waves, 32), ("`stages`", stages, 16), ("`split_k`", split_k, _MAX_PARTS)
    return Choices(
        block,
        *(value if value is None else count(name, value, most) for name, value, most in limits),
    )
