"""Joining the whole of Python's state: every variable and item, each by its own `Shape`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from cktile_jit.emit.control import connect
from cktile_jit.emit.operators import Operand
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.uniformity import Uniform, uniformity
from cktile_jit.errors import TileError, user_frames, user_locations
from cktile_jit.frontend.shapes import Arrival, Mismatch, Shape, scalar_shape
from cktile_jit.frontend.snapshots import Snapshot, are_same, update
from cktile_jit.heap.reach import Body, Reach, Root
from cktile_jit.heap.sorts import VARIABLE, Slot, contents, item_name


class Edge(NamedTuple):
    """A path that waits to be joined. Its block is left open, for the conversions it may need."""

    block: ir.Block
    snapshot: Snapshot
    value: Any
    #: Among which threads either all come this way or none does.
    uniform: Uniform


class StateShape:
    """The shapes of what differs between paths, in the holders that all of them share."""

    def __init__(self, first: Snapshot, shared: Iterable[Hashable]) -> None:
        self._first, self.shared = first, dict.fromkeys(shared)
        self._shapes: dict[Hashable, dict[Any, Shape]] = {}

    def _open(self, identity: Hashable) -> dict[Any, Shape]:
        if identity not in self._shapes:
            held = self._first.records[identity].contents
            self._shapes[identity] = {key: Shape(x, self._first) for key, x in held.items()}
        return self._shapes[identity]

    def carry(self, variable: CellType, example: Any) -> None:
        """Make a variable a phi from the start, like `example`."""
        self._open(id(variable))[VARIABLE] = scalar_shape(example, self._first)

    def grow_like(self, earlier: StateShape) -> bool:
        """Carry what an earlier attempt at the same loop did, if it began with the same types."""
        if self._types() != earlier._types():
            return False
        ours, arrival = self._by_name(), Arrival(self._first, self.shared)
        for name, identity in earlier._by_name().items():
            if identity in earlier._shapes and name in ours:
                shapes = self._open(ours[name])
                for key, old in earlier._shapes[identity].items():
                    if type(shapes.get(key)) is Shape:
                        with suppress(Mismatch):
                            shapes[key] = old.restarted(shapes[key], arrival)
        return True

    def _types(self) -> list[tuple[str, Any]]:
        held = ((name, x) for _, name, held in self._first.records.values() for x in held.values())
        return [
            (name, x.dtype)
            for name, x in held
            if isinstance(x, Operand | np.generic) and not getattr(x, "weak", False)
        ]

    def _by_name(self) -> dict[tuple[str, int], Hashable]:
        found: dict[tuple[str, int], Hashable] = {}
        counts: Counter[str] = Counter()
        for identity, (_, name, _) in self._first.records.items():
            counts[name] += 1
            found[name, counts[name]] = identity
        return found

    def notice(self, snapshot: Snapshot) -> None:
        """Take on the holders in which this path differs from the first."""
        first = self._first.records
        for identity in self.shared:
            if not are_same(first[identity].contents, snapshot.records[identity].contents):
                self._open(identity)

    def absorb(self, arrival: Arrival) -> bool:
        """Cover one more path, which it has noticed. Says whether any shape had to grow."""
        grew = False
        for identity, shapes in self._shapes.items():
            holder, name, _ = self._first.records[identity]
            held = arrival.snapshot.records[identity].contents
            for key in {**shapes, **held}:
                problem = "is not assigned on every path; give it a value beforehand"
                if key in shapes and key in held:
                    try:
                        shape = shapes[key].unify(held[key], arrival)
                    except Mismatch as mismatch:
                        problem = str(mismatch)
                    else:
                        grew, shapes[key] = grew or shape is not shapes[key], shape
                        continue
                self._drop(holder, item_name(holder, name, key), problem)
                grew = shapes.pop(key, None) is not None or grew
        return grew

    def _drop(self, holder: Any, name: str, problem: str) -> None:
        """A variable may be a temporary that nobody reads again, so it is only unbound."""
        if not isinstance(holder, CellType):
            raise TileError(f"`{name}` {problem}")
        conflicts, where = current_trace().conflicts, user_locations()[0]
        message = f"`{name}` cannot be carried through the statement at {where}: it {problem}"
        # A mismatch leaves the variable unbound for the next join; keep the first cause.
        if "not assigned" not in problem or name not in conflicts:
            conflicts[name] = message

    def wide_integers(self) -> int:
        return sum(x.wide_integers() for shapes in self._shapes.values() for x in shapes.values())

    def build(self) -> list[ir.PhiInstr]:
        """Make the joined state Python's own, and give its phis."""
        phis: list[ir.PhiInstr] = []
        for identity, shapes in self._shapes.items():
            joined = {key: shape.build(phis) for key, shape in shapes.items()}
            update(self._first.records[identity].holder, joined)
        return phis

    def feed(self, snapshot: Snapshot) -> list[ir.Value]:
        return [
            operand
            for identity, shapes in self._shapes.items()
            for key, shape in shapes.items()
            for operand in shape.feed(snapshot.records[identity].contents[key], snapshot)
        ]

    def guard_aliases(
        self, result: Shape | None = None, joined: Any = None, *, is_return: bool = False
    ) -> None:
        """`x = a if c else b` copies the list. Writing to any of the three would miss another."""
        records = self._first.records
        joined_values = [("result", result, joined)] if result else []
        for identity, shapes in self._shapes.items():
            holder, name, _ = records[identity]
            now = contents(holder)
            joined_values += [
                (item_name(holder, name, key), shape, now[key]) for key, shape in shapes.items()
            ]
        copies = [(name, shape.copied(), copy) for name, shape, copy in joined_values]
        sources = Counter((id(path), id(x)) for _, originals, _ in copies for path, x in originals)
        if not sources:
            return
        variables = (
            r for r in map(records.__getitem__, self.shared) if type(r.holder) in (CellType, Slot)
        )
        named = Reach(chain(((name, x) for x, name, _ in variables), _live(is_return))).holders
        for name, originals, copy in copies:
            aliased = [x for path, x in originals if sources[id(path), id(x)] > 1 or id(x) in named]
            if aliased:
                kept = (x for x in aliased if id(x) in named)
                _forbid_changes(Snapshot((name, x) for x in (copy, *kept)), name)


def _live(is_return: bool) -> Iterator[Root]:
    """The variables and globals of the user's functions that are running, and will go on."""
    for frame in user_frames():
        if not is_return:
            yield from ((name, x) for name, x in frame.f_locals.items() if name.isidentifier())
        yield "", Body(frame.f_code, frame.f_globals)
        is_return = is_return and frame.f_code.co_name.startswith("<block")


def _forbid_changes(frozen: Snapshot, name: str) -> None:
    where = user_locations()

    def check() -> None:
        if not frozen.is_current():
            raise TileError(
                f"`{name}` is the same object as another here, on a run-time condition, and one "
                "of them is changed later; choose between the items instead, or make a copy",
                where,
            )

    current_trace().findings.last_checks.append(check)


def join(edges: Sequence[Edge], *, is_return: bool) -> Any:
    """Go on where `edges` meet, and give the join of their values."""
    trace, (first, *others) = current_trace(), edges
    builder = trace.builder
    first.snapshot.restore()
    if not others:
        builder.position_at_end(first.block)
        return first.value

    shared = (
        key for key in first.snapshot.records if all(key in x.snapshot.records for x in others)
    )
    state, result = StateShape(first.snapshot, shared), Shape(first.value, first.snapshot)
    uniform = uniformity(*edges)
    for edge in others:
        first.snapshot.check_alike(edge.snapshot)
        state.notice(edge.snapshot)
    for edge in others:
        arrival = Arrival(edge.snapshot, state.shared, uniform)
        state.absorb(arrival)
        try:
            result = result.unify(edge.value, arrival)
        except Mismatch as mismatch:
            raise TileError(f"the result {mismatch}") from None

    block = trace.new_block("join", [edge.block for edge in edges])
    incoming = []
    for edge in edges:
        builder.position_at_end(edge.block)
        operands = state.feed(edge.snapshot) + result.feed(edge.value, edge.snapshot)
        incoming.append((builder.block, operands))
        builder.branch(block)
    builder.position_at_end(block)
    phis = state.build()
    value = result.build(phis)
    for predecessor, operands in incoming:
        connect(phis, operands, predecessor)
    state.guard_aliases(result, value, is_return=is_return)
    return value
