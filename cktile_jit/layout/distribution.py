"""Distributions: which thread holds each element of a tile, and in which of its registers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_axes, as_axis, as_int, as_ints
from cktile_jit.layout.digits import (
    Digit,
    Digits,
    canonical,
    decode,
    encode,
    group,
    offsets,
    regrouped,
)
from cktile_jit.layout.encoding import (
    Encoding,
    as_encoding,
    make_reduce_tile_distribution_encoding,
)

#: A table with more integers than this (1 GiB of them) is refused rather than built.
MAX_TABLE_SIZE = 1 << 27

# Staging derives the same few distributions over and over. The caches are keyed by encoding,
# because equal distributions may still differ in their P dimensions.
_cached = lru_cache(maxsize=4096)


@dataclass(frozen=True, eq=False, repr=False)
class Distribution:
    """Which thread holds each element of a tile, and in which of its registers.

    Two are equal when every thread holds the same elements in the same order, however they were
    spelled. A thread's number is the row-major flattening of the encoding's P (partition)
    dimensions, and an element's number within its thread is that of the Y dimensions.
    """

    encoding: Encoding

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoding", as_encoding(self.encoding))

    @staticmethod
    def from_digits(
        ndim: int,
        thread_digits: Iterable[Digit],
        element_digits: Iterable[Digit],
        p_lengths: Sequence[int] | None = None,
    ) -> Distribution:
        """From digits, most significant first. There is one P dimension unless `p_lengths` says."""
        lengths = None if p_lengths is None else as_ints(p_lengths, "p_lengths", minimum=1)
        return _from_digits(ndim, canonical(thread_digits), canonical(element_digits), lengths)

    @cached_property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.encoding.hs_lengthss))

    @cached_property
    def ndim(self) -> int:
        return self.encoding.ndim

    @cached_property
    def p_lengths(self) -> tuple[int, ...]:
        return tuple(math.prod(map(self.encoding.length_of, p)) for p in self.encoding.ps)

    @cached_property
    def y_lengths(self) -> tuple[int, ...]:
        return tuple(map(self.encoding.length_of, self.encoding.ys))

    @cached_property
    def threads(self) -> int:
        return math.prod(self.p_lengths)

    @cached_property
    def elements(self) -> int:
        """How many elements each thread holds."""
        return math.prod(self.y_lengths)

    @cached_property
    def replicas(self) -> int:
        """How many threads hold each element."""
        return math.prod(digit.length for digit in self.thread_digits if digit.dim is None)

    @cached_property
    def thread_digits(self) -> Digits:
        """The canonical digits of a thread's number, most significant first."""
        return decode(self.encoding, (digit for p in self.encoding.ps for digit in p))

    @cached_property
    def element_digits(self) -> Digits:
        """The canonical digits of an element's number in its thread, most significant first."""
        return decode(self.encoding, self.encoding.ys)

    @cached_property
    def thread_offsets(self) -> NDArray[np.int64]:
        """[thread, dimension]: the coordinates of each thread's first element."""
        self._check_table_size(self.threads)
        return offsets(self.thread_digits, self.ndim)

    @cached_property
    def element_offsets(self) -> NDArray[np.int64]:
        """[element, dimension]: where each of a thread's elements lies, from its first."""
        self._check_table_size(self.elements)
        return offsets(self.element_digits, self.ndim)

    def coordinates(self) -> NDArray[np.int64]:
        """[thread, element, dimension]: the place in the tile of everything that is held."""
        self._check_table_size(self.threads * self.elements)
        return self.thread_offsets[:, None] + self.element_offsets

    def reduced(self, axis: int | Sequence[int]) -> Distribution:
        """Without `axis` (one or several). Threads that differed along it become replicas."""
        return _reduced(self.encoding, as_axes(axis, self.ndim))

    def permuted(self, axes: Sequence[int]) -> Distribution:
        """With dimension i taken from `axes[i]`, as in `numpy.transpose`. No element moves."""
        order = as_axes(as_ints(axes, "axes", count=self.ndim), self.ndim)
        return _rearranged(self.encoding, order)

    def expanded(self, axis: int) -> Distribution:
        """With a new dimension of length 1 at `axis`."""
        axis = as_axis(axis, self.ndim + 1)
        return _rearranged(self.encoding, (*range(axis), None, *range(axis, self.ndim)))

    def repeated(self, count: int, axis: int) -> Distribution:
        """That of `count` such tiles side by side along `axis`, as `concatenate` gives."""
        count, axis = as_int(count, "the count", 1), as_axis(axis, self.ndim)
        elements = Digit(count, axis, self.lengths[axis]), *self.element_digits
        return Distribution.from_digits(self.ndim, self.thread_digits, elements, self.p_lengths)

    def sliced(self, axis: int, start: int, stop: int) -> Distribution:
        """The part from `start` to `stop` along `axis`: each thread keeps some elements, in order.

        They are those whose `element_offsets` along `axis` lie in that range. A slice that cuts
        across lanes is refused.
        """
        axis = as_axis(axis, self.ndim)
        start, stop = as_int(start, "a slice's start"), as_int(stop, "a slice's stop")
        if not 0 <= start < stop <= self.lengths[axis]:
            raise TileError(
                f"the slice {start}:{stop} of dimension {axis} is empty or leaves the tile; "
                f"take a part of 0:{self.lengths[axis]}"
            )
        return _sliced(self.encoding, axis, start, stop)

    def reshaped(self, lengths: Sequence[int]) -> Distribution:
        """With other lengths, in row-major order as in NumPy. One may be -1. No element moves."""
        lengths, size = as_ints(lengths, "the new lengths", minimum=-1), math.prod(self.lengths)
        if lengths.count(-1) == 1 and 0 not in lengths:
            lengths = tuple(size // -math.prod(lengths) if n < 0 else n for n in lengths)
        if math.prod(lengths) != size or -1 in lengths:
            raise TileError(f"cannot reshape {self.lengths} to {lengths}; the sizes must match")
        threads, elements = (
            [part for digit in digits for part in regrouped(digit, self.lengths, lengths)]
            for digits in (self.thread_digits, self.element_digits)
        )
        return self.from_digits(len(lengths), threads, elements, self.p_lengths)

    def run_length(self, axis: int) -> int:
        """How many consecutive coordinates along `axis` each thread holds."""
        axis = as_axis(axis, self.ndim)
        lengths = {d.stride: d.length for d in self.element_digits if d.dim == axis}
        run = 1
        while run in lengths:
            run *= lengths[run]
        return run

    def packed(self, count: int | Fraction) -> Distribution:
        """With `count` neighbours along the last dimension as one element, as bytes hold nibbles.

        A fraction splits elements instead. Each thread's runs come last among its elements.
        """
        last, run = self.ndim - 1, self.run_length(-1)
        if count <= 0 or run % count:
            raise TileError(
                f"cannot pack {count} elements into one: {self} gives each thread runs of {run} "
                "along the last dimension; use convert_tile to reach longer runs"
            )

        def scaled(digits: Iterable[Digit]) -> list[Digit]:
            return [d._replace(stride=d.stride // count) if d.dim == last else d for d in digits]

        outer = (d for d in self.element_digits if d.dim != last or d.stride >= run)
        elements = *scaled(outer), Digit(run // count, last, 1)
        return self.from_digits(self.ndim, scaled(self.thread_digits), elements, self.p_lengths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Distribution):
            return NotImplemented
        return self is other or self._meaning == other._meaning

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Distribution, (self.encoding,)

    def __repr__(self) -> str:
        """The shape, the counts, and where element `e` of thread `t` lies."""
        shape = "x".join(map(str, self.lengths)) or "scalar"
        copies = f", {self.replicas} replicas" if self.replicas > 1 else ""
        index = ", ".join(self.formula(dim) for dim in range(self.ndim))
        return (
            f"Distribution({shape}: {self.threads} threads t x {self.elements} elements e{copies}, "
            f"at [{index}])"
        )

    def formula(self, dim: int) -> str:
        """Coordinate `dim` as a Python expression in the thread `t` and its element `e`."""
        terms = []
        for name, digits in (("t", self.thread_digits), ("e", self.element_digits)):
            for place, digit in enumerate(digits):
                if digit.dim == dim:
                    below = math.prod(low.length for low in digits[place + 1 :])
                    term = name + (f"//{below}" if below > 1 else "")
                    term += f"%{digit.length}" if place else ""
                    term += f"*{digit.stride}" if digit.stride > 1 else ""
                    terms.append((digit.stride, term))
        return " + ".join(term for _, term in sorted(terms, reverse=True)) or "0"

    @cached_property
    def _meaning(self) -> tuple[tuple[int, ...], Digits, Digits]:
        return self.lengths, self.thread_digits, self.element_digits

    @cached_property
    def _hash(self) -> int:
        return hash(self._meaning)

    def _check_table_size(self, rows: int) -> None:
        if rows * max(self.ndim, 1) > MAX_TABLE_SIZE or max(self.lengths, default=0) >= 1 << 63:
            raise TileError(
                f"{self} is too large to list element by element; "
                "use a smaller tile and move a window over the data"
            )


def make_static_tile_distribution(encoding: Encoding | Distribution) -> Distribution:
    """The distribution of an encoding. A distribution is returned as it is."""
    if isinstance(encoding, Distribution):
        return encoding
    return _distribution(as_encoding(encoding))


as_distribution = make_static_tile_distribution

_distribution = _cached(Distribution)


@_cached
def _from_digits(
    ndim: int, threads: Digits, elements: Digits, p_lengths: tuple[int, ...] | None
) -> Distribution:
    ps = [threads] if p_lengths is None else group(threads, p_lengths)
    return _distribution(encode(ndim, ps, elements))


@_cached
def _reduced(encoding: Encoding, axes: tuple[int, ...]) -> Distribution:
    return _distribution(make_reduce_tile_distribution_encoding(encoding, axes))


@_cached
def _rearranged(encoding: Encoding, sources: tuple[int | None, ...]) -> Distribution:
    """Dimension i is the old `sources[i]`, or a new one without digits for None."""
    majors = {0: 0} | {old + 1: new + 1 for new, old in enumerate(sources) if old is not None}
    return _distribution(
        Encoding.from_ids(
            encoding.rs_lengths,
            [() if old is None else encoding.hs_lengthss[old] for old in sources],
            [[(majors[major], minor) for major, minor in p] for p in encoding.ps],
            [(majors[major], minor) for major, minor in encoding.ys],
        )
    )


@_cached
def _sliced(encoding: Encoding, axis: int, start: int, stop: int) -> Distribution:
    whole = _distribution(encoding)
    grain = max((d.stride * d.length for d in whole.thread_digits if d.dim == axis), default=1)
    if start % grain or stop % grain:
        raise TileError(
            f"the slice {start}:{stop} of dimension {axis} cuts across lanes: {whole} spreads "
            f"each run of {grain} over several threads; slice at multiples of {grain}, or use "
            "convert_tile to reach a distribution with shorter runs"
        )

    def narrowed(digit: Digit) -> Digit:
        if digit.dim != axis:
            return digit
        span = digit.stride * digit.length
        if start % span == stop % span == 0:
            return digit
        first, last = start // digit.stride, (stop - 1) // digit.stride
        whole_steps = start % digit.stride == stop % digit.stride == 0
        if first == last or (whole_steps and first // digit.length == last // digit.length):
            return digit._replace(length=last - first + 1)
        run = span if whole_steps else digit.stride
        raise TileError(
            f"the slice {start}:{stop} of dimension {axis} takes unequal parts of the runs of "
            f"{run} in which {whole} orders a lane's elements; slice at multiples of {run}, or "
            "inside one run"
        )

    elements = canonical(map(narrowed, whole.element_digits))
    return _from_digits(whole.ndim, whole.thread_digits, elements, whole.p_lengths)
