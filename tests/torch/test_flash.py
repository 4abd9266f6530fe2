"""The drop-ins for flash-attention on batches and on packed sequences, against float64."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch

import cktile_jit as ck
import cktile_jit.torch as ours
from benchmarks.dropins import peak_bytes
from tests.support.attention import flash, inputs
from tests.support.gradients import assert_same, compiled, randn, with_gradients


def batches(*args, **named):
    return [x.transpose(1, 2) for x in inputs(*args, **named)]


def drawn(seed, lengths):
    """Inputs and options."""
    pick = random.Random(seed).choice
    heads, dim = pick([(2, 2), (2, 1), (3, 1)]), pick([8, 32, 40, 64])
    options = {
        "causal": pick([False, True]),
        "window_size": pick([(-1, -1), (33, 2), (0, -1), (-1, 40)]),
        "softcap": pick([0, 1.5]),
        "alibi_slopes": pick([None, randn((2, heads[0]))[0] / 8]),
    }
    return batches(*lengths, heads, (dim, dim), pick([torch.float16, torch.bfloat16])), options


def check_drawn(seed, lengths):
    tensors, options = drawn(seed, lengths)
    assert_same(partial(ours.flash_attn_func, **options), partial(flash, **options), tensors)


def test_a_seeded_grid_of_options(target):
    name = ck.current_target().name
    check_drawn(name, random.Random(name).choice([(128, 201), (150, 128), (150, 201)]))


@pytest.mark.parametrize("seed, lengths", [(0, (1, 201)), (1, (33, 128)), (2, (128, 5))])
def test_a_seeded_grid_with_few_rows(one_target, seed, lengths):
    check_drawn(seed, lengths)


@pytest.mark.parametrize("lengths", [(70, 70), (1, 70), (200, 40)])
def test_the_diagonal_ends_at_the_last_key(one_target, lengths):
    tensors = batches(*lengths)
    assert_same(partial(ours.flash_attn_func, causal=True), partial(flash, causal=True), tensors)
    out = ours.flash_attn_func(*tensors, causal=True)
    assert (
        out.is_contiguous()
        and (out - flash(*(x.double() for x in tensors), True)).abs().max() < 3e-3
    )


def test_blocks_outside_a_window_are_skipped(one_target):
    """A NaN would spread to every block that loaded it."""
    q, k, v = batches(640, 640, (1, 1))
    for x in (q, k, v):
        x[:, :16] = x[:, -16:] = torch.nan
    for result in with_gradients(partial(ours.flash_attn_func, window_size=(33, 2)), [q, k, v]):
        assert result[:, 256:384].isfinite().all()


def test_the_logarithms_have_gradients(one_target):
    def logs(*qkv):
        return ours.flash_attn_func(*qkv, causal=True, return_attn_probs=True)[1]

    q, k, v = batches()
    assert_same(
        lambda q, k: logs(q, k, v), lambda q, k: flash(q, k, v.double(), True, logs=True)[1], [q, k]
    )


def kept_by_dropout(attend, q, k):
    """With equal weights, a V of the identity shows which were kept."""
    eye = torch.eye(k.shape[1], dtype=k.dtype)[None, :, None].expand(*k.shape[:3], -1)
    return attend(torch.zeros_like(q), k, eye).transpose(1, 2) > 0


@pytest.mark.parametrize(
    "target, queries", [("gfx942", 80), ("gfx1100", 20), ("sm_90", 80)], indirect=["target"]
)
def test_both_passes_drop_the_same_weights(target, queries):
    def attend(*qkv):
        torch.manual_seed(1)
        return ours.flash_attn_func(*qkv, 0.25)

    tensors = batches(queries, 64, dims=(64, 64))
    kept = kept_by_dropout(attend, *tensors[:2])
    assert_same(attend, partial(flash, kept=kept / 0.75), tensors)


def test_dropout_is_independent_and_follows_the_generator(one_target):
    q, k, _ = batches(512, 64, dims=(64, 64))
    draw = partial(kept_by_dropout, partial(ours.flash_attn_func, dropout_p=0.25), q, k)
    torch.manual_seed(0)
    kept = torch.stack([draw(), draw()])
    torch.manual_seed(0)
    assert torch.equal(draw(), kept[0])
    centred = (kept.float() - 0.75) / (0.75 * 0.25) ** 0.5
    for mean in (centred.mean(), *((centred * centred.roll(1, axis)).mean() for axis in range(5))):
        assert mean.abs() < 5 / kept.numel() ** 0.5
    assert not ours.flash_attn_func(q, k, k, 1.0).any()


BOUNDS = [0, 70, 70, 73, 210, 215], [0, 33, 40, 170, 307, 307]


def packed(*qkv, **options):
    bounds = (torch.tensor(each, dtype=torch.int32) for each in BOUNDS)
    return ours.flash_attn_varlen_func(*qkv, *bounds, 137, 137, **options)


def one_by_one(q, k, v, **options):
    """The tokens past the last bound give zeros."""
    spans = zip(*map(pairwise, BOUNDS), strict=True)
    parts = [
        flash(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0] for (a, b), (c, d) in spans
    ]
    return torch.cat([*parts, 0 * q[BOUNDS[0][-1] :]])


def tokens():
    return randn((220, 2, 32), (310, 1, 32), (310, 1, 32), dtype=torch.float16)


@pytest.mark.parametrize(
    "target, options",
    [
        ("gfx942", {"causal": True}),
        ("gfx1201", {"window_size": (40, 3), "alibi_slopes": torch.tensor([0.1, 0.02])}),
        ("sm_90", {"causal": True}),
    ],
    indirect=["target"],
)
def test_packed_sequences(target, options):
    assert_same(partial(packed, **options), partial(one_by_one, **options), tokens())


def test_packed_sequences_in_a_compiled_graph(one_target):
    graph = compiled(partial(packed, causal=True))
    assert_same(graph, partial(one_by_one, causal=True), tokens())


def varlen(q, bounds, most=8):
    bounds = torch.tensor(bounds, dtype=torch.int32)
    return ours.flash_attn_varlen_func(q[0], q[0], q[0], bounds, bounds, most, most)


def test_a_graph_may_read_the_longest_length_from_the_bounds(one_target):
    def attend(q, bounds):
        most = bounds.diff().max().item()
        return ours.flash_attn_varlen_func(q, q, q, bounds, bounds, most, most)

    (q,), bounds = randn((8, 1, 32)), torch.tensor([0, 3, 8])
    assert torch.equal(compiled(attend)(q, bounds), attend(q, bounds))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda q: ours.flash_attn_func(q[0], q, q), r"takes one of \(batch, sequence"),
        (lambda q: ours.flash_attn_func(q, q, q, 0.1, return_attn_probs=True), "no probabilities"),
        (lambda q: ours.flash_attn_func(q, q, q, window_size=3), r"pass \(left, right\)"),
        (lambda q: ours.flash_attn_func(q, q, q, alibi_slopes=q[0, 0, 0]), r"\(1\) or \(1, 1\)"),
        (lambda q: varlen(q, [[0, 8]]), "`cu_seqlens_q` of .* is torch.int32 of"),
        (lambda q: varlen(q, [0, 8, 4]), "or decrease"),
        (lambda q: varlen(q, [0, 8, 201], 200), "outside its array"),
        (lambda q: varlen(q, [0, 200], 199), "200 is longer than `max_seqlen_q`, 199"),
        (lambda q: varlen(q, [0, 8], 0), "longer than `max_seqlen_q`"),
        (lambda q: ours.flash_attn_func(q, q, q, causal=q[0, :, 0]), "pass True or False"),
        (
            lambda q: ours.flash_attn_func(q, q, q, softcap=torch.ones((), requires_grad=True)),
            "`softcap` .* requires a gradient",
        ),
    ],
)
def test_what_is_lacking_or_wrong_is_an_error(call, message):
    with ck.simulate("gfx942"), pytest.raises(ck.TileError, match=message):
        call(torch.ones(1, 200, 1, 32, dtype=torch.float16))


def test_memory_is_linear_in_the_sequence():
    short, long = (peak_bytes("sm_90", length) for length in (512, 5120))
    assert long <= 10 * short <= 10 * 5 * 512 * 8 * 128 * 2
