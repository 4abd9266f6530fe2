"""Directed graphs, each given as its nodes' successors. The first node is the entry."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node")
State = TypeVar("State")


def predecessors(successors: Mapping[Node, Sequence[Node]]) -> dict[Node, list[Node]]:
    found: dict[Node, list[Node]] = {node: [] for node in successors}
    for node, ways in successors.items():
        for way in ways:
            found[way].append(node)
    return found


def reached(starts: Iterable[Node], ways: Callable[..., Iterable[Node]]) -> set[Node]:
    """The `starts`, and all that `ways` leads to from them."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        new = set(ways(pending.pop())) - seen
        seen |= new
        pending += new
    return seen


def reverse_postorder(successors: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The reachable nodes, each after those that lead to it other than by a back edge."""
    entry = next(iter(successors))
    seen, finished = {entry}, []
    path = [(entry, reversed(successors[entry]))]
    while path:
        node = next((node for node in path[-1][1] if node not in seen), None)
        if node is None:
            finished.append(path.pop()[0])
        else:
            seen.add(node)
            path.append((node, reversed(successors[node])))
    return finished[::-1]


def settle(
    successors: Mapping[Node, Sequence[Node]],
    initial: Mapping[Node, State],
    run: Callable[[Node, State], State],
    merge: Callable[[State, State], State],
) -> dict[Node, State]:
    """The state at the start of each node, once no path changes it. Earlier nodes `run` first."""
    nodes = list(successors)
    places = {node: place for place, node in enumerate(nodes)}
    states, waiting = dict(initial), set(initial)
    pending = sorted(places[node] for node in initial)
    while pending:
        waiting.remove(node := nodes[heapq.heappop(pending)])
        after = run(node, states[node])
        for successor in successors[node]:
            merged = merge(states[successor], after) if successor in states else after
            if successor not in states or states[successor] != merged:
                states[successor] = merged
                if successor not in waiting:
                    waiting.add(successor)
                    heapq.heappush(pending, places[successor])
    return states
