"""One search: compile the configurations, drop some, score the rest, and remember the scores."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cktile_jit.backends.driver import Device
from cktile_jit.backends.toolchain import FEATURES, MID_END_LEVEL
from cktile_jit.cache import cached
from cktile_jit.errors import TileError, TileWarning
from cktile_jit.families.schema.family import AMDGCN
from cktile_jit.report import Report
from cktile_jit.runtime.arguments import Argument
from cktile_jit.runtime.capture import refuse_in_capture
from cktile_jit.runtime.compiled import CompiledKernel
from cktile_jit.runtime.grid import Grid
from cktile_jit.runtime.sampling import footprint, sample
from cktile_jit.targets import Target
from cktile_jit.tuning import trying
from cktile_jit.tuning.building import build_all, describe_toolchain
from cktile_jit.tuning.results import Config, Trial, Tuning

if TYPE_CHECKING:
    from cktile_jit.sim import Profile

#: Part of every entry's name. Raise it when the entry's layout or the way of scoring changes.
FORMAT = "autotune 3"


class Candidate(NamedTuple):
    """A configuration, staged."""

    kernel: CompiledKernel
    grid: Grid


@dataclass
class Search:
    """Each configuration takes three steps: staging, generating code and scoring."""

    name: str
    configs: Sequence[Config]
    #: Gives a configuration's candidate, or why it has none.
    stage: Callable[[Config], Candidate | str]
    arguments: Sequence[Argument]
    #: False in a dry run, where the arrays have only their layout.
    may_read: bool
    target: Target
    #: Where to time. With none, the search models.
    device: Device | None
    #: The stream to time on, and then those of the arrays.
    streams: Sequence[int]
    max_spills: int
    executor: Executor | None
    progress: Callable[[int, int], None]

    #: By the index of the configuration.
    running: dict[int, Candidate] = field(default_factory=dict)
    dropped: dict[int, str] = field(default_factory=dict)
    #: Whether every grid is empty: there is nothing to time, and nothing to remember.
    idle: bool = False

    def run(self, key: str | None) -> Tuning:
        """Under a `key`, an earlier search of the same code on the same hardware is taken over."""
        self._stage_all()
        searched = False

        def search() -> bytes:
            nonlocal searched
            searched = True
            if self.device:
                refuse_in_capture(
                    self.streams,
                    f"{self.name} is not tuned for these arguments yet, and timing must wait for "
                    "the GPU",
                    "launch it, or call its `tune`, with such arguments before the capture",
                )
            return json.dumps(self._rank(self._build())).encode()

        forget = key is None or self.idle
        entry = json.loads(search() if forget else cached((*self._identity(), str(key)), search))
        self._advance(3, 0)
        trials = (Trial(self.configs[index], **record) for index, record in entry["ranking"])
        return Tuning(self.name, self._hardware, tuple(trials), entry["cost_unit"], not searched)

    @property
    def _hardware(self) -> str:
        return "{} ({})".format(*self.device.identity) if self.device else self.target.name

    def _advance(self, step: int, done: int) -> None:
        self.progress(step * len(self.configs) + done, 3 * len(self.configs))

    def _drop(self, index: int, why: str) -> None:
        self.running.pop(index, None)
        self.dropped[index] = why

    def _stage_all(self) -> None:
        for index, config in enumerate(self.configs):
            self._advance(0, index)
            if isinstance(staged := self.stage(config), str):
                self._drop(index, staged)
            else:
                self.running[index] = staged
        empty = [index for index, (_, grid) in self.running.items() if 0 in grid]
        if len(empty) == len(self.running):
            self.idle, self.device = True, None
        else:
            for index in empty:
                self._drop(index, "its grid is empty")

    def _identity(self) -> Iterator[str]:
        """All that the result depends on. The staged code stands for the source and its helpers."""
        yield from (FORMAT, self._hardware, describe_toolchain(self.target))
        yield f"O{MID_END_LEVEL} {FEATURES[self.target.triple]}, {self.max_spills} spills"
        yield "contents" if self.may_read else "zeros"
        for index, config in enumerate(self.configs):
            # A value that only shapes the grid leaves no trace in the code.
            yield re.sub(r" at 0x\w+", "", repr(config))
            yield self.dropped.get(index) or self.running[index].kernel.llvm_ir

    def _build(self) -> dict[int, Report]:
        """The reports of those that compile and keep to their registers."""
        kernels = list(dict.fromkeys(kernel for kernel, _ in self.running.values()))
        failures = {}
        for kernel, failure in build_all(kernels, self.executor, link=self.device is not None):
            failures[kernel] = failure
            self._advance(1, len(failures))
        reports = {}
        for index, (kernel, _) in list(self.running.items()):
            if failure := failures[kernel]:
                self._drop(index, failure)
                continue
            with warnings.catch_warnings(action="ignore", category=TileWarning):
                if self.device:
                    kernel.loaded(self.device)  # PTX has no registers until then.
                report = Report(kernel)
            if (spills := report.resources.spills or 0) > self.max_spills:
                self._drop(index, f"spills {spills} registers, and max_spills is {self.max_spills}")
            else:
                reports[index] = report
        if not reports:
            raise self._none_left()
        return reports

    def _none_left(self) -> TileError:
        title = f"no configuration of {self.name} is left for {self.target}"
        if len(reasons := set(self.dropped.values())) == 1:
            return TileError(f"{title}, all for one reason: {reasons.pop()}")
        trials = (Trial(self.configs[n], why) for n, why in sorted(self.dropped.items()))
        remedy = "mend the kernel or the call, or add one that fits"
        return TileError("\n".join([f"{title}; {remedy}", *map(str, trials)]))

    def _rank(self, reports: dict[int, Report]) -> dict[str, Any]:
        """The entry for the disk: the fields of each `Trial`, after its configuration's index."""
        if self.device:
            unit, scores = None, self._timed()
        elif self.target.triple == AMDGCN:
            unit, scores = trying.MODELLED, self._modelled(reports)
        else:
            unit = trying.cost_unit([report.hot_loop for report in reports.values()])
            scores = self._counted(reports, unit)
        ranked: list[tuple[float, float, int, dict[str, Any]]] = []
        for score, (index, report) in zip(scores, reports.items(), strict=True):
            waves = report.occupancy.waves_per_simd
            record = {
                "seconds" if unit is None else "cost": score,
                "vgprs": report.resources.vgprs,
                "lds_bytes": self.running[index].kernel.lds_bytes,
                "waves_per_simd": waves,
            }
            ranked.append((score, -waves, index, record))
            self._advance(2, len(ranked))
        ranking = [(index, record) for _, _, index, record in sorted(ranked)]
        ranking += [(index, {"dropped": why}) for index, why in sorted(self.dropped.items())]
        return {"cost_unit": unit, "ranking": ranking}

    def _timed(self) -> Iterator[float]:
        assert self.device
        writes = {index for kernel, _ in self.running.values() for index in kernel.writes}
        # They may still be producing the arrays. To wait for the whole device would ruin a capture
        # in another thread.
        for stream in set(self.streams):
            self.device.synchronize(stream)
        with trying.timer(self.arguments, writes, self.device, self.streams[0]) as time:
            for kernel, grid in self.running.values():
                yield time(kernel, grid)

    def _modelled(self, reports: dict[int, Report]) -> Iterator[float]:
        nbytes = footprint(self.arguments)
        for index, candidate in self.running.items():
            blocks, samples = math.prod(candidate.grid), self._samples(candidate)
            yield blocks and reports[index].launch_timing(blocks, samples, nbytes).cycles

    def _counted(self, reports: dict[int, Report], unit: str) -> Iterator[float]:
        for index, candidate in self.running.items():
            samples = self._samples(candidate) if candidate.kernel.lds_bytes else []
            yield trying.cost(reports[index].hot_loop, unit, trying.conflict_rate(samples))

    def _samples(self, candidate: Candidate) -> list[Profile]:
        return [] if self.idle else sample(*candidate, self.arguments, self.may_read)
