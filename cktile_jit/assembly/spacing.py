"""Finds instructions that follow each other too closely for the hardware."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.operands import EXEC, M0, SCALARS, VECTORS, Operation, name_of
from cktile_jit.assembly.rules import Finding
from cktile_jit.families.schema.rules import Gap, Part, Rules


def _is_sparse(product: Operation) -> bool:
    """Such a product adds to its result, and takes an index in place of an addend."""
    return product.name.startswith(("v_smfmac", "v_swmmac"))


def _addend(product: Operation) -> int:
    return sum(product.registers[:1] if _is_sparse(product) else product.registers[3:4])


def _factors(product: Operation) -> int:
    registers = 0
    for place, each in enumerate(product.registers[1:], 1):
        if place != 3 or _is_sparse(product):
            registers |= each
    return registers


def _stored(store: Operation) -> int:
    """No address is as wide as the data of a wide store."""
    return max((each & VECTORS for each in store.registers), key=int.bit_count)


_PARTS: dict[Part, Callable[[Operation], int]] = {
    Part.WRITTEN: lambda operation: operation.writes,
    Part.READ: lambda operation: operation.reads,
    Part.USED: lambda operation: operation.reads | operation.writes,
    Part.SCALARS: lambda operation: operation.writes & SCALARS & ~EXEC,
    Part.FACTORS: _factors,
    Part.ADDEND: _addend,
    Part.ANY_ADDEND: _addend,
    Part.STORED: _stored,
    Part.MASK: lambda _: EXEC,
    Part.LDS_BASE: lambda _: M0,
}


def find_short_gaps(code: Code, rules: Rules) -> Iterable[Finding]:
    operations = code.operations
    lengths = [0] * len(operations)
    for at in code.find(rules.spacers):
        lengths[at] = 1
    for at in code.find("s_nop"):
        lengths[at] *= 1 + int(operations[at].operands[0], 0)

    # Each gap is searched for from its rarer end, and those with that end in common share a walk.
    walks: defaultdict[tuple[str, Part, bool], list[Gap]] = defaultdict(list)
    for gap in rules.gaps:
        if (firsts := code.count(gap.first)) and (seconds := code.count(gap.second)):
            forwards = firsts <= seconds or gap.states > 2
            rarer = (gap.first, gap.first_part) if forwards else (gap.second, gap.second_part)
            walks[(*rarer, forwards)].append(gap)

    found: dict[tuple[str, int], Finding] = {}
    for (pattern, part, forwards), gaps in walks.items():
        edges = code.successors if forwards else code.predecessors
        reach = max(gap.states for gap in gaps)
        ends = [(gap, set(code.names(gap.second if forwards else gap.first))) for gap in gaps]
        for start in code.find(pattern):
            registers = _PARTS[part](operations[start])
            for end, states, live in _sharing(code, edges, lengths, start, registers, reach):
                pair = (start, end) if forwards else (end, start)
                for gap, names in ends:
                    if states < gap.states and operations[end].name in names:
                        for finding in _breach(code, gap, *pair, states, live):
                            key = finding.rule, finding.at
                            if key not in found or found[key].short_by < finding.short_by:
                                found[key] = finding
    return found.values()


def _sharing(
    code: Code,
    edges: Sequence[tuple[int, ...]],
    lengths: Sequence[int],
    start: int,
    registers: int,
    reach: int,
) -> Iterator[tuple[int, int, int]]:
    """The instructions within `reach` that use some of the registers, on any path.

    With each come the wait states between, and the registers that have not been rewritten.
    """
    operations = code.operations
    paths = [(at, 0, registers) for at in edges[start]]
    seen: set[tuple[int, int, int]] = set()
    while paths:
        at, states, live = paths.pop()
        while live and states < reach:
            _, _, _, reads, writes = operations[at]
            if (reads | writes | EXEC) & live:
                yield at, states, live
                live &= ~writes
            states += lengths[at]
            following = edges[at]
            if len(following) != 1 or not lengths[at]:
                further = {(each, states, live) for each in following} - seen
                seen |= further
                paths += further
                break
            (at,) = following


def _breach(
    code: Code, gap: Gap, first: int, second: int, states: int, live: int
) -> Iterator[Finding]:
    before, after = code.operations[first], code.operations[second]
    shared = live & _PARTS[gap.first_part](before) & _PARTS[gap.second_part](after)
    if not shared or (gap.second_part is Part.ADDEND and _is_chain(before, after)):
        return
    cause = code.instructions[first]
    detail = (
        f"{gap.second_part.value} {name_of(shared)}, which `{cause.text}` of line {cause.line} "
        f"{gap.first_part.value}, with {states} of {gap.states} wait states between them"
    )
    yield Finding(gap.rule, second, detail, gap.source, gap.states - states)


def _is_chain(before: Operation, after: Operation) -> bool:
    opcodes = {each.name.replace("_scale", "") for each in (before, after)}
    return len(opcodes) == 1 and before.writes == _addend(after)
