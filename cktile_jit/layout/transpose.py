"""The layouts of transposing loads.

A group of lanes reads a small block, a *quad*, each lane one run of a row, and the hardware hands
each lane a run of a column. With 16-bit elements and 16 lanes:

    addressed (4 x 16)                          received (16 x 4)
    row 0   lane 0   lane 1   lane 2   lane 3   lane i holds column i,
    row 1   lane 4   lane 5   lane 6   lane 7   rows 0 to 3
    row 2   lane 8   ...      (4 elements each)
    row 3   lane 12  ...

An encoding can be loaded this way if it ends in the quad's digits. The other digits stay with their
threads and elements, and swap dimensions.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.errors import TileError
from cktile_jit.layout.arguments import as_int, as_ints
from cktile_jit.layout.distribution import Distribution, as_distribution
from cktile_jit.layout.encoding import (
    REPLICA,
    DigitId,
    Encoding,
    as_encoding,
    make_embed_tile_distribution_encoding,
)

#: The bytes that one lane reads with `ds_read_b64_tr_b16` or `_b8`.
DS_READ_TR_SIZE = 8

_SWAPPED_MAJOR = (REPLICA, 2, 1)


@dataclass(frozen=True)
class DefaultTranspose:
    """The policy of gfx950's transposing reads.

    They work on a *quad*: a group of 16, 32 or 64 lanes reads 8 bytes each along rows, and each
    lane receives a run of a column. Elements have 8 or 16 bits. Unlike CK's, this policy refuses
    wider ones, and does not treat them as bytes.

    For a `policy=` of your own, pass a subclass, or an instance of one, that overrides any member.
    """

    dtype: DType

    #: The sizes to try, in order.
    lane_group_sizes: ClassVar[tuple[int, ...]] = (64, 32, 16)
    transpose_dims: ClassVar[tuple[int, ...]] = (1, 0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))

    def quad_input_encoding(self, lane_group_size: int) -> Encoding:
        """How a group of lanes addresses memory."""
        run = self._run(lane_group_size)
        columns = (lane_group_size // 16, 16 // run, run)
        return Encoding.from_ids((), ((run,), columns), [[(2, 0), (1, 0), (2, 1)]], [(2, 2)])

    def quad_output_encoding(self, lane_group_size: int) -> Encoding:
        """What the group receives."""
        run = self._run(lane_group_size)
        return Encoding.from_ids((), ((lane_group_size,), (run,)), [[(1, 0)]], [(2, 0)])

    def group_func(self, index: tuple[int, ...]) -> Sequence[int]:
        """The Y index at which a lane keeps the element that it received for Y index `index`."""
        return index

    def validate(self, encoding: Encoding, reverse: bool = False) -> int:
        """The first lane group size whose quad ends `encoding`; else an error naming the rule."""
        quad_of = self.quad_output_encoding if reverse else self.quad_input_encoding
        failures = []
        for size in self.lane_group_sizes:
            broken = _first_broken_rule(encoding, _checked_quad(quad_of(size)))
            if broken is None:
                return size
            failures.append((broken[0], -size, broken[1]))
        _, closest, rule = max(failures)
        raise TileError(
            f"the encoding cannot {'result from' if reverse else 'address'} a transposing load of "
            f"{self.dtype}: {rule} (for groups of {-closest} lanes, the closest of "
            f"{self.lane_group_sizes}); embed the policy's quad encoding in an outer one, or call "
            "load_tile_transpose(window, distribution), which takes any distribution"
        )

    def _run(self, lane_group_size: int) -> int:
        if as_int(lane_group_size, "lane_group_size") not in DefaultTranspose.lane_group_sizes:
            raise TileError(f"lane_group_size must be 16, 32 or 64, not {lane_group_size}")
        if self.dtype.itemsize > 2:
            raise TileError(
                f"transposing reads take 8- and 16-bit elements, not {self.dtype}; call "
                "load_tile_transpose(window, distribution), which takes any dtype"
            )
        return DS_READ_TR_SIZE // self.dtype.itemsize


@dataclass(frozen=True, init=False)
class TransposeTileDistributionTraits:
    """The encoding on the other side of a transposing load. With `reverse`, `encoding` is the
    loaded tile's, and the other addresses memory.

    `load_tile_transpose` works this out by itself. The traits are for code that follows CK in
    deriving one encoding from the other. An encoding is valid if it has two dimensions and ends in
    the policy's quad: in its digits of each dimension, its last P dimension and its Y dimensions.
    The traits raise on any other.

    Example:

        quad = ck.DefaultTranspose(ck.float16).quad_input_encoding(64)
        addressing = ck.input_tile_distribution_encoding(quad, 1, 2, 2, 2)
        loaded = ck.OutputTileDistributionTraits(addressing, ck.float16).transposed_encoding
        assert ck.InputTileDistributionTraits(loaded, ck.float16).transposed_encoding == addressing
    """

    encoding: Encoding
    policy: DefaultTranspose
    lane_group_size: int
    transposed_encoding: Encoding
    reverse: bool = False

    def __init__(
        self,
        encoding: Encoding | Distribution,
        dtype: Any,
        policy: Any = None,
        reverse: bool | None = None,
    ) -> None:
        encoding, policy = as_encoding(encoding), _as_policy(policy, dtype)
        reverse = self.reverse if reverse is None else bool(reverse)
        size = policy.validate(encoding, reverse)
        quads = policy.quad_input_encoding(size), policy.quad_output_encoding(size)
        old, new = map(_checked_quad, quads[::-1] if reverse else quads)
        vars(self).update(
            encoding=encoding,
            policy=policy,
            reverse=reverse,
            lane_group_size=size,
            transposed_encoding=_replace_quad(encoding, old, new),
        )

    @property
    def element_order(self) -> tuple[int, ...]:
        """For each element as a lane receives it, its number in the tile, by `group_func`."""
        lengths = as_distribution(self.encoding).y_lengths
        numbers = {y: n for n, y in enumerate(itertools.product(*map(range, lengths)))}
        grouped = [as_ints(self.policy.group_func(y), "group_func's result") for y in numbers]
        if set(grouped) != numbers.keys():
            raise TileError(
                f"the group_func of {self.policy} loses elements; it must map the Y indices of "
                f"lengths {lengths} one to one onto themselves"
            )
        return tuple(numbers[y] for y in grouped)


class OutputTileDistributionTraits(TransposeTileDistributionTraits):
    """From the encoding that addresses memory to that of the loaded tile."""

    reverse = False


class InputTileDistributionTraits(TransposeTileDistributionTraits):
    """From the encoding wanted for the loaded tile to the one that must address memory."""

    reverse = True


@dataclass(frozen=True, init=False)
class TransposeTileDistrChecker:
    """Whether a distribution can address a transposing load, and if not, the `reason`."""

    distr_encoding_valid: bool
    reason: str | None

    def __init__(
        self, distribution: Encoding | Distribution, dtype: Any, policy: Any = None
    ) -> None:
        encoding, policy, reason = as_encoding(distribution), _as_policy(policy, dtype), None
        try:
            policy.validate(encoding)
        except TileError as error:
            reason = error.message
        vars(self).update(distr_encoding_valid=reason is None, reason=reason)

    def __bool__(self) -> bool:
        return self.distr_encoding_valid


def input_tile_distribution_encoding(
    inner: Encoding,
    lead_iter_per_warp: int,
    second_iter_per_warp: int,
    lead_num_warps: int,
    second_num_warps: int,
) -> Encoding:
    """Repeat one wave's encoding over a block. The lead dimension is the last, contiguous one."""
    lead = (
        as_int(lead_iter_per_warp, "lead_iter_per_warp", 1),
        as_int(lead_num_warps, "lead_num_warps", 1),
    )
    second = (
        as_int(second_iter_per_warp, "second_iter_per_warp", 1),
        as_int(second_num_warps, "second_num_warps", 1),
    )
    outer = Encoding.from_ids((), (second, lead), [[(2, 1), (1, 1)]], [(2, 0), (1, 0)])
    return make_embed_tile_distribution_encoding(outer, inner)


def _as_policy(policy: Any, dtype: Any) -> DefaultTranspose:
    dtype = as_dtype(dtype)
    policy = DefaultTranspose if policy is None else policy
    if isinstance(policy, type) and issubclass(policy, DefaultTranspose):
        policy = policy(dtype)
    if not isinstance(policy, DefaultTranspose):
        raise TileError(f"{policy!r} is no transpose policy; derive one from DefaultTranspose")
    if policy.dtype.itemsize != dtype.itemsize:
        raise TileError(
            f"{policy} cannot move {dtype}; pass the policy's class, or one for {dtype}"
        )
    if tuple(policy.transpose_dims) != (1, 0) or not policy.lane_group_sizes:
        raise TileError(
            f"{policy} has transpose_dims {policy.transpose_dims} and lane_group_sizes "
            f"{policy.lane_group_sizes}; a policy must swap (1, 0), and offer at least one size"
        )
    return policy


def _checked_quad(quad: Encoding) -> Encoding:
    quad = as_encoding(quad)
    if quad.ndim != 2 or quad.rs_lengths or len(quad.ps) != 1 or quad.ys != (_last_digit(quad),):
        raise TileError(
            f"the policy's quad {quad} is malformed; it needs two dimensions, no replicas, one P "
            "dimension, and one Y dimension that is the last digit of the last dimension"
        )
    return quad


def _last_digit(encoding: Encoding) -> DigitId:
    return 2, len(encoding.hs_lengthss[1]) - 1


def _outer_counts(encoding: Encoding, quad: Encoding) -> list[int]:
    """For each major, how many digits precede the quad's."""
    pairs = zip(encoding.rhs_lengthss, quad.rhs_lengthss, strict=True)
    return [len(whole) - len(part) for whole, part in pairs]


def _shifted(digits: Iterable[DigitId], counts: Sequence[int]) -> tuple[DigitId, ...]:
    return tuple((major, counts[major] + minor) for major, minor in digits)


def _ends_with(whole: tuple[Any, ...], suffix: tuple[Any, ...]) -> bool:
    return not suffix or whole[-len(suffix) :] == suffix


def _first_broken_rule(encoding: Encoding, quad: Encoding) -> tuple[int, str] | None:
    """The rule's number, which tells how close the match came, and its text."""
    if encoding.ndim != 2:
        return 0, f"it must have 2 dimensions, not {encoding.ndim}"
    for dim, (whole, part) in enumerate(zip(encoding.hs_lengthss, quad.hs_lengthss, strict=True)):
        if not _ends_with(whole, part):
            return 1 + dim, f"the digits {whole} of dimension {dim} must end with the quad's {part}"
    lanes = encoding.ps[-1] if encoding.ps else ()
    quad_lanes = _shifted(quad.ps[0], _outer_counts(encoding, quad))
    if not encoding.ps or not _ends_with(lanes, quad_lanes):
        return 3, (
            f"the (major, minor) digits {lanes} of the last P dimension must end with the quad's "
            f"{quad_lanes}"
        )
    if not _ends_with(encoding.ys, (_last_digit(encoding),)):
        return 4, (
            f"the (major, minor) digits {encoding.ys} of the Y dimensions must end with "
            f"{_last_digit(encoding)}, the last digit of dimension 1"
        )
    return None


def _replace_quad(encoding: Encoding, old: Encoding, new: Encoding) -> Encoding:
    """Take the quad `old` off the end of `encoding`, transpose the rest, and append `new`."""
    before, after = as_distribution(old), as_distribution(new)
    if before.lengths != after.lengths[::-1] or before.elements != after.elements:
        raise TileError(
            f"the policy's quads {before} and {after} do not match; one must have the other's "
            "lengths swapped, and the same vector length"
        )
    # A policy with its own `validate` may have let anything through.
    if broken := _first_broken_rule(encoding, old):
        raise TileError(f"the policy accepted an encoding that lacks its quad: {broken[1]}")

    def swapped(digits: Iterable[DigitId]) -> tuple[DigitId, ...]:
        return tuple((_SWAPPED_MAJOR[major], minor) for major, minor in digits)

    _, rows, columns = _outer_counts(encoding, old)
    outer_hs = encoding.hs_lengthss[1][:columns], encoding.hs_lengthss[0][:rows]
    counts = (0, columns, rows)
    *waves, lanes = map(swapped, encoding.ps)
    return Encoding.from_ids(
        encoding.rs_lengths,
        [outer + quad for outer, quad in zip(outer_hs, new.hs_lengthss, strict=True)],
        [*waves, lanes[: len(lanes) - len(old.ps[0])] + _shifted(new.ps[0], counts)],
        swapped(encoding.ys[:-1]) + _shifted(new.ys, counts),
    )
