"""The drop-ins on a GPU's own tensors: in captured graphs, and compiled by Inductor."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cktile_jit.torch as ours
from tests.support.gradients import randn

pytestmark = pytest.mark.gpu


def halves(*shapes):
    return [x.cuda() for x in randn(*shapes, dtype=torch.float16)]


def captured(function):
    """The graph, and the results that each replay overwrites."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


def block(m, x, weight, dropout=0.0):
    projected = m.linear(m.rms_norm(x, (128,)), weight / 8).unflatten(-1, (3, 2, 64))
    mixed = m.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4), None, dropout, True)
    logits = m.layer_norm(mixed.transpose(1, 2).flatten(2), (128,)).flatten(0, 1)
    return m.cross_entropy(
        logits, torch.arange(len(logits), device=x.device) % 128, reduction="sum"
    )


def gradients(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(function(*leaves), leaves)


def test_a_captured_training_step_draws_new_dropout_at_each_replay():
    step = partial(gradients, partial(block, ours, dropout=0.2), *halves((2, 100, 128), (384, 128)))
    (graph, results), found = captured(step), []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        graph.replay()
        found.append(results[0].clone())
    assert (found[0] - found[2]).norm() < 1e-3 * found[0].norm() < (found[0] - found[1]).norm() / 50


def test_a_captured_decoding_step_follows_the_lengths():
    q, k, v, *caches = halves((2, 1, 4, 64), *[(2, 1, 2, 64)] * 2, *[(2, 2048, 2, 64)] * 2)
    lengths = torch.tensor([1500, 3], dtype=torch.int32, device="cuda")
    graph, out = captured(
        partial(ours.flash_attn_with_kvcache, q, *caches, k, v, None, None, lengths)
    )
    lengths += 100
    graph.replay()
    for i, length in enumerate(lengths.tolist()):
        assert torch.equal(caches[0][i, length], k[i, 0])
        held = (x.transpose(0, 1).float() for x in (q[i], *(x[i, : length + 1] for x in caches)))
        expected = F.scaled_dot_product_attention(*held, enable_gqa=True).transpose(0, 1)
        assert (out[i] - expected).abs().max() < 2e-3


def test_inductor_under_autocast():
    def function(*tensors):
        with torch.autocast("cuda", torch.float16):
            return block(ours, *tensors)

    tensors = [x.float() for x in halves((2, 100, 128), (384, 128))]
    found = gradients(torch.compile(function, fullgraph=True), *tensors)
    for got, expected in zip(found, gradients(partial(block, F), *tensors), strict=True):
        assert (got - expected).norm() < 1e-2 * expected.norm()


def test_the_backward_repeats_bit_for_bit():
    def loss(*qkv):
        return ours.flash_attn_func(*qkv).square().sum()

    tensors = halves(*[(2, 2048, 4, 64)] * 3)
    assert all(map(torch.equal, gradients(loss, *tensors), gradients(loss, *tensors)))
