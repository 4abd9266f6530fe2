"""Space-filling curves: the order in which vector accesses cover a tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, as_ints


@dataclass(frozen=True)
class SpaceFillingCurve:
    """Iterates over the first index of each access."""

    lengths: tuple[int, ...]
    dim_access_order: tuple[int, ...]
    scalars_per_access: tuple[int, ...]
    snake: bool

    @property
    def access_lengths(self) -> tuple[int, ...]:
        """How many accesses each dimension takes."""
        return tuple(
            n // step for n, step in zip(self.lengths, self.scalars_per_access, strict=True)
        )

    def __len__(self) -> int:
        return math.prod(self.access_lengths)

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, access: int) -> tuple[int, ...]:
        access, counts, total = as_int(access, "an access's number"), self.access_lengths, len(self)
        if not -total <= access < total:
            raise TileError(f"there is no access {access}; the curve has 0 to {total - 1}")
        index, rest = [0] * len(counts), access % total
        for dim in reversed(self.dim_access_order):
            rest, place = divmod(rest, counts[dim])
            # `rest` counts the finished sweeps of this dimension; a snake runs the odd ones back.
            if self.snake and rest % 2:
                place = counts[dim] - 1 - place
            index[dim] = place * self.scalars_per_access[dim]
        return tuple(index)

    def step_between(self, start: int, end: int) -> tuple[int, ...]:
        """What moves a window from one access to another."""
        return tuple(b - a for a, b in zip(self[start], self[end], strict=True))


def space_filling_curve(
    lengths: Sequence[int],
    dim_access_order: Sequence[int],
    scalars_per_access: Sequence[int],
    snake: bool = True,
) -> SpaceFillingCurve:
    """The accesses that cover `lengths`, with the slowest dimension first in `dim_access_order`.

    A snake turns round at the end of each sweep, so that every step moves along one dimension.

    The curve is a sequence of each access's first index.

    Example:

        curve = ck.space_filling_curve((2, 6), (0, 1), (1, 2))
        assert list(curve) == [(0, 0), (0, 2), (0, 4), (1, 4), (1, 2), (1, 0)]
        assert curve.step_between(2, 3) == (1, 0)
    """
    lengths = as_ints(lengths, "lengths", minimum=1)
    order = as_ints(dim_access_order, "dim_access_order")
    steps = as_ints(scalars_per_access, "scalars_per_access", minimum=1, count=len(lengths))
    if sorted(order) != list(range(len(lengths))):
        raise TileError(
            f"dim_access_order {order} must name each of the dimensions "
            f"{tuple(range(len(lengths)))} once, slowest first"
        )
    for dim, (length, step) in enumerate(zip(lengths, steps, strict=True)):
        if length % step:
            raise TileError(
                f"accesses of {step} do not fill dimension {dim}, whose length is {length}; "
                "make each length a multiple of its scalars_per_access"
            )
    if not isinstance(snake, int | np.integer | np.bool_):
        raise TileError(f"snake must be True or False, known at JIT time, not {snake!r}")
    return SpaceFillingCurve(lengths, order, steps, bool(snake))
