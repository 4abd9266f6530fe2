"""Arithmetic and casts; and vectors and aggregates, which are only lists of registers."""

from __future__ import annotations

import re
from functools import cache, partial

from cktile_jit.sim.ir import bits_of, members, scalars, split, take_type
from cktile_jit.sim.models.registry import Typed
from cktile_jit.sim.program import Register
from cktile_jit.sim.routines import arithmetic
from cktile_jit.sim.routines.arithmetic import choose, compute, regroup, resize
from cktile_jit.sim.translate.reader import Reader, opcode


def _lanewise(reader: Reader, text: str, operation: str) -> list[Register]:
    type_, rest = take_type(text)
    columns, scalar = [reader.value(type_, operand) for operand in split(rest)], scalars(type_)[0]
    if operation in arithmetic.DIVISIONS and bits_of(scalar) > 64:
        raise reader.unsupported(f"a division of {type_}")
    return [compute(reader.program, operation, scalar, *row) for row in zip(*columns, strict=True)]


def _cast(reader: Reader, text: str, kind: str) -> list[Register]:
    source, _, result_type = text.rpartition(" to ")
    type_, registers = reader.typed(source)
    old, new = scalars(type_)[0], scalars(result_type)[0]
    if kind == "bitcast":
        return regroup(reader.program, registers, bits_of(old), bits_of(new))
    if kind == "addrspacecast" and old != new:
        raise reader.unsupported(f"a cast of {type_} to {result_type}")
    if kind not in arithmetic.CASTS:
        return [resize(reader.program, register, old, new, "zext") for register in registers]
    if "fp" in kind and max(bits_of(old), bits_of(new)) > 64:
        raise reader.unsupported(f"a cast of {type_} to {result_type}")
    return [arithmetic.convert(reader.program, kind, old, new, r) for r in registers]


def _compare(reader: Reader, text: str, kind: str) -> list[Register]:
    predicate, operands = text.split(" ", 1)
    return _lanewise(reader, operands, f"{kind} {predicate}")


for _name in arithmetic.OPERATORS:
    opcode(_name)(partial(_lanewise, operation=_name))
for _name in (*arithmetic.CASTS, "bitcast", "ptrtoint", "inttoptr", "addrspacecast"):
    opcode(_name)(partial(_cast, kind=_name))
for _name in ("icmp", "fcmp"):
    opcode(_name)(partial(_compare, kind=_name))

_PATH = re.compile(r", (\d+(?:, \d+)*)$")


@opcode("select")
def _select(reader: Reader, text: str) -> list[Register]:
    conditions, then, otherwise = (operand.registers for operand in reader.operands(text))
    conditions = conditions * (len(then) // len(conditions))
    return [choose(reader.program, *row) for row in zip(conditions, then, otherwise, strict=True)]


@opcode("freeze")
def _freeze(reader: Reader, text: str) -> list[Register]:
    return reader.typed(text).registers


def _matches(reader: Reader, index: Typed, count: int) -> list[Register]:
    (register,) = index.registers
    return [compute(reader.program, "icmp eq", index.type, register, n) for n in range(count)]


@opcode("extractelement")
def _extractelement(reader: Reader, text: str) -> list[Register]:
    (_, vector), index = reader.operands(text)
    if (known := index.registers[0].constant) is not None:
        return [vector[known % len(vector)]]
    result = vector[0]
    for element, chosen in zip(vector, _matches(reader, index, len(vector)), strict=True):
        result = choose(reader.program, chosen, element, result)
    return [result]


@opcode("insertelement")
def _insertelement(reader: Reader, text: str) -> list[Register]:
    (_, vector), (_, (new,)), index = reader.operands(text)
    if (known := index.registers[0].constant) is not None:
        return [*vector[:known], new, *vector[known + 1 :]][: len(vector)]
    pairs = zip(_matches(reader, index, len(vector)), vector, strict=True)
    return [choose(reader.program, chosen, new, element) for chosen, element in pairs]


@opcode("shufflevector")
def _shufflevector(reader: Reader, text: str) -> list[Register]:
    first, second, mask = (operand.registers for operand in reader.operands(text))
    both = first + second
    return [both[index.constant or 0] for index in mask]


@opcode("extractvalue")
def _extractvalue(reader: Reader, text: str) -> list[Register]:
    # A matrix instruction's type is long and is met for each member, so it is not taken apart.
    aggregate, path = _PATH.split(text)[:2]
    type_, registers = reader.typed(aggregate)
    return registers[_member_slice(type_, *path.split(", "))]


@opcode("insertvalue")
def _insertvalue(reader: Reader, text: str) -> list[Register]:
    aggregate, member, *path = split(text)
    type_, registers = reader.typed(aggregate)
    registers = list(registers)
    registers[_member_slice(type_, *path)] = reader.typed(member).registers
    return registers


@cache
def _member_slice(type_: str, *path: str) -> slice:
    start = 0
    for index in map(int, path):
        inside = members(type_) or ()
        start, type_ = start + sum(len(scalars(member)) for member in inside[:index]), inside[index]
    return slice(start, start + len(scalars(type_)))
