import pickle

import numpy as np
import pytest

import cktile_jit as ck
from tests.support.kernels import random
from tests.tuning.kernels import accumulate, grid, tuned

pytestmark = pytest.mark.filterwarnings("ignore:.*timed nothing")
VECTORS = {"vector": [1, 4]}


@pytest.fixture(autouse=True)
def simulated():
    with ck.simulate("gfx942") as simulation:
        yield simulation


def arrays(length=2**20):
    return random(length), random(length, seed=1)


def test_a_launch_runs_the_best_once_and_says_that_nothing_was_timed(simulated):
    kernel, (x, total) = tuned(VECTORS), arrays()
    expected = total + 3 * x
    with pytest.warns(ck.TileWarning, match="timed nothing: it chose vector=4 by modelled cycles"):
        kernel[grid](x, total, 3)
    np.testing.assert_array_equal(total, expected)
    assert [launch.grid for launch in simulated.launches] == [(4096, 1, 1)]
    tuning = kernel.tune(grid, x, total, 3)
    assert not tuning.timed
    assert [trial.seconds for trial in tuning.trials] == [None, None]
    assert "nothing was timed; ranked by" in str(tuning)


def test_arguments_may_be_named_and_the_grid_fixed():
    kernel, (x, total) = tuned(VECTORS), arrays(64)
    expected = total + 2 * x
    kernel.launch(1, times=2, total=total, x=x)
    np.testing.assert_array_equal(total, expected)
    assert kernel.written_arrays(x, total) == ["total"]


def test_a_dict_of_lists_is_every_combination_and_a_call_may_pin_a_value():
    kernel = tuned({"vector": [1, 4], "detour": range(2)})
    assert len(kernel.tune(grid, *arrays()).trials) == 4
    pinned = kernel.tune(grid, *arrays(), vector=2)
    assert [trial.config for trial in pinned.trials] == [{"vector": 2, "detour": n} for n in (0, 1)]


@pytest.mark.parametrize(
    ("key", "by_shape", "by_number"),
    [
        (None, True, False),
        ([], False, False),
        ("times", False, True),
        (["x", "times"], True, True),
        (lambda named: [np.int64(len(named["x"]) > 2**20)], True, False),
    ],
)
def test_the_key_says_what_is_tuned_anew(key, by_shape, by_number):
    kernel = tuned(VECTORS, key=key)
    first = kernel.tune(grid, *arrays(), 2)
    assert kernel.tune(grid, *arrays(), 2) is first
    assert (kernel.tune(grid, *arrays(2**21), 2) is not first) == by_shape
    assert (kernel.tune(grid, *arrays(), 3) is not first) == by_number


def test_other_code_is_tuned_anew_whatever_the_key():
    kernel, (x, total) = tuned(VECTORS, key=[]), arrays()
    first = kernel.tune(grid, x, total)
    assert kernel.tune(grid, x.astype(np.float16), total) is not first
    assert kernel.tune(grid, x, total, lds_bytes=16) is not first
    with ck.simulate("gfx950"):
        assert kernel.tune(grid, x, total).hardware == "gfx950"


def test_an_empty_launch_decides_nothing():
    kernel = tuned(VECTORS, key=[])
    kernel[grid](*arrays(0))
    assert kernel.tune(grid, *arrays()).best == {"vector": 4}


def test_tritons_spellings():
    @ck.autotune({"step": [1, 2]}, ["out"], progress=1)
    @ck.tile_kernel
    def mark(out, *, step):
        layout = ck.coalesced_distribution((1, 64), out.dtype, waves=1)
        origin = ck.block_id(0), ck.block_id(1) * step
        window = ck.make_tile_window(ck.make_naive_tensor_view(out), (1, 64), origin)
        ck.store_tile(window, ck.full(layout, 1, out.dtype))

    with pytest.raises(ck.TileError, match=r"all for one reason.*write mark\[\(2, 3\),\]"):
        mark[2, 3](random(2, 6))


def test_a_stated_block_is_compiled_once(simulated):
    kernel = tuned({"vector": [4]})
    kernel[4, 64](*arrays())
    compiled = {each for known in kernel._compiled.values() for each in known.values()}
    assert compiled == {simulated.launches[0].kernel}


def test_values_are_shown_as_they_would_be_written():
    assert " vector=4 " in str(tuned({"vector": np.array([4])}).tune(grid, *arrays()))
    assert " the defaults " in str(tuned([{}]).tune(grid, *arrays(), vector=4))


def test_it_pickles_with_its_configurations():
    copy = pickle.loads(pickle.dumps(tuned(VECTORS, key=lambda named: 0)))
    assert copy.tune(grid, *arrays()).best == {"vector": 4}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tuned([]), "one or more configurations"),
        (lambda: tuned({"vector": []}), "one or more configurations"),
        (lambda: tuned([4]), r"configurations, not \(4,\)"),
        (lambda: tuned({"vector": 4}), r"`vector` needs a list of values to try, such as \[4\]"),
        (lambda: tuned({"vectr": [4]}), "sets 'vectr'.*are: vector, lds_bytes, detour"),
        (lambda: tuned(VECTORS, key=["vector"]), "names 'vector'.*are: x, total, times, lds_bytes"),
        (lambda: tuned(VECTORS, executor=4), "Executor`, not int.*get_executor"),
        (lambda: tuned(VECTORS, max_spills=-1), "max_spills"),
        (lambda: ck.autotune(VECTORS)(accumulate), "directly above `@ck.tile_kernel`"),
        (lambda: ck.autotune(ck.tile_kernel(accumulate)), "one or more configurations"),
        (lambda: tuned(VECTORS)[grid](random(4)), "missing a required argument: 'total'"),
        (lambda: tuned(VECTORS)[-1](*arrays()), "negative length"),
        (lambda: tuned(VECTORS)[grid]([1.0], random(4)), "argument `x` of accumulate"),
        (lambda: tuned(VECTORS, key=lambda _: object())[grid](*arrays()), "in every process"),
        (lambda: tuned(VECTORS).compile(*arrays()), r"value for vector.*\.tune\(grid, ...\).best"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ck.TileError, match=message):
        make()
