"""`for` and `while`: unrolled while they are known, and otherwise real loops."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sized
from functools import partial
from types import CellType
from typing import Any

from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.uniformity import uniformity
from cktile_jit.emit.values import Scalar, as_python_int, truth
from cktile_jit.frontend.attempts import repeat
from cktile_jit.frontend.branches import Block, branch
from cktile_jit.frontend.labels import (
    Label,
    jump,
    open_labels,
    run_labelled,
    waiting_jumps,
)
from cktile_jit.frontend.lessons import lesson_for
from cktile_jit.frontend.ranges import (
    Range,
    as_counters,
    counter_facts,
    divided_length,
    has_any,
    has_more,
)
from cktile_jit.frontend.snapshots import Snapshot
from cktile_jit.frontend.unknowns import spend, used
from cktile_jit.heap.reach import Reach, Root, roots_of

#: An unrolled loop is judged by its first iterations, and refused at once if far over the limits.
_SAMPLE, _MARGIN = 8, 3


def for_(
    iterable: Any, body: Callable[[Any], None], orelse: Block | None, jumps: Collection[str]
) -> None:
    """A `for` statement. `jumps` names the jump statements in its body."""
    if isinstance(iterable, range):
        iterable = Range(iterable.start, iterable.stop, iterable.step)

    def unroll() -> None:
        trace = current_trace()
        start = trace.findings.operations, trace.findings.iterations
        waiting = waiting_jumps()
        for done, item in enumerate(used(iterable)):
            if done == _SAMPLE and not jumps and isinstance(iterable, Sized):
                trace.refuse_if_repeated(start, len(iterable) // (_MARGIN * _SAMPLE))
            trace.count_iterations()
            if "break" in jumps:
                _join_at_the_end(item)
            try:
                _iteration(body, jumps, item)
            finally:
                if waiting_jumps() > waiting:
                    spend(iterable)

    if isinstance(iterable, Range):
        count = _count if iterable.unroll == 1 else _count_in_groups
        _loop(lambda: count(iterable, body, partial(_iteration, body, jumps)), body, orelse)
    elif "break" in jumps:
        _loop(unroll, body, orelse, changed=_changed_by(iterable))
    else:
        unroll()
        branch(True, orelse)


def while_(test: Block | None, body: Block, orelse: Block | None, jumps: Collection[str]) -> None:
    """A `while` statement. `test` is None for `while True`."""
    trace, lesson = current_trace(), lesson_for(body.__code__)

    def once() -> None:
        _iteration(body, jumps)
        _done_unless(test() if test else True)

    def unroll() -> None:
        start, roll_back = Snapshot(roots_of(test, body)), trace.checkpoint()
        for done in itertools.count():
            condition = truth(test()) if test else True
            _done_unless(condition)
            if isinstance(condition, Scalar):
                return
            trace.count_iterations()
            tested, waiting = Snapshot(roots_of(test) if jumps else ()), waiting_jumps()
            _iteration(body, jumps)
            # If the test will never change, only a run-time jump can end the loop.
            if (waiting_jumps() > waiting or not (test or jumps)) and tested.is_current():
                lesson.repeats_at_once = not done and start.can_be_restored()
                if lesson.repeats_at_once:
                    roll_back()
                    start.restore()
                return

    def run() -> None:
        if not lesson.repeats_at_once:
            with lesson.attempt():
                unroll()
        if lesson.repeats_at_once:
            _done_unless(test() if test else True)
        repeat(once, Snapshot(roots_of(test, body)), body, lesson)

    _loop(run, body, orelse, test)


def _changed_by(iterable: Any) -> list[Root]:
    """What a generator may change between items, and so would not after a `break`."""
    reach = Reach([("the loop's iterator", iterable)] if isinstance(iterable, Iterator) else [])
    return [(name, holder) for holder, name, _ in reach.holders.values()]


def _loop(
    run: Block,
    body: Any,
    orelse: Block | None,
    test: Block | None = None,
    changed: Collection[Root] = (),
) -> None:
    """The frame of any loop: "done" is before the `else` clause and "break" after it."""
    entry = Snapshot([*roots_of(test, body, orelse), *changed])
    broken = Label("break", entry)

    def whole() -> None:
        run_labelled(Label("done", entry), run)
        broken.kind = "else"  # A `break` in the `else` clause belongs to the next loop out.
        branch(True, orelse)

    run_labelled(broken, whole)


def _join_at_the_end(item: Any) -> None:
    """The body can change an item that none of its variables led to when the loop began."""
    found, (broken, done) = Snapshot([("the loop's item", item)]), open_labels()[-2:]
    if not found.records.keys() <= done.entry.records.keys():
        for snapshot in (done.entry, *(edge.snapshot for edge in broken.edges)):
            snapshot.adopt(found)


def _iteration(body: Callable[..., None], jumps: Collection[str], *item: Any) -> None:
    if "continue" in jumps:
        entry = Snapshot([*roots_of(body), ("the loop's item", item)])
        run_labelled(Label("continue", entry), lambda: body(*item))
    else:
        body(*item)


def _done_unless(condition: Any) -> None:
    branch(condition, None, lambda: jump("done"))


def _count(indices: Range, body: Any, iterate: Callable[[Any], None]) -> None:
    """A loop over a range, tested once before it and then at the bottom, as the hardware likes."""
    start, stop, step = as_counters(indices)
    _done_unless(has_any(indices))
    known = {"facts": counter_facts(start, stop, step), "uniform": uniformity(start, step)}
    counter = CellType(start)

    def once() -> None:
        index = counter.cell_contents
        iterate(as_python_int(index))
        following = index + step
        _done_unless(has_more(index, following, stop, step))
        counter.cell_contents = following.but(**known)

    entry = Snapshot([("the loop's index", counter), *roots_of(body)])
    repeat(once, entry, body, lesson_for(body.__code__), [(counter, start.but(**known))])


def _count_in_groups(indices: Range, body: Any, iterate: Callable[[Any], None]) -> None:
    """A loop over whole groups, then one over the rest. LLVM will not unroll round a barrier.

    Both count iterations, since a bound that is moved by a group's steps may overflow.
    """
    (start, stop, step), size = as_counters(indices), indices.unroll
    groups, rest = divided_length(indices)
    facts = counter_facts(start, stop, step)

    def iterate_at(number: Any) -> None:
        index = start + number.astype(start.dtype) * step
        multiple = max(facts.multiple, index.facts.multiple)
        iterate(as_python_int(index.but(facts=facts._replace(multiple=multiple))))

    def group(number: Scalar) -> None:
        for place in range(size):
            iterate_at(number * size + place)

    whole_groups = Label("done", Snapshot(roots_of(body)))
    run_labelled(whole_groups, lambda: _count(Range(0, groups), body, group))
    _count(Range(0, rest), body, lambda place: iterate_at(place + groups * size))
