"""Fitting `ds_read_tr`, `global_load_tr` and `ldmatrix` to a distribution.

In each, a lane addresses one contiguous chunk and receives elements of other lanes' chunks. That
is a permutation of the bits of (lane, element). Undoing it gives the chunk that each lane must
address for the wanted elements to arrive, and the ordinary planner checks that those are legal.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cktile_jit.dtypes import bit_width
from cktile_jit.emit.registers import Pack
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import call
from cktile_jit.intrinsics.cooperative import CooperativeLoad, cooperative_loads
from cktile_jit.layout import Digit, Distribution
from cktile_jit.layout.digits import canonical
from cktile_jit.tile.addressing import Addressing, all_of
from cktile_jit.tile.alignment import low_bits
from cktile_jit.tile.plan import Plan, Planner, Run, TooWide
from cktile_jit.tile.threads import coordinates_of, whole_waves_are_active


class _Fit(NamedTuple):
    #: The digits that take a thread's number to the start of the chunk that it addresses.
    thread_digits: tuple[Digit, ...]
    chunk_dim: int


@dataclass(frozen=True)
class CooperativePlan:
    row: CooperativeLoad
    planner: Planner
    plan: Plan

    @property
    def groups(self) -> list[tuple[int, ...]]:
        return [access.elements for access in self.plan.accesses]

    def is_possible(self) -> Any:
        """No lane can sit out, so the whole window must lie inside the view."""
        way, window = Addressing(self.planner), self.planner.window
        way.check_promises()
        if self.plan.is_unchecked:
            return True
        inside = way.is_interior(d for d in range(window.ndim) if not window.in_bounds[d])
        return all_of([inside, *map(way.holds, self.planner.bounds_below())])

    def load(self) -> list[Pack]:
        way, instruction = Addressing(self.planner), self.row.load(self.planner.window.dtype)
        return [call(instruction, way.pointer(access.offset)) for access in self.plan.accesses]


def plan_cooperative_load(planner: Planner, *, transposing: bool) -> CooperativePlan | None:
    """The target's widest such load that gives the planner's distribution, if any does."""
    window, distribution = planner.window, planner.distribution
    assert distribution is not None
    if window.is_gather or not whole_waves_are_active(distribution) or not planner.uniform:
        return None
    for row in cooperative_loads(current_trace().target):
        suits = (row.space, row.bits) == (window.view.space, bit_width(window.dtype))
        fit = _fit(row, distribution) if suits and (transposing or not row.transposes) else None
        if fit is None:
            continue
        starts = distribution.element_offsets[:: row.count].tolist()
        runs = [
            Run(tuple(range(i * row.count, (i + 1) * row.count)), tuple(s))
            for i, s in enumerate(starts)
        ]
        lane = coordinates_of(planner.thread, fit.thread_digits, window.ndim)
        try:
            plan = planner.plan(lane, runs, fit.chunk_dim, 1 << len(row.chunk_bits))
        except TooWide:
            continue
        # With padding below, the window's corners would not tell whether all of it is inside.
        if plan.is_unchecked or not any(index.has_position for index, _ in planner.bounds_below()):
            return CooperativePlan(row, planner, plan)
    return None


@lru_cache(maxsize=1024)
def _fit(row: CooperativeLoad, distribution: Distribution) -> _Fit | None:
    used = row.address_bits + row.chunk_bits
    lane_bits = sum(kind == "lane" for kind, _ in used)
    lanes = low_bits(distribution.thread_digits, lane_bits)
    elements = low_bits(distribution.element_digits, len(used) - lane_bits)
    if lanes is None or elements is None:
        return None
    bits = {"lane": lanes[1], "element": elements[1]}
    chunk = canonical(bits[kind][i] for kind, i in reversed(row.chunk_bits))
    if len(chunk) != 1 or chunk[0].dim is None or chunk[0].stride != 1:
        return None
    ignored = Digit(1 << (lane_bits - len(row.address_bits)), None, 0)
    addressing = [bits[kind][i] for kind, i in reversed(row.address_bits)]
    return _Fit(canonical([*lanes[0], ignored, *addressing]), chunk[0].dim)
