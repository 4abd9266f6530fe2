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
    """Compile this thread's launches for `target`, and run none.

    It gives an object whose `.launches` lists a `Launch` for each. No array is read or written, so
    results hold whatever their memory held. Arrays may be on any device, and torch's may be on
    "meta", which takes no memory. A `simulate` inside only sets the target.

    Example:

        with ck.dry_run("gfx950") as run:
            ck.ops.softmax(np.empty((8192, 4096), np.float16))
        print(run.launches[0].grid, run.launches[0].report())
    """
    with simulate(target) as simulation:
        token = current_dry_run.set(run := DryRun(simulation.target))
        try:
            yield run
        finally:
            current_dry_run.reset(token)
