"""How a fragment's k is dealt to lanes. Reordering k alike in A and B leaves the product unchanged.

Two 16x16x16 MFMAs cover 32 of k, and each gives a lane four. What lanes 0-15 hold:

    k_pack=4    k = 0..3 and 16..19     as C comes out, so it can be the next A as it stands
    k_pack=8    k = 0..7                one 16-byte read from LDS serves both instructions
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from cktile_jit.dtypes import bit_width
from cktile_jit.errors import TileError
from cktile_jit.intrinsics.cooperative import cooperative_loads
from cktile_jit.intrinsics.matrix import MmaOp
from cktile_jit.layout import Digit, Distribution
from cktile_jit.layout.arguments import as_int, is_power_of_two
from cktile_jit.signature import MAX_ACCESS_BYTES
from cktile_jit.targets import Target
from cktile_jit.tile.alignment import low_bits

_K = 1


class Operands(NamedTuple):
    """One instruction's distributions, named as the fragment sees them."""

    a: Distribution
    b: Distribution
    c: Distribution
    scales: tuple[Distribution, Distribution] | None


def operands_of(op: MmaOp, swapped: bool) -> Operands:
    """Swapped, the instruction computes C transposed, as B @ A.T."""
    scales = (op.a_scale, op.b_scale) if op.a_scale and op.b_scale else None
    if swapped:
        return Operands(op.b, op.a, op.c.permuted((1, 0)), scales and (scales[1], scales[0]))
    return Operands(op.a, op.b, op.c, scales)


def choose_k_pack(op: MmaOp, fragment_k: int, target: Target, asked: int | None) -> int | None:
    """How many consecutive k a lane is given; None keeps the instruction's own order."""
    held = _held(op.a) * (fragment_k // op.k)
    if asked is not None:
        if op.a_scale is not None:
            raise TileError(
                f"{op.name} scales blocks of k, so its order is fixed; leave `k_pack` out"
            )
        if not is_power_of_two(as_int(asked, "k_pack")) or held % asked:
            raise TileError(
                f"k_pack must be a power of two that divides the {held} values of k that a lane "
                f"holds, not {asked}"
            )
        return int(asked)
    # `ldmatrix` already deals k out as the instruction wants it.
    if op.a_scale is not None or any(not row.transposes for row in cooperative_loads(target)):
        return None
    widest = math.gcd(held, 8 * MAX_ACCESS_BYTES // bit_width(op.a_dtype))
    return max(widest, op.a.run_length(_K))


def check_scale_pack(op: MmaOp, fragment_k: int, asked: int) -> int:
    blocks = fragment_k // op.k
    if as_int(asked, "scale_pack", 1) > 1 and op.a_scale is None:
        raise TileError(f"{op.name} takes no block scales; leave `scale_pack` out")
    if blocks % asked:
        raise TileError(
            f"scale_pack must divide the {blocks} scales along k that a lane holds, not {asked}; "
            f"each {op.k} of the fragment's k gives it one"
        )
    return int(asked)


def with_scales_together(
    operand: Distribution, blocks: int, pack: int, unit: int
) -> tuple[list[Digit], list[Digit]]:
    """As `ordered_along_k`, but `pack` instructions take turns along k, `unit` at a time."""

    def apart(digits: Sequence[Digit]) -> list[Digit]:
        return [
            bit._replace(stride=bit.stride * pack) if bit.dim == _K and bit.stride >= unit else bit
            for bit in _bits(digits)
        ]

    turns = Digit(blocks // pack, _K, operand.lengths[_K] * pack), Digit(pack, _K, unit)
    return apart(operand.thread_digits), [*turns, *apart(operand.element_digits)]


def _held(operand: Distribution) -> int:
    return math.prod(digit.length for digit in operand.element_digits if digit.dim == _K)


def ordered_along_k(
    operand: Distribution, blocks: int, pack: int | None
) -> tuple[list[Digit], list[Digit]]:
    """The lane and element digits of `blocks` of one instruction's operand, end to end along k."""
    depth = operand.lengths[_K]
    if pack is None:
        return [*operand.thread_digits], [Digit(blocks, _K, depth), *operand.element_digits]
    held = _held(operand)
    groups, inner = depth // held, max(pack // held, 1)

    def stride(place: int) -> int:
        """How far along k a lane's `place`th element lies."""
        return place if place < pack else place * groups

    lanes = _restrided(operand.thread_digits, [pack << i for i in range(groups.bit_length())])
    elements = _restrided(
        operand.element_digits, [stride(1 << i) for i in range(held.bit_length())]
    )
    return lanes, [Digit(blocks // inner, _K, depth * inner), Digit(inner, _K, held), *elements]


def _bits(digits: Sequence[Digit]) -> list[Digit]:
    split = low_bits(digits, math.prod(digit.length for digit in digits).bit_length() - 1)
    assert split is not None, "an instruction's digits are powers of two"
    return [*split[1]][::-1]


def _restrided(digits: Sequence[Digit], strides: Sequence[int]) -> list[Digit]:
    """The digits as bits, those along k given new strides in the order of their old ones."""
    bits = _bits(digits)
    new = dict(zip(sorted(bit.stride for bit in bits if bit.dim == _K), strides, strict=False))
    return [bit._replace(stride=new[bit.stride]) if bit.dim == _K else bit for bit in bits]
