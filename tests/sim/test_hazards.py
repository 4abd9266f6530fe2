"""Faults and their correct neighbours in tile kernels, on each wave size and vendor."""

import itertools
import re

import numpy as np
import pytest

import cktile_jit as ck

pytestmark = pytest.mark.parametrize("gpu", ["gfx942", "gfx1201", "sm_90"])


def launch(gpu, kernel, *arguments, grid=1, threads=256, checks=True, **constants):
    with ck.simulate(gpu, checks=checks):
        kernel[grid, threads](*arguments, **constants)


def fault(gpu, kernel, *arguments, **options):
    """The message. With checks off, the same launch must end quietly."""
    with pytest.raises(ck.TileError) as error:
        launch(gpu, kernel, *arguments, **options)
    launch(gpu, kernel, *arguments, checks=False, **options)
    return str(error.value)


def zeros(*shape):
    return np.zeros(shape or 256, np.int32)


READ, WRITE, ADD, BARRIER = range(4)


@ck.tile_kernel
def scripted(script, out):
    """Each row is an action, the thread that takes it, and the element. All take a barrier."""
    lds = ck.make_lds_view((2, 3), np.int32)
    if ck.thread_id() < 6:
        ck.store_scalar(lds, divmod(ck.thread_id(), 3), 0)
    ck.block_sync_lds()
    for step in range(script.shape[0]):
        action, thread, element = (ck.load_scalar(script, (step, n)) for n in (0, 1, 2))
        if action == BARRIER:
            ck.block_sync_lds()
        elif thread == ck.thread_id():
            if action == READ:
                ck.store_scalar(out, step, ck.load_scalar(lds, divmod(element, 3)))
            elif action == WRITE:
                ck.store_scalar(lds, divmod(element, 3), step + 1)
            else:
                ck.atomic_add(lds, 1, index=divmod(element, 3))


def has_race(script, wave_size):
    epochs = np.cumsum(script[:, 0] == BARRIER)
    accesses = [
        (epoch, *row) for epoch, row in zip(epochs, script, strict=True) if row[0] != BARRIER
    ]
    return any(
        (a[0], a[3]) == (b[0], b[3])
        and a[2] // wave_size != b[2] // wave_size
        and (a[1] != b[1] or a[1] == WRITE)
        for a, b in itertools.combinations(accesses, 2)
    )


def test_random_scripts_race_exactly_when_the_definition_says(gpu):
    rng, races = np.random.default_rng(5), 0
    for _ in range(300):
        columns = (
            rng.choice(4, 7, p=(0.45, 0.15, 0.2, 0.2)),
            rng.choice((0, 31, 32, 64, 255), 7),
            rng.choice((1, 5), 7),
        )
        script = np.stack(columns, axis=1).astype(np.int32)
        if has_race(script, 64 if gpu == "gfx942" else 32):
            races += 1
            message = fault(gpu, scripted, script, zeros())
            who = r"block \(0, 0, 0\), wave \d, lane \d+"
            assert re.match(rf"race in LDS.*{who} \w+ element \[(0, 1|1, 2)\]", message)
        else:
            launch(gpu, scripted, script, zeros())
    assert 50 < races < 250


@ck.tile_kernel
def leave_early(out, first, *, how):
    lds, thread = ck.make_lds_view((256,), np.int32), ck.thread_id()
    if how == "at once":
        if thread >= first:
            return
    elif how == "after work":
        if thread >= first:
            ck.store_scalar(out, thread, -1)
            return
    elif thread < first:
        ck.store_scalar(out, thread, 1)
    else:
        ck.store_scalar(out, thread, -1)
        return
    ck.store_scalar(lds, thread, thread)
    ck.block_sync_lds()
    ck.store_scalar(out, thread, ck.load_scalar(lds, first - 1 - thread))


@pytest.mark.parametrize("how", ["at once", "after work", "from the else"])
def test_lanes_may_return_before_a_barrier_but_not_whole_waves(gpu, how):
    out = zeros()
    launch(gpu, leave_early, out, 250, how=how)
    assert out[:250].tolist() == list(range(250))[::-1]
    assert "barrier that not every wave reaches" in fault(gpu, leave_early, out, 130, how=how)


@ck.tile_kernel
def uneven_barriers(out, divisor, *, how):
    odd = ck.thread_id() // divisor % 2
    if how == "loop":
        for _ in range(1 + odd):
            ck.block_sync_lds()
    elif how == "skipped":
        if odd:
            ck.block_sync_lds()
    elif odd:
        ck.block_sync_lds()
    else:
        ck.block_sync()
    ck.store_scalar(out, ck.thread_id(), 1)


@pytest.mark.parametrize("how", ["loop", "skipped", "two arms"])
def test_all_waves_pass_as_many_barriers_and_with_all_their_lanes(gpu, how):
    launch(gpu, uneven_barriers, zeros(), 257, how=how)
    if how == "two arms":
        launch(gpu, uneven_barriers, zeros(), 128, how=how)
    else:
        assert "not every wave" in fault(gpu, uneven_barriers, zeros(), 128, how=how)
    assert "not every lane" in fault(gpu, uneven_barriers, zeros(), 1, how=how)


def test_lockstep_lanes_replicas_and_a_partial_wave_are_no_faults(gpu):
    @ck.tile_kernel
    def kernel(out):
        lds, thread = ck.make_lds_view((2, 128), np.int32, pad=3), ck.thread_id()
        for step in range(3):
            ck.store_scalar(lds, (0, thread), thread + step)
            partner = ck.load_scalar(lds, (0, thread ^ 1))
        ck.store_scalar(lds, (1, 0), 1000)
        ck.store_scalar(out, thread, partner + ck.load_scalar(lds, (1, 0)))

    out = zeros(74)
    launch(gpu, kernel, out, threads=74)
    assert np.array_equal(out, (np.arange(74) ^ 1) + 1002)


def test_a_window_may_hang_over_the_edge_of_lds_that_is_partly_written(gpu):
    @ck.tile_kernel
    def kernel(out, row):
        lds = ck.make_lds_view((16, 64), np.int32)
        layout = ck.Generic2dBlockShape((8, 64), (4, 64), (1, 1)).distribution
        window = ck.make_tile_window(lds, (8, 64), (row, 0), layout)
        ck.store_tile(ck.make_tile_window(lds, (8, 64), (12, 0)), ck.full(layout, 3, np.int32))
        ck.block_sync_lds()
        view = ck.make_naive_tensor_view(out)
        ck.store_tile(ck.make_tile_window(view, (8, 64), (0, 0)), ck.load_tile(window))

    out = zeros(8, 64)
    launch(gpu, kernel, out, 13)
    assert out[:, 5].tolist() == [3] * 3 + [0] * 5
    assert re.match(r"uninitialised.* element \[11, 0\]", fault(gpu, kernel, out, 11))


@ck.tile_kernel
def two_writers(a, b, i, j, *, first, second):
    """Block 0 writes a[i], and block 1 b[j]."""

    def write(how, array, index):
        for step in how.split():
            if step == "store":
                ck.store_scalar(array, index, 1)
            else:
                ck.atomic_add(array, 1, index=index)
            ck.block_sync()

    if ck.block_id(0) == 0:
        write(first, a, i)
    else:
        write(second, b, j)


def test_two_blocks_meet_in_overlapping_views(gpu):
    x, options = zeros(64), {"grid": 2, "first": "store", "second": "store"}
    for a, b, meeting, apart in [
        (x, x[10:], (12, 2), (2, 2)),
        (x[::2], x[::-1], (1, 61), (1, 62)),
        (x[1::2], x.view(np.int8)[2:], (0, 5), (0, 1)),
        (*[np.lib.stride_tricks.as_strided(x, (8,), (0,))] * 2, (0, 7), (0, 8)),
    ]:
        launch(gpu, two_writers, a, b, *apart, **options)
        assert "race between two blocks" in fault(gpu, two_writers, a, b, *meeting, **options)


@pytest.mark.parametrize(
    "first, second",
    [("store", "add"), ("add", "store"), ("store add", "add"), ("add", "add store")],
)
def test_a_store_races_with_another_blocks_atomic(gpu, first, second):
    x, options = zeros(), {"grid": 2, "first": first, "second": second}
    launch(gpu, two_writers, x, x, 3, 4, **options)
    message = fault(gpu, two_writers, x, x, 3, 3, **options)
    assert "race between two blocks" in message and "b[3]" in message
    assert "atomic_add(array" in message and "store_scalar(array" in message


def test_blocks_may_share_an_element_through_atomics(gpu):
    x = zeros()
    launch(gpu, two_writers, x, x, 3, 3, grid=40, first="add", second="add")
    assert x[3] == 40 * 256


def test_the_memory_of_a_released_view_may_be_reused(gpu):
    @ck.tile_kernel
    def kernel(out, rewrite):
        old, thread = ck.make_lds_view((256,), np.int32), ck.thread_id()
        ck.store_scalar(old, thread, 1)
        ck.release_lds(old)
        new = ck.make_lds_view((512,), np.int16)
        if rewrite:
            ck.store_scalar(new, 255 - thread, thread)
        ck.block_sync_lds()
        ck.store_scalar(out, thread, ck.cast(ck.load_scalar(new, thread), np.int32))

    out = zeros()
    launch(gpu, kernel, out, True)
    assert out.tolist() == list(range(256))[::-1]
    assert fault(gpu, kernel, out, False).startswith("uninitialised")
