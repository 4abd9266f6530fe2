"""Orders a wave's own accesses to memory.

A wave's lanes may pass data through LDS, or through one array, without a barrier. LLVM sees only
one thread, though, and would swap a store with a load of a neighbour's element unless a fence lay
between them. On NVIDIA GPUs the fence also makes the lanes wait for each other.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from llvmlite import ir

from cktile_jit.emit.effects import Access, Acquire, Barrier, GlobalAccess, Mark, Publish, Wait
from cktile_jit.emit.lowering import lower
from cktile_jit.emit.trace import current_trace
from cktile_jit.intrinsics import sync
from cktile_jit.intrinsics.define import Intrinsic
from cktile_jit.passes.graph import Graph
from cktile_jit.passes.marks import emit_before, needs
from cktile_jit.passes.masks import Masks

Ordered: TypeAlias = Access | GlobalAccess | Acquire
Accesses: TypeAlias = frozenset[Ordered]


class _Since(NamedTuple):
    """The accesses that may have been made since each kind of fence."""

    any_fence: Accesses = frozenset()
    #: One under divergence orders nothing for the lanes that it meets in a later block.
    whole_fence: Accesses = frozenset()
    #: CDNA's copies go another way than its loads and stores, so those must have finished.
    finish: frozenset[Access] = frozenset()


def place_fences(graph: Graph) -> None:
    trace, masks = current_trace(), Masks(graph)

    def enter(block: ir.Block, since: _Since) -> _Since:
        earlier = since.whole_fence
        if block in graph.loop_headers:  # A buffer's index is another value in each pass.
            earlier = frozenset(
                each._replace(buffer=None) if isinstance(each, Access) else each for each in earlier
            )
        return _Since(earlier, earlier, since.finish)

    def emit(mark: Mark, fence: Intrinsic) -> None:
        if not mark.uniform and "independent_lanes" in trace.target.features:
            lower(trace.target, trace.builder, sync.partial_wave_fence, masks.of(mark.parent))
        else:
            lower(trace.target, trace.builder, fence)

    emit_before(needs(graph, _Since(), _step, _merge, enter), emit)
    masks.connect()


def _merge(known: _Since, arriving: _Since) -> _Since:
    return _Since._make(map(frozenset.union, known, arriving))


def _step(mark: Mark, since: _Since) -> tuple[_Since, Intrinsic | None]:
    trace, effect = current_trace(), mark.effect
    if isinstance(effect, Barrier):
        return _Since(), None
    if isinstance(effect, Wait):  # Other lanes' copies may have landed anywhere.
        landed = {Access(frozenset(range(len(trace.findings.allocations))), writes=True)}
        return _Since(since.any_fence | landed, since.whole_fence | landed, since.finish), None
    if isinstance(effect, Acquire):
        return _Since(since.any_fence | {effect}, since.whole_fence | {effect}, since.finish), None
    if not isinstance(effect, Access | GlobalAccess | Publish):
        return since, None

    fence, is_copy = None, isinstance(effect, Access) and effect.is_copy
    if isinstance(effect, Access) and is_copy and "lds_dma" in trace.target.features:
        if any(effect.owners & access.owners for access in since.finish):
            fence, since = sync.finish_lds_accesses, since._replace(finish=frozenset())
    elif any(_conflict(access, effect) for access in since.any_fence):
        fence = sync.wave_fence
    if fence is not None:
        whole = frozenset() if mark.uniform else since.whole_fence
        since = _Since(frozenset(), whole, since.finish)
    if is_copy or isinstance(effect, Publish):  # What follows a copy is ordered by its wait.
        return since, fence
    finish = since.finish | {effect} if isinstance(effect, Access) else since.finish
    return _Since(since.any_fence | {effect}, since.whole_fence | {effect}, finish), fence


def _conflict(earlier: Ordered, later: Access | GlobalAccess | Publish) -> bool:
    match earlier, later:
        case (Access() as a, Access() as b):
            apart = b.is_copy and a.buffer and a.buffer.never_equals(b.buffer)
            return bool(a.owners & b.owners) and (a.writes or b.writes) and not apart
        case (GlobalAccess(owners, mode), GlobalAccess() as b):
            return bool(owners & b.owners) and mode != b.mode
    return isinstance(earlier, Acquire) or isinstance(later, Publish)
