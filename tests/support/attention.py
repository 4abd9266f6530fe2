"""Attention by its definition, in whatever type it is given, and inputs for it."""

import torch

from tests.support.gradients import randn


def inputs(queries=40, keys=70, heads=(2, 1), dims=(32, 32), dtype=torch.float16):
    """As (batch, head, sequence, dim)."""
    shapes = (heads[0], queries, dims[0]), (heads[1], keys, dims[0]), (heads[1], keys, dims[1])
    return randn(*[(2, *shape) for shape in shapes], dtype=dtype)


def flash(
    q, k, v, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None, kept=1, logs=False
):
    """flash-attention's rules, on (batch, sequence, head, dim). `kept` multiplies the weights."""
    group = q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    offsets = torch.arange(-k.shape[1], 0)[None] - torch.arange(-q.shape[1], 0)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * offsets.abs()
    left, right = (torch.inf if reach < 0 else reach for reach in window_size)
    seen = (offsets >= -left) & (offsets <= (0 if causal else right))
    scores = torch.where(seen, scores, -1e9)
    out = torch.einsum("bhij,bjhd->bihd", scores.softmax(-1) * seen * kept, v)
    return (out, scores.logsumexp(-1)) if logs else out
