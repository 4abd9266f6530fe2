"""State is carried wherever Python keeps it, or the kernel is refused."""

import collections
import contextvars
import copy
import enum
import io
import itertools
import os
import queue
import random
import sys
import threading
import time
import types

import numpy as np
import pytest

import cktile_jit as ck
from tests.support.programs import assert_as_python, assert_refused

pytestmark = pytest.mark.usefixtures("one_target")

STATE = types.ModuleType("state")
FIRST, SECOND, passes = [0], [0], 0


class Counter:
    count = 0

    def __init__(self):
        self.count = 0


class Tagged(list):
    def __setitem__(self, index, value):
        super().__setitem__(index, value + 1)


class Mode(enum.Enum):
    ONLY = 1


class Countdown:
    def __init__(self):
        self.left = 4

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        return self.left


def bump_a_global(by=None):
    global passes
    passes = 0 if by is None else passes + by
    return passes


def in_a_deque(t, n):
    ring = collections.deque([1, 2, 3], maxlen=3)
    for i in range(t % 5):
        ring.rotate()
        ring.append(ring[0] + i)
    return ring[0] + 10 * ring[1] + 100 * ring[2]


def in_a_module(t, n):
    STATE.passes, STATE.table = 0, [0]
    for _ in range(t):
        STATE.passes += 1
        STATE.table[0] += 2
    return STATE.passes + STATE.table[0]


def by_reflection(t, n):
    setattr(STATE, "".join(["hid", "den"]), 0)
    for _ in range(t):
        setattr(STATE, "".join(["hid", "den"]), getattr(STATE, "".join(["hid", "den"])) + 3)
    return getattr(STATE, "".join(["hid", "den"]))


def in_a_class_and_an_enum(t, n):
    Counter.count = Mode.ONLY.hits = 0
    if t > n:
        Counter.count, Mode.ONLY.hits = 5, t
    return Counter.count + Mode.ONLY.hits


def in_a_subclass_of_list(t, n):
    items = Tagged([0])
    items.tag = 0
    for _ in range(t):
        items[0] += 1
        items.tag += 100
    return items[0] + items.tag


def in_one_of_two_subclasses(t, n):
    def make(value):
        items = Tagged([value])
        items.tag = -value
        return items

    items = make(1) if t % 2 else make(2)
    return items[0] + 10 * items.tag


def behind_a_key_and_in_a_set(t, n):
    keyed, members = {Counter(): None}, {Counter()}
    for _ in range(t):
        for counter in (*keyed, *members):
            counter.count += 1
    return sum(counter.count for counter in (*keyed, *members))


def in_a_helpers_global(t, n):
    bump_a_global()
    for i in range(t):
        bump_a_global(i)
    return bump_a_global(0)


def in_a_module_that_is_imported(t, n):
    def bump(by):
        import state_of_a_test

        state_of_a_test.count = by and state_of_a_test.count + by
        return state_of_a_test.count

    bump(0)
    for _ in range(t):
        bump(1)
    return bump(1)


def in_a_closure_that_is_returned_twice(t, n):
    def make():
        k = 1

        def get():
            return k

        if t > n:
            return get
        k = 2
        return get

    return make()()


def in_an_iterator_of_the_users(t, n):
    numbers, total = Countdown(), 0
    for _ in range(t % 4):
        total += next(numbers)
    return total + 100 * next(numbers)


def in_a_set_that_a_first_pass_fills(t, n):
    seen, firsts = set(), 0
    while True:
        firsts += 0 not in seen
        seen.add(0)
        if (t := t - 20) < 0:
            return firsts


def in_a_fresh_list_that_a_helper_returns(t, n):
    def make():
        own = [1]
        if t > n:
            return own
        own = [2]
        own[0] += 1
        return own

    made = make()
    made[0] += 10
    return made[0]


def in_a_helper_that_is_given_two_types(t, n):
    def total(x):
        sum_ = 0
        for _ in range(t % 2 + 1):
            sum_ += x
        return sum_

    found = 0
    for k in range(2):
        for x, is_wanted in ((2049, found), (np.float16(1), True)):
            if is_wanted:
                found += int(total(x)) + k
    return found


class Base:
    def size(self, t):
        return t + 1


class Private(Base):
    __scale = 3

    @ck.tile_function
    def size(self, t):
        self.__total = 0
        for _ in range(t % 3):
            self.__total += super().size(t) * self.__scale
        return self.__read()

    def __read(self):
        return self.__total


@pytest.mark.parametrize(
    "function",
    [
        in_a_deque,
        in_a_module,
        by_reflection,
        in_a_class_and_an_enum,
        in_a_subclass_of_list,
        in_one_of_two_subclasses,
        behind_a_key_and_in_a_set,
        in_a_helpers_global,
        in_a_module_that_is_imported,
        in_a_closure_that_is_returned_twice,
        in_an_iterator_of_the_users,
        in_a_set_that_a_first_pass_fills,
        in_a_fresh_list_that_a_helper_returns,
        in_a_helper_that_is_given_two_types,
        lambda t, n: Private().size(t),
    ],
)
def test_state_is_carried(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "state_of_a_test", types.ModuleType("state_of_a_test"))
    assert_as_python(function)


def growing_a_deque(t, n):
    ring = collections.deque()
    if t:  # here
        ring.append(1)
    return len(ring)


def drawing_numbers(t, n):
    rng = random.Random(0)
    if t:  # here
        n += rng.randint(0, 9)
    return n


def drawing_from_numpy(t, n):
    for _ in range(t):
        n += np.random.randint(9)  # here
    return n


def reading_a_clock(t, n):
    for _ in range(t):
        n += time.time_ns() % 2  # here
    return n


def cycling(t, n):
    colours = itertools.cycle([1, 2])
    for _ in range(t):  # here
        n += next(colours)
    return n


def queueing(t, n):
    waiting = queue.SimpleQueue()
    if t:  # here
        waiting.put(1)
    return waiting.qsize()


def writing_a_large_table(t, n):
    table = np.zeros(200_000)
    if t:  # here
        table[0] = 1
    return table[0]


def changing_a_set_after_a_return(t, n):
    def make():
        found = set()
        if t:
            return found
        found.add(1)
        return found  # here

    return len(make())


def changing_an_alias(t, n):
    a, b = [0], [1]
    x = a
    if t:  # here
        x = b
    a[0] = 5
    return x[0]


def changing_a_chosen_global(t, n):
    FIRST[0] = 0
    (FIRST if t else SECOND)[0] = 1  # here
    return FIRST[0]


def changing_what_a_helper_chose(t, n):
    def pick(a, b):
        if t:
            return a
        return b

    a, b = [0], [0]
    pick(a, b)[0] = 1  # here
    return a[0]


def stopping_early(t, n):
    count = [0]

    def test(k):
        count[0] += 1
        return t > k

    return any(test(k) for k in (3, 9)) + count[0]  # here


def reading_a_stream(t, n):
    stream = io.BytesIO(b"ab")
    return stream.read(1)[0] if t else 0  # here


def evaluating(t, n):
    return eval("t")  # here


def listing_variables(t, n):
    return len(locals())  # here


@pytest.mark.parametrize(
    "function, pattern",
    [
        (growing_a_deque, "`ring` goes from 0 to 1 items"),
        (drawing_numbers, "Random `rng` is changed"),
        (drawing_from_numpy, "would be called once"),
        (reading_a_clock, "`time_ns` of `time` would be called once"),
        (cycling, "cannot see into the cycle `colours`|items"),
        (queueing, "cannot see into the SimpleQueue `waiting`"),
        (writing_a_large_table, "ndarray `table` is changed"),
        (changing_a_set_after_a_return, "set `.*` is changed"),
        (changing_an_alias, "`x` is the same object as another"),
        (changing_a_chosen_global, "is the same object as another"),
        (changing_what_a_helper_chose, "is the same object as another"),
        (stopping_early, "one has an effect"),
        (reading_a_stream, "would be called once"),
        (evaluating, "cannot call `eval`"),
        (listing_variables, "cannot call `locals`"),
    ],
)
def test_refusals(function, pattern):
    assert_refused(pattern, function)


def test_what_is_reachable_but_not_used_does_no_harm():
    owner = Counter()
    owner.waiting, owner.log = queue.SimpleQueue(), io.StringIO()

    def function(t, n):
        for _ in range(t):
            n += owner.count + 1
            owner.log.write("staged")
        return n

    assert_as_python(function)


def test_a_generator_changes_nothing_after_a_run_time_break():
    def function(t, n):
        made = [0]

        def make():
            made[0] += 1
            return made[0]

        for item in (make() for _ in range(5)):
            if item > t:
                break
        return made[0]

    assert_as_python(function)


def test_settings_are_read_in_a_run_time_loop():
    local, variable = threading.local(), contextvars.ContextVar("step", default=2)
    local.step = 1

    def function(t, n):
        for _ in range(n):
            t += local.step + variable.get() + int(os.getenv("NO_SUCH_NAME", "4"))
        return t

    assert_as_python(function)


def test_a_deep_copy_shares_run_time_values():
    def function(t, n):
        rows = [[t, n]]
        copied = copy.deepcopy(rows)
        copied[0][0] += 1
        return rows[0][0] * copied[0][0]

    assert_as_python(function)


@pytest.mark.parametrize("make", [collections.OrderedDict, lambda: collections.defaultdict(int)])
def test_the_items_of_other_dicts_are_carried(make):
    def function(t, n):
        counts = make()
        counts["passes"] = 0
        for _ in range(t):
            counts["passes"] += n
        return counts["passes"]

    assert_as_python(function)
