"""The drop-in for torch's attention, and the ready kernel's gradients, against float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import cktile_jit as ck
import cktile_jit.torch as ours
from cktile_jit.ops.flash.rules import Rules
from cktile_jit.torch.attention import attention
from tests.support.attention import inputs
from tests.support.gradients import assert_same, compiled, randn, with_gradients

sdpa = ours.scaled_dot_product_attention


def assert_like_torch(tensors, mask=None, **options):
    def theirs(*qkv):
        is_bias = mask is not None and mask.is_floating_point()
        return F.scaled_dot_product_attention(*qkv, mask.double() if is_bias else mask, **options)

    assert_same(lambda *qkv: sdpa(*qkv, mask, **options), theirs, tensors)


def test_the_ready_kernel_has_gradients(one_target):
    theirs = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    assert_same(partial(ck.ops.attention, causal=True), theirs, inputs(150, 140, (4, 2), (40, 24)))


@pytest.mark.parametrize(
    "target, dim, dtype",
    [
        ("gfx950", 128, torch.bfloat16),
        ("gfx1100", 128, torch.float16),
        ("gfx1201", 136, torch.float16),
        ("gfx1201", 32, torch.float32),
        ("gfx942", 128, torch.float16),
        ("sm_90", 96, torch.bfloat16),
        ("sm_90", 256, torch.float16),
    ],
    indirect=["target"],
)
def test_other_tiles(target, dim, dtype):
    assert_like_torch(inputs(dims=(dim, dim), dtype=dtype))


def test_a_boolean_mask_whose_rows_may_be_empty(any_wave):
    mask = randn((2, 1, 40, 70))[0] > 0
    mask[0, 0, 3] = mask[1, 0, 5, :64] = False
    assert_like_torch(inputs(), mask)


def test_a_mask_for_padding(any_wave):
    assert_like_torch(inputs(80), (torch.arange(70) < torch.tensor([[70], [9]]))[:, None, None])


@pytest.mark.parametrize("scale", [None, -0.3])
def test_an_additive_mask(one_target, scale):
    (mask,) = randn((40, 70))
    mask[3], mask[:, 50:], mask[5, :33] = -torch.inf, -torch.inf, torch.finfo(torch.float32).min
    assert_like_torch(inputs(), mask, scale=scale)


def test_a_row_masked_by_the_least_float_is_a_mean(one_target):
    def mean(q, k, v):
        return v.mean(2, keepdim=True).expand(2, 2, 40, 32)

    (q, k, v), mask = inputs(), torch.full((40, 70), torch.finfo(torch.float32).min)
    assert_same(lambda v: sdpa(q, k, v, mask), partial(mean, q, k), [v])


def test_a_few_queries_of_a_group_share_a_tile_and_split_the_keys(one_target, launched):
    (q, k, v), mask = inputs(3, 1100, (6, 2)), randn((2, 6, 3, 1100))[0] > 1
    mask[1, 4, 2] = False
    expected = F.scaled_dot_product_attention(
        *(x.double() for x in (q, k, v)), mask, enable_gqa=True
    )
    assert (sdpa(q, k, v, mask, enable_gqa=True) - expected).abs().max() < 1e-3
    assert launched[0].grid == (4, 4)


@pytest.mark.parametrize("lengths", [(0, 70), (40, 0)])
def test_empty_sequences(one_target, lengths):
    for result in with_gradients(sdpa, inputs(*lengths)):
        assert not result.any()


def test_torchs_own_samples(one_target):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32):
        options = sample.kwargs | {"dropout_p": 0.0}
        tensors = [x / 4 for x in (sample.input, *sample.args)]
        assert_like_torch(tensors, options.pop("attn_mask", None), **options)


def test_leading_axes_broadcast(one_target):
    assert_like_torch(randn((2, 1, 2, 40, 32), (3, 1, 70, 32), (70, 32), dtype=torch.float16))


def test_a_compiled_graph_under_autocast(one_target):
    def model(m, q, k, v):
        with torch.autocast("cpu", torch.float16):
            result = m.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return result.double()

    graph = compiled(partial(model, ours), dynamic=True)
    for keys, stance in (70, "default"), (75, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_same(graph, partial(model, F), inputs(keys=keys, dtype=torch.float32), 3e-3)


def test_the_operator_keeps_torchs_rules(one_target):
    tensors = [x.requires_grad_() for x in inputs()]
    torch.library.opcheck(attention.registered, (*tensors, True, *Rules(from_end=True)))


def test_an_additive_mask_has_a_gradient(one_target):
    tensors = [*inputs(), *randn((2, 1, 70), dtype=torch.float16)]
    assert_same(sdpa, F.scaled_dot_product_attention, tensors)


def test_a_graph_that_kept_no_statistics_can_be_trained(one_target):
    def bare(*qkv):
        return attention(*qkv, False, *Rules())[0]

    assert_same(bare, F.scaled_dot_product_attention, inputs())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q: sdpa(q, q, q, dropout_p=1.1), "use 0 to 1"),
        (lambda q: sdpa(q, q, q, scale="1"), "pass one real number"),
        (lambda q: sdpa(q, q.float(), q), "got torch.float16, torch.float32, torch.float16"),
        (lambda q: sdpa(q, q[:, :2], q[:, :2]), "enable_gqa=True"),
        (lambda q: sdpa(q, q, q[:, :, :4]), "v must match k"),
        (lambda q: sdpa(q, q, q, torch.ones(3, 8)), r"does not broadcast to .*\(1, 4, 8, 8\)"),
        (lambda q: sdpa(q, q, q, torch.ones(8, 8).long()), "booleans, or of floats"),
    ],
)
def test_what_is_lacking_or_wrong_is_an_error(one_target, call, message):
    with pytest.raises(ck.TileError, match=message):
        call(torch.ones(1, 4, 8, 32, dtype=torch.float16))


@pytest.mark.parametrize("bias, diagonal", [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_a_causal_bias_names_a_diagonal(one_target, bias, diagonal):
    tensors, seen = inputs(3, 7, (2, 2)), torch.ones(3, 7, dtype=torch.bool).tril(diagonal)
    theirs = partial(F.scaled_dot_product_attention, attn_mask=seen)
    assert_same(partial(sdpa, attn_mask=bias(3, 7)), theirs, tensors)
    with pytest.raises(ck.TileError, match="is causal for 3 queries and 8 keys"):
        sdpa(*tensors, bias(3, 8))


def test_keys_and_values_may_have_different_groups(one_target):
    shapes = ((1, heads, 5, 32) for heads in (6, 2, 3))
    assert_like_torch(randn(*shapes, dtype=torch.float16), enable_gqa=True)


SCALE = 1 / np.sqrt(8)


def test_a_graph_takes_a_numpy_scale(one_target):
    tensors = inputs(3, 7, (2, 2))
    graph = compiled(lambda *qkv: sdpa(*qkv, scale=SCALE), fullgraph=False)
    assert torch.equal(graph(*tensors), sdpa(*tensors, scale=float(SCALE)))
