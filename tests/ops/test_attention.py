"""`ops.attention` against NumPy in float64."""

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.ops.flash import call
from cktile_jit.ops.flash.call import choose
from cktile_jit.ops.flash.kernel import attention_kernel


@pytest.fixture(autouse=True)
def tiles_of_a_full_card(monkeypatch, request):
    """Problems as small as these would all get the smallest tile."""
    if "empty_card" not in request.node.name:
        monkeypatch.setattr(call, "quickest", lambda target, dtype, heads, tiles, *_: tiles[-1])


def inputs(seq_q, seq_k, dim, heads=(1, 1), batch=1, dtype=np.float16, v_dim=None):
    rng = np.random.default_rng(seq_q + seq_k + dim)
    shapes = (heads[0], seq_q, dim), (heads[1], seq_k, dim), (heads[1], seq_k, v_dim or dim)
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def reference(q, k, v, causal=False, scale=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
        if causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return weights @ v / weights.sum(3, keepdims=True)


def check(q, k, v, out=None, **options):
    expected = reference(q, k, v, **options)
    found = ck.ops.attention(q, k, v, out, **options)
    assert (found.shape, found.dtype) == (expected.shape, q.dtype)
    tolerance = {ck.float16: 2e-3, ck.bfloat16: 2e-2, ck.float32: 5e-6}[q.dtype]
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=tolerance, atol=tolerance)
    return found


class Exported:
    """An array of a library that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_causal_grouped_and_ragged(target):
    check(*inputs(270, 150, 128, heads=(2, 1)), causal=True)


def test_few_queries_in_bfloat16_with_an_odd_head_size(target):
    check(*inputs(3, 128, 40, heads=(4, 2), batch=2, dtype=ck.bfloat16))


@pytest.mark.parametrize("target", ["gfx942", "gfx950"], indirect=True)
def test_smaller_tiles_fill_an_empty_card(target, launched):
    check(*inputs(270, 150, 128, heads=(2, 1)), causal=True)
    assert launched[0].grid == (2 * 5,)
    many = (4, 32, 4096, 128)
    assert choose(target, ck.float16, many, many, True, 1).config.schedule == "ping_pong"


def test_float32(target):
    check(*inputs(70, 45, 40, heads=(2, 1), dtype=np.float32), causal=True)


@pytest.mark.parametrize("name, is_plain", [("gfx90a", False), ("gfx1100", True)])
def test_the_report_says_when_float32_has_no_instruction(name, is_plain):
    with ck.simulate(name) as run:
        check(*inputs(5, 32, 32, dtype=np.float32))
    assert ("plain multiply-adds" in str(run.launches[0].kernel.report())) == is_plain


@pytest.mark.parametrize("dim, v_dim", [(32, 32), (80, 96), (256, 136), (256, 24), (8, 256)])
def test_head_sizes(any_wave, dim, v_dim):
    check(*inputs(70, 90, dim, v_dim=v_dim), causal=dim == 80)


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_90"], indirect=True)
@pytest.mark.parametrize("seq_k", [5, 37])
def test_what_surrounds_the_arrays_is_neither_read_nor_written(target, seq_k):
    def surrounded(x, start):
        # As a projection gives it: (batch, sequence, head, dim).
        whole = np.full((1, x.shape[2] + 40, 3, 64), np.nan, x.dtype)
        part = whole.swapaxes(1, 2)[:, :2, : x.shape[2], start : start + x.shape[3]]
        part[...] = x
        return whole, part

    q, k, v = inputs(20, seq_k, 21, heads=(2, 2))
    whole, out = surrounded(q, 3)
    check(surrounded(q, 1)[1], surrounded(k, 8)[1], surrounded(v, 0)[1], out)
    assert np.isfinite(whole).sum() == q.size


@pytest.mark.parametrize("seq_q, blocks", [(1, 4), (50, 8)])
def test_a_group_with_few_queries_shares_its_blocks(simulated, launched, seq_q, blocks):
    q, k, v = inputs(seq_q, 70, 32, heads=(6, 2), batch=2)
    out = np.full((2, seq_q, 6, 32), np.nan, np.float16).swapaxes(1, 2)
    check(q, k, v, out)
    assert np.prod(launched[0].grid) == blocks


@pytest.mark.parametrize(
    "name, sizes",
    [
        ("gfx942", {"seq_q": 1, "seq_k": 2048, "dim": 128, "heads": (4, 2)}),
        ("gfx950", {"seq_q": 3, "seq_k": 1301, "dim": 80, "v_dim": 70, "batch": 2}),
        ("gfx1201", {"seq_q": 40, "seq_k": 1025, "dim": 32, "heads": (2, 1)}),
        ("gfx90a", {"seq_q": 2, "seq_k": 1100, "dim": 32, "dtype": np.float32}),
    ],
    ids=["one query", "ragged", "two blocks", "float32"],
)
def test_a_long_cache_is_split_among_blocks(name, sizes):
    with ck.simulate(name) as run:
        check(*inputs(**sizes))
    parts, merge = run.launches
    assert parts.grid[1] >= 4
    assert merge.lds_conflict_cycles == 0


def test_parts_whose_scores_are_far_apart(any_wave):
    q, k, v = inputs(4, 1030, 32)
    q[..., :2], k[..., :600, 0], k[..., 900, 1] = 1, -np.inf, 3000
    q[..., 1, 1], q[..., 2, 2] = -1, np.nan
    q[..., 3, 1] = 0
    assert np.isnan(check(q, k, v, q)).any(3).nonzero()[2].tolist() == [2]


def test_arrays_that_cannot_allocate_are_not_split(one_target):
    q, k, v = inputs(1, 1030, 32)
    out = np.empty_like(q)
    ck.ops.attention(*map(Exported, (q, k, v, out)))
    np.testing.assert_allclose(out, reference(q, k, v), atol=2e-3)


def test_reversed_and_transposed_strides(one_target):
    q, k, v = inputs(20, 37, 32)
    check(q[:, :, ::-1], np.asfortranarray(k), np.broadcast_to(v[..., :1], v.shape))


@pytest.mark.parametrize("scale", [2.5, -0.3, 0, np.float32(1e-30)])
def test_any_scale(one_target, scale):
    check(*inputs(20, 37, 32), causal=True, scale=scale)


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1201"], indirect=True)
@pytest.mark.parametrize("growth", [0.02, 0.2, -0.2])
def test_a_maximum_that_keeps_moving(target, growth):
    q, k, v = inputs(20, 300, 32)
    q[..., 0], k[..., 0] = np.linspace(0, 6, 20), growth * np.arange(300)
    check(q, k, v)


def test_small_weights_are_lifted_where_subnormals_are_flushed():
    q, k, v = (np.zeros_like(x) for x in inputs(20, 300, 32))
    q[..., 0], k[..., 0, 0], v[..., 1:, :] = 1, 13, 600
    with ck.simulate("gfx90a"):
        found = ck.ops.attention(q, k, v, scale=1)
    np.testing.assert_allclose(found, reference(q, k, v, scale=1), rtol=0.02)


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1201"], indirect=True)
def test_scores_too_large_for_a_fused_exponent(target):
    q, k, v = inputs(20, 300, 32)
    check(q * 10_000, k * 10_000, v)


@pytest.mark.parametrize("dtype", [ck.float16, ck.bfloat16], ids=str)
def test_infinities_and_nans_stay_in_their_rows(any_wave, dtype):
    q, k, v = inputs(20, 100, 32, dtype=dtype)
    q[..., 0], k[..., :70, 0] = 1, -np.inf
    q[..., 3, 1], q[..., 5, 0] = np.nan, -1
    assert np.isnan(check(q, k, v)).any(3).nonzero()[2].tolist() == [3, 5]
    # Each query sees only keys that score -inf.
    assert np.isnan(check(q, k, v, causal=True)).all()


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201", "sm_90"], indirect=True)
def test_no_value_is_weighed_twice_when_the_keys_are_ragged(target):
    # A second reading would have the weight 0, and make NaN of an infinity.
    q, k, v = inputs(20, 70, 32)
    for column, key in enumerate(range(0, 70, 3)):
        v[..., key, column] = np.inf
    assert np.isposinf(check(q / 4, k, v)[..., :24]).all()


def test_no_keys_give_zeros(any_wave):
    q, k, v = inputs(5, 0, 32)
    assert not ck.ops.attention(q, k, v, np.full_like(q, np.nan)).any()


@pytest.mark.parametrize("sizes", [{"seq_q": 0}, {"batch": 0}, {"heads": (0, 0)}, {"dim": 0}])
def test_empty_results(sizes):
    q, k, v = inputs(**{"seq_q": 4, "seq_k": 4, "dim": 32, **sizes})
    assert ck.ops.attention(q, k, v).shape == q.shape


def test_out_may_be_q(any_wave):
    q, k, v = inputs(20, 37, 32)
    assert check(q, k, v, q) is q


def test_torch_tensors(one_target):
    torch = pytest.importorskip("torch")
    q, k, v = inputs(20, 37, 32)
    found = ck.ops.attention(*map(torch.from_numpy, (q, k, v)))
    np.testing.assert_allclose(found.numpy(), reference(q, k, v), atol=2e-3)


def test_lengths_share_a_kernel():
    with ck.simulate("gfx942") as run:
        for seq_q, seq_k, heads in (20, 37, (1, 1)), (1, 75, (6, 6)), (64, 33, (2, 2)):
            check(*inputs(seq_q, seq_k, 32, heads))
    assert len({id(launch.kernel) for launch in run.launches}) == 1


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda q, k, v: (q[0], k, v), r"takes \(batch, head, sequence, dim\).*q is \(4, 8, 32\)"),
        (lambda q, k, v: (q.astype("f8"), k, v), "`q` of attention is float64.*float16, bfloat16"),
        (lambda q, k, v: (q, k, v.astype(ck.bfloat16)), "float16, float16 and bfloat16"),
        (lambda q, k, v: (q, k, v[:, :, :7]), "v must match k in batch, heads and sequence"),
        (lambda q, k, v: (q[..., :16], k, v), "k must match q in batch and dim"),
        (lambda q, k, v: (q[:, :3], k, v), "q has 3 heads and k has 2"),
        (lambda q, k, v: (q, k, v.repeat(9, 3)), r"\(1, 2, 8, 288\).*at most 256"),
        (lambda q, k, v: (q, k, v, k.copy()), r"`out` of attention has shape \(1, 2, 8, 32\)"),
        (lambda q, k, v: (q[:, :2], k, v, v), "`out` of attention overlaps `v`"),
        (lambda q, k, v: (q, q, q, q), "`out` of attention overlaps `k`"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ck.TileError, match=message):
        ck.ops.attention(*change(*inputs(8, 8, 32, heads=(4, 2))))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"scale": "auto"}, "`scale` of attention is 'auto'; pass one real number"),
        ({"scale": -1e39}, r"`scale` of attention is -1e\+39, but scores are float32"),
        ({"causal": np.tri(8)}, r"`causal` of attention is an array of shape \(8, 8\); pass True"),
        ({"causal": "no"}, "`causal` of attention is 'no'; pass True or False"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ck.TileError, match=message):
        ck.ops.attention(*inputs(8, 8, 32), **options)


@pytest.mark.parametrize(
    "name, least",
    [("gfx90a", 0.9), ("gfx942", 0.9), ("gfx950", 0.88), ("gfx1100", 0.78), ("gfx1201", 0.78)],
)
@pytest.mark.parametrize("seq, causal", [(128, False), (200, True)])
def test_the_loop_is_clean_and_keeps_the_matrix_pipe_busy(name, least, seq, causal):
    with ck.simulate(name) as run:
        check(*inputs(seq, seq, 128, dtype=ck.bfloat16), causal=causal)
    (launch,) = run.launches
    assert (launch.kernel.spills, launch.lds_conflict_cycles) == (0, 0)
    assert not launch.kernel.hazards
    assert launch.kernel.report().timing.matrix_use >= least


@pytest.mark.parametrize(
    "name, dim", [("gfx950", 256), ("gfx1100", 256), ("gfx1100", 192), ("sm_86", 256)]
)
def test_the_widest_heads_fit(name, dim):
    q, k, v = inputs(100, 100, dim)
    config, variant, *_ = choose(ck.get_target(name), q.dtype, q.shape, v.shape, True, 1)
    kernel = attention_kernel.compile(
        q, k, v, q, np.float32(1), target=name, config=config, variant=variant
    )
    assert kernel.lds_bytes <= kernel.target.lds_bytes
    assert not kernel.spills
