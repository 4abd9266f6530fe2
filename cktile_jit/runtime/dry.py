"""`with dry_run(target)`: launches are compiled and noted, and nothing runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cktile_jit.runtime.modes import current_dry_run
from cktile_jit.runtime.simulation import Launch, simulate
from cktile_jit.targets import Target


@dataclass(frozen=True)
class DryRun:
    """What `dry_run` gives."""

    target: Target
    launches: list[Launch] = field(default_factory=list)


@contextmanager
def dry_run(target: str | Target) -> Iterator[DryRun]:
    """Compile this thread's launches for `target`, and run none. No array is read or written.

    Arrays may be on any device, torch's "meta" included. A `simulate` inside only sets the target.
    """
    with simulate(target) as simulation:
        token = current_dry_run.set(run := DryRun(simulation.target))
        try:
            yield run
        finally:
            current_dry_run.reset(token)
