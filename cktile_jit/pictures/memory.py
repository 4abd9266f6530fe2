"""Panels that show an LDS layout: the banks of each element, and the elements in each bank."""

from __future__ import annotations

import math

import numpy as np

from cktile_jit.dtypes import DType
from cktile_jit.errors import TileError
from cktile_jit.families.schema.banks import DEFAULT_BANKS
from cktile_jit.layout.arguments import as_ints, counted
from cktile_jit.layout.banks import WORD_BYTES, bank_rule, conflict_cycles
from cktile_jit.layout.descriptor import TensorDescriptor
from cktile_jit.layout.lds import LdsAccesses, element_offsets, widest_run
from cktile_jit.pictures.panel import (
    Cell,
    Panel,
    Point,
    Span,
    grid_panel,
    pastel,
    run_label,
    shape_label,
)
from cktile_jit.targets import TARGETS, Target

_MAX_ELEMENTS = 4 * max(target.lds_bytes for target in TARGETS.values())


def memory_panels(
    descriptor: TensorDescriptor,
    dtype: DType,
    target: Target | None,
    accesses: LdsAccesses | None,
    region: list[range] | None,
) -> list[Panel]:
    lengths, size = as_ints(descriptor.lengths, "lengths"), dtype.itemsize
    if not lengths or not 0 < math.prod(lengths) <= _MAX_ELEMENTS:
        raise TileError(
            f"a tensor of {lengths} is no tile in LDS; draw one with at least one dimension and "
            f"1 to {_MAX_ELEMENTS} elements"
        )
    coordinates = np.moveaxis(np.indices(lengths), 0, -1)
    offsets = element_offsets(descriptor, coordinates)
    present = np.ones(lengths, bool)
    for index, length in descriptor.locate(tuple(np.indices(lengths)))[1]:
        present &= (index >= 0) & (index < length)
    run = widest_run(np.where(present, offsets, coordinates[..., -1]), size)
    while (present.reshape(-1, run) != present.reshape(-1, run)[:, :1]).any():
        run //= 2
    if accesses is not None:
        run, banks = min(run, accesses.coordinates.shape[2]), accesses.rule.banks
    else:
        banks = bank_rule(target, "read", 8 * run * size).banks if target else DEFAULT_BANKS
    notes, marked = _worst_phase(accesses, run) if accesses else ([], set())
    run_bytes, line_bytes = run * size, banks * WORD_BYTES

    def banks_of(address: int) -> str:
        return run_label(address // WORD_BYTES % banks, max(run_bytes // WORD_BYTES, 1))

    def bank_cell(point: Point) -> Cell:
        if not present[point]:
            return Cell(("-",))
        address = int(offsets[point]) * size
        return Cell((banks_of(address),), pastel(address / line_bytes % 1), point in marked)

    starts = (..., slice(None, None, run))
    held = coordinates[(*starts, slice(None))][present[starts]].tolist()
    addresses = (offsets[starts][present[starts]] * size).tolist()
    # Where several indices share an address, the first one names it.
    stored = {a: tuple(point) for a, point in zip(addresses[::-1], held[::-1], strict=True)}

    def content_cell(place: Point) -> Cell:
        point = stored.get(place[0] * line_bytes + place[1] * run_bytes)
        if point is None:
            return Cell(("-",))
        index = ",".join([*map(str, point[:-1]), run_label(point[-1], run)])
        return Cell((index,), pastel(point[-1] / lengths[-1]), point in marked)

    shown = region or [range(length) for length in lengths]
    steps = [*[1] * (len(lengths) - 1), run]
    tile = grid_panel(
        f"Banks of each element of {shape_label(lengths)} {dtype}",
        [f"{banks} banks of {WORD_BYTES} bytes{f' on {target}' if target else ''}.", *notes],
        [Span(r.start, r.stop, step) for r, step in zip(shown, steps, strict=True)],
        bank_cell,
    )
    window = tuple(slice(r.start, r.stop) for r in shown)
    lines = offsets[window][present[window]] * size // line_bytes
    if not lines.size:
        return [tile]
    memory = grid_panel(
        "Elements in each bank",
        [f"Memory in lines of {line_bytes} bytes; a dash is unused."],
        [Span(int(lines.min()), int(lines.max()) + 1, 1), Span(0, line_bytes // run_bytes, 1)],
        content_cell,
    )
    labels = [banks_of(int(c) * run_bytes) if c.isdigit() else c for c in memory.column_labels]
    return [tile, memory._replace(column_labels=tuple(labels))]


def _worst_phase(accesses: LdsAccesses, run: int) -> tuple[list[str], set[Point]]:
    """What the accesses cost, and the cells that the first of the slowest phases touches."""
    rule, cycles = accesses.rule, accesses.conflict_cycles
    worst = int(cycles.argmax())
    phases = np.arange(max(rule.phases) + 1)[:, None] == np.array(rule.phases)
    addresses = np.broadcast_to(accesses.addresses[worst], phases.shape)
    lanes = phases[conflict_cycles(rule, addresses, phases).argmax()]
    touched = accesses.coordinates[worst, lanes].reshape(-1, accesses.coordinates.shape[-1])
    notes = [
        f"{counted(int(cycles.sum()), 'conflict cycle')} in {counted(len(cycles), 'instruction')} "
        f"of {rule.bits} bits a lane{'' if rule.measured else ' (by an unmeasured rule)'}.",
        f"Marked: what {int(lanes.sum())} lanes access together in the slowest phase.",
    ]
    return notes, {(*index[:-1], index[-1] // run * run) for index in touched.tolist()}
