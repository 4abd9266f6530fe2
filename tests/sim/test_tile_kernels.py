"""The checks and the profile, on kernels as users write them."""

import re
from dataclasses import replace

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.sim import Simulator
from examples.flash_attention import attention
from examples.gemm import gemm

SHAPE = ck.Generic2dBlockShape((64, 64), (4, 64), (1, 1))


def window(array, rows=64):
    return ck.make_tile_window(ck.make_naive_tensor_view(array), (rows, 64), (0, 0))


@ck.tile_kernel
def transpose(x, y, *, sync=True, layout=()):
    lds = ck.make_lds_view((64, 64), x.dtype, **dict(layout))
    ck.store_tile(lds, ck.load_tile(window(x), SHAPE.distribution))
    if sync:
        ck.block_sync_lds()
    ck.store_tile(window(y), ck.load_tile_transpose(lds, SHAPE.distribution))


def launch(kernel, target, **constants):
    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    y = np.zeros_like(x)
    with ck.simulate(target) as run:
        kernel[1](x, y, **constants)
    return x, y, run.launches[0].profile


def test_a_race_quotes_both_lines():
    with pytest.raises(ck.TileError, match=r"race in LDS.*element \[\d+, \d+\]") as error:
        launch(transpose, "gfx1100", sync=False)
    assert "store_tile(lds" in str(error.value) and "load_tile_transpose(lds" in str(error.value)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_the_remedy_works_when_it_is_applied(target):
    (remedy,) = launch(transpose, target)[2].remedies
    assert "make_lds_view" in remedy.where.source
    name, value = remedy.layout.split("=")
    x, y, cured = launch(transpose, target, layout=((name, int(value)),))
    assert cured.lds_conflict_cycles == 0 and np.array_equal(y, x.T)


@ck.tile_kernel
def read_operand(x, y, *, layout=(), copy=False, ballast=1):
    ck.make_lds_view((ballast,), np.int8)
    lds = ck.make_lds_view((64, 64), x.dtype, **dict(layout))
    rows = ck.coalesced_distribution((64, 64), x.dtype, waves=4)
    if copy:
        ck.async_load_tile(lds, window(x), rows)
        ck.async_load_wait()
    else:
        ck.store_tile(lds, ck.load_tile(window(x), rows))
    ck.block_sync_lds()
    mma = ck.WaveWiseMma(x.dtype, x.dtype, ck.float32, (32, 32, 64), waves=(2, 2))
    ck.store_tile(window(y), ck.load_tile(lds, mma.a))


@pytest.mark.parametrize("constraint", [{"copy": True}, {"ballast": 65536 - 8192}])
def test_a_remedy_neither_costs_a_copy_nor_overfills_lds(constraint):
    x = np.ones((64, 64), np.float16)
    with ck.simulate("gfx942") as run:
        read_operand[1](x, x.copy(), **constraint)
        assert run.launches[0].profile.remedies[0].layout == "swizzle=True"
        read_operand[1](x, x.copy(), layout=(("swizzle", True),), **constraint)
    cured = run.launches[1]
    assert cured.lds_conflict_cycles == 0 and not cured.kernel.staged.fallbacks


def test_merged_accesses_make_the_count_approximate():
    profile = launch(transpose, "gfx942")[2]
    reads = next(line for line in profile.lines if "load_tile_transpose" in line.where.source)
    assert re.match(r"the assembly has ds_read(2|_b64|_b128)", reads.approximate[0])


@ck.tile_kernel
def copy_through_lds(x, y, *, steps):
    lds = ck.make_lds_view((64, 64), x.dtype)
    ck.async_load_tile(lds, window(x), SHAPE.distribution)
    for step in steps:
        {"wait": ck.async_load_wait, "sync": ck.block_sync_lds}[step]()
    ck.store_tile(window(y), ck.load_tile_transpose(lds, SHAPE.distribution))


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_a_load_straight_to_lds_needs_its_wait_and_then_a_barrier(target):
    x, y, _ = launch(copy_through_lds, target, steps=("wait", "sync"))
    assert np.array_equal(y, x.T)
    for steps in (("sync",), ("sync", "wait"), ("wait",)):
        with pytest.raises(ck.TileError, match=r"(?s)race.*async_load_tile"):
            launch(copy_through_lds, target, steps=steps)


def test_lanes_that_have_returned_may_miss_a_barrier():
    @ck.tile_kernel
    def kernel(out):
        if ck.thread_id() >= 100:
            return
        ck.block_sync_lds()
        ck.store_scalar(out, (ck.thread_id(),), 1)

    out = np.zeros(128, np.int32)
    with ck.simulate("gfx942"):
        kernel[1, 128](out)
    assert out.sum() == 100


def without_each_barrier(staged):
    lines = staged.llvm_ir.splitlines()
    for index, line in enumerate(lines):
        if re.search(r"call .*llvm\.(amdgcn\.s\.barrier|nvvm\.barrier0)", line):
            yield replace(staged, llvm_ir="\n".join(lines[:index] + lines[index + 1 :]))


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("example", ["gemm", "attention"])
def test_every_barrier_of_the_examples_is_missed_when_removed(target, example, monkeypatch):
    run, messages = Simulator.run, []

    def run_mutants_first(self, *arguments, **options):
        for mutant in without_each_barrier(self.staged):
            with pytest.raises(ck.TileError) as error:
                run(Simulator(mutant), *arguments)
            messages.append(error.value.message)
        return run(self, *arguments, **options)

    monkeypatch.setattr(Simulator, "run", run_mutants_first)
    x = np.ones((128, 64), np.float16)
    with ck.simulate(target):
        gemm(x, x[:64], x.copy()) if example == "gemm" else attention(*[x[None, None]] * 3)
    assert len(messages) >= 2 and all(message.startswith("race") for message in messages)


@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (0, 0)])
def test_empty_arrays(shape):
    y = np.ones((64, 64), np.float32)
    with ck.simulate("gfx942"):
        transpose[1](np.zeros(shape, np.float32), y)
        transpose[2](y, np.zeros(shape, np.float32)[::-1])
    assert not y.any()


def test_the_profile_points_out_accesses_that_waste_their_cache_lines():
    @ck.tile_kernel
    def copy(x, y, count):
        for i in range(x.shape[0]):
            value = ck.load_scalar(x, (i, ck.thread_id()))
            ck.store_scalar(y, (i, ck.thread_id()), value)
        if ck.thread_id() == 0:
            ck.store_scalar(count, 0, 1)

    x, y, count = np.ones((64, 64), np.float32), np.empty((64, 64), np.float32), np.zeros(1, int)
    with ck.simulate("gfx942") as run:
        copy[1, 64](x, y, count)
        copy[1, 64](x.T, y, count)
    along, across = (launch.profile for launch in run.launches)
    assert "cache lines" not in str(along)
    (note,) = (row for row in str(across).splitlines() if "cache lines" in row)
    assert note.startswith(f"{across.lines[0].where.short}: its accesses use 3% of the cache lines")


def test_a_remedy_that_pads_says_if_a_swizzle_would_do():
    @ck.tile_kernel
    def read_operand(x, *, swizzle):
        mma = ck.WaveWiseMma(x.dtype, x.dtype, ck.float32, (32, 32, 64))
        lds = ck.make_lds_view((32, 64), x.dtype, swizzle=swizzle)
        ck.store_tile(lds, ck.full(ck.coalesced_distribution((32, 64), x.dtype, 1), 1, x.dtype))
        window = ck.make_tile_window(ck.make_naive_tensor_view(x), (32, 64), (0, 0))
        ck.store_tile(window, ck.load_tile(lds, mma.a))

    with ck.simulate("gfx942") as run:
        for swizzle in (False, True):
            read_operand[1](np.empty((32, 64), np.float16), swizzle=swizzle)
    (remedy,) = run.launches[0].profile.remedies
    assert remedy.layout == "pad=8" and "so does `swizzle=True`" in str(remedy)
    assert run.launches[1].lds_conflict_cycles == 0
