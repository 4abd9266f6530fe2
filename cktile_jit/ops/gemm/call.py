"""`matmul` on the host: its arguments, and their checks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.ops.checks import read, result
from cktile_jit.ops.gemm.plan import Config
from cktile_jit.ops.gemm.problem import BIASES, EXTRAS, OPERANDS, read_sizes, read_source
from cktile_jit.ops.gemm.schedule import schedule as schedule_launches
from cktile_jit.ops.gemm.types import allowed_types, natural_type, result_type, sums_type
from cktile_jit.pipelines import asks_for, check_schedule, check_types
from cktile_jit.runtime.arguments import stepping_strides
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.elementwise import elementwise_type
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job
from cktile_jit.runtime.placement import target_for

#: The most blocks along y on any target.
_MAX_PARTS = 65535
_SHOWN = {name: f"epilogue_args[{place}]" for place, name in enumerate(EXTRAS)}
_DEFAULTS, _NO_EXTRAS = Config(), (None,) * len(EXTRAS)


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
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

    `block` (m, n, k), `waves`, `stages` and `schedule` are `GemmPipeline`'s, and `split_k` is how
    many blocks share a tile's K.
    """
    bias = np.asarray(bias) if isinstance(bias, np.generic) else bias
    is_plain = type(epilogue_args) is tuple and not epilogue_args
    extras = _NO_EXTRAS if is_plain else _spread(epilogue_args, epilogue)
    choices = block, waves, stages, schedule, split_k
    return _matmul(a, b, out, bias, *extras, epilogue, out_dtype, *choices)


@planned
def _matmul(
    a: Any, b: Any, out: Any, bias: Any, x0: Any, x1: Any, x2: Any, x3: Any, epilogue: Any,
    out_dtype: Any, block: Any, waves: Any, stages: Any, schedule: Any, split_k: Any,
) -> Job:  # fmt: skip
    left, right = read("matmul", "a", a, OPERANDS), read("matmul", "b", b, OPERANDS)
    added = None if bias is None else read("matmul", "bias", bias, BIASES)
    extras = {EXTRAS[place]: _read_extra(place, x) for place, x in enumerate((x0, x1, x2, x3))}
    if epilogue is not None and not callable(epilogue):
        raise ck.TileError(
            f"the epilogue of matmul must be a function of a tile, not {epilogue!r}; "
            "for example, `lambda x: ck.maximum(x, 0)`"
        )
    choices = _read_choices(block, waves, stages, schedule, split_k)
    out_dtype = None if out_dtype is None else _read_dtype(out_dtype)
    check_types("matmul", left.dtype, right.dtype)
    operands = {"a": left, "b": right, "bias": added, **extras}
    shapes = [x.shape if isinstance(x, Array) else x for x in operands.values()]
    sizes, shape, _ = read_sizes(*shapes)

    sums = sums_type(left.dtype, right.dtype, sizes.k)
    natural = ending = natural_type(sums, added and added.dtype)
    if epilogue is not None:
        others = [x.dtype if isinstance(x, Array) else x for x in extras.values() if x is not None]
        axes = len(shape), (left.ndim > 1) + (right.ndim > 1)
        index, target = axes if asks_for(epilogue, "index") else None, target_for(a, b)
        what = "the epilogue of matmul"
        ending = elementwise_type(epilogue, (natural, *others), index, target, what)
    dtype = result_type(left.dtype, natural, ending) if out_dtype is None else out_dtype
    dtypes = allowed_types(natural, epilogue is not None)
    if out_dtype is not None:
        _check_out_dtype(out_dtype, dtypes, natural, "`out_dtype`")
        dtypes = (out_dtype,)
    elif out is not None:
        _check_out_dtype(read("matmul", "out", out).dtype, dtypes, natural, "`out`")

    inputs = {_SHOWN.get(name, name): x for name, x in operands.items() if isinstance(x, Array)}
    in_place = "bias", *_SHOWN.values()
    out = result("matmul", out, a, shape, dtype, inputs, dtypes=dtypes, in_place=in_place)
    sources = read_source(left, -1), read_source(right, -2 if right.ndim > 1 else -1)
    has_unit_strides = all(x.dtype.itemsize in stepping_strides(x)[-2:] for x in (left, right))
    # A plan would pass any number as a float.
    has_only_floats = all(isinstance(x, Array | None) or type(x) is float for x in extras.values())
    can_plan = has_unit_strides and has_only_floats
    return Job(out, operands, schedule_launches, (*sources, *choices), ("bias", *EXTRAS), can_plan)


def _spread(extras: Any, epilogue: Any) -> tuple[Any, ...]:
    """One value for each of the kernel's parameters."""
    if not isinstance(extras, tuple | list) or any(extra is None for extra in extras):
        raise ck.TileError("`epilogue_args` of matmul must be a tuple of arrays and numbers")
    if extras and epilogue is None:
        raise ck.TileError("matmul got `epilogue_args` but no `epilogue` to give them to")
    if len(extras) > len(EXTRAS):
        raise ck.TileError(
            f"matmul takes at most {len(EXTRAS)} `epilogue_args`, not {len(extras)}; "
            "for more, write a kernel on `GemmPipeline`"
        )
    return *extras, *_NO_EXTRAS[len(extras) :]


def _read_extra(place: int, extra: Any) -> Any:
    if extra is None or isinstance(extra, int | float | np.generic):
        return extra
    return read("matmul", f"epilogue_args[{place}]", extra)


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


def _read_choices(
    block: Any, waves: Any, stages: Any, schedule: Any, split_k: Any
) -> tuple[Config, int | None]:
    if block is waves is stages is schedule is split_k is None:
        return _DEFAULTS, None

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
    if schedule is not None:
        check_schedule(schedule)
    limits = ("`waves`", waves, 32), ("`stages`", stages, 16), ("`split_k`", split_k, _MAX_PARTS)
    waves, stages, split_k = (x if x is None else count(name, x, most) for name, x, most in limits)
    return Config(block, waves, stages, schedule), split_k
