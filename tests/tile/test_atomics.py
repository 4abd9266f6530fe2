import re

import ml_dtypes
import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime import device_for
from tests.tile.harness import load, rows, small_integers, window

TILE = (8, 64)


@ck.tile_kernel
def update_kernel(x, y, *, update, distribution):
    view = ck.make_naive_tensor_view(x)[ck.block_id(0)]
    update(window(y, TILE), ck.load_tile(ck.make_tile_window(view, TILE, (0, 0), distribution)))


@pytest.mark.parametrize(
    "update, reduce, dtype",
    [
        (ck.atomic_add, np.sum, np.float32),
        (ck.atomic_add, np.sum, np.float16),
        (ck.atomic_add, np.sum, ml_dtypes.bfloat16),
        (ck.atomic_min, np.min, np.int32),
        (ck.atomic_max, np.max, np.float32),
    ],
)
def test_blocks_update_one_ragged_array_and_replicas_count_once(target, update, reduce, dtype):
    replicated = ck.named_distribution(
        hs=({"row": 8}, {"across": 8, "run": 8}),
        ps=(("copy", "row", "across"),),
        ys=("run",),
        rs={"copy": 2},
    )
    x = small_integers(np.random.default_rng(0), (6, 7, 64), dtype)
    y = x[0].copy()
    update_kernel[5](x[1:], y[:, :61], update=update, distribution=replicated)
    assert np.array_equal(y[:, :61], reduce(x[..., :61].astype(float), 0))
    assert np.array_equal(y[:, 61:], x[0, :, 61:])


def test_halves_are_added_in_pairs():
    x, y = np.zeros((2, *TILE), np.float16), np.zeros(TILE, np.float16)
    distribution = ck.coalesced_distribution(TILE, x.dtype, 1, 64)
    built = update_kernel.compile(
        x, y, update=ck.atomic_add, distribution=distribution, target="gfx942"
    )
    assert built.asm.count("atomic_pk_add_f16") == 4


def test_a_histogram_through_lds(any_wave):
    @ck.tile_kernel
    def kernel(x, counts):
        keys, bins = load(x, rows((512,))), ck.make_lds_view((8,), ck.int32)
        ck.store_scalar(bins, ck.thread_id(), 0)
        ck.block_sync_lds()
        slots = ck.make_gather_window(ck.make_tile_window(bins, (512,), (0,)), keys)
        ck.atomic_add(slots, ck.full(keys.distribution, 1, ck.int32))
        ck.block_sync_lds()
        ck.atomic_add(counts, ck.load_scalar(bins, ck.thread_id()), index=ck.thread_id())

    x, counts = small_integers(np.random.default_rng(0), 512, np.int32), np.zeros(8, np.int32)
    kernel[3](x, counts)
    assert np.array_equal(counts, 3 * np.bincount(x[x >= 0]))


def test_each_thread_draws_its_own_ticket(any_wave):
    @ck.tile_kernel
    def kernel(counter, tickets):
        ticket = ck.atomic_add(counter, 1, index=0)
        ck.store_scalar(tickets, (ck.block_id(0), ck.thread_id()), ticket)

    tickets = np.zeros((4, 128), np.int32)
    kernel[4, 128](np.zeros(1, np.int32), tickets)
    assert sorted(tickets.flat) == list(range(512))


@pytest.mark.parametrize("in_lds", [False, True])
def test_float32_additions_flush_subnormals_only_where_the_manual_says(target, in_lds):
    @ck.tile_kernel
    def kernel(x, y):
        i, sums = ck.thread_id(), ck.make_lds_view((4,), y.dtype) if in_lds else y
        ck.store_scalar(sums, i, ck.load_scalar(y, i))
        ck.atomic_add(sums, ck.load_scalar(x, i), index=i)
        ck.store_scalar(y, i, ck.load_scalar(sums, i))

    # Subnormal are in turn the operand, the old value, the sum, and nothing.
    least = np.finfo(np.float32).smallest_normal
    x, y = np.float32([[0.5, 1, -1.5, 1], [1, 0.5, 1, 1]]) * least
    kernel[1](x, y)
    flushed, kept = (np.float32(v) * least for v in ([1, 1, -0.0, 2], [1.5, 1.5, -0.5, 2]))
    allowed = [kept if in_lds or target.family == "rdna4" else flushed]
    if device_for() and target.family in ("cdna3", "cdna4", "rdna3"):
        allowed.append(kept)  # As LLVM's tables have it.
    assert y.tobytes() in [each.tobytes() for each in allowed]


def test_outside_the_view_the_old_value_is_zero(target):
    @ck.tile_kernel
    def kernel(x, old):
        ck.store_scalar(old, ck.thread_id(), ck.atomic_add(x, 5, index=ck.thread_id()))

    x, old = np.int32([1, 2]), np.ones(8, np.int32)
    kernel[1, 8](x, old)
    assert (x.tolist(), old.tolist()) == ([6, 7], [1, 2, 0, 0, 0, 0, 0, 0])


@ck.tile_kernel
def signal_in_a_loop(x, flags, turns, *, order, in_lds=False, update=ck.atomic_add, tile=False):
    """LLVM would drop a release's waits here, at the head of a loop."""
    flags = ck.make_lds_view((64,), flags.dtype) if in_lds else ck.make_naive_tensor_view(flags)
    for turn in range(turns):
        if tile:
            update(window_onto(flags), ck.full(rows((256,)), 1, flags.dtype), order=order)
        else:
            update(flags, 1, index=0, order=order)
        ck.store_scalar(x, turn, ck.load_scalar(x, turn + ck.thread_id()))


def window_onto(view):
    return ck.make_tile_window(view, (256,), (0,))


def signalling(gpu, dtype=np.int32, **constants):
    x, flags = np.zeros(9, np.int32), np.zeros(256, dtype)
    with ck.dry_run(gpu) as run:
        signal_in_a_loop[1, None if "tile" in constants else 256](x, flags, 2, **constants)
    return run.launches[0].kernel


#: What writes a cache back, and what invalidates one, by LLVM's AMDGPU memory model and PTX's.
CACHE_OPERATIONS = {
    "gfx90a": ([], ["buffer_wbinvl1_vol"]),
    "gfx942": (["buffer_wbl2 sc1"], ["buffer_inv sc1"]),
    "gfx950": (["buffer_wbl2 sc1"], ["buffer_inv sc1"]),
    "gfx1100": ([], ["buffer_gl1_inv", "buffer_gl0_inv"]),
    "gfx1201": ([], ["global_inv scope:SCOPE_DEV"]),
    "sm_90": (["fence.acq_rel.gpu"], ["fence.acq_rel.gpu"]),
}


def cache_operations(kernel):
    return re.findall(r"(?:buffer|global)_(?:wb|inv|gl\d).*|fence\.[\w.]+", kernel.asm)


@pytest.mark.parametrize("gpu", CACHE_OPERATIONS)
def test_each_order_has_its_cache_operations_and_its_waits(gpu):
    release, acquire = CACHE_OPERATIONS[gpu]
    for order, expected in {"relaxed": [], "release": release, "acquire": acquire}.items():
        kernel = signalling(gpu, order=order)
        assert cache_operations(kernel) == expected and not kernel.hazards
    for way in ({}, {"tile": True}, {"dtype": np.float32, "update": ck.atomic_max}):
        kernel = signalling(gpu, order="acq_rel", **way)
        assert sorted(cache_operations(kernel)) == sorted(release + acquire) and not kernel.hazards


@pytest.mark.parametrize("gpu", list(CACHE_OPERATIONS)[:-1])
@pytest.mark.parametrize("in_lds", [False, True])
def test_the_checker_holds_a_release_to_its_waits(gpu, in_lds):
    kernel = signalling(gpu, order="acq_rel", in_lds=in_lds)
    assert not kernel.hazards and (not in_lds or "buffer_wbl2" not in kernel.asm)
    if not in_lds:
        waits = r"s_wait\w*cnt.*\n(?=(?:\s*(?:s_wait|;).*\n)*\s*; cktile: release)"
        hazards = ck.check_assembly(re.sub(waits, "\n", kernel.asm), gpu)
        assert "barrier-wait" in {hazard.rule for hazard in hazards}


def test_an_unknown_order_is_refused():
    with pytest.raises(ck.TileError, match=r"(?s)'release', 'acq_rel', not 'seq_cst'.*order=order"):
        signalling("gfx942", order="seq_cst")
