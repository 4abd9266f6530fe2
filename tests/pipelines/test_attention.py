import math

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit import pipelines

view = ck.make_naive_tensor_view
on_cdna = pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"], indirect=True)


@ck.tile_kernel
def attend(q, k, v, out, *, schedule, cap=None, waves=None):
    """With `cap`, scores are squeezed to within it."""
    tile = pipelines.attention_tiles(ck.current_target(), q.dtype, 64)[-1]
    tile = tile._replace(schedule=schedule, waves=waves or tile.waves)
    pipeline = pipelines.AttentionPipeline(q.dtype, (64, 64), tile)
    keys, corner = pipeline.k[0], (ck.block_id() * pipeline.q[0], 0)

    def windows(step):
        return [ck.make_tile_window(view(x), pipeline.k, (step * keys, 0)) for x in (k, v)]

    def adjust(scores, step):
        scores = scores if cap is None else cap * ck.tanh(scores / cap)
        key = step * keys + ck.tile_indices(pipeline.scores)[1]
        return ck.where(key < k.shape[0], scores, -math.inf)

    queries = ck.make_tile_window(view(q), pipeline.q, corner)
    steps = ck.ceil_div(k.shape[0], keys)
    sums, softmax = pipeline(queries, windows, steps, math.log2(math.e) / 8, adjust=adjust)
    ck.store_tile(ck.make_tile_window(view(out), sums.lengths, corner), softmax.normalise(sums))


def inputs(keys, dtype=np.float16):
    rng = np.random.default_rng(keys)
    return [rng.standard_normal((rows, 64)).astype(dtype) for rows in (140, keys, keys)]


def check(q, k, v, schedule="ping_pong", cap=None, **options):
    out = np.full(q.shape, 99, np.float32)
    attend[ck.ceil_div(len(q), 64)](q, k, v, out, schedule=schedule, cap=cap, **options)
    with np.errstate(invalid="ignore"):
        scores = q.astype(float) @ k.astype(float).T
        scores = (scores if cap is None else cap * np.tanh(scores / cap)) / 8
        weights = np.exp(scores - scores.max(1, keepdims=True))
        expected = weights @ v.astype(float) / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(out, expected, atol=2e-3 if q.dtype == np.float16 else 2e-2)
    return out


@on_cdna
def test_ping_pong_takes_any_number_of_steps(target):
    for keys in (5, 128, 130, 300):
        check(*inputs(keys))


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
@pytest.mark.parametrize("waves", [4, 8])
def test_asynchronous_products_take_any_number_of_steps(target, waves):
    for keys in (5, 128, 330):
        q, k, v = inputs(keys)
        k[keys * 2 // 3 :] *= 4  # So the sums are rescaled late.
        check(q, k, v, "asynchronous", waves=waves)


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_asynchronous_products_of_gathered_keys(target):
    check_paged(rate=3.0, rows=60, schedule="asynchronous")


def test_a_function_of_the_scores(any_wave):
    check(*inputs(100), schedule="lockstep", cap=5.0)


@on_cdna
def test_ping_pong_redoes_a_step_whose_maximum_has_moved(target):
    q, k, v = inputs(300)
    for growth in (0.05, 0.5, -0.5):
        q[:, 0], k[:, 0] = np.linspace(0, 6, len(q)), growth * np.arange(len(k))
        check(q, k, v)
    q, k, v = inputs(300)
    check(q * 10_000, k * 10_000, v)


@on_cdna
def test_infinities_and_nans_stay_in_their_rows(target):
    q, k, v = inputs(200)
    q[:, 0], k[:150, 0] = 1, -np.inf
    q[3, 1], q[133, 0] = np.nan, -1
    assert np.isnan(check(q, k, v)).any(1).nonzero()[0].tolist() == [3, 133]


def test_a_row_rounds_alike_whatever_its_neighbours_do(simulated):
    q, k, v = inputs(300)
    k[:, 0], q[:, 0] = np.arange(300) / 4, 0.1
    alone = check(q, k, v)
    q[1::2, 0] = 20
    np.testing.assert_array_equal(check(q, k, v)[::2], alone[::2])


@ck.tile_kernel
def paged(q, k, v, pages, out, steps, *, schedule, rate=0.25, change=lambda scores: scores):
    """Query i sees the keys `pages[i:]`."""
    tile = pipelines.attention_tiles(ck.current_target(), q.dtype, 64)[-1]
    pipeline = pipelines.AttentionPipeline(q.dtype, (64, 64), tile._replace(schedule=schedule))
    keys = pipeline.k[0]

    def windows(step):
        page = ck.make_tile_window(view(pages), (keys,), (step * keys,))
        return [
            ck.make_gather_window(
                ck.make_tile_window(view(array), pipeline.k, (0, 0)), ck.load_tile(page, indices)
            )
            for array, indices in zip((k, v), pipeline.key_indices, strict=True)
        ]

    def adjust(scores, step):
        row, column = ck.tile_indices(pipeline.scores)
        return change(ck.where(step * keys + column >= row, scores, -math.inf))

    queries = ck.make_tile_window(view(q), pipeline.q, (0, 0))
    sums, softmax = pipeline(queries, windows, steps, rate, adjust=adjust)
    ck.store_tile(ck.make_tile_window(view(out), sums.lengths, (0, 0)), softmax.normalise(sums))


def check_paged(rate=0.25, rows=140, **options):
    (q, k, v), pages = inputs(192), np.random.default_rng(0).permutation(192).astype(np.int32)
    q, out = q[:rows], np.full((rows, 64), 99, np.float32)
    paged[1](q, k, v, pages, out, 3, rate=rate, **options)
    scores = rate * q.astype(float) @ k[pages].astype(float).T
    scores[np.tril_indices_from(scores, -1)] = -np.inf
    weights = np.exp2(scores - scores.max(1, keepdims=True))
    np.testing.assert_allclose(out, weights @ v[pages] / weights.sum(1, keepdims=True), atol=4e-3)
    paged[1](q, k, v * np.nan, pages, out, 0, rate=rate, **options)
    assert not out.any()


@pytest.mark.parametrize("target", ["gfx942", "gfx950"], indirect=True)
@pytest.mark.parametrize("schedule", ["lockstep", "ping_pong"])
def test_gathered_keys_of_which_rows_see_none_at_first(target, schedule):
    check_paged(rate=3.0, schedule=schedule)


@pytest.mark.parametrize("target", ["gfx942"], indirect=True)
def test_adjusted_scores_may_have_another_type_and_order(target):
    def reordered(scores):
        own = scores.distribution
        digits = own.thread_digits, own.element_digits[::-1], own.p_lengths
        return ck.convert_tile(scores, ck.Distribution.from_digits(2, *digits)).astype(ck.float64)

    check_paged(schedule="ping_pong", change=reordered)


@pytest.mark.parametrize(
    "steps, options, message",
    [
        (1.5, {}, "`steps` must be an integer"),
        (1, {"rate": -1.0}, "`rate` must be a positive float32, not -1.0"),
        (1, {"change": lambda _: None}, "`adjust` was given .* must return a tile"),
    ],
)
def test_errors_of_calling(steps, options, message):
    q, k, v = inputs(8)
    arguments = q, k, v, np.zeros(8, np.int32), q.astype(np.float32), steps
    with pytest.raises(ck.TileError, match=message):
        paged.compile(*arguments, target="gfx942", schedule="ping_pong", **options)


def test_outside_a_kernel():
    tile = pipelines.attention_tiles("gfx942", np.float16, 64)[-1]
    assert pipelines.AttentionPipeline(np.float16, (64, 64), target="gfx942").tile == tile
    assert pipelines.AttentionPipeline(np.float32, (64, 64), target="gfx1100").tile.plain
    with pytest.raises(ck.TileError, match="`keys` must be a power of two, not 48"):
        pipelines.AttentionPipeline(np.float16, (64, 64), tile._replace(keys=48), target="gfx942")
    with pytest.raises(ck.TileError, match="heads of up to 256, not 512"):
        pipelines.attention_tiles("gfx942", np.float16, 512)


@pytest.mark.parametrize(
    "name, schedule, message",
    [("gfx942", "fast", "no schedule 'fast'"), ("sm_90", "ping_pong", "needs.*use 'lockstep'")],
)
def test_errors(name, schedule, message):
    q, k, v = inputs(8)
    with pytest.raises(ck.TileError, match=message):
        attend.compile(q, k, v, q.astype(np.float32), target=name, schedule=schedule)


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
def test_queries_from_lds_and_steps_of_any_origin(target):
    @ck.tile_kernel
    def attend(x, steps, out):
        pipeline = ck.pipelines.AttentionPipeline(x.dtype, (128, 128))
        rows = ck.make_tile_window(ck.make_naive_tensor_view(x), pipeline.k, (0, 0))
        q = ck.make_lds_view(pipeline.q, x.dtype)
        ck.store_tile(q, ck.full(ck.coalesced_distribution(pipeline.q, x.dtype, 8), 0, x.dtype))
        ck.block_sync_lds()
        count = ck.load_scalar(steps, ck.thread_id() % 2)
        whole = ck.make_tile_window(q, pipeline.q, (0, 0))
        sums, softmax = pipeline(whole, lambda _: (rows, rows), count, 1.0)
        result = ck.make_tile_window(ck.make_naive_tensor_view(out), sums.lengths, (0, 0))
        ck.store_tile(result, softmax.normalise(sums))

    x = np.random.default_rng(0).integers(-3, 4, (128, 128)).astype(np.float16)
    out = np.empty((1, 128), np.float32)
    attend[1](x, np.array([2, 2]), out)
    np.testing.assert_allclose(out[0], x.astype(float).mean(0), atol=1e-5)
