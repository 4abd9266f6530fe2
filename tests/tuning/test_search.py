import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cktile_jit as ck
from cktile_jit.runtime import compiled
from cktile_jit.tuning import building, search
from tests.support.kernels import random
from tests.tuning import kernels
from tests.tuning.kernels import grid, tuned

pytestmark = pytest.mark.filterwarnings("ignore:.*timed nothing")
VECTORS = {"vector": [1, 4]}
ARRAYS = random(2**16), random(2**16)


@pytest.fixture(autouse=True)
def simulated_with_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CKTILE_CACHE_DIR", str(tmp_path))
    with ck.simulate("gfx1201"):
        yield


@ck.tile_kernel
def increment(x, *, vector):
    """Every element of a lane is held at once."""
    window = kernels.row_window(x, vector)
    tile = ck.load_tile(window)
    ck.block_sync()
    ck.store_tile(kernels.row_window(x, vector), tile + 1)


@ck.tile_kernel
def transpose(x, *, pad):
    def along(first, second):
        hs = {first: 32}, {second: 32}
        return ck.named_distribution(hs=hs, ps=(("lane",),), ys=("step",))

    window = ck.make_tile_window(ck.make_naive_tensor_view(x), (32, 32), (0, 0))
    lds = ck.make_lds_view((32, 32), x.dtype, pad=pad)
    ck.store_tile(lds, ck.load_tile(window, along("step", "lane")).T)
    ck.block_sync_lds()
    ck.store_tile(window, ck.load_tile(lds, along("step", "lane")))


def test_what_does_not_fit_is_dropped_with_the_reason():
    configs = [{"vector": 4, "lds_bytes": 2**20}, {"vector": 2}, {"vector": 32}]
    tuning = tuned(configs).tune(lambda named: 1024 // (64 * named["vector"]), *ARRAYS)
    best, too_large, idle = tuning.trials
    assert (best.config, best.dropped) == ({"vector": 2}, None)
    assert "too much LDS" in too_large.dropped
    assert "kernels.py:" in too_large.dropped
    assert idle.dropped == "its grid is empty"
    assert "dropped  vector=4, lds_bytes=1048576: too much LDS" in str(tuning)


def test_what_spills_is_dropped_without_a_warning_unless_allowed():
    configs = {"vector": [288, 4]}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*spills")
        strict = ck.autotune(configs)(increment).tune(1, ARRAYS[0])
    assert strict.best == {"vector": 4}
    assert strict.trials[1].dropped.startswith("spills ")
    lenient = ck.autotune(configs, max_spills=1000)(increment).tune(1, ARRAYS[0])
    assert not any(trial.dropped for trial in lenient.trials)


def test_with_none_left_every_reason_is_given():
    kernel = tuned({"vector": [4], "lds_bytes": [2**20, 2**21]})
    with pytest.raises(ck.TileError, match="no configuration of accumulate is left") as caught:
        kernel[grid](*ARRAYS)
    assert caught.value.message.count("too much LDS") == 2


@pytest.mark.parametrize("name", ["gfx1201", "sm_90"])
def test_bank_conflicts_count_and_the_arrays_stay_as_they_are(name):
    x = random(32, 32)
    with ck.simulate(name):
        tuning = ck.autotune({"pad": [0, 1]})(transpose).tune(1, x)
    assert tuning.best == {"pad": 1} and tuning.trials[1].cost > 1.05 * tuning.trials[0].cost
    assert (tuning.cost_unit == "modelled cycles") == (name == "gfx1201")
    np.testing.assert_array_equal(x, random(32, 32))


def test_progress_rises_to_its_total():
    calls = []
    tuned(VECTORS, progress=lambda *call: calls.append(call)).tune(grid, *ARRAYS)
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, 6), (6, 6))


def test_results_are_remembered_without_compiling(monkeypatch):
    first = tuned(VECTORS).tune(grid, *ARRAYS)
    assert not tuned(VECTORS, remember=False).tune(grid, *ARRAYS).remembered
    monkeypatch.setattr(search, "build_all", None)
    second = tuned(VECTORS).tune(grid, *ARRAYS)
    assert (first.remembered, second.remembered) == (False, True)
    assert second.trials == first.trials


@pytest.mark.parametrize("change", ["helper", "configs", "key", "toolchain", "format", "damage"])
def test_nothing_stale_is_taken_over(change, monkeypatch, tmp_path):
    configs, arrays, window = VECTORS, ARRAYS, kernels.row_window
    tuned(configs).tune(grid, *arrays)
    if change == "helper":
        monkeypatch.setattr(kernels, "row_window", lambda array, n: window(array, 2 * n))
    elif change == "configs":
        configs = {"vector": [4, 1]}
    elif change == "key":
        arrays = random(2**17), random(2**17)
    elif change == "toolchain":
        monkeypatch.setattr(search, "describe_toolchain", lambda target: "another")
    elif change == "format":
        monkeypatch.setattr(search, "FORMAT", "autotune 0")
    else:
        for entry in tmp_path.iterdir():
            entry.write_bytes(entry.read_bytes()[:-1])
    assert not tuned(configs).tune(grid, *arrays).remembered
    assert tuned(configs).tune(grid, *arrays).remembered


def spawned():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextmanager
def dask():
    config, distributed = pytest.importorskip("dask").config, pytest.importorskip("distributed")
    # numba-hip brings a `pynvml` of its own, whose library a ROCm for compiling alone lacks.
    unmonitored = config.set({"distributed.diagnostics.nvml": False})
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with unmonitored, distributed.Client(n_workers=1, threads_per_worker=1, **options) as client:
        yield client.get_executor()


@pytest.mark.parametrize("start", [spawned, dask])
def test_other_processes_generate_the_code(start, monkeypatch):
    with start() as executor:
        monkeypatch.setenv("CKTILE_CACHE_MB", "0")
        monkeypatch.setattr(compiled, "cached", None)  # So that this process cannot compile.
        tuning = tuned(VECTORS, executor=executor).tune(grid, *ARRAYS)
    assert [trial.config["vector"] for trial in tuning.trials] == [4, 1]


def test_an_executor_stays_the_users():
    with ThreadPoolExecutor(2) as executor:
        assert tuned(VECTORS, executor=executor).tune(grid, *ARRAYS).best == {"vector": 4}
        assert executor.submit(int, "7").result() == 7


def test_workers_with_another_toolchain_are_refused(monkeypatch):
    monkeypatch.setattr(building, "_build", lambda staged, link: ("LLVM 1", "", None))
    with pytest.raises(ck.TileError, match=r"workers compile with LLVM 1.*same environment"):
        tuned(VECTORS).tune(grid, *ARRAYS)


def test_an_executor_that_has_closed_or_broken_is_named():
    with ThreadPoolExecutor() as closed:
        kernel = tuned(VECTORS, executor=closed)
    with pytest.raises(ck.TileError, match=r"after shutdown.*must stay open"):
        kernel[grid](*ARRAYS)
    broken = ThreadPoolExecutor(initializer=lambda: 1 / 0)
    with broken, pytest.raises(ck.TileError, match=r"cannot compile \(BrokenThreadPool"):
        tuned(VECTORS, executor=broken)[grid](*ARRAYS)
