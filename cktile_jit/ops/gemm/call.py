"""`matmul` on the host: its arguments, and the launches that they lead to."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.ops.checks import read, result
from cktile_jit.ops.gemm.kernels import (
    PACK_TILE,
    SUM_TILE,
    matmul_kernel,
    pack_kernel,
    sum_parts_kernel,
)
from cktile_jit.ops.gemm.plan import Choices, instructions_for, make_plan
from cktile_jit.ops.gemm.problem import (
    BIASES,
    OPERANDS,
    VECTOR_BYTES,
    Axes,
    Geometry,
    Problem,
    Source,
    read_problem,
)
from cktile_jit.runtime import describe, target_for, workspace_like

#: An awkward operand is copied first if each of its elements is then used this many times,
_PACK_FROM_REUSE = 256
#: and the product has this many multiply-adds, which hide the launch.
_PACK_FROM_WORK = 2**28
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

    Sums are float32 (int32 for integers, float64 for float64). The result has the operands' type,
    or the sums' for 8-bit ones, unless `out` or `out_dtype` says otherwise. `bias` broadcasts to
    it, and `epilogue` is a function of a tile of sums, element by element.

    `block` (m, n, k), `waves`, the LDS `stages` and the `split_k` parts override the defaults.
    """
    inputs = {"a": read("matmul", "a", a, OPERANDS), "b": read("matmul", "b", b, OPERANDS)}
    if bias is not None:
        inputs["bias"] = read("matmul", "bias", bias, BIASES)
        bias = np.asarray(bias) if isinstance(bias, np.generic) else bias
    if epilogue is not None and not callable(epilogue):
        raise ck.TileError(
            f"the epilogue of matmul must be a function of a tile, not {epilogue!r}; "
            "for example, `lambda x: ck.maximum(x, 0)`"
        )
    choices = _read_choices(block, waves, stages, split_k)
    problem, axes, shape, dtype, dtypes = read_problem(
        None if out_dtype is None else _read_dtype(out_dtype),
        epilogue is not None,
        *[Geometry(x.shape, x.strides, x.dtype, x.address % VECTOR_BYTES) for x in inputs.values()],
    )
    out = result("matmul", out, a, shape, dtype, inputs, dtypes=dtypes, in_place=("bias",))
    if 0 in shape:
        return out

    # The launch checks that all the arrays are on one device.
    target = target_for(b if inputs["b"].on_device else a if inputs["a"].on_device else out)
    a, b, problem = _packed_if_it_pays(a, b, problem, target)
    plan, count = make_plan(problem, target, choices)
    parts = _workspace((a, b, out), (count, *shape), plan.accumulator) if plan.is_split else None
    arrays = out, 0 if bias is None else bias
    if parts is None:
        plan = make_plan(problem, target, choices._replace(split_k=1))[0] if plan.is_split else plan
        grid = _tiles(problem, plan.block)
        matmul_kernel.launch(grid, a, b, *arrays, plan=plan, axes=axes, epilogue=epilogue)
    else:
        grid, plain = _tiles(problem, plan.block), _without_bias(axes)
        matmul_kernel.launch((grid, count), a, b, parts, 0, plan=plan, axes=plain, epilogue=None)
        grid = _tiles(problem, SUM_TILE)
        sum_parts_kernel.launch(grid, parts, *arrays, axes=axes, epilogue=epilogue)
    return out


def _tiles(problem: Problem, tile: Sequence[int]) -> int:
    return problem.batches * -(-problem.m // tile[0]) * -(-problem.n // tile[1])


def _packed_if_it_pays(
    a: Any, b: Any, problem: Problem, target: ck.Target
) -> tuple[Any, Any, Problem]:
    """Narrow loads and widening cost once in a copy, and for every tile in the product."""
    batches, m, n, k, a_source, b_source = problem
    if batches * m * n * k < _PACK_FROM_WORK or min(m, n) < _PACK_FROM_REUSE:
        return a, b, problem
    _, widened = instructions_for(target, a_source.dtype, b_source.dtype)
    if a_source.is_wide and b_source.is_wide and not widened:
        return a, b, problem
    operands, sources = [a, b], [a_source, b_source]
    for side, source in enumerate(sources):
        if source.is_wide and not widened:
            continue
        *leading, rows, columns = describe(operands[side]).shape
        dtype = widened or source.dtype
        columns += -columns % (VECTOR_BYTES // dtype.itemsize)
        packed = _workspace((a, b), (*leading, rows, columns), dtype)
        if packed is None:
            return a, b, problem
        grid = math.prod(leading) * -(-rows // PACK_TILE[0]) * -(-columns // PACK_TILE[1])
        pack_kernel[grid](operands[side], packed, by_columns=source.along_k == bool(side))
        operands[side], sources[side] = packed, Source(dtype, not side, True, source.is_large)
    return operands[0], operands[1], problem._replace(a=sources[0], b=sources[1])


def _workspace(arrays: Sequence[Any], shape: Sequence[int], dtype: DType) -> Any:
    """A new array beside these, or None if they only offer a protocol, which cannot allocate."""
    for array in sorted(arrays, key=lambda array: not describe(array).on_device):
        try:
            return workspace_like(array, shape, dtype)
        except ck.TileError:
            continue
    return None


@cache
def _without_bias(axes: Axes) -> Axes:
    """One object each time, which a launch recognises faster than an equal one."""
    return Axes(axes.missing)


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
