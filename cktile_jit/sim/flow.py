"""Orders basic blocks so that lanes which part at a branch meet again as early as they can.

A wave walks the blocks in order, running each for the lanes that wait there and skipping it if none
do. At the end of a loop it goes back if any lane waits at the head. As on a GPU, lanes that leave a
loop early wait for the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cktile_jit import graphs


class Loop(NamedTuple):
    """The positions of its first and last blocks."""

    head: int
    end: int


def exits_first(
    successors: Mapping[str, Sequence[str]], barriers: Iterable[str]
) -> dict[str, list[str]]:
    """At each branch, put first the ways that lead to no barrier, so that lanes return in time."""
    leading = graphs.reached(barriers, graphs.predecessors(successors).__getitem__)
    return {label: sorted(ways, key=leading.__contains__) for label, ways in successors.items()}


def order_blocks(successors: Mapping[str, Sequence[str]]) -> tuple[list[str], list[Loop]]:
    """The reachable blocks, each loop in one piece, and the loops with inner ones first."""
    rank = {label: n for n, label in enumerate(graphs.reverse_postorder(successors))}
    predecessors = graphs.predecessors({label: successors[label] for label in rank})

    enclosing_heads: dict[str, list[int]] = {label: [] for label in rank}
    for head in rank:
        pending = [label for label in predecessors[head] if rank[label] >= rank[head]]
        body = set()
        while pending:
            label = pending.pop()
            if label not in body and rank[label] > rank[head]:
                body.add(label)
                enclosing_heads[label].append(rank[head])
                pending += predecessors[label]
    order = sorted(rank, key=lambda label: [*enclosing_heads[label], rank[label]])

    position = {label: n for n, label in enumerate(order)}
    loops: list[Loop] = []
    for first in reversed(range(len(order))):
        last = max((position[label] for label in predecessors[order[first]]), default=-1)
        if last >= first:
            inner_ends = [inner.end for inner in loops if inner.head <= last]
            loops.append(Loop(first, max([last, *inner_ends])))
    return order, loops
