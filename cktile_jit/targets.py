"""Targets by name, and the current one. What differs between them is data, in `families`."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from cktile_jit.errors import TileError
from cktile_jit.families import FAMILIES
from cktile_jit.families.schema.family import ComputeUnit, Family


@dataclass(frozen=True, repr=False)
class Target:
    """One GPU architecture, such as gfx942.

    `wave_size` is the number of lanes in a wave, and `lds_bytes` the most LDS that a block may
    have. `features` names the instructions that it has, and `unit` what the blocks on one compute
    unit share, from which a report works out the occupancy.
    """

    name: str
    family: str
    triple: str
    wave_size: int
    lds_bytes: int
    features: frozenset[str]
    unit: ComputeUnit
    max_block_size: int = 1024

    @property
    def tables(self) -> Family:
        """All that the compiler knows of its family."""
        return FAMILIES[self.family]

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)  # Caches on the way to a launch hash it, and all fields take long.


TARGETS = {
    name: Target(
        name,
        family.name,
        family.triple,
        family.wave_size,
        chip.lds_bytes,
        frozenset((family.name, *family.features.split())),
        chip.unit,
    )
    for family in FAMILIES.values()
    for name, chip in family.chips.items()
}

_current: ContextVar[Target | None] = ContextVar("target", default=None)


def get_target(target: str | Target) -> Target:
    """The target of this name. A device's own, such as `gfx942:sramecc+:xnack-`, will do."""
    if isinstance(target, Target):
        return target
    found = TARGETS.get(str(target).partition(":")[0].strip().lower())
    if found is None:
        raise TileError(f"unknown target {reprlib.repr(target)}; use one of {', '.join(TARGETS)}")
    return found


def targets_with(*features: str) -> list[str]:
    """The names of the targets that have any of `features`."""
    return [name for name, target in TARGETS.items() if not target.features.isdisjoint(features)]


def current_target() -> Target | None:
    """The target of the kernel being staged, or else of the enclosing `simulate`."""
    return _current.get()


def given_or_current(target: str | Target | None, user: str) -> Target:
    """The `target=` of the class `user`, which may be left out where there is a current one."""
    found = current_target() if target is None else get_target(target)
    if found is None:
        raise TileError(f"outside a kernel, `{user}` needs `target=`, such as 'gfx942'")
    return found


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Make `target` the current one."""
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)
