"""The signatures and rules of flash-attention's functions, on (batch, sequence, head, dim)."""

from __future__ import annotations

from typing import Any

import torch

from cktile_jit.errors import TileError
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.ops.flash.sizes import result_shape
from cktile_jit.torch import checks
from cktile_jit.torch.attention import append, attend, without_gradient
from cktile_jit.torch.casting import autocast
from cktile_jit.torch.checks import FLOATS, INDICES

_BATCHED, _PACKED = "(batch, sequence, head, dim)", "(token, head, dim)"


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on tensors of (batch, sequence, head, dim). It is always deterministic.

    `causal`, `window_size` and `alibi_slopes` count from a diagonal on which the last query meets
    the last key. `alibi_slopes` is (head,) or (batch, head). With `return_attn_probs` it gives the
    result, each query's logarithm of its sum of exponentials, and an empty tensor.
    """
    op = "flash_attn_func"
    q, k, v = (_heads_first(op, x, _BATCHED) for x in checks.operands(op, q, k, v))
    result_shape(q.shape, k.shape, v.shape)
    rules = _scoring(op, q.shape[:2], softmax_scale, causal, window_size, softcap, alibi_slopes)
    rules |= _training(op, q, dropout_p, return_attn_probs)
    out, statistics = attend(q, k, v, Rules(**rules), for_logs=bool(return_attn_probs))
    out = out.transpose(1, 2)
    return (out, statistics[0], q.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """`flash_attn_func` on packed sequences, in tensors of (token, head, dim).

    Sequence i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. With a `block_table`,
    `k` and `v` are pages, as in `flash_attn_with_kvcache`, and there is no gradient.
    """
    op = "flash_attn_varlen_func"
    q, k, v = checks.operands(op, q, k, v)
    q = _heads_first(op, q, _PACKED)
    k, v = (_heads_first(op, x, _PACKED if block_table is None else _BATCHED) for x in (k, v))
    result_shape((k.shape[0], *q.shape[1:]), k.shape, v.shape)
    checks.tensor(op, "cu_seqlens_q", cu_seqlens_q, INDICES, ("batch + 1",))
    if cu_seqlens_q is None or cu_seqlens_k is None or not cu_seqlens_q.shape[0]:
        raise TileError(f"{op} needs `cu_seqlens_q` and `cu_seqlens_k`, each from 0 on")
    batch = cu_seqlens_q.shape[0] - 1
    heads = batch, q.shape[1]
    rules = Rules(
        query_bounds=cu_seqlens_q,
        key_bounds=checks.tensor(op, "cu_seqlens_k", cu_seqlens_k, INDICES, (batch + 1,)),
        entries=checks.tensor(op, "block_table", block_table, INDICES, (batch, "pages")),
        most_queries=checks.count(op, "max_seqlen_q", max_seqlen_q),
        most_keys=checks.count(op, "max_seqlen_k", max_seqlen_k),
        **_scoring(op, heads, softmax_scale, causal, window_size, softcap, alibi_slopes),
        **_training(op, q, dropout_p, return_attn_probs),
    )
    out, statistics = attend(q, k, v, rules, for_logs=bool(return_attn_probs))
    out = out.transpose(1, 2).squeeze(0)
    return (out, statistics[0, 0], q.new_empty(0)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` to the caches at `cache_seqlens`, and attend to all that those then hold.

    The caches are (batch, capacity, head, dim); or with a `block_table` of each sequence's pages,
    (page, slot, head, dim), for pages of any size. `rotary_cos` and `rotary_sin` are (position,
    pair), and turn `q` and `k`. Autocast gives them the caches' type. There is no gradient.
    """
    op = "flash_attn_with_kvcache"
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise TileError(f"{op} takes `k` with `v`, and `rotary_cos` with `rotary_sin`")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise TileError(f"in {op}, `rotary_cos` needs `k` and `v`, and those need `cache_seqlens`")
    if block_table is not None and cache_batch_idx is not None:
        raise TileError(f"{op} takes a `block_table` or a `cache_batch_idx`, but not both")
    given = checks.operands(op, k_cache, v_cache, casts=False)
    others = autocast(
        *checks.operands(op, q, *([] if k is None else [k, v]), casts=False), dtype=k_cache.dtype
    )
    given = checks.operands(op, *given, *others, casts=False)
    k_cache, v_cache, q, *new = (_heads_first(op, x.detach(), _BATCHED) for x in given)
    batch, is_indexed = q.shape[0], block_table is not None or cache_batch_idx is not None
    entries = k_cache.shape[0] if is_indexed or batch < k_cache.shape[0] else batch
    result_shape((entries, *q.shape[1:]), k_cache.shape, v_cache.shape)

    if cache_seqlens is not None and not torch.is_tensor(cache_seqlens):
        length = checks.count(op, "cache_seqlens", cache_seqlens)
        cache_seqlens = q.new_full((batch,), length, dtype=torch.int32)
    checks.tensor(op, "block_table", block_table, INDICES, (batch, "pages"))
    checks.tensor(op, "cache_batch_idx", cache_batch_idx, INDICES, (batch,))
    rules = Rules(
        key_bounds=checks.tensor(op, "cache_seqlens", cache_seqlens, INDICES, (batch,)),
        key_starts=checks.tensor(op, "cache_leftpad", cache_leftpad, INDICES, (batch,)),
        entries=cache_batch_idx if block_table is None else block_table,
        appended=new[0].shape[2] if new else 0,
        splits=checks.count(op, "num_splits", num_splits),
        **_scoring(op, q.shape[:2], softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    if not is_indexed:
        k_cache, v_cache = (x if batch == entries else x[:batch] for x in (k_cache, v_cache))
    if new:
        for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
            shape = batch, k.shape[1], cache.shape[1], cache.shape[3]
            checks.tensor(op, name, x, (x.dtype,), shape)
        angles = _angles(op, rotary_cos, rotary_sin, q.shape[3])
        options = bool(rotary_interleaved), rules.left >= 0 or rules.right >= 0
        rotated = append(q, *new, k_cache, v_cache, cache_seqlens, rules.entries, *angles, *options)
        if rotary_cos is not None:
            q, given = rotated, (*given, rotary_cos, rotary_sin)
    out, statistics = attend(q, k_cache, v_cache, rules, for_logs=bool(return_softmax_lse))
    out = without_gradient(out.transpose(1, 2), given, op)
    return (out, without_gradient(statistics[0], given, op)) if return_softmax_lse else out


def _heads_first(op: str, x: Any, axes: str) -> Any:
    if x.ndim != (3 if axes == _PACKED else 4):
        raise TileError(f"{op} got a tensor of {tuple(x.shape)} where it takes one of {axes}")
    return (x.unsqueeze(0) if axes == _PACKED else x).transpose(1, 2)


def _scoring(
    op: str, heads: Any, scale: Any, causal: Any, window: Any, cap: Any, slopes: Any
) -> dict[str, Any]:
    """Some fields of `Rules`. `heads` is (batch, head)."""
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TileError(f"`window_size` of {op} is {window!r}; pass (left, right)")
    left, right = (checks.count(op, "window_size", reach, None) for reach in window)
    checks.tensor(op, "alibi_slopes", slopes, FLOATS[::-1], heads[1:], heads)
    return {
        "slopes": None if slopes is None else slopes.expand(heads),
        "scale": checks.number(op, "softmax_scale", scale),
        "cap": max(checks.number(op, "softcap", cap) or 0.0, 0.0),
        "left": left,
        "right": 0 if checks.flag(op, "causal", causal) else right,
        "from_end": True,
    }


def _training(op: str, q: Any, dropout_p: Any, probs: Any) -> dict[str, Any]:
    if probs and dropout_p:
        raise TileError(f"{op} has no `return_attn_probs` with dropout: it keeps no probabilities")
    dropout, seed = checks.dropout(op, dropout_p, q)
    return {"dropout": dropout, "seed": seed}


def _angles(op: str, cos: Any, sin: Any, dim: int) -> tuple[Any, Any]:
    if cos is None:
        return None, None
    checks.tensor(op, "rotary_cos", cos, FLOATS, ("positions", "pairs"))
    checks.tensor(op, "rotary_sin", sin, FLOATS, tuple(cos.shape))
    if 2 * cos.shape[1] > dim:
        raise TileError(
            f"`rotary_cos` of {op} has {cos.shape[1]} pairs, but a head only {dim // 2}"
        )
    return cos.detach(), sin.detach()
