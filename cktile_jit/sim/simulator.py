"""Runs a staged kernel on the host's cores."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from cktile_jit.module import StagedKernel
from cktile_jit.sim import arguments, faults
from cktile_jit.sim.profile import Profile
from cktile_jit.sim.program import link
from cktile_jit.sim.state import Fault, Status
from cktile_jit.sim.translate import translate
from cktile_jit.sim.worker import Launch, Worker

#: Called with the number of blocks that are done, and of all blocks.
Progress: TypeAlias = Callable[[int, int], None]

#: Steps between looks at Ctrl-C and at the other threads: some milliseconds' worth.
_SLICE = 100_000
#: How long a known fault waits for a better one: an earlier block's, or the race behind a read.
_PATIENCE_SECONDS = 1.0
_PROGRESS_SECONDS = 0.1


class Simulator:
    """A kernel, translated for the host. Any number of threads may `run` it at once."""

    def __init__(self, staged: StagedKernel, checks: bool = True) -> None:
        self.staged = staged
        self._program = translate(staged, checks)
        self._executable = link(self._program)

    def run(
        self,
        grid: tuple[int, int, int],
        kernargs: bytes,
        *,
        progress: Progress | None = None,
        assembly: Callable[[], str] | None = None,
    ) -> Profile:
        """`kernargs` holds host addresses. `assembly` is only called if the profile is shown."""
        program = self._program
        decoded = arguments.decode(program.staged, kernargs)
        launch = Launch(program, self._executable, grid, decoded)
        # Blocks print in order, so a kernel that prints runs them in order.
        prints = any(event.name == "print" for event in program.events)
        crew = _Crew(launch, 1 if prints else min(_cores(), launch.block_count), progress)
        return Profile(program, crew.run(), launch.block_count, assembly)

    def run_block(
        self, grid: tuple[int, int, int], kernargs: bytes, block: int, most_steps: int
    ) -> tuple[Profile, bool]:
        """The counts of one block of a grid, and whether it came to its end. A fault stops it."""
        program = self._program
        launch = Launch(program, self._executable, grid, arguments.decode(program.staged, kernargs))
        launch.queue[0], launch.block_count = block, block + 1
        worker, status = Worker(launch), Status.RUNNABLE
        while status == Status.RUNNABLE and worker.machine["steps"] < most_steps:
            status = worker.advance(_SLICE)
        return Profile(program, [worker], 1, None), status == Status.FINISHED


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Crew:
    """The calling thread, and helpers that join it if the launch turns out to be long."""

    def __init__(self, launch: Launch, size: int, progress: Progress | None) -> None:
        self.launch, self.size, self.progress = launch, size, progress
        self.workers: list[Worker] = []
        self.helpers: list[threading.Thread] = []
        #: By block. The earliest is raised, so that an error does not depend on timing.
        self.errors: dict[int, Exception] = {}
        self.deadline = float("inf")
        self.reported_at = time.monotonic()

    def run(self) -> list[Worker]:
        try:
            self._work(self._between_slices)
            for helper in self.helpers:
                while helper.is_alive():
                    helper.join(_PROGRESS_SECONDS)
                    self._between_slices()
        finally:
            # No helper may outlive the call: the arrays are the caller's again after it.
            self.deadline = 0
            for helper in self.helpers:
                if helper.is_alive():
                    helper.join()
        if self.errors:
            raise self.errors[min(self.errors)]
        if self.progress is not None:
            self.progress(self.launch.block_count, self.launch.block_count)
        return self.workers

    def _between_slices(self) -> None:
        while len(self.helpers) + 1 < self.size:
            self.helpers.append(threading.Thread(target=self._help, name="cktile_jit simulator"))
            self.helpers[-1].start()
        if self.progress is not None and time.monotonic() > self.reported_at + _PROGRESS_SECONDS:
            self.reported_at = time.monotonic()
            done = min(int(self.launch.queue[0]) - len(self.workers), self.launch.block_count - 1)
            self.progress(max(0, done), self.launch.block_count)

    def _help(self) -> None:
        try:
            self._work(lambda: None)
        except Exception as error:
            self._fail(-1, error)

    def _work(self, between_slices: Callable[[], None]) -> None:
        worker, suspicious_since = Worker(self.launch), float("inf")
        self.workers.append(worker)
        try:
            while (status := worker.advance(_SLICE)) == Status.RUNNABLE:
                now, block = time.monotonic(), int(worker.machine["block"])
                if worker.reports[1]["fault"] != Fault.NONE:
                    suspicious_since = min(suspicious_since, now)
                if now > suspicious_since + _PATIENCE_SECONDS:
                    break
                if now > self.deadline or block > min(list(self.errors), default=block):
                    return
                between_slices()
            if status != Status.FINISHED:
                self._fail(int(worker.machine["block"]), faults.explain(worker))
        finally:
            worker.printout.flush()

    def _fail(self, block: int, error: Exception) -> None:
        self.errors[block] = error
        self.deadline = min(self.deadline, time.monotonic() + _PATIENCE_SECONDS)
