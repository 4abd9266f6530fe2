"""The launches of one `matmul` with scales."""

from __future__ import annotations

from typing import Any

import cktile_jit as ck
from cktile_jit.ops.gemm.plan import Config
from cktile_jit.ops.gemm.problem import OPERANDS, read_sizes
from cktile_jit.ops.gemm.quantised import Stored
from cktile_jit.ops.gemm.scaled_kernels import scaled_kernel
from cktile_jit.ops.gemm.scaled_plan import choose_product, formats_of
from cktile_jit.ops.gemm.schedule import Launches, require_workspace
from cktile_jit.pipelines import Format
from cktile_jit.runtime.jobs import Schedule, Shape


def schedule(
    left: Stored, right: Stored, asked: Config, split_k: int | None, target: ck.Target,
    a: Shape, b: Shape, a_scale: Any, b_scale: Any, b_zero: Any, *ending: Any,
    can_allocate: bool = True,
) -> Schedule:  # fmt: skip
    """Scales, zero points and the `ending` are each a shape, a number or None."""
    stored = [left, right]
    sizes, shape, axes = read_sizes(left.unpacked(a, 0), right.unpacked(b, 1), *ending)
    forms = list(formats_of("matmul", stored, a, b, a_scale, b_scale, b_zero))
    launches = Launches(sizes, shape, axes, ending)
    is_plain = all(x.dtype == x.source.dtype and x.dtype in OPERANDS for x in stored)
    is_plain &= left.dtype.itemsize == right.dtype.itemsize and not any(x.varies for x in forms)
    if is_plain and can_allocate:
        for side, source in enumerate(launches.pack(target, [left.source, right.source], a, b)):
            stored[side] = stored[side]._replace(source=source, dtype=source.dtype)
            forms[side] = Format(source.dtype, forms[side].scale, (forms[side].rows, None))
    split_k, formats = split_k if can_allocate else 1, (forms[0], forms[1])
    product, count = choose_product(
        target, stored, formats, b_zero is not None, sizes, asked, split_k
    )
    require_workspace(count, can_allocate, sizes.k, left.dtype)
    scales = launches.named({"a_scale": a_scale, "b_scale": b_scale, "b_zero": b_zero})
    block, types = product.config.block or (), (ck.float32, ck.float32)
    return launches.multiply(scaled_kernel, scales, {"product": product}, block, count, types)
