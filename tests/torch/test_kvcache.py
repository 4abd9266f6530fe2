"""Attention on caches whose unused slots hold NaN, against float64."""

from functools import partial

import pytest
import torch

import cktile_jit as ck
import cktile_jit.torch as ours
from cktile_jit.torch.attention import append
from tests.support.attention import flash
from tests.support.gradients import compiled, randn

halves = partial(randn, dtype=torch.float16)
LENGTHS = 150, 0, 37


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def sequences(lengths=LENGTHS, dim=32):
    """Each one's keys and values, as (2, sequence, head, dim)."""
    return halves(*[(2, length, 2, dim) for length in lengths], seed=1)


def paged(held, size, pages=None):
    """The caches of K and V, which share their pages' memory, and the table."""
    pages = pages or 160 // size
    table = torch.randperm(len(held) * pages, generator=torch.Generator().manual_seed(0))
    table = table.reshape(len(held), pages).int()
    memory = held[0].new_full((table.numel(), 2, size, *held[0].shape[2:]), torch.nan)
    for own, pair in zip(table, held, strict=True):
        positions = torch.arange(pair.shape[1])
        memory[own[positions // size].long(), :, positions % size] = pair.transpose(0, 1)
    return *memory.unbind(1), table


def assert_attends(got, q, held, **options):
    for result, queries, pair in zip(got, q, held, strict=True):
        expected = flash(queries[None].double(), *pair[:, None].double(), **options)[0]
        torch.testing.assert_close(result.double(), expected, atol=3e-3, rtol=0)


def joined(held, k, v):
    return [torch.cat([pair, torch.stack(new)], 1) for pair, *new in zip(held, k, v, strict=True)]


def test_pages_with_an_append(any_kind):
    (q, k, v), held = halves((3, 2, 6, 64), *[(3, 2, 2, 64)] * 2), sequences(dim=64)
    *caches, table = paged(held, 16)
    table[2, 3:] = -1
    got = ours.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=ints(*LENGTHS), block_table=table, causal=True
    )
    assert_attends(got, q, joined(held, k, v), causal=True)


@pytest.mark.parametrize("splits", [1, 7])
def test_split_keys_and_their_logarithms(one_target, splits):
    (q,), held, slopes = halves((3, 1, 4, 32)), sequences(), torch.tensor([0.1, 0, 0.02, 0.3])
    *caches, table = paged(held, 5)
    got, logs = ours.flash_attn_with_kvcache(
        q,
        *caches,
        cache_seqlens=ints(*LENGTHS),
        block_table=table,
        alibi_slopes=slopes,
        num_splits=splits,
        return_softmax_lse=True,
    )
    assert_attends(got, q, held, alibi_slopes=slopes)
    expected = flash(q[:1].double(), *held[0][:, None].double(), alibi_slopes=slopes, logs=True)[1]
    assert torch.allclose(logs[:1].double(), expected, atol=1e-4) and (logs[1] == torch.inf).all()


def test_pages_before_a_window_may_be_given_away(one_target):
    (q,), held = halves((1, 1, 2, 32)), sequences([150])
    evicted = held[0].clone()
    evicted[:, : 149 - 20] = torch.nan
    *caches, table = paged([evicted], 16)
    options = {"window_size": (20, 0)}
    got = ours.flash_attn_with_kvcache(q, *caches, cache_seqlens=150, block_table=table, **options)
    assert_attends(got, q, held, **options)


def test_packed_queries_on_pages(one_target):
    (q,), held = halves((100, 4, 32)), sequences()
    *caches, table = paged(held, 16)
    bounds = ints(0, 80, 81, 100), ints(0, 150, 150, 187)
    attend = partial(ours.flash_attn_varlen_func, causal=True, block_table=table)
    got = attend(q.requires_grad_(), *caches, *bounds, 80, 150)
    assert_attends(got.split([80, 1, 19]), q.split([80, 1, 19]), held, causal=True)
    with pytest.raises(ck.TileError, match="`block_table` has no gradient"):
        got.sum().backward()


def rotated(x, angles, interleaved):
    """`x` is (batch, sequence, head, dim), and `angles` (batch, sequence, pair)."""
    pairs, out = angles.shape[-1], x.double()
    first = torch.arange(pairs) * (1 + interleaved)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(out[..., first], out[..., second]) * (1j * angles[:, :, None]).exp()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out.to(x.dtype)


@pytest.mark.parametrize("interleaved, causal", [(True, True), (False, False)])
def test_an_indexed_and_padded_cache_with_rotation(one_target, interleaved, causal):
    (q, k, v), held = halves((3, 3, 2, 32), *[(3, 3, 2, 32)] * 2), sequences()
    entries, starts, (angles,) = ints(4, 0, 2), ints(3, 9, 0), randn((170, 8))
    caches, ends = torch.full((2, 5, 170, 2, 32), torch.nan).half(), starts + ints(*LENGTHS)
    for entry, start, end, pair in zip(entries, starts, ends, held, strict=True):
        caches[:, entry, start:end] = pair
    args = angles.cos(), angles.sin(), ends, entries, starts
    got = ours.flash_attn_with_kvcache(
        q, *caches, k, v, *args, causal=causal, rotary_interleaved=interleaved
    )
    q = rotated(q, angles[ends[:, None] + torch.arange(3) * causal], interleaved)
    k = rotated(k, angles[ends[:, None] + torch.arange(3)], interleaved)
    assert_attends(got, q, joined(held, k, v), causal=causal)
    assert caches.isfinite().sum() == sum(pair.numel() for pair in joined(held, k, v))


def test_a_compiled_step_writes_the_cache(one_target):
    (q, k, v), held = halves((3, 1, 4, 32), *[(3, 1, 2, 32)] * 2), sequences()
    *caches, table = (x.contiguous() for x in paged(held, 16))
    step = compiled(partial(ours.flash_attn_with_kvcache, block_table=table))
    for count in range(2):
        held = joined(held, k, v)
        assert_attends(step(q, *caches, k, v, cache_seqlens=ints(*LENGTHS) + count), q, held)


def test_autocast_follows_the_cache(one_target):
    q, k, *caches = halves(*[(1, 1, 1, 32)] * 2, *[(1, 9, 1, 32)] * 2)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        out = ours.flash_attn_with_kvcache(
            q.float(), *caches, k.float(), k.float(), cache_seqlens=0
        )
    assert torch.equal(out, k)


def test_the_append_keeps_torchs_rules(one_target):
    tensors = halves(*[(2, 2, 1, 32)] * 3, *[(2, 2, 9, 32)] * 2)
    args = *tensors, ints(3, 0), None, *halves((9, 4), (9, 4)), True, True
    torch.library.opcheck(append.registered, args)


def test_a_backward_pass_is_an_error(one_target):
    q, k, *caches = halves(*[(1, 1, 1, 32)] * 2, *[(1, 9, 1, 32)] * 2)
    out = ours.flash_attn_with_kvcache(q, *caches, k.requires_grad_(), q, cache_seqlens=3)
    with pytest.raises(ck.TileError, match="flash_attn_with_kvcache has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"v": None}, "takes `k` with `v`"),
        ({"cache_seqlens": None}, "need `cache_seqlens`"),
        ({"cache_seqlens": 9}, "no room for the new keys"),
        (
            {"cache_seqlens": ints(1, 2)},
            r"`cache_seqlens` .* pass a tensor of torch.int32 and \(1\)",
        ),
        ({"k": None, "v": None, "block_table": ints([7])}, "page lies outside the cache"),
        ({"block_table": ints([0]), "cache_batch_idx": ints(0)}, "but not both"),
        ({"k": torch.ones(1, 1, 2, 32).half()}, r"`k` of .* \(1, 1, 1, 32\)"),
        ({"rotary_cos": torch.ones(9, 17), "rotary_sin": torch.ones(9, 17)}, "a head only 16"),
        ({"num_splits": -1}, "integer of at least 0"),
    ],
)
def test_a_wrong_argument_is_an_error(options, message):
    q, *caches = halves((1, 1, 1, 32), *[(1, 9, 1, 32)] * 2)
    with ck.simulate("gfx942"), pytest.raises(ck.TileError, match=message):
        ours.flash_attn_with_kvcache(q, *caches, **{"k": q, "v": q, "cache_seqlens": 3} | options)


def test_a_graph_knows_where_a_slice_of_the_caches_starts(one_target):
    """Inductor would take a symbolic offset for 0. It needs a C++ compiler, so it is not run."""

    def step(q, caches):
        return ours.flash_attn_with_kvcache(q, caches[1, 0], caches[1, 1], q, q, cache_seqlens=3)

    def note_offsets(graph, _):
        (call,) = (node for node in graph.graph.nodes if "append" in str(node.target))
        offsets.extend(str(x.meta["example_value"].storage_offset()) for x in call.args[3:5])
        return graph

    (q, caches), offsets = halves((3, 1, 2, 32), (2, 2, 3, 8, 2, 32)), []
    compiled(step, backend=note_offsets, dynamic=True)(q, caches)
    assert offsets == [str(x.storage_offset()) for x in caches[1]]


def test_learnt_angles_are_refused_a_gradient(one_target):
    *qkv, angles = halves(*[(1, 2, 1, 32)] * 5, (8, 4))
    out = ours.flash_attn_with_kvcache(*qkv, angles.requires_grad_(), angles, cache_seqlens=0)
    with pytest.raises(ck.TileError, match="has no gradient"):
        out.sum().backward()
