"""Attention on (batch, head, sequence, dim) as operators: forward, backward, and on a cache."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from cktile_jit import ops
from cktile_jit.errors import TileError
from cktile_jit.ops.flash import cache, passes
from cktile_jit.ops.flash.rules import ARRAYS, Rules
from cktile_jit.ops.flash.statistics import STATISTICS
from cktile_jit.runtime.following import fix_offset
from cktile_jit.runtime.torch_gradients import no_gradients, outlines
from cktile_jit.torch.operator import Definition, Operator

_RULES = (
    *(f"Tensor? {name}" for name in Rules._fields[:ARRAYS]),
    "float? scale, float cap, SymInt left, SymInt right, float dropout, SymInt appended",
    "bool from_end, SymInt most_queries, SymInt most_keys, SymInt splits, str program",
)


def attend(q: Any, k: Any, v: Any, rules: Rules, *, for_logs: bool = False) -> tuple[Any, Any]:
    """The result and its statistics, which are empty unless they are of use."""
    tensors = q, k, v, rules.mask
    learns = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return attention(q, k, v, for_logs or learns, *rules)


def _new(like: Any, width: int, rules: Rules) -> Any:
    """flash-attention's tensors lie sequence first, and the rows between packed ones are zeros."""
    batch, heads, rows, _ = like.shape
    make = like.new_empty if rules.query_bounds is None else like.new_zeros
    if rules.from_end:
        return make((batch, rows, heads, width)).transpose(1, 2)
    return make((batch, heads, rows, width))


def _workspace(like: Any, shape: tuple[int, ...], zeroed: bool = False) -> Any:
    return (like.new_zeros if zeroed else like.new_empty)(shape, dtype=torch.float32)


def _results(q: Any, k: Any, v: Any, keeps: bool, *others: Any) -> tuple[Any, Any]:
    rules = Rules(*others)
    shape = STATISTICS * keeps, *q.shape[:3]
    return _new(q, v.shape[3], rules), _workspace(q, shape, rules.query_bounds is not None)


def _forward(q: Any, k: Any, v: Any, keeps: bool, *others: Any) -> tuple[Any, Any]:
    rules, (out, statistics) = Rules(*others), _results(q, k, v, keeps, *others)
    if rules.query_bounds is not None and rules.query_bounds.is_cpu:
        _check_lengths(rules)  # A GPU would have to be waited for.
    if not keeps and rules.is_plain(q, k):
        ops.attention(q, k, v, out, causal=rules.right == 0, scale=rules.scale)
    else:
        passes.forward(q, k, v, out, statistics if keeps else None, rules, partial(_workspace, q))
    return out, statistics


def _check_lengths(rules: Rules) -> None:
    sides = ("q", rules.query_bounds, rules.most_queries), ("k", rules.key_bounds, rules.most_keys)
    for side, bounds, most in sides:
        if (longest := max(bounds.diff().tolist(), default=0)) > most:
            raise TileError(
                f"a packed sequence of {longest} is longer than `max_seqlen_{side}`, {most}"
            )


def _flipped(mask: Any) -> Any:
    """A copy that lies along the queries, if one serves all the heads."""
    if mask is None or mask.stride(1) or mask.stride(2) <= 1:
        return None
    own = mask[:, :1] if mask.stride(0) else mask[:1, :1]
    return own.mT.contiguous().mT.expand(mask.shape)


class _Attention(Definition):
    schema = f"(Tensor q, Tensor k, Tensor v, bool keeps, {', '.join(_RULES)}) -> (Tensor, Tensor)"
    run, fake = staticmethod(_forward), staticmethod(_results)

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arrays, ctx.numbers = inputs[4 : 4 + ARRAYS], inputs[4 + ARRAYS :]
        ctx.save_for_backward(*output, *inputs[:3], *arrays)
        ctx.set_materialize_grads(False)
        ctx.wanted = outlines(inputs)

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        out, statistics, q, k, v, *arrays = ctx.saved_tensors
        rules, needs = Rules(*arrays, *ctx.numbers), ctx.needs_input_grad
        grad = torch.zeros_like(out) if grads[0] is None else grads[0]
        if rules.entries is not None:
            return tuple(no_gradients(grad, ctx.wanted, "attention with a `block_table`"))
        log_grad = grads[1] if statistics.shape[0] else None
        *found, dmask = attention_backward(
            grad, log_grad, out, statistics, q, k, v, needs[4], *rules
        )
        others = [None] * (len(needs) - 5)
        if any(needs[5:]):
            what = "`alibi_slopes`, or a tensor that `score_mod` reads,"
            others = no_gradients(grad, ctx.wanted[5:], what)
        return *found, None, dmask if needs[4] else None, *others


class _AttentionBackward(Definition):
    schema = (
        "(Tensor grad, Tensor? log_grad, Tensor out, Tensor statistics, Tensor q, Tensor k, "
        f"Tensor v, bool for_mask, {', '.join(_RULES)}) -> (Tensor, Tensor, Tensor, Tensor)"
    )

    @staticmethod
    def run(*args: Any) -> Any:
        grad, log_grad, out, statistics, q, k, v, for_mask, *others = args
        rules, found = Rules(*others), _AttentionBackward.fake(*args)
        if not statistics.shape[0]:  # A graph that was exported for inference is being trained.
            out, statistics = _forward(q, k, v, True, *rules)
        # The gradient of a sum is one number broadcast, which would be loaded an element at a time.
        grads = grad if grad.stride(3) == 1 else grad.contiguous(), log_grad
        written = *found[:3], found[3] if for_mask else None
        new, flipped = partial(_workspace, q), _flipped(rules.mask)
        passes.backward((q, k, v), (out, statistics), grads, written, rules, new, flipped)
        return found

    @staticmethod
    def fake(*args: Any) -> Any:
        (q, k, v, for_mask), rules = args[4:8], Rules(*args[8:])
        found = [_new(x, x.shape[3], rules) for x in (q, k, v)]
        if not q.shape[1]:
            found = [x.zero_() for x in found]
        return *found, rules.mask.new_zeros(rules.mask.shape) if for_mask else q.new_empty(0)


class _Append(Definition):
    """Gives the rotated queries, or with no `cos` an empty tensor."""

    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor lengths, "
        "Tensor? entries, Tensor? cos, Tensor? sin, bool interleaved, bool advances) -> Tensor"
    )
    mutates = "k_cache", "v_cache"

    @staticmethod
    def run(*args: Any) -> Any:
        q, k, v, k_cache, v_cache, lengths, *optional, interleaved, advances = args
        entries, cos, sin = (0.0 if x is None else x for x in optional)
        append = cache.append_kernel[k.shape[0] * k.shape[2], cache.THREADS]
        append(k, v, k_cache, v_cache, lengths, entries, cos, sin, interleaved=interleaved)
        rotated = _Append.fake(*args)
        if rotated.numel():
            rotate = cache.rotate_kernel[q.shape[0] * q.shape[2], cache.THREADS]
            rotate(q, rotated, lengths, cos, sin, interleaved=interleaved, advances=advances)
        return rotated

    @staticmethod
    def fake(*args: Any) -> Any:
        q, cos = args[0], args[7]
        for written in args[3:5]:
            fix_offset(written)
        return q.new_empty(0 if cos is None else q.shape)


class _Refusal(Definition):
    """A copy of the result, through which the source's gradient would have to flow."""

    schema = "(Tensor result, Tensor source, str what) -> Tensor"
    run = fake = staticmethod(lambda result, source, what: result.clone())

    @classmethod
    def save(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.wanted, ctx.what = outlines(inputs), inputs[2]

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        return tuple(no_gradients(grads[0], ctx.wanted, ctx.what))


def without_gradient(result: Any, sources: tuple[Any, ...], what: str) -> Any:
    """The result of detached `sources`. A backward pass that would reach them raises an error."""
    for source in sources:
        if source.requires_grad and torch.is_grad_enabled():
            result = _refusal(result, source, what)
    return result


_refusal = Operator("without_gradient", _Refusal)
attention = Operator("attention", _Attention)
attention_backward = Operator("attention_backward", _AttentionBackward)
append = Operator("append", _Append)
