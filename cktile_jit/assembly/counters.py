"""Follows the accesses that are in flight, and finds what does not wait for them.

An access's *age* is how many of its queue have been issued since. A wait for at most n ends those
of age n or more. Where paths meet, an access keeps its least age.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeAlias

from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.operands import Operation, halves_used, name_of
from cktile_jit.assembly.rules import Finding
from cktile_jit.families.schema.rules import COPY, DEVICE_ACCESS, LDS_ACCESS, LDS_STORE, Rules
from cktile_jit.module import Note

#: For each queue, the age of each instruction in flight.
Ages: TypeAlias = tuple[dict[int, int], ...]

#: No counter holds more: the hardware issues no access that would overflow one.
_OLDEST = 63
_COUNT = re.compile(r"(\w+)\((\w+)\)")
_BARRIER = r"s_barrier(_signal\w*)?$"
_BARRIER_SOURCE = "llvm#220357"


def find_missing_waits(code: Code, rules: Rules) -> Iterable[Finding]:
    search = _Search(code, rules)
    nothing: Ages = tuple({} for _ in rules.queues)
    code.settle(nothing, search.run, _merge)
    search.check_copies()
    return search.found.values()


def limits_of(wait: Operation, rules: Rules) -> list[tuple[int, int]]:
    """The queues that a wait ends accesses of, each with how many it leaves."""
    text = " ".join(wait.operands)
    counts = {name: int(count, 0) for name, count in _COUNT.findall(text)}
    if not counts:
        number = int(text.split()[-1], 0)
        for name, fields in rules.waits[wait.name].items():
            counts[name] = 0
            for shift, width in reversed(fields):
                counts[name] = counts[name] << width | number >> shift & (1 << width) - 1
    return [
        (index, counts[queue.counter])
        for index, queue in enumerate(rules.queues)
        if queue.counter in counts and (queue.ordered or not counts[queue.counter])
    ]


def _merge(known: Ages, arriving: Ages) -> Ages:
    return tuple(
        mine | {at: age for at, age in theirs.items() if age < mine.get(at, _OLDEST)}
        for mine, theirs in zip(known, arriving, strict=True)
    )


class _Search:
    def __init__(self, code: Code, rules: Rules) -> None:
        self.code, self.rules = code, rules
        self.found: dict[tuple[str, int], Finding] = {}
        self.joins: dict[str, list[int]] = {}
        for number, queue in enumerate(rules.queues):
            for name in code.names(queue.members):
                self.joins.setdefault(name, []).append(number)
        self.waits = {
            at: limits_of(code.operations[at], rules)
            for at in code.find(f"({'|'.join(rules.waits)})$")
        }
        # A function waits for everything on its way in and out.
        everything = [(number, 0) for number in range(len(rules.queues))]
        self.waits |= dict.fromkeys(code.find("s_swappc"), everything)
        self.promises = self._promises()
        self.events = {*self.waits, *self.promises}

    def _promises(self) -> dict[int, re.Pattern[str]]:
        """What each barrier or release must finish. One with no note may count its own reads."""
        everything = f"{LDS_ACCESS}|{self.rules.full_barrier_waits_for}"
        promises = dict.fromkeys(self.code.find(_BARRIER), LDS_STORE)
        of_lds, full = (
            {
                at: self.code.next_of(promises, at)
                for at, text in self.code.notes.items()
                if text == kind
            }
            for kind in (Note.LDS_BARRIER, Note.FULL_BARRIER)
        )
        for_lds = set[int]().union(*of_lds.values())
        for note, barriers in full.items():
            # LLVM may merge barriers of both kinds, and only the note then tells their paths apart.
            promises |= dict.fromkeys(
                barriers if barriers.isdisjoint(for_lds) else [note], everything
            )
        promises |= dict.fromkeys(for_lds, LDS_ACCESS)
        releases: dict[str, str] = {
            Note.BLOCK_RELEASE: everything,
            Note.DEVICE_RELEASE: f"{LDS_ACCESS}|{DEVICE_ACCESS}",
        }
        promises |= {at: releases[text] for at, text in self.code.notes.items() if text in releases}
        return {at: re.compile(promise) for at, promise in promises.items()}

    def run(self, block: range, ages: Ages) -> Ages:
        operations, joins, events = self.code.operations, self.joins, self.events
        # Inside a block an access has a serial number, so that none need be aged one by one.
        flying = [{at: -age for at, age in queue.items()} for queue in ages]
        issued = [0] * len(ages)
        filling = self._filled_by(flying)
        for at in block:
            name, _, _, reads, writes = operations[at]
            if at in events:
                self._check_promise(at, flying)
                for queue, left in self.waits.get(at, ()):
                    newest_ended = issued[queue] - left
                    flying[queue] = {a: n for a, n in flying[queue].items() if n > newest_ended}
                filling = self._filled_by(flying)
            if (reads | writes) & filling:
                self._check_registers(at, flying)
            if name in joins:
                filling |= writes
                for queue in joins[name]:
                    issued[queue] += self.rules.queues[queue].ordered
                    flying[queue][at] = issued[queue]
                    if len(flying[queue]) > _OLDEST:
                        ended = issued[queue] - _OLDEST
                        flying[queue] = {a: n for a, n in flying[queue].items() if n > ended}
        return tuple(
            {at: count - serial for at, serial in queue.items() if count - serial < _OLDEST}
            for queue, count in zip(flying, issued, strict=True)
        )

    def _filled_by(self, flying: list[dict[int, int]]) -> int:
        operations, registers = self.code.operations, 0
        for queue in flying:
            for at in queue:
                registers |= operations[at].writes
        return registers

    def _check_registers(self, at: int, flying: list[dict[int, int]]) -> None:
        operations = self.code.operations
        name, _, _, reads, writes = operations[at]
        for number, queue in enumerate(self.rules.queues):
            follows = queue.fills_in_order and self.joins.get(name) == [number]
            for load in flying[number]:
                early = operations[load].writes & (reads if follows else reads | writes)
                if early and not self._takes_other_half(operations[load], operations[at]):
                    verb = "reads" if early & reads else "overwrites"
                    detail = f"{verb} {name_of(early & reads or early)} while {self._name(load)}"
                    self._report("load-wait", at, detail, self.rules.counters_source)

    def _takes_other_half(self, load: Operation, user: Operation) -> bool:
        filled, used = (halves_used(each, load.writes) for each in (load, user))
        return bool(re.match(self.rules.keep_halves_apart, user.name)) and filled.isdisjoint(used)

    def _check_promise(self, at: int, flying: list[dict[int, int]]) -> None:
        operations = self.code.operations
        if promise := self.promises.get(at):
            for access in (access for queue in flying for access in queue):
                if promise.match(operations[access].name):
                    detail = f"is reached while {self._name(access)}"
                    self._report("barrier-wait", at, detail, _BARRIER_SOURCE)

    def check_copies(self) -> None:
        """Ages tell of each instruction's newest access, but here its oldest matters."""
        code, copies = self.code, set(self.code.find(COPY))
        allowed = {
            at: int(text.removeprefix(Note.COPIES_LEFT))
            for at, text in code.notes.items()
            if text.startswith(Note.COPIES_LEFT)
        }

        def run(block: range, most: int) -> int:
            for at in block:
                if most > allowed.get(at, most):
                    detail = f"is reached with more than {allowed[at]} copies in flight"
                    self._report("copy-wait", at, detail, self.rules.counters_source)
                for queue, left in self.waits.get(at, ()):
                    most = min(most, left) if [queue] == self.joins[copy] else most
                if at in copies:
                    most = min(most + 1, _OLDEST)
            return most

        if copies and allowed:
            copy = code.names(COPY)[0]
            code.settle(0, run, max)

    def _name(self, access: int) -> str:
        instruction = self.code.instructions[access]
        return f"`{instruction.text}` of line {instruction.line} may be in flight"

    def _report(self, rule: str, at: int, detail: str, source: str) -> None:
        self.found.setdefault((rule, at), Finding(rule, at, detail, source))
