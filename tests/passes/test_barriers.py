"""Waves that meet at different barriers, in the simulator and in each target's code."""

import re

import numpy as np
import pytest
from numba import njit

import cktile_jit as ck
from cktile_jit.intrinsics import sync


@ck.tile_kernel
def relay(out, steps, *, by="wave", catch_up=True, pause=True):
    """The block's second half runs one barrier behind, and reads what the first has written."""
    lds, thread = ck.make_lds_view((128,), np.int32), ck.thread_id()
    behind = thread >= 128 if by == "thread" else ck.wave_id() >= 128 // ck.get_warp_size()
    if behind:
        ck.block_sync_lds()
    total = 0
    for step in range(steps):
        if behind:
            total += ck.load_scalar(lds, 255 - thread)
        else:
            ck.store_scalar(lds, thread, thread * step)
        ck.block_sync_lds()
        if pause:
            ck.block_sync_lds()
    if catch_up and not behind:
        ck.block_sync_lds()
    ck.store_scalar(out, thread, total)


def simulated(target, **constants):
    with ck.simulate(target) as run:
        relay[1, 256](np.zeros(256, np.int32), 4, **constants)
    return run.launches[0].kernel


@pytest.mark.parametrize("by", ["wave", "thread"])
def test_half_of_the_waves_may_run_a_barrier_behind(target, by):
    out = np.zeros(256, np.int32)
    relay[1, 256](out, 4, by=by)
    assert out.tolist() == [0] * 128 + list(range(6 * 127, -1, -6))


@pytest.mark.parametrize("gpu", ["gfx942", "gfx1201", "sm_90"])
def test_their_races_and_their_unequal_counts_are_found(gpu):
    with pytest.raises(ck.TileError, match=r"(?s)race in LDS.*store_scalar.*load_scalar"):
        simulated(gpu, pause=False)
    with pytest.raises(ck.TileError, match=r"(?s)not every wave.*came once and .* never came"):
        simulated(gpu, catch_up=False)


@pytest.mark.parametrize("by", ["wave", "thread"])
@pytest.mark.parametrize("gpu", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_a_wave_jumps_over_the_barrier_that_is_not_its_own(gpu, by):
    """`s_barrier` ignores the mask of lanes, so turning them all off would not do."""
    kernel = simulated(gpu, by=by)
    assert not kernel.hazards
    steps = re.findall(r"s_cbranch\w+|s_barrier(?:_wait)?\b|saveexec|^\.LBB", kernel.asm, re.M)
    barriers = [at for at, step in enumerate(steps) if step.startswith("s_barrier")]
    assert len(barriers) == 4
    for at in barriers[0], barriers[-1]:
        assert steps[at - 1].startswith("s_cbranch") and steps[at + 1] == ".LBB"


@njit
def barrier_of_its_own():
    sync.barrier()


@ck.tile_kernel
def guarded(out, *, condition, barrier=ck.block_sync):
    ck.block_sync_lds()
    if condition(out):
        barrier()


@pytest.mark.parametrize(
    "constants, form",
    [
        ({"condition": lambda out: ck.block_id(0) < out.shape[0]}, "bar.sync"),
        ({"condition": lambda out: ck.wave_id() < out.shape[0]}, "barrier.sync"),
        ({"condition": lambda out: ck.thread_id() < out.shape[0]}, "barrier.sync"),
        ({"condition": lambda out: True, "barrier": barrier_of_its_own}, "barrier.sync"),
    ],
)
def test_nvidias_barriers_are_aligned_only_if_the_block_meets_at_each_as_one(constants, form):
    with ck.simulate("sm_90") as run:
        guarded[1, 64](np.zeros(64, np.int32), **constants)
    assert re.findall(r"bar(?:rier)?\.sync\S*", run.launches[0].kernel.asm) == [form] * 2
