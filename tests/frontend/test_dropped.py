import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import refused

pytestmark = pytest.mark.usefixtures("one_target")


def launch(body):
    @ck.tile_kernel
    def kernel(a, c, *, body):
        mma = ck.WaveWiseMma(a.dtype, a.dtype, c.dtype, (16, 16, 16))
        source, result = (
            ck.make_tile_window(ck.make_naive_tensor_view(x), (16, 16), (0, 0)) for x in (a, c)
        )
        tiles = ck.load_tile(source, mma.a), ck.load_tile(source, mma.b)
        body(mma, *tiles, ck.full(mma.c, 0, c.dtype), result)

    c = np.zeros((32, 16), np.float32)
    kernel[1](np.ones((16, 16), np.float16), c, body=body)
    return c


def as_a_statement(mma, a, b, acc, window):
    mma(a, b, acc)  # here


def through_a_helper(mma, a, b, acc, window):
    def twice(sums):
        return mma(a, b, mma(a, b, sums))

    twice(acc)  # here


def in_a_comprehension(mma, a, b, acc, window):
    [mma(a, b, acc) for _ in range(2)]  # here


def into_a_parameter(mma, a, b, acc, window):
    for _ in range(3):
        acc = mma(a, b, acc)  # here


def adding_in_place(mma, a, b, acc, window):
    acc += 1  # here


def scaling_each_item(mma, a, b, acc, window):
    for tile in (a, b):
        tile *= 2  # here


def moving_as_a_statement(mma, a, b, acc, window):
    ck.move_tile_window(window, (16, 0))  # here


def moving_and_keeping_it(mma, a, b, acc, window):
    ck.store_tile(window, acc)
    window = ck.move_tile_window(window, (16, 0))  # here


def moving_two_at_once(mma, a, b, acc, window):
    acc, window = mma(a, b, acc), ck.move_tile_window(window, (16, 0))  # here


@pytest.mark.parametrize(
    "mark", [ck.tile_function, lambda function: function], ids=["marked", "plain"]
)
@pytest.mark.parametrize(
    "function, pattern",
    [
        (as_a_statement, r"write `acc = mma\(a, b, acc\)`"),
        (through_a_helper, r"write `acc = twice\(acc\)`"),
        (in_a_comprehension, r"write `acc = mma\(a, b, acc\)`"),
        (into_a_parameter, "return it, and write `acc = "),
        (adding_in_place, "return it, and write `acc = "),
        (scaling_each_item, "nothing reads it"),
        (moving_as_a_statement, r"write `window = ck.move_tile_window\(window"),
        (moving_and_keeping_it, "return it, and write `window = "),
        (moving_two_at_once, "return it, and write `acc, window = "),
    ],
)
def test_an_update_in_place_is_refused(function, pattern, mark):
    with refused(pattern, function):
        launch(mark(function))


def test_results_that_are_not_needed_may_go():
    def finish(mma, a, b, acc, window):
        acc = mma(a, b, acc)
        ck.store_tile(window, acc)
        return acc

    def store_and_move(window, acc):
        ck.store_tile(window, acc)
        return ck.move_tile_window(window, (16, 0))

    def body(mma, a, b, acc, window):
        for _ in range(2):
            window = store_and_move(window, acc + 1)
        _ = mma(a, b, acc)
        finish(mma, a, b, acc, ck.move_tile_window(window, (-32, 0)))
        window = store_and_move(window, acc)

    assert launch(body)[:, 0].tolist() == [16] * 16 + [1] * 16


def test_a_result_that_is_also_kept_may_go():
    class Cursor:
        def advance(self):
            self.window = ck.move_tile_window(self.window, (16, 0))
            return self.window

    def body(mma, a, b, acc, window):
        def accumulate():
            nonlocal acc
            acc = mma(a, b, acc)
            return acc

        cursor = Cursor()
        cursor.window = window
        cursor.advance()
        accumulate()
        ck.store_tile(cursor.window, acc)

    assert launch(ck.tile_function(body))[:, 0].tolist() == [0] * 16 + [16] * 16
