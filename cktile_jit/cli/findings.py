"""What `cktile run` learns of a script, as text and as JSON."""

from __future__ import annotations

import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from cktile_jit.cli.status import FAILED, OK
from cktile_jit.errors import TileError
from cktile_jit.families.schema.family import AMDGCN
from cktile_jit.targets import Target

if TYPE_CHECKING:
    from cktile_jit.runtime import CompiledKernel, Launch
    from cktile_jit.timing import LaunchTiming

#: The version of the JSON. Keys may be added under the same number, but none changes or goes.
FORMAT = 1


class Findings:
    """The launches that finished, by kernel, and how the script ended."""

    def __init__(self, options: Namespace) -> None:
        self.options, self.status = options, OK
        self.target: Target | None = None
        self._error: dict[str, Any] | None = None
        self._launches: dict[CompiledKernel, list[Launch]] = {}
        self._faults: list[TileError] = []
        self._unchecked = 0
        self._verdict: str | None = None

    def add(self, outcome: Launch | TileError) -> None:
        """Called in the launching thread, whose simulation may be the script's own."""
        from cktile_jit.runtime.simulation import current_simulation

        if isinstance(outcome, TileError):
            self._faults.append(outcome)
            return
        self._launches.setdefault(outcome.kernel, []).append(outcome)
        if outcome.profile and (simulation := current_simulation.get()) and not simulation.checks:
            self._unchecked += 1

    def conclude(self) -> None:
        """A script that ended well has still failed if it caught a fault, or a thread met one."""
        if self.status != OK:
            return
        if self._faults:
            self.fail(FAILED, self._faults[0])
            stopped = _launches(len(self._faults))
            self._verdict = f"A fault stopped {stopped}, though not the script:\n{self._faults[0]}"
        elif refusals := list(self._refusals()):
            self.fail(FAILED, refusals[0])
            self._verdict = "\n\n".join(map(str, refusals))
        else:
            self._verdict = " ".join(self._counts()) or "The script launched no kernel."

    def _counts(self) -> Iterator[str]:
        launches = [each for launches in self._launches.values() for each in launches]
        if simulated := [each for each in launches if each.profile]:
            found = "checks were off" if self._unchecked == len(simulated) else "no fault found"
            if 0 < self._unchecked < len(simulated):
                found += f", but {self._unchecked} had checks off"
            yield f"{_launches(len(simulated))} simulated as {_targets(simulated)}; {found}."
        if dry := [each for each in launches if not each.profile]:
            yield f"{_launches(len(dry))} compiled for {_targets(dry)}, and not run."

    def _refusals(self) -> Iterator[TileError]:
        """What would stop the launches on a card. It takes a compile, as the report does."""
        if self.options.checks or self.options.report:
            yield from filter(None, (kernel.refusal() for kernel in self._launches))

    def fail(self, status: int, error: BaseException) -> None:
        message, where = (
            (error.message, error.where) if isinstance(error, TileError) else (error, ())
        )
        self.status = status
        self._error = {
            "type": type(error).__name__,
            "message": str(message),
            "where": [location._asdict() for location in where],
        }

    def as_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "script": self.options.script,
            "target": self.target and self.target.name,
            "checks": self.options.checks,
            "dry_run": self.options.dry_run,
            "status": self.status,
            "error": self._error,
            "kernels": [self._kernel_dict(*entry) for entry in self._launches.items()],
        }

    def _kernel_dict(self, kernel: CompiledKernel, launches: list[Launch]) -> dict[str, Any]:
        options, report = self.options, cache(_shown(launches).report)
        timing = self._launch_timing(_shown(launches))
        return {
            "name": kernel.name,
            "target": kernel.target.name,
            "report": report().as_dict() if options.report else None,
            "launch_timing": timing and timing.as_dict(),
            "listing": report().listing() if options.asm else None,
            "launches": [
                {
                    "grid": each.grid,
                    "profile": each.profile.as_dict() if options.profile and each.profile else None,
                }
                for each in launches
            ],
        }

    def _launch_timing(self, launch: Launch) -> LaunchTiming | None:
        """A dry run's must be asked for, since it simulates a few blocks."""
        is_wanted = self.options.timeline or (self.options.report and launch.profile)
        return launch.timing if is_wanted and launch.kernel.target.triple == AMDGCN else None

    def as_text(self) -> str:
        return "".join(f"\n{section}\n" for section in self._sections())

    def _sections(self) -> Iterator[str]:
        options = self.options
        for launches in self._launches.values():
            shown = _shown(launches)
            if options.report:
                yield str(shown.report())
            if whole := self._launch_timing(shown):
                yield f"The whole launch, {whole}"
            if options.timeline and (timing := shown.report().timing):
                yield f"{timing}\n\n{replace(timing.timeline(), heading=())}"
            if options.asm:
                yield shown.report().listing()
            if options.profile and (run := [each for each in launches if each.profile]):
                which = f"Of {len(run)} launches, the one with most conflicts, then most blocks"
                yield f"{which}:\n" * (len(run) > 1) + str(shown.profile)
            if grids := Counter(each.grid for each in launches if not each.profile):
                yield "\n".join(f"{_launches(n)} on the grid {grid}" for grid, n in grids.items())
        if self._verdict:
            yield self._verdict


def _shown(launches: list[Launch]) -> Launch:
    """The one with most bank conflicts, and then most blocks."""
    return max(
        launches, key=lambda n: (n.lds_conflict_cycles if n.profile else -1, math.prod(n.grid))
    )


def _targets(launches: list[Launch]) -> str:
    return ", ".join(dict.fromkeys(each.kernel.target.name for each in launches))


def _launches(count: int) -> str:
    return f"{count} launch{'es' * (count > 1)}"
