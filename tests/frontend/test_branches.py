from dataclasses import dataclass
from functools import partial
from operator import setitem

import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import assert_as_python, assert_refused, staged

pytestmark = pytest.mark.usefixtures("one_target")


@dataclass
class Counter:
    count: int
    step: int = 2


def test_items_of_objects_are_joined_and_the_rest_stay_known():
    def function(t, n):
        counter = Counter(0)
        if t % 3:
            counter.count += n
        return counter.count + (10, 20, 30)[counter.step]

    assert_as_python(function)


def test_a_closure_may_assign_under_a_branch():
    def function(t, n):
        total = 0

        def bump(by):
            nonlocal total
            if by > 4:
                total += by

        bump(t)
        if t % 2:
            bump(n)
        return total

    assert_as_python(function)


def test_a_helper_that_returns_early_still_changes_its_callers_list():
    @ck.tile_function
    def fill(items, t):
        items[0] = 1
        if t > 9:
            return t, -t
        items[0] = t
        return 0, 5

    def function(t, n):
        items = [0]
        low, high = fill(items, t)
        return items[0] + 100 * low + high

    assert_as_python(function)


def test_items_are_carried_however_they_are_reached():
    def function(t, n):
        items = [0, 0, 0]

        def by_default(to=items):
            to[0] += 1

        class Holder:
            def by_method(self):
                items[1] += 1

        holder, by_partial = Holder(), partial(setitem, items, 2)
        if t % 2:
            by_default()
        if t % 3:
            holder.by_method()
        if t % 5:
            by_partial(t)
        return items[0] + 10 * items[1] + 100 * items[2]

    assert_as_python(function)


def test_identity_and_membership():
    assert_as_python(
        lambda t, n: ((t > n) is True) + 2 * ((t < 3) is not False) + 4 * (t in range(40, 5, -3))
    )


def test_only_the_taken_operand_has_effects():
    def function(t, n):
        calls = [0]

        def noted(value):
            calls[0] += 1
            return value

        found = (noted(t > 5) and noted(t < 20)) or noted(t == 1)
        return calls[0] * 10 + found

    assert_as_python(function)


def test_a_known_condition_hides_the_other_arm():
    assert_as_python(lambda t, n: t if len((1, 2)) == 2 else [][0])


def test_a_python_scalar_takes_the_type_it_meets():
    def function(t, n):
        value = t.astype(ck.float16) if t % 2 else 0.1
        assert value.dtype == ck.float16
        return value

    assert staged(ck.tile_function(function), dtype=np.float64)[:2] == [np.float16(0.1), 1]


def test_a_temporary_may_differ_between_arms():
    def function(t, n):
        if t % 2:
            scratch = "odd"
            t += len(scratch)
        else:
            scratch = [t, t]
            t = sum(scratch)
        return t

    assert_as_python(function)


def differing_types(t, n):
    if t:  # noqa: SIM108
        x = t.astype(ck.float32)
    else:
        x = t.astype(ck.int8)
    return x  # here


def one_path_only(t, n):
    if t:
        x = 1
    return x  # here


def differing_strings(t, n):
    return len("a" if t else "bc")  # here


def appending(t, n):
    items = []
    if t:  # here
        items.append(t)
    return 0


def adding_to_a_set(t, n):
    seen = set()
    if t:  # here
        seen.add(1)
    return len(seen)


def writing_through_an_alias(t, n):
    a, b = [1], [2]
    chosen = a if t else b  # here
    chosen[0] = 5
    return a[0]


def aliasing_in_both_arms(t, n):
    if t:  # here
        a = b = [1]
    else:
        a = b = [2]
    a[0] = 9
    return b[0]


def reordering_keys(t, n):
    return next(iter(({"a": 1, "b": 2} if t else {"b": 3, "a": 4}).values()))  # here


def raising(t, n):
    if t > 1000:
        raise ValueError("too many")  # here
    return t


def recursing(t, n):
    def down(k):
        return down(k - 1) if k > 0 else 0  # here

    return down(t)


@pytest.mark.parametrize(
    "function, pattern",
    [
        (differing_types, r"`x`.*float32 on one path and .*int8 on another.*astype"),
        (one_path_only, "`x`.*not assigned on every path"),
        (differing_strings, "'a' on one path.*cannot depend on a run-time condition"),
        (appending, "`items` goes from 0 to 1 items"),
        (adding_to_a_set, "the set `seen` is changed"),
        (writing_through_an_alias, "`result` is the same object as another"),
        (aliasing_in_both_arms, "`a` is the same object as another"),
        (reordering_keys, "give the keys one order"),
        (raising, "'too many'.* under a run-time condition.*assert"),
        (recursing, "recursion must end at JIT time"),
    ],
)
def test_refusals(function, pattern):
    assert_refused(pattern, function)


def test_an_unmarked_helper_is_told_to_be_marked():
    with pytest.raises(ck.TileError, match=r"@tile_function(.|\n)*called from"):
        staged(lambda t, n: 1 if t else 2)
