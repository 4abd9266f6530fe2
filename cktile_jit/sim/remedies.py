"""Looks for an LDS layout without bank conflicts, by replaying a launch's accesses on others."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cktile_jit.dtypes import DType
from cktile_jit.errors import Location
from cktile_jit.layout import TensorDescriptor, make_padded_descriptor, make_swizzled_descriptor
from cktile_jit.layout.banks import BankRule, conflict_cycles
from cktile_jit.module import LdsAllocation
from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.sim.routines.memory import Access, Mode
from cktile_jit.sim.state import IDLE

#: Banks repeat after this many bytes on every target, so no longer padding can help.
_BANK_PERIOD = 256


class Sample(NamedTuple):
    """An instruction's costliest execution by each wave."""

    access: Access
    rule: BankRule
    #: [wave, lane], in bytes.
    offsets: NDArray[np.uint32]


@dataclass(frozen=True)
class Remedy:
    """The best layout found for an LDS view, and the conflict cycles of the replayed accesses."""

    where: Location
    #: The argument of `make_lds_view`, or None if nothing that was tried helps.
    layout: str | None
    cycles_before: int
    cycles_after: int
    nbytes: int
    #: Whether `swizzle=True` would do as well as this padding, in less memory.
    or_swizzle: bool = False

    def __str__(self) -> str:
        if self.layout is None:
            return "no padding or swizzle of this view helps; change which lanes access what"
        effect = "removes" if self.cycles_after == 0 else "only lessens"
        return (
            f"`{self.layout}` {effect} this view's conflicts (in a sample, {self.cycles_before:,} "
            f"cycles become {self.cycles_after:,}), and takes {self.nbytes:,} bytes"
        ) + "; so does `swizzle=True`, with no padding" * self.or_swizzle


class _Replay(NamedTuple):
    """The distinct accesses of one form, as row-major numbers of the view's elements."""

    rule: BankRule
    alignment: int
    #: [access, lane, element]; -1 for an idle lane or padding.
    elements: NDArray[np.int64]
    repeats: NDArray[np.int64]

    def cycles(self, places: NDArray[np.int64], itemsize: int) -> float:
        """Infinite if the same instructions could not reach the elements at these places."""
        active, moved = self.elements[..., 0] >= 0, places[self.elements] * itemsize
        in_order = moved - moved[..., :1] == itemsize * np.arange(moved.shape[-1])
        if not in_order[active].all() or (moved[active, 0] % self.alignment).any():
            return math.inf
        return int(conflict_cycles(self.rule, moved[..., 0], active) @ self.repeats)


def element_places(descriptor: TensorDescriptor) -> NDArray[np.int64]:
    """Each element's offset, in the shape of the view; -1 for one that is not stored."""
    index = tuple(np.indices(descriptor.lengths))
    places = np.where(descriptor.is_valid(index), descriptor.offset(index), -1)
    return np.broadcast_to(places, descriptor.lengths)


def find_remedy(allocation: LdsAllocation, samples: Sequence[Sample], room: int) -> Remedy | None:
    """None if the view has no conflicts. It may grow by `room` bytes."""
    places, itemsize = element_places(allocation.descriptor).ravel(), allocation.dtype.itemsize
    replays = list(_replays(allocation, places, samples))
    before = sum(replay.cycles(places, itemsize) for replay in replays)
    if before in (0, math.inf):
        return None
    where = next(iter(allocation.where), Location("<unknown>", 0))
    best = Remedy(where, None, int(before), int(before), allocation.nbytes)
    if allocation.descriptor.ndim < 2:
        return best
    width = _run_length(places.reshape(allocation.descriptor.lengths), itemsize)
    # A load straight to LDS may need a destination without gaps.
    copied = any(sample.access.mode is Mode.COPY for sample in samples)
    lengths, dtype = tuple(allocation.descriptor.lengths), allocation.dtype

    def cycles_in(descriptor: TensorDescriptor) -> float:
        moved = element_places(descriptor)
        # Where longer runs appear the compiler may use wider accesses, which were not replayed.
        if _run_length(moved, itemsize) > width:
            return math.inf
        return sum(replay.cycles(moved.ravel(), itemsize) for replay in replays)

    for family in (_swizzles, _paddings) if copied else (_paddings, _swizzles):
        for layout, descriptor in family(lengths, dtype):
            nbytes = descriptor.element_space_size * itemsize
            after = cycles_in(descriptor) if nbytes <= allocation.nbytes + room else math.inf
            if after < best.cycles_after:
                best = Remedy(where, layout, int(before), int(after), nbytes)
            if after == 0:
                # A few bytes of padding can cost a compute unit one of its blocks.
                swizzled = make_swizzled_descriptor(lengths, dtype)
                is_padded = nbytes > swizzled.element_space_size * itemsize
                return replace(best, or_swizzle=is_padded and cycles_in(swizzled) == 0)
    return best


def _replays(
    allocation: LdsAllocation, places: NDArray[np.int64], samples: Sequence[Sample]
) -> Iterator[_Replay]:
    itemsize, size = allocation.dtype.itemsize, allocation.nbytes // allocation.dtype.itemsize
    element_at, stored = np.full(size + 1, -1), (places >= 0) & (places < size)
    element_at[places[stored]] = np.flatnonzero(stored)
    forms: dict[tuple[Access, BankRule], list[NDArray[np.uint32]]] = {}
    for access, rule, offsets in samples:
        forms.setdefault((access, rule), []).append(offsets)
    for (access, rule), all_offsets in forms.items():
        offsets, repeats = np.unique(np.concatenate(all_offsets), axis=0, return_counts=True)
        first = (offsets.astype(np.int64) - allocation.offset) // itemsize
        touched = first[..., None] + np.arange(max(1, access.nbytes // itemsize))
        inside = (offsets != IDLE)[..., None] & (touched >= 0) & (touched < size)
        yield _Replay(rule, access.alignment, element_at[np.where(inside, touched, size)], repeats)


def _run_length(places: NDArray[np.int64], itemsize: int) -> int:
    """The most elements of a row that one aligned access can always take."""
    run = math.gcd(MAX_ACCESS_BYTES // itemsize, places.shape[-1])
    while ((runs := places.reshape(-1, run)) != runs[:, :1] // run * run + np.arange(run)).any():
        run //= 2
    return run


def _paddings(lengths: tuple[int, ...], dtype: DType) -> Iterator[tuple[str, TensorDescriptor]]:
    for pad in range(_BANK_PERIOD // dtype.itemsize):
        yield f"pad={pad}", make_padded_descriptor(lengths, pad)


def _swizzles(lengths: tuple[int, ...], dtype: DType) -> Iterator[tuple[str, TensorDescriptor]]:
    yield "swizzle=True", make_swizzled_descriptor(lengths, dtype)
    powers = [1 << n for n in range(7)]
    for rows, period, vector in itertools.product(powers[:5], powers[1:], powers[5::-1]):
        if lengths[-1] % (vector * period) == 0 and lengths[-2] % rows == 0:
            options = {"vector": vector, "period": period, "rows_per_phase": rows}
            spelled = ", ".join(f"{name}={value}" for name, value in options.items())
            descriptor = make_swizzled_descriptor(lengths, **options)
            yield f"make_swizzled_descriptor({lengths}, {spelled})", descriptor
