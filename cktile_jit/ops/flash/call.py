"""`attention` on the host: its arguments are checked, and decide which kernel runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType, DTypes
from cktile_jit.ops import checks
from cktile_jit.ops.flash.kernel import Variant, attention_kernel
from cktile_jit.ops.flash.parts import merge_grid, merge_kernel, parts_for, parts_shape
from cktile_jit.ops.flash.sizes import LEAST_SCALE, padded_heads, result_shape, scale_or_default
from cktile_jit.ops.flash.tiles import quickest
from cktile_jit.ops.scalars import read_flag, read_real
from cktile_jit.pipelines import (
    FEW_QUERIES,
    AttentionTile,
    attention_tiles,
)
from cktile_jit.runtime.job_plans import planned
from cktile_jit.runtime.jobs import Job, Schedule, Shape, Step

_DTYPES = DTypes("float16", "bfloat16", "float32")
#: A greater scale would overflow in the kernel.
_GREATEST_SCALE = float(np.finfo(np.float32).max) * math.log(2)
_MERGE = Step(merge_kernel, ("parts", "out", "rate"), {})


class Plan(NamedTuple):
    config: AttentionTile
    variant: Variant
    blocks: int
    #: How many blocks share the keys of each of those.
    parts: int


def attention(
    q: Any, k: Any, v: Any, out: Any = None, *, causal: bool = False, scale: float | None = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v` on arrays of (batch, head, sequence, dim).

    `scale` defaults to `dim ** -0.5`. With `causal`, query i sees keys 0 to i. `k` and `v` may have
    fewer heads than `q`, each serving a run of its heads. `out` may be `q`.

    Example:

        q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 50, 64)).astype(np.float16)
        out = ck.ops.attention(q, k, v, causal=True)
        assert np.array_equal(out[:, :, 0], v[:, :, 0])  # The first query sees only the first key.
    """
    return _attention(q, k, v, out, causal, scale)


@planned
def _attention(q: Any, k: Any, v: Any, out: Any, causal: Any, scale: Any) -> Job:
    given = {"q": q, "k": k, "v": v}
    arrays = {name: checks.read("attention", name, x, _DTYPES) for name, x in given.items()}
    shape = result_shape(*(array.shape for array in arrays.values()))
    dtype, k_dtype, v_dtype = (array.dtype for array in arrays.values())
    if not dtype == k_dtype == v_dtype:
        raise ck.TileError(
            f"q, k and v of attention are {dtype}, {k_dtype} and {v_dtype}; convert them to one"
        )
    causal = read_flag("attention", "causal", causal)
    scale = None if scale is None else read_real("attention", "scale", scale)
    _sign_and_rate(scale, arrays["q"].shape[3])  # It refuses a bad scale, with no queries too.
    out = checks.result("attention", out, arrays["q"], shape, dtype, arrays, in_place=("q",))
    return Job(out, {**arrays, "scale": scale}, _schedule, (dtype, causal), in_place=("q",))


def _schedule(
    dtype: DType,
    causal: bool,
    target: ck.Target,
    q: Shape,
    k: Shape,
    v: Shape,
    scale: float | None,
    can_allocate: bool = True,
) -> Schedule:
    shape, (sign, rate) = result_shape(q, k, v), _sign_and_rate(scale, q[3])
    config, variant, blocks, count = choose(target, dtype, q, v, causal, sign)
    if variant.split and not can_allocate:
        variant = variant._replace(split=False)
    constants, numbers = {"config": config, "variant": variant}, {"rate": rate}
    if not variant.split:
        whole = Step(attention_kernel, ("q", "k", "v", "out", "rate"), constants)
        return Schedule(shape, (whole,), ((blocks,),), numbers)
    steps = Step(attention_kernel, ("q", "k", "v", "parts", "rate"), constants), _MERGE
    grids = (blocks, count), merge_grid(shape, variant.heads[1])
    parts = parts_shape(shape, variant.heads[1], count), ck.float32
    return Schedule(shape, steps, grids, numbers, {"parts": parts})


def choose(
    target: ck.Target,
    dtype: DType,
    q_shape: Sequence[int],
    v_shape: Sequence[int],
    causal: bool,
    sign: int,
) -> Plan:
    """The kernel's JIT-time values and its grid."""
    (batch, q_heads, seq_q, qk_dim), (kv_heads, seq_k, v_dim) = q_shape, v_shape[1:]
    is_few = seq_q <= FEW_QUERIES and not causal
    # A few queries leave most of a tile empty, so their group fills it and reads K and V once.
    stack = q_heads // kv_heads if is_few else 1
    rows = stack * seq_q
    heads, narrow, fitting = _for_heads(target, dtype, qk_dim, v_dim)
    enough = next(place for place, tile in enumerate(fitting, 1) if rows <= tile.max_seq)
    config = fitting[enough - 1]
    if enough > 1 and target.tables.machine:
        groups = batch * q_heads // stack
        config = quickest(target, dtype, heads, fitting[:enough], groups, rows, seq_k, causal)
    if seq_k <= config.keys and config.schedule != "lockstep":  # One step has nothing to overlap.
        config = config._replace(schedule="lockstep")
    blocks = batch * q_heads // stack * -(-rows // (config.waves * config.queries))
    parts = parts_for(target, blocks, seq_k, config.keys) if is_few else 1
    variant = Variant(
        heads=heads,
        narrow=narrow,
        ragged=seq_k % config.keys != 0,
        short=seq_k < config.keys,
        causal=causal,
        stacked=stack > 1,
        sign=sign,
        split=parts > 1,
    )
    return Plan(config, _interned(variant), blocks, parts)


@cache
def _interned(variant: Variant) -> Variant:
    """One object each time, which a launch recognises faster than an equal one."""
    return variant


@lru_cache(maxsize=256)
def _for_heads(
    target: ck.Target, dtype: DType, qk_dim: int, v_dim: int
) -> tuple[tuple[int, int], bool, list[AttentionTile]]:
    """The heads' sizes in the kernel, whether the arrays are narrower, and the tiles that fit."""
    heads, narrow = padded_heads(qk_dim, v_dim)
    return heads, narrow, attention_tiles(target, dtype, max(heads))


@lru_cache(maxsize=256)
def _sign_and_rate(given: float | None, dim: int) -> tuple[int, np.float32]:
    """The scale's sign, and what turns a score into a power of two."""
    scale = scale_or_default(given, dim)
    if _GREATEST_SCALE < abs(scale) < math.inf:
        raise ck.TileError(
            f"`scale` of attention is {scale:g}, but scores are float32; "
            f"keep it within {_GREATEST_SCALE:.2g} of zero"
        )
    sign = 0 if abs(scale) < LEAST_SCALE else -1 if scale < 0 else 1
    return sign, np.float32(abs(scale) * math.log2(math.e) if sign else 1)
