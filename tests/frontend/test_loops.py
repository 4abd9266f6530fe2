import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import (
    apply_kernel,
    assert_as_python,
    assert_refused,
    load_module,
    staged,
)

pytestmark = pytest.mark.usefixtures("one_target")


def compiled(function):
    function = ck.tile_function(function)
    return apply_kernel.compile(np.zeros(1), 3, function=function, target="gfx942")


def test_range_never_unrolls_and_static_range_always_does():
    def looping(over):
        def function(t, n):
            for i in over(5):
                t = t * t + i
            return t

        return compiled(function)

    assert "s_cbranch" in looping(range).asm
    assert "s_cbranch" not in looping(ck.static_range).asm


def test_unrolled_repeats_the_body():
    def function(t, n, factor):
        for i in ck.unrolled(range(n * 3), factor):
            t = (t ^ i) * t & 1023
        return t

    marked = ck.tile_function(function)
    once, four = (compiled(lambda t, n, f=f: marked(t, n, f)).asm for f in (1, 4))
    assert four.count("v_xor") >= 4 * once.count("v_xor") > 0
    assert staged(lambda t, n: marked(t, n, 4)) == staged(lambda t, n: marked(t, n, 1))


@pytest.mark.parametrize("step", [1, -2])
def test_unrolled_keeps_the_meaning_of_jumps_and_of_the_rest(step):
    def looping(over):
        def function(t, n):
            for stop in (t * step, 10 * step):
                for i in over(range(0, stop, step)):
                    if i % 5 == 3:
                        continue
                    n = (3 * n + i) % 1009
                    if n % 29 == 0:
                        break
                else:
                    n += 1
            return n

        return ck.tile_function(function)

    assert staged(looping(lambda r: ck.unrolled(r, 3))) == list(
        map(looping(list), range(64), [7] * 64)
    )


def test_a_loop_with_a_barrier_unrolls():
    def function(t, n):
        for _ in ck.unrolled(range(n), 4):
            ck.block_sync_lds()
        return t

    assert compiled(function).llvm_ir.count('call void @"llvm.amdgcn.s.barrier"') == 4 + 1


@pytest.mark.parametrize("n", [2**31 - 1, 2**31 + 5, 2**40])
def test_a_range_may_end_at_the_limit_of_its_type(n):
    def function(t, n):
        count = 0
        for _ in range(n - t, n, 7):
            count += 1
        return count

    assert_as_python(function, n)


@pytest.mark.parametrize("step", [-1, -2, -3])
def test_a_range_may_count_down_past_zero(step):
    def function(t, n):
        total = 0
        for i in range(t + n, -3, step):
            total = 3 * total + i & 1023
        return total

    assert_as_python(function, -7)


def test_the_index_and_the_bodys_variables_outlive_a_loop_that_must_run():
    def function(t, n):
        for i in range(1, 6, 2):
            last = t * i
        return last + i

    assert_as_python(function)


def test_an_integer_that_becomes_a_float_is_one_from_the_start():
    def function(t, n):
        x = 1
        for _ in range(t % 4):
            x = x * 3 / 2
        return x

    assert_as_python(function, dtype=np.float64)


def test_a_guarded_division_by_a_counter_is_no_error():
    def function(t, n):
        total, count, mean = 0, 0, 0
        for i in range(t):
            if i > 0:
                mean = total // count
            total, count = total + i, count + 1
        return mean

    assert_as_python(function)


def test_lists_may_be_rebuilt_or_swapped():
    def function(t, n):
        a, b = [t, 1], [2, n]
        for i in range(t % 5):
            a[0] += i
            a, b = b, [x * 2 for x in a]
        return a[0] + 10 * a[1] + 100 * b[0]

    assert_as_python(function)


def test_a_known_while_unrolls_and_keeps_its_values_known():
    def function(t, n):
        size, steps = 1, 0
        while True:
            size, steps = size * 2, steps + 1
            if size >= 8:
                break
        return (0, 1, 2, t)[steps]

    assert_as_python(function)


def test_an_unrolled_loop_may_break_at_run_time():
    def function(t, n):
        for limit, value in ((3, 10), (9, 20), (30, 30)):
            found = value
            if t < limit:
                break
        else:
            found = -1
        return found

    assert_as_python(function)


TALLY = {"calls": 0}


def tally():
    TALLY["calls"] += 1


def test_an_item_that_a_global_helper_assigns_is_carried():
    def function(t, n):
        TALLY["calls"] = 0
        for _ in range(t):
            tally()
        calls, TALLY["calls"] = TALLY["calls"], 0
        return calls

    assert_as_python(function)


def asserting_what_is_known(t, n):
    for _ in range(n):
        assert t.dtype == ck.float32, "floats only"  # here


def indexing_by_the_counter(t, n):
    for i in range(2):
        t += (4, 5)[i]  # here
    return t


def appending(t, n):
    items = []
    for i in range(3):  # here
        items.append(i)
    return t


def consuming_an_iterator(t, n):
    numbers = enumerate([1, 2, 3])
    for _ in range(3):  # here
        t += next(numbers)[1]
    return t


def changing_type(t, n):
    x = t.astype(ck.float16)
    for _ in range(n):
        x = x.astype(ck.float32)  # here
    return x


def comprehending(t, n):
    return sum(i * i for i in range(n))  # here


def unrolling_far(t, n):
    for i in ck.static_range(10**9):  # here
        t += i
    return t


def unrolling_much_work(t, n):
    for _ in ck.static_range(20_000):  # here
        for j in ck.static_range(20):
            t = t * t + j
    return t


def never_ending(t, n):
    i = 0
    while i >= 0:  # here
        i += 1
    return t


def stepping_by_a_float(t, n):
    for _ in range(n / 2):  # here
        pass


@pytest.mark.parametrize(
    "function, pattern",
    [
        (indexing_by_the_counter, "JIT-time value is needed.*static_range"),
        (asserting_what_is_known, "assertion failed: floats only"),
        (appending, "`items` goes from 0 to 1 items"),
        (consuming_an_iterator, "`numbers` is changed"),
        (changing_type, "`x`.*float16 on one path and .*float32"),
        (comprehending, "comprehensions.* need JIT-time bounds"),
        (unrolling_far, "more than 32768 iterations"),
        (unrolling_much_work, "more than 40000 operations"),
        (never_ending, "more than 32768 loop iterations"),
        (stepping_by_a_float, "needs integers.*float64"),
    ],
)
def test_refusals(function, pattern):
    assert_refused(pattern, function)


@pytest.mark.parametrize(
    "bounds",
    [
        lambda t, n: (ck.cast(t % 6, np.uint32),),
        lambda t, n: (0, 200, ck.cast(t + 20, np.int8)),
        lambda t, n: (2**31 - 1 - t, 2**31 - 1, 3),
        lambda t, n: (0, t % 2 - 2**31),
        lambda t, n: (0, 100, 2**29 + t),
        lambda t, n: (t, -n, t % 3 - 4),
        lambda t, n: (-(2**31), 2**31 - 1, 2**29 + t),
    ],
)
def test_unrolled_gives_the_ranges_own_indices_at_the_limits_of_their_types(bounds):
    def looping(over):
        def function(t, n):
            total, count = 0, 0
            for i in over(range(*bounds(t, n))):
                total, count = (5 * total + i % 1009) % 1009, count + 1
                if count > 100:
                    break
            return total + 1009 * count

        return ck.tile_function(function)

    assert staged(looping(lambda r: ck.unrolled(r, 4))) == staged(looping(lambda r: r))


def test_unrolled_works_in_plain_python_and_carries_a_guarded_divisor():
    def function(t, n):
        total, count = 0, 0
        for i in ck.unrolled(range(t % 5), 2):
            if i > 0:
                total += 12 // count
            count += 1  # noqa: SIM113
        return total

    assert_as_python(function)


def skips_items(t, n):
    rows = [{"total": 0} for _ in range(3)]
    for k, row in enumerate(rows):
        if t % 4 <= k:
            continue
        row["total"] += 10
    return sum(row["total"] for row in rows)


def leaves_a_generators_items(t, n):
    rows = [[0], [0], [0]]
    for k, row in ((k, row) for k, row in enumerate(rows)):
        row[0] += 1
        if t % 4 <= k:
            break
        row[0] += 10
    return rows[0][0] + 100 * rows[1][0] + 10_000 * rows[2][0]


@pytest.mark.parametrize("function", [skips_items, leaves_a_generators_items])
def test_what_only_the_loops_item_leads_to_is_carried_round_a_jump(function):
    assert_as_python(function)


def test_a_table_cannot_change_after_a_run_time_jump():
    def function(t, n):
        table = np.zeros(3, np.int32)
        for k in ck.static_range(3):  # here
            if t <= k:
                break
            table[k] = 1
        return int(table.sum())

    assert_refused("the ndarray `table` is changed under run-time control flow", function)


def test_a_tile_of_indices_stays_weak_round_a_loop():
    def function(t, n):
        (indices,) = ck.tile_indices(ck.named_distribution([{"t": 64}], [["t"]], []))
        for _ in range(n):
            indices += 1
        halves = ck.full(indices.distribution, 0, np.float16)
        twice = [ck.concatenate([tile, tile]) for tile in (halves, indices)]
        assert (halves + indices).dtype == (twice[0] + twice[1]).dtype == np.float16
        return indices.thread_buffer[0]

    assert staged(ck.tile_function(function)) == list(range(7, 71))


def test_a_nest_of_loops_stages_its_body_a_few_times_for_each_level(tmp_path, capsys):
    depth, lines = 6, ["import sys", "def nest(t, n):", "    total = 0"]
    for level in range(depth):
        own = [
            f"i{level} = 0",
            "while True:",
            f"    i{level} += 1",
            f"    if i{level} > n:",
            "        break",
        ]
        lines += ["    " * (level + 1) + line for line in own]
    lines += ["    " * (depth + 1) + x for x in ("total += t", "sys.stderr.write('.')")]
    nest = load_module(tmp_path / "nest.py", "\n".join([*lines, "    return total"])).nest
    assert staged(ck.tile_function(nest), n=2) == [t * 2**depth for t in range(64)]
    assert len(capsys.readouterr().err) <= 6 * depth
