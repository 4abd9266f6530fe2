"""The control-flow graph of AMDGPU assembly, and facts that are carried round it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from functools import cache, cached_property
from itertools import pairwise
from typing import TypeVar

from cktile_jit import graphs
from cktile_jit.assembly.operands import decode
from cktile_jit.assembly.reader import Listing
from cktile_jit.errors import TileError
from cktile_jit.module import NOTE

State = TypeVar("State")

#: A jump too long for `s_branch` adds its distance to the program counter, a few lines earlier.
_LONG_JUMP = re.compile(r"\(([\w.$]+)-[\w.$]+\)")
_DISASSEMBLED_JUMP = re.compile(r"s_getpc[^@]*$")
_LONG_JUMP_LINES = 6


@cache
def _matcher(pattern: str) -> Callable[[str], object]:
    return cache(re.compile(pattern).match)


class Code:
    """Instructions by their index, and the ways from each to the next."""

    def __init__(self, listing: Listing) -> None:
        if not listing.instructions:
            raise TileError("this text has no AMDGPU instruction; pass a compiled kernel's `.asm`")
        self.instructions, self._labels = listing
        self.operations = [decode(instruction.text) for instruction in self.instructions]
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        for at, operation in enumerate(self.operations):
            self._by_name[operation.name].append(at)
        self.notes = {at: self.instructions[at].text.removeprefix(NOTE) for at in self.find(";")}
        #: Those whose way cannot be followed.
        self.lost_jumps: list[int] = []
        count = len(self.operations)
        self._jumps = {
            at: tuple(to for to in self._targets(at) if to < count)
            for at in self.find(r"s_(c?branch|endpgm|setpc)")
        }
        self.successors: list[tuple[int, ...]] = [*zip(range(1, count)), ()]
        for at, targets in self._jumps.items():
            self.successors[at] = targets

    def names(self, pattern: str) -> list[str]:
        """Those in this code whose start matches."""
        return list(filter(_matcher(pattern), self._by_name))

    def find(self, pattern: str) -> list[int]:
        return [at for name in self.names(pattern) for at in self._by_name[name]]

    def count(self, pattern: str) -> int:
        return sum(len(self._by_name[name]) for name in self.names(pattern))

    def next_of(self, wanted: Container[int], start: int) -> set[int]:
        """The first of the `wanted` instructions on each path from `start`."""
        seen = graphs.reached([start], lambda at: () if at in wanted else self.successors[at])
        return {at for at in seen if at in wanted}

    def _targets(self, at: int) -> Iterator[int]:
        name, operands = self.operations[at][:2]
        if name.startswith("s_cbranch"):
            yield at + 1
        if name.startswith("s_setpc"):
            lines = self.instructions[max(at - _LONG_JUMP_LINES, 0) : at]
            before = " ".join(each.text for each in lines)
            labels = _LONG_JUMP.findall(before)[-1:]
            if not labels and _DISASSEMBLED_JUMP.search(before):
                self.lost_jumps.append(at)
        else:
            labels = [operands[-1].strip()] if "branch" in name else []
        for label in labels:
            if label in self._labels:
                yield self._labels[label]
            else:
                self.lost_jumps.append(at)

    @cached_property
    def predecessors(self) -> list[tuple[int, ...]]:
        found: list[tuple[int, ...]] = [(), *zip(range(len(self.operations) - 1))]
        for at in self._jumps:
            if at + 1 < len(found):
                found[at + 1] = ()
        for at, targets in self._jumps.items():
            for target in targets:
                found[target] += (at,)
        return found

    @cached_property
    def blocks(self) -> dict[int, range]:
        """The basic blocks, by their first instruction."""
        starts = {0, len(self.operations), *(at + 1 for at in self._jumps)}
        starts.update(*self._jumps.values())
        return {start: range(start, end) for start, end in pairwise(sorted(starts))}

    def settle(
        self,
        initial: State,
        run: Callable[[range, State], State],
        merge: Callable[[State, State], State],
    ) -> None:
        """`run` each block until no path, back edges included, changes the state at its start."""
        blocks = self.blocks
        successors = {start: self.successors[block[-1]] for start, block in blocks.items()}
        entries = (start for start in blocks if not start or not self.predecessors[start])
        states = dict.fromkeys(entries, initial)
        graphs.settle(successors, states, lambda start, state: run(blocks[start], state), merge)
