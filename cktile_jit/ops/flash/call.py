"""`attention` on the host: its arguments are checked, and decide which kernel runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops import checks
from cktile_jit.ops.flash import configs
from cktile_jit.ops.flash.configs import HEAD_STEP, MAX_HEAD, FlashConfig
from cktile_jit.ops.flash.kernel import Variant, attention_kernel, copied_width
from cktile_jit.ops.flash.parts import EXTRA_COLUMNS, MAX_PARTS, merge_kernel
from cktile_jit.ops.gemm.tables import TUNINGS
from cktile_jit.ops.scalars import read_flag, read_real
from cktile_jit.runtime import Array, workspace_like

_DTYPES = ck.float16, ck.bfloat16, ck.float32
#: A smaller scale would be flushed to zero in the kernel, and a greater one would overflow.
_LEAST_SCALE = float(np.finfo(np.float32).tiny)
_GREATEST_SCALE = float(np.finfo(np.float32).max) * math.log(2)


class Plan(NamedTuple):
    config: FlashConfig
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
    """
    given = {"q": q, "k": k, "v": v}
    arrays = {name: checks.read("attention", name, x, _DTYPES) for name, x in given.items()}
    _check_alike(*arrays.values())
    batch, q_heads, seq_q, qk_dim = arrays["q"].shape
    v_dim = arrays["v"].shape[3]
    shape, dtype = (batch, q_heads, seq_q, v_dim), arrays["q"].dtype
    causal, scale = read_flag("attention", "causal", causal), _read_scale(scale, qk_dim)
    out = checks.result("attention", out, arrays["q"], shape, dtype, arrays, in_place=("q",))
    if 0 in shape:
        return out

    target = checks.target_of(out, *arrays.values())
    sign = 0 if abs(scale) < _LEAST_SCALE else -1 if scale < 0 else 1
    rate = np.float32(abs(scale) * math.log2(math.e) if sign else 1)
    problem = target, dtype, arrays["q"].shape, arrays["v"].shape, causal, sign
    config, variant, blocks, count = choose(*problem)
    if variant.split:
        width = variant.heads[1]
        try:
            parts = workspace_like(out, (*shape[:3], count, width + EXTRA_COLUMNS), ck.float32)
        except ck.TileError:  # An array that only offers a protocol cannot allocate.
            variant = variant._replace(split=False)
        else:
            grid = blocks, count
            attention_kernel.launch(grid, q, k, v, parts, rate, config=config, variant=variant)
            merge_kernel.launch((math.prod(shape[:3]), width // HEAD_STEP), parts, out, rate)
            return out
    attention_kernel.launch(blocks, q, k, v, out, rate, config=config, variant=variant)
    return out


@lru_cache(maxsize=1024)
def choose(
    target: ck.Target,
    dtype: DType,
    q_shape: Sequence[int],
    v_shape: Sequence[int],
    causal: bool,
    sign: int,
) -> Plan:
    """The kernel's JIT-time values and its grid. A launch recognises the same objects fastest."""
    (batch, q_heads, seq_q, qk_dim), (kv_heads, seq_k, v_dim) = q_shape, v_shape[1:]
    is_few = seq_q <= configs.FEW_QUERIES and not causal
    # A few queries leave most of a tile empty, so their group fills it and reads K and V once.
    stack = q_heads // kv_heads if is_few else 1
    rows = stack * seq_q
    heads = qk_head, v_head = _rounded_up(qk_dim), _rounded_up(v_dim)
    table = configs.FLOAT32_CONFIGS if dtype == ck.float32 else configs.CONFIGS
    config = next(
        c
        for c in checks.for_target(table, target)
        if max(heads) <= c.max_head and rows <= c.max_seq
    )
    blocks = batch * q_heads // stack * ck.ceil_div(rows, config.waves * config.queries)
    parts = _parts(target, blocks, seq_k, config.keys) if is_few else 1
    variant = Variant(
        heads=heads,
        narrow=(qk_dim, v_dim) != (copied_width(qk_head), copied_width(v_head)),
        ragged=seq_k % config.keys != 0,
        short=seq_k < config.keys,
        causal=causal,
        stacked=stack > 1,
        sign=sign,
        split=parts > 1,
    )
    return Plan(config, variant, blocks, parts)


def _read_scale(given: Any, dim: int) -> float:
    scale = max(dim, 1) ** -0.5 if given is None else read_real("attention", "scale", given)
    if _GREATEST_SCALE < abs(scale) < math.inf:
        raise ck.TileError(
            f"`scale` of attention is {scale:g}, but scores are float32; "
            f"keep it within {_GREATEST_SCALE:.2g} of zero"
        )
    return scale


def _rounded_up(dim: int) -> int:
    return max(math.ceil(dim / HEAD_STEP), 1) * HEAD_STEP


def _parts(target: ck.Target, blocks: int, seq_k: int, keys: int) -> int:
    """Enough to occupy every compute unit, if each still has many keys. None is empty."""
    if seq_k < configs.SPLIT_FROM:
        return 1
    wanted = checks.for_target(TUNINGS, target).compute_units // blocks
    most = max(min(wanted, seq_k // configs.SHORTEST_PART, MAX_PARTS), 1)
    steps = math.ceil(seq_k / keys)
    return math.ceil(steps / math.ceil(steps / most))


def _check_alike(q: Array, k: Array, v: Array) -> None:
    def shapes() -> str:
        return f"q is {q.shape}, k is {k.shape} and v is {v.shape}"

    if not q.ndim == k.ndim == v.ndim == 4:
        raise ck.TileError(
            f"attention takes (batch, head, sequence, dim) arrays, but {shapes()}; "
            "add the missing axes, as in `q[None]`"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ck.TileError(
            f"q, k and v of attention are {q.dtype}, {k.dtype} and {v.dtype}; convert them to one"
        )
    if k.shape[:3] != v.shape[:3] or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ck.TileError(
            f"in attention, {shapes()}; k must match q in batch and dim, and v must match k in "
            "batch, heads and sequence"
        )
    if q.shape[1] and (k.shape[1] == 0 or q.shape[1] % k.shape[1]):
        raise ck.TileError(
            f"in attention, q has {q.shape[1]} heads and k has {k.shape[1]}; the first must be "
            "a multiple of the second, and the axes (batch, head, sequence, dim)"
        )
    if max(q.shape[3], v.shape[3]) > MAX_HEAD:
        raise ck.TileError(
            f"in attention, {shapes()}, but a head's size is at most {MAX_HEAD}; "
            "the axes are (batch, head, sequence, dim)"
        )
