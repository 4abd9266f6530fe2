"""A wave's instructions, each reduced to what it asks of the compute unit."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, StrEnum, auto
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from cktile_jit.assembly import kinds
from cktile_jit.assembly.counters import limits_of
from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.rules import rules_of
from cktile_jit.families.schema.machine import Machine
from cktile_jit.targets import Target

#: What a simulation has counted for the instruction at an index: the conflict cycles of an LDS
#: access, or the bytes of the cache lines that a global one touches. None if it has not.
Counted: TypeAlias = Callable[[int], float | None]

#: They take no time of their own.
_HINTS = re.compile(r"s_(delay_alu|clause|set_inst_prefetch|wait_alu|waitcnt_depctr|endpgm)")
_PAIRED = re.compile(r"ds_(read|write|load_|store_)2")
_SLEEP_CYCLES = 64


class Action(Enum):
    PRODUCT = auto()
    VECTOR = auto()
    SCALAR = auto()
    LDS = auto()
    MEMORY = auto()
    WAIT = auto()
    ARRIVE = auto()
    AWAIT = auto()
    PAUSE = auto()
    PRIORITY = auto()
    #: A new block takes this one's place.
    RESTART = auto()


class State(StrEnum):
    """What a wave is doing."""

    PRODUCT = "product"
    VECTOR = "vector"
    SCALAR = "scalar"
    LDS_READ = "LDS read"
    LDS_WRITE = "LDS write"
    GLOBAL = "global access"
    #: Its SIMD's vector ALU or matrix pipe is taken, or an operand is still on its way from them.
    QUEUED = "queued"
    LDS_QUEUE = "LDS queue"
    LDS_WAIT = "LDS wait"
    MEMORY_QUEUE = "memory queue"
    MEMORY_WAIT = "memory wait"
    BARRIER = "barrier"
    DISPATCH = "dispatch"


class Step(NamedTuple):
    action: Action
    #: The index of its instruction.
    at: int
    #: Until the wave may go on, if nothing holds it up.
    cycles: int
    state: State = State.SCALAR
    #: For which it takes its unit: the matrix pipe, the vector ALU, LDS or the path to memory.
    busy: float = 0
    #: Its hold on the vector ALU, or a write's on the bus; a global access's bytes; a priority.
    amount: int = 0
    #: The counters that it joins, by their place in the family's queues.
    queues: tuple[int, ...] = ()
    #: For a wait: how many it leaves in each queue, and the state of waiting for that.
    limits: tuple[tuple[int, int, State], ...] = ()
    #: Whether it must wait for the matrix pipe to empty.
    needs_pipe: bool = False
    #: For a vector instruction whose result takes longer than its issue: the cycles, the registers
    #: that it reads, and those that it writes.
    latency: int = 0
    reads: int = 0
    writes: int = 0


class Decoder:
    """Makes the steps of paths through one kernel."""

    def __init__(self, code: Code, target: Target, machine: Machine, counted: Counted) -> None:
        self.code, self.target, self.machine, self.counted = code, target, machine, counted
        self.rules = rules_of(target)
        self._waiting = [
            State.LDS_WAIT if queue.members.startswith("ds_") else State.MEMORY_WAIT
            for queue in self.rules.queues
        ]

    def loop(self, path: Sequence[int]) -> list[Step]:
        following = [*path[1:], path[0]]
        pairs = zip(path, following, strict=True)
        return [step for at, after in pairs for step in self._steps(at, after != at + 1)]

    def block(self, path: Sequence[int]) -> list[Step]:
        """A whole kernel, as a loop: once all its waves have ended, another block starts."""
        everything = tuple((queue, 0, state) for queue, state in enumerate(self._waiting))
        end = path[-1]
        return [
            *self.loop(path),
            Step(Action.WAIT, end, 0, limits=everything),
            Step(Action.ARRIVE, end, 0),
            Step(Action.AWAIT, end, 0),
            Step(Action.RESTART, end, self.machine.dispatch, State.DISPATCH),
        ]

    def _steps(self, at: int, jumps: bool) -> Iterator[Step]:
        operation, kind = self.code.operations[at], self.code.instructions[at].kind
        name, machine, slot = operation.name, self.machine, self.machine.slot
        if _HINTS.match(name) or kind == "cache control":
            return
        if kind == kinds.MATRIX:
            _, cycles, blocking, _ = machine.product(name)
            yield Step(Action.PRODUCT, at, slot, State.PRODUCT, cycles, blocking, needs_pipe=True)
        elif name.startswith("v_"):
            yield self._vector(at)
        elif name.startswith("ds_"):
            yield self._lds(at, kind)
        elif not name.startswith("s_"):
            yield self._memory(at)
        elif name in self.rules.waits:
            limits = limits_of(operation, self.rules)
            waits = tuple((queue, left, self._waiting[queue]) for queue, left in limits)
            yield Step(Action.WAIT, at, slot, limits=waits)
        elif name.startswith("s_barrier"):
            if name in kinds.ARRIVALS:
                yield Step(Action.ARRIVE, at, slot)
            if "signal" not in name:
                yield Step(Action.AWAIT, at, 0)
        elif name == "s_setprio":
            yield Step(Action.PRIORITY, at, slot, amount=int(operation.operands[0], 0))
        elif name == "s_nop":
            yield Step(Action.PAUSE, at, (int(operation.operands[0], 0) + 1) * slot)
        elif name == "s_sleep":
            yield Step(Action.PAUSE, at, int(operation.operands[0], 0) * _SLEEP_CYCLES + slot)
        elif jumps:
            yield Step(Action.PAUSE, at, machine.taken_branch)
        else:
            yield Step(Action.SCALAR, at, slot, queues=self._queues(name))

    def _vector(self, at: int) -> Step:
        operation = self.code.operations[at]
        row = self.machine.vector(operation.name)
        step = Step(Action.VECTOR, at, row.cycles, State.VECTOR, row.blocking, row.blocking)
        if row.latency:
            return step._replace(
                latency=row.latency, reads=operation.reads, writes=operation.writes
            )
        return step if row.overlaps else step._replace(needs_pipe=True)

    def _lds(self, at: int, kind: str) -> Step:
        name, machine = self.code.operations[at].name, self.machine
        words = max(lds_lane_bytes(name) // 4, 1)
        cycles = 4 * words * self.target.wave_size / machine.lds_bytes
        busy = max(cycles, machine.shortest_lds_access) + (self.counted(at) or 0)
        writes = kind in ("LDS write", "LDS atomic")
        state = State.LDS_WRITE if writes else State.LDS_READ
        bus = machine.lds_write_word * (1 + words) * writes
        return Step(Action.LDS, at, machine.slot, state, busy, bus, self._queues(name))

    def _memory(self, at: int) -> Step:
        name, machine, lanes = self.code.operations[at].name, self.machine, self.target.wave_size
        asked = max(kinds.lane_bytes(self.code.instructions[at].mnemonic), 4) * lanes
        touched = self.counted(at)
        nbytes = asked if touched is None else round(touched)
        busy = max(lanes * (4 if asked == 4 * lanes else 16), nbytes) / machine.memory_bytes
        return Step(Action.MEMORY, at, machine.slot, State.GLOBAL, busy, nbytes, self._queues(name))

    def _queues(self, name: str) -> tuple[int, ...]:
        return _queues(self.target, name)


def lds_lane_bytes(mnemonic: str) -> int:
    return kinds.lane_bytes(mnemonic) * (2 if _PAIRED.match(mnemonic) else 1)


@lru_cache(maxsize=2048)
def _queues(target: Target, name: str) -> tuple[int, ...]:
    queues = rules_of(target).queues
    return tuple(place for place, queue in enumerate(queues) if re.match(queue.members, name))
