"""What a simulation knows and the assembly does not: addresses, and how long the loops run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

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


class Length(NamedTuple):
    """Of a block: how often it runs the whole kernel, and how often the hot loop in all."""

    rounds: float
    passes: float


def length_of(profile: Profile, model: KernelModel) -> Length:
    """For the mean of a profile's blocks.

    LLVM may have unrolled a loop, so this goes by work: the first kind that the hot loop has. A
    loop round that one, as in a persistent kernel, goes by the stores that follow it.
    """
    code, routes = model.code, model.routes

    def work(wanted: Sequence[str]) -> tuple[float, int, int]:
        """What was done, and what one pass and one round do."""
        return (
            sum(each.amount for each in profile.tallies if each.kind in wanted) / profile.blocks,
            sum(_total(code, route.loop, wanted) for route in routes),
            sum(_total(code, route.whole, wanted) for route in routes),
        )

    stored, in_loop, in_round = work(("global store",))
    has_rounds = in_round and not in_loop and any(route.is_nested for route in routes)
    rounds = max(stored / in_round, 1) if has_rounds else 1
    for done, each_pass, once in map(work, ((kinds.MATRIX,), _GLOBAL, _IN_LDS)):  # noqa: B007
        if each_pass:
            break
    else:  # The simulator's steps are no instructions of a GPU, but grow in proportion.
        each_pass, once = sum(len(r.loop) for r in routes), sum(len(r.whole) for r in routes)
        done = profile.steps / profile.blocks
    return Length(rounds, max(rounds + (done - rounds * once) / each_pass, 0) if each_pass else 1)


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
