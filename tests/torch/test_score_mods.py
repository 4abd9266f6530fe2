"""`flex_attention`, against the same functions on whole tensors of float64."""

from functools import partial

import pytest
import torch

import cktile_jit as ck
import cktile_jit.torch as ours
from tests.support.attention import inputs
from tests.support.gradients import assert_same, compiled, randn

BIAS, GAIN = randn((2, 120), ())
DOCUMENTS = torch.arange(140).reshape(2, 70) // 25
TIMES = 1.7e9 + torch.arange(70, dtype=torch.float64)


def reference(score_mod, q, k, v):
    scores = q @ k.mT / q.shape[3] ** 0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    return score_mod(scores, *indices).softmax(-1) @ v


def documents(score, b, h, i, j):
    is_seen = (DOCUMENTS[b, i] == DOCUMENTS[b, j]) & ~(j > i)
    return torch.where(is_seen, GAIN * score + BIAS[h, j - i], -torch.inf)


def curves(score, b, h, i, j):
    size = 1 + score.abs()
    bent = 3 * torch.tanh(score / 2) + size.log() - torch.sqrt(size) + size.rsqrt() + 2 / size
    bent = bent + score.sigmoid() + score.sin() * (-size).exp() + size.log2() * score.cos()
    bent = bent + size**0.3 + torch.exp2(-size) + score.clamp(-1, max=0.5) - score.relu()
    return bent - (i - j) % 7 // 2 * torch.exp2(-(h + 1.0)) + j / 64


def masks(score, b, h, i, j):
    """Methods take their operands in another order, and any number but 0 is true."""
    document = DOCUMENTS[b, j]
    score = score.where(j <= i, -3.0).masked_fill(torch.logical_not(document), 1.0)
    score = score + torch.logical_and(j + 1, document) - 2 * torch.logical_xor(i % 4, document)
    return score * (2 - torch.logical_or(i % 3 / 2, document).float())


def ages(score, b, h, i, j):
    """float32 cannot tell these times apart, and the root has a pole where its operand is flat."""
    age = (TIMES[i] - 1.7e9 - TIMES[j] + 1.7e9).abs()
    return (score * j.clamp(0, 1)).relu().sqrt().clamp(min=0.5) - (age / 8).to(score.dtype)


@pytest.mark.parametrize("score_mod", [documents, curves, masks, ages])
def test_a_function_of_scores_and_positions(one_target, score_mod):
    attend = partial(ours.flex_attention, score_mod=score_mod, enable_gqa=True)
    assert_same(attend, partial(reference, score_mod), inputs(dtype=torch.float32), 1e-4)


def test_in_a_compiled_graph(one_target):
    graph = compiled(lambda *qkv: ours.flex_attention(*qkv, documents, enable_gqa=True))
    assert_same(graph, partial(reference, documents), inputs(dtype=torch.float32), 1e-4)


@pytest.mark.parametrize("score_mod", [curves, masks, ages])
def test_operations_and_methods_compile(one_target, score_mod):
    def attend(*qkv):
        return ours.flex_attention(*qkv, score_mod, enable_gqa=True, return_lse=True)

    tensors = inputs(dtype=torch.float32)
    assert all(map(torch.equal, compiled(attend)(*tensors), attend(*tensors)))


def test_a_captured_tensor_has_no_gradient(one_target):
    gain = torch.ones((), requires_grad=True)
    out = ours.flex_attention(*inputs(heads=(1, 1)), lambda score, *_: score * gain)
    with pytest.raises(ck.TileError, match="`score_mod` reads, has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"score_mod": lambda s, b, h, i, j: s if i > j else 0}, "use `torch.where`"),
        ({"score_mod": lambda s, *_: torch.lgamma(s)}, "uses `lgamma`"),
        ({"score_mod": lambda s, *_: torch.add(s, s, alpha=2)}, "with keywords"),
        ({"score_mod": lambda s, b, h, *_: s + BIAS[h]}, "index each axis"),
        ({"score_mod": lambda s, *_: sum((torch.ones(()) for _ in range(5)), s)}, "more than 4"),
        ({"block_mask": object()}, "has no `block_mask`"),
    ],
)
def test_what_is_lacking_is_an_error(options, message):
    with pytest.raises(ck.TileError, match=message):
        ours.flex_attention(*inputs(heads=(1, 1)), **options)
