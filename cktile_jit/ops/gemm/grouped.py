"""`grouped_matmul` on the host: its arguments, their checks, and its one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.ops.checks import read
from cktile_jit.ops.gemm.arguments import (
    can_plan,
    read_choices,
    read_ending,
    read_result,
    spread_extras,
)
from cktile_jit.ops.gemm.plan import Config, choose
from cktile_jit.ops.gemm.problem import EXTRAS, INTEGERS, Sizes, read_sizes
from cktile_jit.ops.gemm.quantised import Stored
from cktile_jit.ops.gemm.scaled_call import paired, read_operands
from cktile_jit.ops.gemm.scaled_kernels import grouped_kernel
from cktile_jit.ops.gemm.scaled_plan import Product, choose_product, formats_of
from cktile_jit.ops.gemm.schedule import Launches
from cktile_jit.ops.gemm.types import longest_exact_sum
from cktile_jit.pipelines import accumulator_for, check_types, most_row_tiles
from cktile_jit.runtime.arrays import Array
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Given, Job, Schedule, Shape, Step

_OP = "grouped_matmul"
#: A kernel serves up to 63 groups, or 127, and so on. Each wave holds all the ends in registers.
_FEWEST_SLOTS, _MOST_SLOTS = 64, 2048
_MOST_ROWS = 2**30


def grouped_matmul(
    a: Any,
    b: Any,
    ends: Any,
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
) -> Any:
    """Rows `ends[g - 1]:ends[g]` of `a @ b[g] + bias[g]`, for each group g, in one launch.

    `a` is (m, k), `b` is (groups, k, n) and `bias` is (groups, n). `ends` are int32 or int64, and
    are read on the device. A group may be empty, and rows after the last one have sums of zero.
    The other arguments are `matmul`'s, and `b_scale` has an axis for the groups.
    """
    a, b = paired(_OP, a, b, a_scale, b_scale)
    operands = a.scale, b.scale, b.zero, ends, bias, *spread_extras(epilogue_args, epilogue)
    forms, choices = (a.dtype, b.dtype, a.block, b.block), (block, waves, stages, schedule)
    return _grouped_matmul(
        a.elements, b.elements, out, *operands, *forms, epilogue, out_dtype, *choices
    )


@planned
def _grouped_matmul(
    a: Any, b: Any, out: Any, a_scale: Any, b_scale: Any, b_zero: Any, ends: Any, bias: Any,
    x0: Any, x1: Any, x2: Any, x3: Any, a_dtype: Any, b_dtype: Any, a_block: Any, b_block: Any,
    epilogue: Any, out_dtype: Any, block: Any, waves: Any, stages: Any, schedule: Any,
) -> Job:  # fmt: skip
    forms = a_dtype, b_dtype, a_block, b_block
    operands, stored = read_operands(_OP, (a, b), (a_scale, b_scale), b_zero, *forms)
    operands["ends"] = read(_OP, "ends", ends, INTEGERS)
    operands |= read_ending(_OP, bias, (x0, x1, x2, x3), epilogue)
    asked, _ = read_choices(block, waves, stages, schedule, None)
    is_plain = a_scale is b_scale is b_zero is a_dtype is b_dtype is None
    if is_plain:
        check_types(_OP, stored[0].dtype, stored[1].dtype)
    given = [x.shape if isinstance(x, Array) else x for x in operands.values()]
    launches = _read_shapes(stored, *given)
    if not is_plain:
        formats_of(_OP, stored, *given[:5])
    if not operands["ends"].on_device and not getattr(ends, "is_meta", False):
        _check_ends(np.asarray(ends), launches.sizes.m)
    sums = accumulator_for(stored[0].dtype) if is_plain else ck.float32
    types = stored[0].dtype, sums
    out = read_result(_OP, a, b, out, operands, launches.shape, *types, epilogue, out_dtype)
    return Job(out, operands, _schedule, (*stored, asked, is_plain), EXTRAS, can_plan(operands))


def _read_shapes(stored: Sequence[Stored], a: Shape, b: Shape, *others: Any) -> Launches:
    """With no launch in it yet."""
    _, _, _, ends, bias, *extras = others
    a, b = stored[0].unpacked(a, 0), stored[1].unpacked(b, 1)
    if len(a) != 2 or len(b) != 3 or a[1] != b[1] or ends != b[:1]:
        raise ck.TileError(
            f"{_OP} got `a` of {a}, `b` of {b} and `ends` of {ends}; "
            "they must be (m, k), (groups, k, n) and (groups,)"
        )
    if bias not in (None, (b[0], b[2])):
        raise ck.TileError(f"the bias of {_OP} has shape {bias}; make it (groups, n), {b[::2]}")
    if b[0] >= _MOST_SLOTS or a[0] > _MOST_ROWS:
        raise ck.TileError(
            f"{_OP} takes up to {_MOST_SLOTS - 1} groups and 2**30 rows, not {b[0]} and {a[0]}; "
            "call it for some of the groups at a time"
        )
    types = stored[0].dtype, stored[1].dtype
    if all(x.kind in "iu" for x in types) and a[1] > (longest := longest_exact_sum(*types) or 0):
        raise ck.TileError(
            f"{_OP}'s {a[1]} products of {types[0]} could pass 32 bits; "
            f"multiply at most {longest} of k at a time"
        )
    return Launches(*read_sizes(a, b[1:], None, *extras), extras)


def _check_ends(ends: Any, rows: int) -> None:
    falls = np.diff(ends, prepend=0) < 0
    for place in np.flatnonzero(falls | (ends > rows))[:1]:
        wrong = "is less than the one before, or than 0" if falls[place] else "is past the end"
        raise ck.TileError(
            f"`ends[{place}]` of {_OP} is {ends[place]}, which {wrong}; the ends are the running "
            f"totals of the groups' sizes, up to the {rows} rows of `a`"
        )


def _schedule(
    left: Stored, right: Stored, asked: Config, is_plain: bool, target: ck.Target,
    a: Shape, b: Shape, *others: Any,
) -> Schedule:  # fmt: skip
    launches, groups = _read_shapes((left, right), a, b, *others), b[0]
    _, m, n, k = launches.sizes
    # The tile is one that would suit groups of equal size.
    filled = max(min(groups, m), 1)
    sizes = Sizes(filled, m // filled, n, k)
    if is_plain:
        product = Product(None, choose(target, left.source, right.source, sizes, asked, 1)[0])
    else:
        formats, has_zero = formats_of(_OP, (left, right), a, b, *others[:3]), others[2] is not None
        product, _ = choose_product(target, (left, right), formats, has_zero, sizes, asked, 1)
    names = "a_scale", "b_scale", "b_zero", "ends", "bias", *EXTRAS
    arguments = "a", "b", "out", *launches.named(dict(zip(names, others, strict=True)))
    constants = {
        "product": product,
        "most_groups": max(1 << groups.bit_length(), _FEWEST_SLOTS) - 1,
        "axes": launches.axes,
        "epilogue": Given("epilogue"),
    }
    height, width, _ = product.config.block or ()
    grid = (most_row_tiles(m, groups, height) * -(-n // width),)
    return Schedule(
        (m, n), (Step(grouped_kernel, arguments, constants),), (grid,), launches.numbers
    )
