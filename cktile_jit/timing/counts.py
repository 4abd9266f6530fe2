"""What a simulation knows and the assembly does not: addresses, and how long the loops run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from cktile_jit.assembly import kinds
from cktile_jit.assembly.flow import Code
from cktile_jit.module import Site
from cktile_jit.timing.kernel import KernelModel
from cktile_jit.timing.steps import Counted, lds_lane_bytes

if TYPE_CHECKING:
    from cktile_jit.sim import Profile

_COUNTED_AS = {"load to LDS": "global load", "atomic": "global store", "LDS atomic": "LDS write"}
_IN_LDS = ("LDS read", "LDS write")
_GLOBAL = ("global load", "global store")


def counted_in(
    profiles: Iterable[Profile], code: Code, site_of: Callable[[int], Site | None] | None = None
) -> Counted:
    """Each access costs what those of its site did, or else those of its kind, byte for byte."""
    amounts, costs = (defaultdict[tuple[str, Site | None], int](int) for _ in range(2))
    for kind, site, amount, cost in (tally for each in profiles for tally in each.tallies):
        for key in ((kind, site), (kind, None)):
            amounts[key] += amount
            costs[key] += cost

    def counted(at: int) -> float | None:
        kind = code.instructions[at].kind
        kind = _COUNTED_AS.get(kind, kind)
        if not amounts.get((kind, None)):
            return None
        site = site_of(at) if site_of and costs[kind, None] else None
        key = (kind, site) if amounts.get((kind, site)) else (kind, None)
        return _amount(code, at) * costs[key] / amounts[key]

    return counted


def passes_in(profile: Profile, model: KernelModel) -> float:
    """How many passes of the hot loop the mean of a profile's blocks is worth.

    LLVM may have unrolled the loop, so this goes by work: the first kind that the loop has.
    """
    code, routes = model.code, model.routes
    for wanted in ((kinds.MATRIX,), _GLOBAL, _IN_LDS):
        if each_pass := sum(_total(code, route.loop, wanted) for route in routes):
            once = sum(_total(code, route.whole, wanted) for route in routes)
            done = sum(tally.amount for tally in profile.tallies if tally.kind in wanted)
            break
    else:  # The simulator's steps are no instructions of a GPU, but grow in proportion.
        each_pass, once = sum(len(r.loop) for r in routes), sum(len(r.whole) for r in routes)
        done = profile.steps
    return max(1 + (done / profile.blocks - once) / each_pass, 0) if each_pass else 1


def traffic_in(profile: Profile) -> int:
    """The bytes of the cache lines that its accesses touched."""
    return sum(tally.cost for tally in profile.tallies if tally.kind in _GLOBAL)


def _total(code: Code, path: Sequence[int], wanted: Sequence[str]) -> int:
    found = ((at, code.instructions[at].kind) for at in path)
    return sum(_amount(code, at) for at, kind in found if _COUNTED_AS.get(kind, kind) in wanted)


def _amount(code: Code, at: int) -> int:
    """As a `Tally` has it."""
    instruction = code.instructions[at]
    if instruction.kind == kinds.MATRIX:
        return kinds.matrix_flops(instruction.mnemonic)
    is_lds = instruction.mnemonic.startswith("ds_")
    return (lds_lane_bytes if is_lds else kinds.lane_bytes)(instruction.mnemonic)
