"""What follows from the shapes of Q, K and V, with options or without."""

from __future__ import annotations

import math

import numpy as np

import cktile_jit as ck
from cktile_jit.pipelines import HEAD_STEP, MAX_HEAD, copied_width
from cktile_jit.runtime.jobs import Shape

#: A smaller scale would be flushed to zero in a kernel.
LEAST_SCALE = float(np.finfo(np.float32).tiny)


def scale_or_default(scale: float | None, dim: int) -> float:
    return max(dim, 1) ** -0.5 if scale is None else float(scale)


def padded_heads(*dims: int) -> tuple[tuple[int, int], bool]:
    """The head sizes of K and of V in a kernel, and whether an array is narrower than its tile."""
    qk, v = (max(math.ceil(dim / HEAD_STEP), 1) * HEAD_STEP for dim in dims)
    return (qk, v), dims != (copied_width(qk), copied_width(v))


def result_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    def shapes() -> str:
        return f"q is {q}, k is {k} and v is {v}"

    if not len(q) == len(k) == len(v) == 4:
        raise ck.TileError(
            f"attention takes (batch, head, sequence, dim) arrays, but {shapes()}; "
            "add the missing axes, as in `q[None]`"
        )
    if k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]):
        raise ck.TileError(
            f"in attention, {shapes()}; k must match q in batch and dim, and v must match k in "
            "batch, heads and sequence"
        )
    if q[1] and (k[1] == 0 or q[1] % k[1]):
        raise ck.TileError(
            f"in attention, q has {q[1]} heads and k has {k[1]}; the first must be "
            "a multiple of the second, and the axes (batch, head, sequence, dim)"
        )
    if max(q[3], v[3]) > MAX_HEAD:
        raise ck.TileError(
            f"in attention, {shapes()}, but a head's size is at most {MAX_HEAD}; "
            "the axes are (batch, head, sequence, dim)"
        )
    return *q[:3], v[3]
