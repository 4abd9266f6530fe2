"""The simulator as a citizen of its process: signals, threads, forks and memory."""

import _thread
import mmap
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cktile_jit.errors import TileError
from cktile_jit.sim import Simulator, simulator
from cktile_jit.targets import get_target
from tests.sim.handwritten import allocation, kernargs, run, stage

FOREVER = """br label %again
    again: br i1 true, label %again, label %end
    end:"""
NUMBER_BLOCKS = "store i32 %bid, out[i32 %bid]"


def prepared(body, **arrays):
    staged = stage(body, get_target("gfx942"), 64, (), "", arrays)
    return Simulator(staged, True), staged


def test_an_endless_loop_yields_to_ctrl_c_and_leaves_no_thread():
    endless, _ = prepared(FOREVER)
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        endless.run((8, 1, 1), b"", progress=lambda done, total: _thread.interrupt_main())
    assert threading.active_count() == threads


def test_an_endless_loop_does_not_hide_an_uninitialised_read(monkeypatch):
    monkeypatch.setattr(simulator, "_PATIENCE_SECONDS", 0.01)
    with pytest.raises(TileError, match="uninitialised"):
        run(f"%v = load i32, lds0[i32 0]\n{FOREVER}", lds=[allocation(1)])


def test_a_wave_may_spin_until_another_sets_a_flag():
    flag = np.zeros(1, np.int32)
    run(
        """%setter = icmp uge i32 %tid, 64
        br i1 %setter, label %set, label %spin
        set: store atomic i32 1, flag[i32 0] monotonic, align 4
        br label %spin
        spin: %seen = load atomic i32, flag[i32 0] monotonic, align 4
        %unset = icmp eq i32 %seen, 0
        br i1 %unset, label %spin, label %end
        end:""",
        threads=128,
        flag=flag,
    )
    assert flag[0] == 1


def test_the_earliest_faulty_block_is_the_one_reported():
    with pytest.raises(TileError, match=r"block \(90000, 0, 0\)"):
        run(NUMBER_BLOCKS, grid=100_000, out=np.zeros(90_000, np.int32))


def test_progress_rises_to_the_whole_grid(monkeypatch):
    monkeypatch.setattr(simulator, "_PROGRESS_SECONDS", 0)
    out, seen = np.zeros(100_000, np.int32), []
    machine, staged = prepared(NUMBER_BLOCKS, out=out)
    machine.run(
        (len(out), 1, 1), kernargs(staged, {"out": out}), progress=lambda *n: seen.append(n)
    )
    assert seen == sorted(seen) and seen[0][0] < len(out) and seen[-1] == (len(out), len(out))
    assert np.array_equal(out, np.arange(len(out)))


def test_one_simulator_serves_several_threads():
    outs = [np.zeros(20_000 + n, np.int32) for n in range(4)]
    machine, staged = prepared(NUMBER_BLOCKS, out=outs[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: machine.run((len(x), 1, 1), kernargs(staged, {"out": x})), outs))
    assert all(np.array_equal(out, np.arange(len(out))) for out in outs)


def number_blocks(count):
    out = np.zeros(count, np.int32)
    run(NUMBER_BLOCKS, grid=count, out=out)
    assert out[-1] == count - 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_simulate():
    number_blocks(50_000)
    child = multiprocessing.get_context("fork").Process(target=number_blocks, args=(50_000,))
    child.start()
    child.join(60)
    assert child.exitcode == 0


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [1, 1 << 30])
def test_memory_follows_neither_the_grid_nor_the_size_of_an_array(step, monkeypatch):
    monkeypatch.setattr(simulator, "_cores", lambda: 2)  # Each has a block's state of its own.
    huge = np.frombuffer(mmap.mmap(-1, 1 << 32), np.int8)
    body = """%i = shl i32 %bid, 28
        %few = icmp ult i32 %bid, 4
        br i1 %few, label %then, label %end
        then: store i8 7, out[i32 %i]
        br label %end
        end:"""
    run(body, out=huge[::step])
    assert peak_bytes(lambda: run(body, grid=300_000, out=huge[::step])) < 1_000_000
    assert huge[:: 1 << 30].tolist() == [7] * 4


def test_a_machines_clock_starts_again_before_it_outgrows_a_stamp(monkeypatch):
    class Old(simulator.Worker):
        def __init__(self, launch):
            super().__init__(launch)
            self.machine["now"] = 2**32 - 10

    monkeypatch.setattr(simulator, "Worker", Old)
    body = """store i32 0, lds0[i32 %tid]
        BARRIER
        %other = xor i32 %tid, 64
        %v = load i32, lds0[i32 %other]"""
    run(body, threads=128, grid=20, lds=[allocation(128)])
