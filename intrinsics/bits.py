"""Reading a register's bits as another type.

LLVM's GPU back ends take vectors of `i4` through the stack, or abort on them. So a 4-bit element
travels in the low half of a byte whose high half means nothing, and is packed only here.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from cktile_jit.dtypes import DType, bit_width
from cktile_jit.intrinsics import llvm
from cktile_jit.intrinsics.llvm import I8, I32
from cktile_jit.intrinsics.types import llvm_type


def reinterpret(builder: ir.IRBuilder, value: ir.Value, source: DType, result: DType) -> ir.Value:
    """The same bits as elements of `result`. Earlier elements are the less significant."""
    old, new = bit_width(source), bit_width(result)
    bits = old * getattr(value.type, "count", 1)
    if old == 4 != new:
        value = _packed(builder, value)
    if new == 4 != old:
        return _unpacked(builder, builder.bitcast(value, llvm.vector(I8, bits // 8)))
    return builder.bitcast(value, llvm_type(result, bits // new))


def paired(builder: ir.IRBuilder, halves: Sequence[tuple[ir.Value, int]]) -> ir.Value:
    """Elements of vectors of 16 bits as one vector, with one `v_perm_b32` for each pair.

    Where registers have named halves, LLVM would spend a move on each element.
    """
    words = []
    for pair in zip(halves[::2], halves[1::2], strict=True):
        low, high = (
            builder.extract_element(
                builder.bitcast(vector, ir.VectorType(I32, vector.type.count // 2)), I32(index // 2)
            )
            for vector, index in pair
        )
        # The selector numbers the bytes of `low` from 0, and those of `high` from 4.
        selector = 0x05040100 + pair[0][1] % 2 * 0x0202 + pair[1][1] % 2 * 0x02020000
        words.append(llvm.call(builder, "llvm.amdgcn.perm", I32, high, low, I32(selector)))
    element = halves[0][0].type.element
    return builder.bitcast(llvm.pack(builder, words), llvm.vector(element, len(halves)))


def word_holding(builder: ir.IRBuilder, octet: ir.Value) -> tuple[ir.Value, int]:
    """The register of the vector that a byte was taken from, and the byte's place in it."""
    vector, index = _origin(octet, 0)
    count = getattr(vector.type, "count", 1)
    if count % 4 == 0:
        words = builder.bitcast(vector, ir.VectorType(I32, count // 4))
        return builder.extract_element(words, I32(index // 4)), index % 4
    if count == 2:
        return builder.zext(builder.bitcast(vector, llvm.I16), I32), index
    return builder.zext(octet, I32), 0


def _unpacked(builder: ir.IRBuilder, octets: ir.Value) -> ir.Value:
    if octets.type == I8:
        octets = builder.insert_element(ir.VectorType(I8, 1)(ir.Undefined), octets, I32(0))
    count = octets.type.count
    high = builder.lshr(octets, octets.type([4] * count))
    order = [index + half * count for index in range(count) for half in (0, 1)]
    nibbles = builder.shuffle_vector(octets, high, ir.VectorType(I32, 2 * count)(order))
    nibbles.unpacks = octets
    return nibbles


def packed_places(nibbles: ir.Value) -> list[tuple[ir.Value, int]] | None:
    """The vector and the place of each pair's byte, if these are just the halves of such bytes."""
    origins = [_origin(nibbles, index) for index in range(nibbles.type.count)]
    pairs = zip(origins[::2], origins[1::2], strict=True)
    if all(
        a is b and hasattr(a, "unpacks") and (i % 2, j) == (0, i + 1) for (a, i), (b, j) in pairs
    ):
        return [(vector.unpacks, index // 2) for vector, index in origins[::2]]
    return None


def _packed(builder: ir.IRBuilder, nibbles: ir.Value) -> ir.Value:
    count = nibbles.type.count
    # Bytes that were loaded packed reach a matrix instruction untouched, which LLVM would not see.
    if places := packed_places(nibbles):
        return _gathered(builder, places)
    low, high = (llvm.shuffle(builder, nibbles, range(half, count, 2)) for half in (0, 1))
    mask, shift = (low.type([constant] * (count // 2)) for constant in (15, 4))
    return builder.or_(builder.and_(low, mask), builder.shl(high, shift))


def _origin(value: ir.Value, index: int) -> tuple[ir.Value, int]:
    """The vector and the place that an element came from, as far back as it was only moved."""
    while not hasattr(value, "unpacks"):
        if isinstance(value, ir.ShuffleVector) and isinstance(value.operands[2].constant, list):
            first, second, mask = value.operands
            which, index = divmod(mask.constant[index].constant, first.type.count)
            value = second if which else first
        elif isinstance(value, ir.InsertElement) and isinstance(value.operands[2], ir.Constant):
            vector, element, place = value.operands
            value = element if place.constant == index else vector
        elif isinstance(value, ir.ExtractElement) and isinstance(value.operands[1], ir.Constant):
            value, index = value.operands[0], value.operands[1].constant
        else:
            break
    return value, index


def _gathered(builder: ir.IRBuilder, places: Sequence[tuple[ir.Value, int]]) -> ir.Value:
    first = places[0][0]
    if all(vector is first for vector, _ in places):
        return llvm.shuffle(builder, first, [index for _, index in places])
    return llvm.pack(builder, [builder.extract_element(vector, I32(i)) for vector, i in places])
