"""`do_bench`: how long a GPU takes over a call's work, by the device's own clock."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from cktile_jit.backends.discovery import why_no_gpu
from cktile_jit.backends.driver import Device
from cktile_jit.errors import TileError
from cktile_jit.runtime.capture import refuse_in_capture
from cktile_jit.runtime.placement import device_for, stream_for, stream_handle
from cktile_jit.runtime.simulation import current_simulation

#: Twice the largest cache of any target, the 256 MiB in front of an MI300's memory.
FLUSH_BYTES = 512 * 2**20
MIN_RUNS, MAX_RUNS = 5, 1000


@dataclass(frozen=True)
class Timing:
    """The device's time for each run of a call."""

    #: Seconds, in the order of the runs.
    runs: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The median."""
        return statistics.median(self.runs)

    def __repr__(self) -> str:
        low, median, high = (1e6 * time for time in (min(self.runs), self.seconds, max(self.runs)))
        return f"{median:.1f} us (median of {len(self.runs)} runs, {low:.1f} to {high:.1f})"


def do_bench(
    call: Callable[[], object],
    *,
    like: Any = None,
    stream: Any = None,
    seconds: float = 0.1,
    flush: bool = True,
    prepare: Callable[[], object] | None = None,
) -> Timing:
    """Time the work that `call()` gives a GPU, whichever library it comes from.

    The work must go to `stream`, or else to where a launch on the array `like` would, or else to
    the current device's default stream. Work on another stream is not timed. With no GPU, it raises
    a `TileError`.

    After a warm-up, 5 to 1,000 runs fill about `seconds`, each between two device events. Before
    each, and outside its time, `prepare()` is called, and with `flush`, 512 MiB are overwritten to
    empty the caches. That also hides the host's time to launch. A launch on NumPy arrays includes
    their copies, so time with arrays that are on the device.
    """
    if not callable(call):
        raise TileError(
            f"do_bench takes a function, not {type(call).__name__}; "
            "write `do_bench(lambda: kernel[grid](...))`"
        )
    arrays = () if like is None else (like,)
    device = device_for(*arrays)
    if device is None:
        why = "launches are simulated here" if current_simulation.get() else why_no_gpu()
        raise TileError(
            f"do_bench cannot time without a GPU: {why}. What can be counted without one is in "
            "`kernel.compile(...).report()` and in a simulated launch's profile"
        )
    handle = stream_for(*arrays) if stream is None else stream_handle(stream)
    refuse_in_capture(
        [handle], "do_bench must wait for the GPU", "time the graph's replays after the capture"
    )
    with stopwatch(device, handle, flush) as watch:
        return watch.time(call, seconds, prepare)


@contextmanager
def stopwatch(device: Device, stream: int, flush: bool = True) -> Iterator[Stopwatch]:
    """A `Stopwatch`, with the memory that it overwrites to flush the caches."""
    with ExitStack() as stack:
        scratch = stack.enter_context(device.memory(FLUSH_BYTES)) if flush else None
        yield Stopwatch(device, stream, scratch)


@dataclass(frozen=True)
class Stopwatch:
    """Times calls that work on one stream."""

    device: Device
    stream: int
    scratch: int | None

    def time(
        self, call: Callable[[], object], seconds: float, prepare: Callable[[], object] | None
    ) -> Timing:
        self._runs(call, prepare, 1)  # It may compile, and load code.
        _, pace = self._runs(call, prepare, 2)
        count = min(max(round(seconds / max(pace, 1e-6)), MIN_RUNS), MAX_RUNS)
        self._runs(call, prepare, count // 4)  # The clocks rise under load.
        return Timing(self._runs(call, prepare, count)[0])

    def _runs(
        self, call: Callable[[], object], prepare: Callable[[], object] | None, count: int
    ) -> tuple[tuple[float, ...], float]:
        """Each run's seconds, and the mean with the time between runs included.

        All are queued before any is waited for. A flush keeps the device busy while the host
        launches, so the host's time does not count.
        """
        with ExitStack() as stack:
            events = [stack.enter_context(self.device.event()) for _ in range(1 + 2 * count)]
            pairs = list(zip(events[1::2], events[2::2], strict=True))
            events[0].record(self.stream)
            for start, stop in pairs:
                if prepare:
                    prepare()
                if self.scratch is not None:
                    self.device.zero(self.scratch, FLUSH_BYTES, self.stream)
                start.record(self.stream)
                call()
                stop.record(self.stream)
            whole = events[-1].seconds_since(events[0])
            return tuple(stop.seconds_since(start) for start, stop in pairs), whole / count
