"""CK Tile's encoding of who holds what, and its algebra.

Each tile (X) dimension is written in mixed radix as a list of H digits. Replica (R) digits stand
for no dimension: threads that differ only in them hold copies. Every digit belongs either to a
partition (P) dimension, which numbers threads, or to a Y dimension, which numbers a thread's
elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_axes, as_ints, as_tuple, counted

#: (major, minor). Major 0 is R and major i + 1 is X dimension i; minor is the place in that list.
DigitId: TypeAlias = tuple[int, int]

REPLICA = 0


@dataclass(frozen=True, init=False, repr=False)
class Encoding:
    """CK's `tile_distribution_encoding`. Two are equal when they are spelled alike.

    It names a digit by (major, minor). Major 0 is the list of replica digits `rs_lengths`, and
    major i + 1 is dimension i's list in `hs_lengthss`. Minor is the place in that list. An encoding
    is accepted wherever a distribution is.

    Example:

        encoding = ck.tile_distribution_encoding(
            rs_lengths=[],
            hs_lengthss=[[2, 4, 8], [8, 8]],
            ps_to_rhss_major=[[1], [1, 2]],
            ps_to_rhss_minor=[[1], [2, 0]],
            ys_to_rhs_major=[1, 2],
            ys_to_rhs_minor=[0, 1],
        )
        spread = ck.make_static_tile_distribution(encoding)
        assert spread == ck.coalesced_distribution((64, 64), ck.float16, waves=4, warp_size=64)
    """

    rs_lengths: tuple[int, ...]
    hs_lengthss: tuple[tuple[int, ...], ...]
    ps_to_rhss_major: tuple[tuple[int, ...], ...]
    ps_to_rhss_minor: tuple[tuple[int, ...], ...]
    ys_to_rhs_major: tuple[int, ...]
    ys_to_rhs_minor: tuple[int, ...]

    def __init__(
        self,
        rs_lengths: Sequence[int],
        hs_lengthss: Sequence[Sequence[int]],
        ps_to_rhss_major: Sequence[Sequence[int]],
        ps_to_rhss_minor: Sequence[Sequence[int]],
        ys_to_rhs_major: Sequence[int],
        ys_to_rhs_minor: Sequence[int],
    ) -> None:
        vars(self).update(
            rs_lengths=as_ints(rs_lengths, "rs_lengths", minimum=1),
            hs_lengthss=_nested_ints(hs_lengthss, "hs_lengthss", minimum=1),
            ps_to_rhss_major=_nested_ints(ps_to_rhss_major, "ps_to_rhss_major"),
            ps_to_rhss_minor=_nested_ints(ps_to_rhss_minor, "ps_to_rhss_minor"),
            ys_to_rhs_major=as_ints(ys_to_rhs_major, "ys_to_rhs_major"),
            ys_to_rhs_minor=as_ints(ys_to_rhs_minor, "ys_to_rhs_minor"),
        )
        self._check_lists_pair_up()
        self._check_each_digit_has_one_owner()

    @classmethod
    def from_ids(
        cls,
        rs_lengths: Sequence[int],
        hs_lengthss: Sequence[Sequence[int]],
        ps: Sequence[Sequence[DigitId]],
        ys: Sequence[DigitId],
    ) -> Encoding:
        """An encoding from (major, minor) pairs in place of parallel lists."""
        return cls(
            rs_lengths,
            hs_lengthss,
            [[major for major, _ in p] for p in ps],
            [[minor for _, minor in p] for p in ps],
            [major for major, _ in ys],
            [minor for _, minor in ys],
        )

    @property
    def ndim(self) -> int:
        return len(self.hs_lengthss)

    @property
    def rhs_lengthss(self) -> tuple[tuple[int, ...], ...]:
        """Every digit's length, indexed by major and then minor."""
        return (self.rs_lengths, *self.hs_lengthss)

    @property
    def ps(self) -> tuple[tuple[DigitId, ...], ...]:
        """The digits of each P dimension, most significant first."""
        pairs = zip(self.ps_to_rhss_major, self.ps_to_rhss_minor, strict=True)
        return tuple(tuple(zip(majors, minors, strict=True)) for majors, minors in pairs)

    @property
    def ys(self) -> tuple[DigitId, ...]:
        """The digit of each Y dimension."""
        return tuple(zip(self.ys_to_rhs_major, self.ys_to_rhs_minor, strict=True))

    def length_of(self, digit: DigitId) -> int:
        major, minor = digit
        return self.rhs_lengthss[major][minor]

    def __repr__(self) -> str:
        members = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in fields(self))
        return f"tile_distribution_encoding({members})"

    def _check_lists_pair_up(self) -> None:
        _check_same_length("ps_to_rhss_{}", self.ps_to_rhss_major, self.ps_to_rhss_minor)
        for p, pair in enumerate(zip(self.ps_to_rhss_major, self.ps_to_rhss_minor, strict=True)):
            _check_same_length(f"ps_to_rhss_{{}}[{p}]", *pair)
        _check_same_length("ys_to_rhs_{}", self.ys_to_rhs_major, self.ys_to_rhs_minor)

    def _check_each_digit_has_one_owner(self) -> None:
        claims = [(digit, f"P{p}") for p, digits in enumerate(self.ps) for digit in digits]
        claims += [(digit, f"Y{y}") for y, digit in enumerate(self.ys)]
        owners: dict[DigitId, str] = {}
        for digit, owner in claims:
            self._check_in_range(digit, owner)
            if digit in owners:
                raise _invalid(
                    f"{self._describe(digit)} is used twice, by {owners[digit]} and by {owner}; "
                    "give each digit to exactly one P or Y dimension"
                )
            owners[digit] = owner
        for digit in self.ys:
            if digit[0] == REPLICA:
                raise _invalid(
                    f"{owners[digit]} names the replica {self._describe(digit)}, but a thread "
                    "cannot hold copies of an element; give the digit to a P dimension"
                )
        for major, lengths in enumerate(self.rhs_lengthss):
            for minor, length in enumerate(lengths):
                if (major, minor) not in owners and (major != REPLICA or length > 1):
                    raise _invalid(
                        f"{self._describe((major, minor))} is never used; "
                        "give each digit to exactly one P or Y dimension"
                    )

    def _check_in_range(self, digit: DigitId, owner: str) -> None:
        major, minor = digit
        if not 0 <= major <= self.ndim:
            raise _invalid(
                f"major {major} of {owner} is out of range; with {counted(self.ndim, 'dimension')} "
                f"it runs from 0 (R) to {self.ndim}"
            )
        lengths = self.rhs_lengthss[major]
        if not 0 <= minor < len(lengths):
            raise _invalid(
                f"minor {minor} of {owner} is out of range; major {major} is "
                f"{_list_name(major)} = {lengths}, and minors count its digits from 0"
            )

    def _describe(self, digit: DigitId) -> str:
        major, minor = digit
        return f"digit {digit} ({_list_name(major)}[{minor}] = {self.length_of(digit)})"


tile_distribution_encoding = Encoding


def as_encoding(layout: Any) -> Encoding:
    """`layout` itself, or a distribution's encoding."""
    encoding = getattr(layout, "encoding", layout)
    if not isinstance(encoding, Encoding):
        raise TileError(
            f"expected a tile distribution or its encoding, not {layout!r}; make one with "
            "named_distribution or coalesced_distribution, or take a block shape's `.distribution`"
        )
    return encoding


def make_embed_tile_distribution_encoding(outer: Encoding, inner: Encoding) -> Encoding:
    """Put a tile of `inner` at each element of `outer`. Inner digits are the less significant."""
    outer, inner = as_encoding(outer), as_encoding(inner)
    if outer.ndim != inner.ndim:
        raise TileError(
            f"cannot embed an encoding of {counted(inner.ndim, 'dimension')} in one of "
            f"{outer.ndim}; give both the same number (a dimension may have no digits)"
        )

    def after_outer(digits: Iterable[DigitId]) -> tuple[DigitId, ...]:
        return tuple((major, len(outer.rhs_lengthss[major]) + minor) for major, minor in digits)

    return Encoding.from_ids(
        outer.rs_lengths + inner.rs_lengths,
        [high + low for high, low in zip(outer.hs_lengthss, inner.hs_lengthss, strict=True)],
        [*outer.ps, *map(after_outer, inner.ps)],
        outer.ys + after_outer(inner.ys),
    )


def make_reduce_tile_distribution_encoding(
    encoding: Encoding, dims: int | Sequence[int]
) -> Encoding:
    """Drop dimensions. Their Y digits vanish, and their P digits become replicas."""
    encoding = as_encoding(encoding)
    dropped = {dim + 1 for dim in as_axes(dims, encoding.ndim)}
    kept = [major for major in range(encoding.ndim + 1) if major not in dropped]
    replicas = sorted(digit for p in encoding.ps for digit in p if digit[0] in dropped)

    def renumbered(digit: DigitId) -> DigitId:
        major, minor = digit
        if major in dropped:
            return REPLICA, len(encoding.rs_lengths) + replicas.index(digit)
        return kept.index(major), minor

    return Encoding.from_ids(
        [*encoding.rs_lengths, *map(encoding.length_of, replicas)],
        [encoding.rhs_lengthss[major] for major in kept[1:]],
        [[renumbered(digit) for digit in p] for p in encoding.ps],
        [renumbered(digit) for digit in encoding.ys if digit[0] not in dropped],
    )


def _nested_ints(rows: Any, what: str, minimum: int | None = None) -> tuple[tuple[int, ...], ...]:
    numbered = enumerate(as_tuple(rows, what))
    return tuple(as_ints(row, f"{what}[{i}]", minimum) for i, row in numbered)


def _check_same_length(name: str, majors: Sequence[Any], minors: Sequence[Any]) -> None:
    if len(majors) != len(minors):
        raise _invalid(
            f"{name.format('major')} = {majors} and {name.format('minor')} = {minors} differ in "
            "length; each major needs its minor"
        )


def _list_name(major: int) -> str:
    return "rs_lengths" if major == REPLICA else f"hs_lengthss[{major - 1}]"


def _invalid(rule: str) -> TileError:
    return TileError(f"invalid encoding: {rule}")
