"""A kernel's `print`: gathers what each thread gives, and shows it once for the block."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import DType, bit_width, is_float
from cktile_jit.errors import TileError
from cktile_jit.module import Printed, Site
from cktile_jit.sim.program import Event, Program


class _Statement:
    """One execution of a print by a block: each thread's n-th at that site."""

    def __init__(self, site: Site, threads: int) -> None:
        self.parts = site.message
        widths = [_slots(part) for part in self.parts if isinstance(part, Printed)]
        self.bits = np.zeros((threads, max(1, sum(widths))), np.uint64)
        self.present = np.zeros(threads, bool)

    def lines(self) -> list[str]:
        if not (threads := np.flatnonzero(self.present).tolist()):
            return []
        columns, start = [], 0
        for part in self.parts:
            if isinstance(part, str):
                columns.append([part] * len(threads))
                continue
            values = _decode(self.bits[:, start : start + _slots(part)], part.dtype)
            start += _slots(part)
            if part.distribution is None:
                columns.append([_show(values[thread, 0], part.format_spec) for thread in threads])
            else:
                columns.append(list(_tiles(part, values, threads)))
        texts = ["".join(row) for row in zip(*columns, strict=True)] or [""] * len(threads)
        if len(set(texts)) == 1 and self.present.all():
            return [f": {texts[0]}"]
        groups = itertools.groupby(zip(threads, texts, strict=True), key=lambda pair: pair[1])
        return [
            f", {name_numbers('thread', [t for t, _ in group])}: {text}" for text, group in groups
        ]


def name_numbers(noun: str, numbers: list[int]) -> str:
    """As in "lane 3" and "lanes 0-15, 32"."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])
    ]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}"


def _slots(part: Printed) -> int:
    return 1 if part.distribution is None else part.distribution.elements


def _decode(bits: NDArray[np.uint64], dtype: DType) -> NDArray[Any]:
    return (bits & np.uint64((1 << bit_width(dtype)) - 1)).astype(f"u{dtype.itemsize}").view(dtype)


def _show(value: np.generic, spec: str) -> str:
    if not spec:
        return str(value)
    return format(float(value) if is_float(value.dtype) else int(value), spec)


def show_bits(bits: np.uint64, part: Printed) -> str:
    return _show(_decode(np.array([bits]), part.dtype)[0], part.format_spec)


def _tiles(part: Printed, values: NDArray[Any], threads: list[int]) -> Iterator[str]:
    """Each thread's tile. Where a distribution is one wave's, each wave has its own."""
    assert part.distribution is not None
    size = part.distribution.threads
    for number, group in itertools.groupby(threads, lambda thread: thread // size):
        holders = [thread % size for thread in group]
        yield from [_matrix(part, values[number * size :], holders)] * len(holders)


def _matrix(part: Printed, values: NDArray[Any], threads: list[int]) -> str:
    """The tile, from a new line, or one element in line. One that no thread printed is a dot."""
    assert part.distribution is not None
    texts = np.full(part.distribution.lengths, ".", object)
    coordinates = part.distribution.coordinates()
    for thread in reversed(threads):
        for place, value in zip(coordinates[thread].tolist(), values[thread], strict=True):
            texts[tuple(place)] = _show(value, part.format_spec)
    key = (slice(x.start, x.stop, x.step) if isinstance(x, range) else x for x in part.subscript)
    texts = texts[(*key, ...)]
    if part.subscript and not texts.ndim:
        return str(texts.item())
    width = max(map(len, texts.flat))
    formatter: Any = {"all": lambda text: text.rjust(width)}
    return "\n" + np.array2string(texts, 1 << 30, threshold=1 << 30, formatter=formatter)


def record(worker: Any, *arguments: Any) -> None:
    worker.printout.record(worker.machine, worker.launch.block_coordinates, *arguments)


def check_formats(site: Site) -> None:
    for part in site.message:
        try:
            if isinstance(part, Printed):
                _show(part.dtype.type(1), part.format_spec)
        except ValueError as error:
            raise TileError(
                f"cannot print this value: {error}; change the format", site.where
            ) from None


class Printout:
    """The prints of the current epoch, which are complete when it ends."""

    def __init__(self, program: Program) -> None:
        self.threads = program.staged.block_size
        self.epoch, self.block = -1, ""
        self.statements: dict[tuple[int, int], _Statement] = {}
        self.counts: dict[int, NDArray[np.int64]] = defaultdict(
            lambda: np.zeros(self.threads, np.int64)
        )

    def record(
        self,
        machine: Any,
        place_of: Callable[[int], Any],
        event: Event,
        active: NDArray[np.bool_],
        *rows: NDArray[Any],
    ) -> None:
        site, (slots, bits) = event.site, rows
        if machine["epoch"] != self.epoch:
            self.flush()
            self.epoch = int(machine["epoch"])
            self.block = f"block {place_of(int(machine['block']))}"
        lanes = np.flatnonzero(active)
        threads, slot = lanes + int(machine["current_wave"]) * len(active), int(slots[lanes[0]])
        counts = self.counts[id(site)]
        counts[threads] += slot == 0
        for count in np.unique(counts[threads]).tolist():
            if (id(site), count) not in self.statements:
                self.statements[id(site), count] = _Statement(site, self.threads)
            statement, these = self.statements[id(site), count], counts[threads] == count
            statement.bits[threads[these], slot] = bits[lanes[these]]
            statement.present[threads[these]] = slot == statement.bits.shape[1] - 1
        # What every thread has printed need not wait, so an endless loop shows its prints.
        while self.statements and next(iter(self.statements.values())).present.all():
            self._show_first()

    def flush(self) -> None:
        while self.statements:
            self._show_first()
        self.counts.clear()

    def _show_first(self) -> None:
        for line in self.statements.pop(next(iter(self.statements))).lines():
            print(f"{self.block}{line}".replace(" \n", "\n"))
