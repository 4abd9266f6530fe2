"""What each operation must know of a row before it can scale it: a few numbers, its summary.

One function adds pieces to a summary and pools it with those of other lanes. Along a long row, each
lane keeps its own and waits for no other; they are pooled at the end, as are a split row's parts.
"""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

import cktile_jit as ck
from cktile_jit.ops.rows.access import Piece, Rows, Scaler
from cktile_jit.ops.rows.lanes import exp_for, shrinkage

Summary: TypeAlias = tuple[Any, ...]
#: `pool(op, *scalars)` reduces each over the lanes that share the summary.
Pool: TypeAlias = Callable[..., Sequence[Any]]

#: No summary has more numbers.
SUMMARY_LENGTH = 8
#: Weighed by this, the elements of any row add up without overflow.
_SHARE = 2.0**-40


def alone(_: Any, *values: Any) -> Sequence[Any]:
    """The `Pool` of one lane."""
    return values


class Normaliser(ABC):
    #: What stands for the elements past a row's end.
    fill = 0.0

    def __init__(self, rows: Rows) -> None:
        self.rows, self.limits = rows, np.finfo(rows.dtype)
        #: Whether a row's squares can pass the range of the type that is computed in.
        self.may_overflow = rows.stored_dtype != ck.float16

    @abstractmethod
    def empty(self) -> Summary:
        """The summary of no elements."""

    @abstractmethod
    def summarise(self, before: Summary | None, pieces: Sequence[Piece], pool: Pool) -> Summary:
        """Of all that the pool's lanes have seen. With none `before`, that is the whole row."""

    @abstractmethod
    def scaler(self, summary: Summary, eps: Any) -> Scaler:
        """For the row that has this summary."""


class Softmax(Normaliser):
    """The greatest element, and the sum of the exponentials measured from it."""

    fill = -math.inf

    def empty(self) -> Summary:
        # The maximum starts finite, so that a piece that is all -inf weighs 0 and not NaN.
        return float(self.limits.min), 0.0

    def summarise(self, before: Summary | None, pieces: Sequence[Piece], pool: Pool) -> Summary:
        fold, (old_top, old_total) = self.rows.fold, before or self.empty()
        (top,) = pool(ck.fmax, reduce(ck.fmax, (fold(x, ck.fmax) for x, _ in pieces), old_top))
        totals = [fold(self._exp(x - top), ck.add) for x, _ in pieces]
        if before:
            totals.append(old_total * self._exp(old_top - top))
        return top, *pool(ck.add, _sum(totals))

    def scaler(self, summary: Summary, eps: Any) -> Scaler:
        top, scale = summary[0], 1 / summary[1]
        return lambda piece: self._exp(piece.values - top) * scale

    def _exp(self, x: Any) -> Any:
        return exp_for(self.rows.stored_dtype, x)


class RmsNorm(Normaliser):
    """The sum of the squares, and that of a shrunken copy, which takes over if it overflows."""

    @property
    def _shrink(self) -> float:
        return shrinkage(self.rows.dtype)

    def empty(self) -> Summary:
        return (0.0, 0.0) if self.may_overflow else (0.0,)

    def summarise(self, before: Summary | None, pieces: Sequence[Piece], pool: Pool) -> Summary:
        sums = [before] if before else []
        sums += [self._squares(x) for x, _ in pieces]
        return tuple(pool(ck.add, *map(_sum, zip(*sums, strict=True))))

    @ck.tile_function
    def _squares(self, x: Any) -> Summary:
        squares = self.rows.dot(x, x)
        if not self.may_overflow:
            return (squares,)
        shrunken = squares * self._shrink * self._shrink
        if ck.unlikely(ck.isinf(squares)):
            small = x * self._shrink
            shrunken = self.rows.dot(small, small)
        return squares, shrunken

    def scaler(self, summary: Summary, eps: Any) -> Scaler:
        squares, unit = summary[0], ck.cast(1, self.rows.dtype)
        if self.may_overflow:
            overflows = ck.isinf(squares)
            unit = ck.where(overflows, self._shrink, unit)
            squares = ck.where(overflows, summary[1], squares)
        scale = ck.rsqrt(squares / self.rows.length + eps * unit * unit) * unit
        return lambda piece: piece.values * scale


class LayerNorm(Normaliser):
    """The `total` and the `squares` of `x * unit - pivot`, and the sums that choose those two.

    The pivot is near the mean, so a large mean cancels no digits, and what rounding the pivot lost
    shows in `total`. The unit is a power of two, at most 1, in which no square overflows.
    """

    def empty(self) -> Summary:
        return 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0

    def summarise(self, before: Summary | None, pieces: Sequence[Piece], pool: Pool) -> Summary:
        rows = self.rows
        count, share, size = self._rough_sums(before, pieces, pool)
        unit = ck.fmin(_unit_for(size), 1) if self.may_overflow else ck.cast(1, rows.dtype)
        pivot = share * unit * (1 / _SHARE) / ck.fmax(count, 1)
        centred = [_centred(piece, unit, pivot) for piece in pieces]
        sums = [(rows.fold(x, ck.add), rows.dot(x, x)) for x in centred]
        if before:
            old_unit, old_pivot, total, squares, old_count, _, _ = before
            ratio = unit * _unit_for(old_unit) if self.may_overflow else 1
            total, squares, shift = (
                total * ratio,
                squares * ratio * ratio,
                old_pivot * ratio - pivot,
            )
            moved = total + shift * old_count
            sums.append((moved, squares + shift * (total + moved)))
        total, squares = pool(ck.add, *map(_sum, zip(*sums, strict=True)))
        return unit, pivot, total, squares, count, share, size

    def _rough_sums(self, before: Summary | None, pieces: Sequence[Piece], pool: Pool) -> Summary:
        """How many elements there are, and the sums of their shares and of those shares' sizes."""
        rows, zero = self.rows, ck.cast(0, self.rows.dtype)
        sums = {"share": [rows.dot(x, _SHARE) for x, _ in pieces]}
        if self.may_overflow:
            sums["size"] = [rows.dot(abs(x), _SHARE) for x, _ in pieces]
        if before:
            sums["count"] = [rows.fold(mask.astype(rows.dtype), ck.add) for _, mask in pieces]
            for name, old in zip(("count", "share", "size"), before[-3:], strict=True):
                sums.get(name, []).append(old)
        pooled = dict(zip(sums, pool(ck.add, *map(_sum, sums.values())), strict=True))
        count = pooled["count"] if before else ck.cast(rows.length, rows.dtype)
        return count, pooled["share"], pooled.get("size", zero)

    def scaler(self, summary: Summary, eps: Any) -> Scaler:
        (unit, pivot, total, squares, *_), length = summary, self.rows.length
        mean, eps = total / length, ck.cast(eps, self.rows.dtype)
        variance = ck.maximum(squares / length - mean * mean, 0)
        # Scaled, `eps` must not vanish: it is all that a constant row has.
        least = ck.minimum(eps, self.limits.smallest_normal)
        scale = ck.rsqrt(variance + ck.maximum(eps * unit * unit, least))
        return lambda piece: (_centred(piece, unit, pivot) - mean) * scale


def _centred(piece: Piece, unit: Any, pivot: Any) -> Any:
    """The zeros past a row's end stay zeros, for one choice in each vector."""
    return ck.fma(piece.values, unit, ck.where(piece.inside, -pivot, 0))


def _sum(terms: Iterable[Any]) -> Any:
    """Unlike `sum`, it spends no instruction on adding zero."""
    return reduce(operator.add, terms)


def _unit_for(size: Any) -> Any:
    """The power of two that scales `size` to between 1 and 2, or else the least normal one."""
    limits = np.finfo(size.dtype)
    bits = ck.fmin(size, 1 / limits.smallest_normal).view(f"i{size.dtype.itemsize}")
    twice_the_bias = 2 * (limits.maxexp - 1)
    return (twice_the_bias - (bits >> limits.nmant) << limits.nmant).view(size.dtype)
