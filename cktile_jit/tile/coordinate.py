"""Locating elements near a window's origin without dividing again as the window moves.

A merge transform splits an index into digits, which takes a division. A window therefore keeps
the digits of its origin, its *anchors*. To reach an element or to move, it adds the digits of the
distance, with carries; the distance is the same in every iteration, so its digits leave the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from cktile_jit.layout import TensorDescriptor
from cktile_jit.layout.arguments import is_power_of_two
from cktile_jit.layout.transforms import Freeze, Merge, Transform
from cktile_jit.tile.index import Index, emit_weak
from cktile_jit.tile.narrowing import parameter

#: For each merge, the digits at the origin; or none, if dividing is only a shift.
Anchors: TypeAlias = tuple[tuple[Any, ...], ...]
Bound: TypeAlias = tuple[Index, Index]


class Locator:
    """Finds offsets in a descriptor for indices near one origin."""

    def __init__(
        self, descriptor: TensorDescriptor, anchors: Anchors | None, origin: Sequence[Any]
    ) -> None:
        self._descriptor, self._anchors = descriptor, anchors
        self._lifted: dict[int, tuple[Any, Any]] = {}
        self._uppers_at_origin: list[Index] = []
        #: The digits of each merge, for the index that was located last.
        self.digits: list[tuple[Index, ...]] = []
        if anchors and any(anchors):
            self.locate([Index.of(coordinate) for coordinate in origin])

    def locate(self, index: Sequence[Index]) -> tuple[Index, list[Bound]]:
        """The offset, and the `(index, length)` pairs below the top that must be in range."""
        self.digits = []
        return self._descriptor.locate(index, self.lift, self._split)

    def frozen_bounds(self) -> list[Bound]:
        """The `i` of each `view[i]` that made the descriptor, with the length that it indexed."""
        bounds, below = [], self._descriptor.base_lengths
        for stage in self._descriptor.stages:
            for transform, lower_dims, _ in stage.steps:
                if isinstance(transform, Freeze):
                    bounds.append((self.lift(transform.index), self.lift(below[lower_dims[0]])))
            below = stage.lengths
        return bounds

    def lift(self, value: Any) -> Any:
        if id(value) not in self._lifted:
            self._lifted[id(value)] = (
                value,
                value.lifted(self.lift) if isinstance(value, Transform) else parameter(value),
            )
        return self._lifted[id(value)][1]

    def _split(self, merge: int, upper: Index, lengths: Sequence[Index]) -> tuple[Index, ...]:
        if merge == len(self._uppers_at_origin):
            self._uppers_at_origin.append(upper)
        divide = Merge(tuple(lengths)).lower_index
        if self._anchors and self._anchors[merge]:
            distance = divide((upper - self._uppers_at_origin[merge],))
            digits = _add(list(map(self.lift, self._anchors[merge])), distance, lengths)
        else:
            digits = divide((upper,))
        shifts = all(not n.terms and is_power_of_two(n.constant) for n in lengths[1:])
        self.digits.append(() if shifts else digits)
        return digits


def _add(a: Sequence[Index], b: Sequence[Index], lengths: Sequence[Index]) -> tuple[Index, ...]:
    """The sum of two numbers in mixed radix."""
    carry, digits = Index(), []
    for place in range(len(a) - 1, 0, -1):
        added = b[place] + carry
        carry, digit = (
            (added, a[place]) if added == Index() else (a[place] + added).wrapped(lengths[place])
        )
        digits.append(digit)
    return (a[0] + b[0] + carry, *reversed(digits))


def move_anchors(
    descriptor: TensorDescriptor,
    anchors: Anchors | None,
    origin: Sequence[Any],
    step: Sequence[Any],
) -> Anchors:
    """The anchors at `origin + step`; or, given none to start from, those at `origin`."""
    if not descriptor.stages or (anchors is not None and not any(anchors)):
        return anchors or ()
    locator = Locator(descriptor, anchors, origin)
    index = [Index.of(coordinate) for coordinate in origin]
    locator.locate(
        index if anchors is None else [i + by for i, by in zip(index, step, strict=True)]
    )
    return tuple(tuple(map(emit_weak, digits)) for digits in locator.digits)
