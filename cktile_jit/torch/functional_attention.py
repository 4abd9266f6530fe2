"""The signatures and rules of torch's two kinds of attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from cktile_jit.errors import TileError
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.ops.flash.sizes import result_shape
from cktile_jit.torch import checks
from cktile_jit.torch.attention import attend
from cktile_jit.torch.score_mods import trace


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`softmax(scale * query @ key.mT + attn_mask) @ value` on tensors of (..., sequence, dim).

    A boolean mask is True for the keys that take part. With `is_causal`, query i sees keys 0 to i.
    The mask may also be `causal_lower_right` or `causal_upper_left` of `torch.nn.attention.bias`.
    """
    op = "scaled_dot_product_attention"
    q, k, v = checks.operands(op, query, key, value)
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        raise TileError(
            f"in {op}, {_shapes(query, key, value)}; each needs at least {2 + enable_gqa} axes"
        )
    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
    if enable_gqa and k.shape[-3] != v.shape[-3] and min(k.shape[-3], v.shape[-3]) > 1:
        common = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(common // x.shape[-3], -3) for x in (k, v))
    batches = _broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shared = _broadcast(k.shape[-3:-2], v.shape[-3:-2])
    # One head of keys for all is a group too, which saves summing its gradients afterwards.
    heads = q.shape[-3:-2] if enable_gqa or shared is None else _broadcast(q.shape[-3:-2], shared)
    if batches is None or shared is None or heads is None:
        raise TileError(
            f"in {op}, {_shapes(query, key, value)}, whose leading axes do not broadcast; for "
            "fewer heads in the key and the value, pass `enable_gqa=True`"
        )

    def flat(x: Any, *last: int) -> Any:
        if x.shape == (*batches, *last) and len(batches) == 1:
            return x
        return x.expand(*batches, *last).reshape(math.prod(batches), *last)

    is_causal, from_end = checks.flag(op, "is_causal", is_causal), False
    if hasattr(attn_mask, "seq_len_kv"):
        from_end = _is_lower_right(op, attn_mask, (q.shape[-2], k.shape[-2]), is_causal)
        attn_mask, is_causal = None, True
    if attn_mask is not None:
        scores = *heads, q.shape[-2], k.shape[-2]
        _check_mask(op, attn_mask, (*batches, *scores))
        attn_mask = flat(attn_mask, *scores)
    q, k, v = (flat(x, *n, *x.shape[-2:]) for x, n in ((q, heads), (k, shared), (v, shared)))
    shape = *batches, *result_shape(q.shape, k.shape, v.shape)[1:]
    dropout, seed = checks.dropout(op, dropout_p, q)
    scale, right = checks.number(op, "scale", scale), 0 if is_causal else -1
    rules = Rules(
        mask=attn_mask, seed=seed, scale=scale, right=right, dropout=dropout, from_end=from_end
    )
    out = attend(q, k, v, rules)[0]
    return out if rank == 4 else out.reshape(shape[-rank:])


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attention on (batch, head, sequence, dim), whose scaled scores pass through a function.

    `score_mod(score, batch, head, query_index, key_index)` is written with torch's operations.
    """
    op = "flex_attention"
    lacking = {"block_mask": block_mask, "kernel_options": kernel_options, "return_aux": return_aux}
    for name, given in lacking.items():
        if given is not None:
            raise TileError(
                f"{op} has no `{name}`; have `score_mod` hide keys with -inf, and use `return_lse`"
            )
    q, k, v = checks.operands(op, query, key, value)
    if q.ndim == k.ndim == v.ndim == 4 and k.shape[0] == v.shape[0] == 1:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    result_shape(q.shape, k.shape, v.shape)
    if q.shape[1] != k.shape[1] and not enable_gqa:
        raise TileError(f"in {op}, {_shapes(q, k, v)}; for fewer heads, pass `enable_gqa=True`")
    program, tables = ("", []) if score_mod is None else trace(score_mod)
    named: dict[str, Any] = {f"table{index}": table for index, table in enumerate(tables)}
    rules = Rules(scale=checks.number(op, "scale", scale), program=program, **named)
    out, statistics = attend(q, k, v, rules, for_logs=return_lse)
    if not return_lse:
        return out
    return out, statistics[0].masked_fill(statistics[0] == math.inf, -math.inf)


def _shapes(q: Any, k: Any, v: Any) -> str:
    return f"the query is {tuple(q.shape)}, the key {tuple(k.shape)}, the value {tuple(v.shape)}"


def _broadcast(*shapes: Any) -> tuple[int, ...] | None:
    """`torch.broadcast_shapes`, or None. That takes longer than a launch."""
    lengths = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if lengths[axis] == 1:
                lengths[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != lengths[axis]:
                return None
    return tuple(lengths)


def _is_lower_right(op: str, bias: Any, scores: tuple[int, int], is_causal: bool) -> bool:
    """Of torch's `CausalBias`, a tensor that only names a mask. Its elements are never set."""
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != scores:
        raise TileError(
            f"`attn_mask` of {op} is causal for {bias.seq_len_q} queries and {bias.seq_len_kv} "
            f"keys; it must be for {scores[0]} and {scores[1]}, and without `is_causal`"
        )
    return bias.variant.name == "LOWER_RIGHT"


def _check_mask(op: str, mask: Any, scores: tuple[int, ...]) -> None:
    if not (torch.is_tensor(mask) and mask.dtype in (torch.bool, *checks.FLOATS)):
        raise TileError(f"`attn_mask` of {op} must be a tensor of booleans, or of floats to add")
    if _broadcast(mask.shape, scores) != scores:
        raise TileError(
            f"`attn_mask` of {op} is {tuple(mask.shape)}, which does not broadcast to the scores' "
            f"{scores}"
        )
