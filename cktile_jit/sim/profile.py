"""What a launch did, by source line. These are counts, and predict no time."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cktile_jit.errors import Location
from cktile_jit.module import Site
from cktile_jit.sim.program import Event, Kind, Program
from cktile_jit.sim.remedies import Remedy, Sample, find_remedy
from cktile_jit.sim.routines.arrays import LINE_BYTES
from cktile_jit.sim.routines.memory import Mode
from cktile_jit.sim.worker import Worker

_UNKNOWN = Location("<unknown>", 0)
#: AMD's LDS loads and stores. Permutes and swizzles use the LDS unit, but none of its banks.
_DS_OR_LINE = re.compile(
    r"^\s*(?:\.loc\s+\d+\s+(\d+)|(ds_(read|load|write|store)(2|_2addr)?\w*?_[biu](\d+)\w*))", re.M
)
#: A line is pointed out if it uses less than the first share of the bytes that it touches, and
#: those are more than the second share of the launch's.
_POOR_USE, _LARGE_SHARE = 1 / 3, 0.1


@dataclass
class LineProfile:
    """What one source line did. Instructions are counted once for each wave that runs them."""

    where: Location
    lds_instructions: int = 0
    lds_conflict_cycles: int = 0
    #: What the lanes asked for.
    global_bytes: int = 0
    #: The 128-byte lines that each instruction touched. No cache is modelled.
    cache_lines: int = 0
    matrix_instructions: int = 0
    matrix_flops: int = 0
    barriers: int = 0
    #: Why a GPU's conflict cycles may differ; empty if there is no known reason.
    approximate: list[str] = field(default_factory=list)

    def add(self, event: Event, executions: int, lanes: int, cost: int) -> None:
        if event.kind is Kind.LDS:
            self.lds_instructions += executions
            self.lds_conflict_cycles += cost
        elif event.kind is Kind.GLOBAL:
            self.global_bytes += lanes * event.detail.nbytes
            self.cache_lines += cost
        elif event.kind is Kind.MATRIX:
            self.matrix_instructions += executions
            self.matrix_flops += executions * 2 * event.detail.m * event.detail.n * event.detail.k
        elif event.kind is Kind.BARRIER:
            self.barriers += executions


class Tally(NamedTuple):
    """One instruction of the module, summed over its executions."""

    #: "matrix", or "LDS read", "LDS write", "global load" or "global store".
    kind: str
    site: Site
    #: Flops, or one lane's bytes.
    amount: int
    #: Conflict cycles, or the bytes of the cache lines touched.
    cost: int


class Profile:
    """The counts of one launch. `print` it for a table, or use `as_dict` or `to_json`.

    `.lds_conflict_cycles` is the launch's total. A `~` in the table marks a conflict count as
    approximate: either the bank rule has no measured source, or the back end merged or split that
    line's accesses, as when two reads become `ds_read2_b32`.
    """

    def __init__(
        self,
        program: Program,
        workers: Sequence[Worker],
        blocks: int,
        assembly: Callable[[], str] | None,
    ) -> None:
        #: How many blocks ran, and how many of the simulator's own steps they took.
        self.blocks, self.steps = blocks, sum(int(each.machine["steps"]) for each in workers)
        self.staged, self._events, self._assembly = program.staged, program.events, assembly
        counts = [worker.counters.view(np.uint64).reshape(-1, 3) for worker in workers]
        self._counts = np.sum(counts, axis=0)
        in_lds = [n for n, event in enumerate(program.events) if event.kind is Kind.LDS]
        #: Summed over the launch.
        self.lds_conflict_cycles = int(self._counts[in_lds, 2].sum())
        self._samples: dict[int | None, list[Sample]] = defaultdict(list)
        if self.lds_conflict_cycles:
            worst = workers[int(np.argmax([each[in_lds, 2].sum() for each in counts]))]
            for event in (program.events[n] for n in in_lds):
                access, _, rule, kept = event.detail
                offsets = worst.rows(kept.offset, kept.nbytes).copy()
                self._samples[event.site.allocation].append(Sample(access, rule, offsets))

    @cached_property
    def lines(self) -> list[LineProfile]:
        """A `LineProfile` for each, in source order. The first use may compile the kernel."""
        lines: dict[Location, LineProfile] = {}
        emitted: dict[Location, set[tuple[str, int]]] = defaultdict(set)
        for event, counts in zip(self._events, self._counts.tolist(), strict=True):
            where = _line(event.site)
            if event.kind is Kind.LDS:
                emitted[where].add((event.detail.kind, event.detail.rule.bits))
            if event.kind is not Kind.OTHER and counts[0]:
                line = lines.setdefault(where, LineProfile(where))
                line.add(event, *counts)
                doubt = _doubt(event) if event.kind is Kind.LDS else ""
                if doubt and doubt not in line.approximate:
                    line.approximate.append(doubt)
        if emitted and self._assembly is not None:
            for where, doubt in self._differences(emitted, self._assembly()):
                if where in lines:
                    lines[where].approximate.append(doubt)
        return [lines[where] for where in sorted(lines)]

    @cached_property
    def tallies(self) -> list[Tally]:
        """For the timing model."""
        found = []
        for event, (count, _, cost) in zip(self._events, self._counts.tolist(), strict=True):
            kind, site, detail = event.kind, event.site, event.detail
            if kind is Kind.MATRIX:
                found.append(Tally("matrix", site, count * 2 * detail.m * detail.n * detail.k, 0))
            elif kind is Kind.LDS and detail.kind != "copy":
                name = "LDS read" if detail.access.mode is Mode.READ else "LDS write"
                found.append(Tally(name, site, count * detail.access.nbytes, cost))
            elif kind is Kind.GLOBAL:
                name = "global load" if detail.mode is Mode.READ else "global store"
                found.append(Tally(name, site, count * detail.nbytes, cost * LINE_BYTES))
        return found

    def _differences(
        self, emitted: dict[Location, set[tuple[str, int]]], assembly: str
    ) -> list[tuple[Location, str]]:
        """The back end may merge or split accesses after the module is final."""
        lines = {str(n): _line(site) for n, site in enumerate(self.staged.sites, 1)}
        where, found = _UNKNOWN, []
        for number, mnemonic, verb, paired, bits in _DS_OR_LINE.findall(assembly):
            if number:
                where = lines.get(number, _UNKNOWN)
                continue
            kind = "read" if verb in ("read", "load") else "write"
            form = (kind + "_transposed" * ("_tr_" in mnemonic) + "2" * bool(paired), int(bits))
            # An access merged from two lines belongs to neither, so it may be any line's.
            alike = [line for line in emitted if kind in dict(emitted[line])]
            suspects = [where] if where in emitted else alike
            if not any(form in emitted[suspect] for suspect in suspects):
                found += [(suspect, f"the assembly has {mnemonic}") for suspect in suspects]
        return list(dict.fromkeys(found))

    @property
    def approximate(self) -> bool:
        return any(line.approximate for line in self.lines)

    @cached_property
    def remedies(self) -> list[Remedy]:
        """A better layout for each LDS view that has conflicts, and no second view over it.

        Its `layout` is an argument of `make_lds_view`. It is found by replaying each instruction's
        costliest access, for each wave, on paddings and then on swizzles that keep the widths.
        """
        allocations = self.staged.allocations
        room = self.staged.target.lds_bytes - self.staged.lds_bytes
        found = [
            find_remedy(allocations[index], samples, room)
            for index, samples in self._samples.items()
            if index is not None and not (allocations[index].scratch or allocations[index].aliased)
        ]
        return [remedy for remedy in found if remedy is not None]

    def as_dict(self) -> dict[str, Any]:
        def plain(entry: LineProfile | Remedy) -> dict[str, Any]:
            fields = asdict(entry)
            return {**fields.pop("where")._asdict(), **fields}

        return {
            "kernel": self.staged.name,
            "target": self.staged.target.name,
            "lds_conflict_cycles": self.lds_conflict_cycles,
            "approximate": self.approximate,
            "cache_line_bytes": LINE_BYTES,
            "lines": [plain(line) for line in self.lines],
            "remedies": [plain(remedy) for remedy in self.remedies],
        }

    def to_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2)

    def __repr__(self) -> str:
        return f"<Profile of {self.staged.name}: {self.lds_conflict_cycles} LDS conflict cycles>"

    def __str__(self) -> str:
        table = [("line", "LDS", "conflicts", "global B", "touched B", "matrix", "barriers", "")]
        for line in self.lines:
            numbers = [
                *(line.lds_instructions, line.lds_conflict_cycles),
                *(line.global_bytes, line.cache_lines * LINE_BYTES),
                *(line.matrix_instructions, line.barriers),
            ]
            cells = [f"{number:,}" if number else "" for number in numbers]
            if line.lds_instructions:
                cells[1] = "~" * bool(line.approximate) + f"{line.lds_conflict_cycles:,}"
            table.append((line.where.short, *cells, line.where.source))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        rows = [
            "  ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), source]).rstrip()
            for first, *cells, source in table
        ]
        notes = [
            f"~ {n.where.short}: {'; '.join(n.approximate)}" for n in self.lines if n.approximate
        ]
        notes += self._scattered()
        notes += dict.fromkeys(f"{remedy.where.short}: {remedy}" for remedy in self.remedies)
        total = "~" * self.approximate + f"{self.lds_conflict_cycles:,}"
        title = f"{self.staged.name} simulated as {self.staged.target}: {total} LDS conflict cycles"
        return "\n".join([title, *rows, *notes])

    def _scattered(self) -> Iterator[str]:
        least = _LARGE_SHARE * sum(line.cache_lines for line in self.lines)
        for line in (line for line in self.lines if line.cache_lines > least):
            if (use := line.global_bytes / (line.cache_lines * LINE_BYTES)) < _POOR_USE:
                yield (
                    f"{line.where.short}: its accesses use {use:.0%} of the cache lines that they "
                    "touch; give neighbouring lanes neighbouring addresses"
                )


def _line(site: Site) -> Location:
    return next(iter(site.where), _UNKNOWN)


def _doubt(event: Event) -> str:
    _, kind, rule, _ = event.detail
    if rule.measured and kind != "copy":
        return ""
    name = {"read_transposed": "transposing read", "copy": "load straight to LDS"}.get(kind, kind)
    return f"the bank rule for a {rule.bits}-bit {name} has no measured source"
