"""One compute unit, running its waves' steps over and over. Nothing is computed, only timed.

Waves issue in order. Those of a SIMD share its matrix pipe, its vector ALU and its turns to issue,
and all share the queues of LDS and of the path to memory. Priority goes first, and then age.
Each wave is a generator, which yields the time at which it next needs something that is shared.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cktile_jit.families.schema.machine import Machine
from cktile_jit.timing.steps import Action, State, Step

#: Blocks do not start together.
_BLOCKS_APART = 300
#: A wave's rank is its age, less this for each level of priority.
_PRIORITY = 1 << 32
#: Results that may be on their way through the vector ALU at once.
_RESULTS = 5


class Program(NamedTuple):
    """What one wave of each block repeats, and how it starts. With no steps, it has ended."""

    steps: Sequence[Step]
    barriers_passed: int = 0
    priority: int = 0


@dataclass(eq=False)
class Simd:
    #: The start, end and wave of all that its matrix pipe and its vector ALU have run.
    products: list[tuple[float, float, Wave]] = field(default_factory=list)
    vectors: list[tuple[float, float, Wave]] = field(default_factory=list)
    #: When each is next free.
    pipe: float = 0
    alu: float = 0
    scalar_turn: float = 0
    memory_turn: float = 0


@dataclass(eq=False)
class Barrier:
    """One meeting of a block's waves."""

    arrivals: int = 0
    waiting: list[Wave] = field(default_factory=list)
    #: Once all have arrived: who was last, and when.
    last: Wave | None = None
    closed: float = 0


@dataclass(eq=False)
class Wave:
    block: int
    number: int
    simd: int
    program: Program
    rank: int
    #: Its whole history: (until when, the state, the instruction, the barrier that it waits at).
    log: list[tuple[float, State, int, Barrier | None]] = field(default_factory=list)
    #: When each of its passes ended.
    passes: list[float] = field(default_factory=list)
    #: The state and place of its latest wait of unknown length, which is logged once it ends.
    stalled: tuple[State, int] = State.QUEUED, 0
    process: Iterator[float | None] = field(init=False)


class _Lds:
    def __init__(self, machine: Machine) -> None:
        self.free, self.pairs = 0.0, max(machine.simds // 2, 1)
        #: For each pair of SIMDs, when its latest accesses leave the bus.
        depth = machine.lds_queue
        self.queues = [deque([0.0] * depth, maxlen=depth) for _ in range(self.pairs)]

    def serve(self, now: float, queue: deque[float], step: Step) -> float:
        """When the access leaves the bus."""
        self.free = max(self.free, now) + step.busy
        on_bus = max(step.busy * self.pairs, step.amount)
        queue.append(max(max(queue[-1], now) + on_bus, self.free))
        return queue[-1]


class _Memory:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.free, self.flying_bytes = machine, 0.0, 0
        #: When the latest accesses leave the queue; when those in flight land, and their bytes.
        self.queue = deque([0.0] * machine.memory_queue, maxlen=machine.memory_queue)
        self.flying: deque[tuple[float, int]] = deque()

    def serve(self, now: float, step: Step) -> float:
        """When the access is done."""
        start = max(self.free, now)
        while self.flying and self.flying_bytes + step.amount > self.machine.memory_flight:
            landed, nbytes = self.flying.popleft()
            start, self.flying_bytes = max(start, landed), self.flying_bytes - nbytes
        done = start + self.machine.memory_latency
        self.free, self.flying_bytes = start + step.busy, self.flying_bytes + step.amount
        self.queue.append(start)
        self.flying.append((done, step.amount))
        return done


class Unit:
    """Runs `blocks` blocks, each with a wave for each program, for about so many `passes`.

    The first third is warm-up, which goes on until every block has begun. `start` and `end` bound
    the rest, by the wave that gets there first.
    """

    def __init__(
        self, machine: Machine, programs: Sequence[Program], blocks: int, passes: int
    ) -> None:
        self.start, self.end = 0.0, math.inf
        self._passes, self._warm_up = passes, passes // 3
        self._all_begun = (blocks - 1) * _BLOCKS_APART
        self._leader: Wave | None = None
        self.machine, self.simds = machine, [Simd() for _ in range(machine.simds)]
        self._lds, self._memory = _Lds(machine), _Memory(machine)
        self._ages = itertools.count()
        self._barriers: defaultdict[tuple[int, int], Barrier] = defaultdict(Barrier)
        # A wave that has no barrier to meet holds up none.
        meeting = [p for p in programs if any(step.action is Action.ARRIVE for step in p.steps)]
        self._passed = [program.barriers_passed for program in meeting]
        self._events: list[tuple[float, int, int, Wave]] = []
        #: Waves of equal rank take turns.
        self._turns = itertools.count()
        self.waves: list[Wave] = []
        for block, (number, program) in itertools.product(range(blocks), enumerate(programs)):
            age, simd = divmod(next(self._ages), machine.simds)
            if not program.steps:
                continue
            wave = Wave(block, number, simd, program, age)
            wave.rank -= program.priority * _PRIORITY
            wave.process = self._process(wave, block * _BLOCKS_APART)
            self.waves.append(wave)
            self._wake(wave, block * _BLOCKS_APART)
        self._run()

    def _run(self) -> None:
        events, turns = self._events, self._turns
        now, _, _, wave = heapq.heappop(events)
        while now < self.end:
            if (time := next(wave.process)) is None:
                now, _, _, wave = heapq.heappop(events)
            else:
                now, _, _, wave = heapq.heappushpop(events, (time, wave.rank, next(turns), wave))
        for wave in self.waves:
            if wave.log and wave.log[-1][0] < self.end:
                wave.log.append((self.end, *wave.stalled, None))

    def _after_pass(self, wave: Wave) -> None:
        made, now = len(wave.passes), wave.passes[-1]
        if self._leader is None and made >= self._warm_up and now > self._all_begun:
            self._leader, self.start = wave, now
            self._passes += made - self._warm_up
        if self._leader is wave and made == self._passes:
            self.end = now

    def _process(self, wave: Wave, now: float) -> Iterator[float | None]:
        """It yields None while it waits at a barrier, which then wakes it."""
        machine, simd, log = self.machine, self.simds[wave.simd], wave.log.append
        slot, barriers = machine.slot, wave.program.barriers_passed
        #: When each access of each counter is done, and each recent vector result.
        done: defaultdict[int, list[float]] = defaultdict(list)
        results: deque[tuple[float, int]] = deque(maxlen=_RESULTS)
        product, vector, scalar, lds, memory, wait, arrive, await_, _, priority, restart = Action
        queued, in_memory = State.QUEUED, (self._memory.queue, State.MEMORY_QUEUE)
        in_lds = self._lds.queues[wave.simd // 2], State.LDS_QUEUE
        log((now, State.DISPATCH, wave.program.steps[0].at, None))
        while True:
            for step in wave.program.steps:
                action, at = step.action, step.at
                cycles: float = step.cycles
                if action is product or action is vector:
                    asked = now
                    if step.latency:
                        for ready, registers in results:
                            if ready > now and registers & step.reads:
                                now = ready
                    needs_pipe = step.needs_pipe
                    while True:
                        free = simd.pipe if needs_pipe and simd.pipe > simd.alu else simd.alu
                        if free > now:
                            now, wave.stalled = free, (queued, at)
                        yield now
                        if simd.alu <= now and not (needs_pipe and simd.pipe > now):
                            break
                    if now > asked:
                        log((now, queued, at, None))
                    simd.alu = now + step.amount
                    if action is product:
                        simd.pipe = now + step.busy
                        simd.products.append((now, simd.pipe, wave))
                    else:
                        simd.vectors.append((now, simd.alu, wave))
                        if step.latency:
                            results.append((now + step.latency, step.writes))
                elif action is scalar:
                    yield now
                    cycles += max(simd.scalar_turn - now, 0)
                    simd.scalar_turn = now + cycles
                    for queue in step.queues:
                        done[queue].append(now + machine.scalar_latency)
                elif action is lds or action is memory:
                    waiting, full = in_lds if action is lds else in_memory
                    asked = now
                    yield now
                    while waiting[0] > now or simd.memory_turn > now:
                        wave.stalled = full, at
                        yield (now := max(_whole(waiting[0], slot), simd.memory_turn))
                    if now > asked:
                        log((now, full, at, None))
                    simd.memory_turn = now + slot
                    if action is lds:
                        left = self._lds.serve(now, waiting, step)
                        finished = left + machine.lds_latency
                        if step.amount:
                            cycles = _whole(left - now, slot)
                    else:
                        finished = self._memory.serve(now, step)
                    for queue in step.queues:
                        done[queue].append(finished)
                elif action is wait:
                    for queue, allowed, state in step.limits:
                        if len(done[queue]) > allowed and done[queue][-1 - allowed] > now:
                            log((now := _whole(done[queue][-1 - allowed], slot), state, at, None))
                elif action is arrive:
                    yield now
                    barriers += 1
                    self._arrive(wave, barriers, now)
                elif action is await_:
                    barrier = self._barriers[wave.block, barriers]
                    if barrier.last is None and barrier.arrivals:
                        barrier.waiting.append(wave)
                        wave.stalled = State.BARRIER, at
                        yield None
                    if (opens := barrier.closed + machine.barrier) > now:
                        log((now := opens, State.BARRIER, at, barrier))
                elif action is priority:
                    wave.rank = wave.rank % _PRIORITY - step.amount * _PRIORITY
                elif action is restart:
                    wave.rank = next(self._ages) // machine.simds
                log((now := now + cycles, step.state, at, None))
            wave.passes.append(now)
            self._after_pass(wave)
            yield now

    def _arrive(self, wave: Wave, number: int, now: float) -> None:
        barrier = self._barriers[wave.block, number]
        barrier.arrivals += 1
        if barrier.arrivals == sum(passed < number for passed in self._passed):
            barrier.last, barrier.closed = wave, now
            for other in barrier.waiting:
                self._wake(other, now)

    def _wake(self, wave: Wave, time: float) -> None:
        heapq.heappush(self._events, (time, wave.rank, next(self._turns), wave))


def _whole(cycles: float, slot: int) -> int:
    """Rounded up to a wave's next chance to issue."""
    return int(-(-cycles // slot)) * slot
