"""Addresses, loads, stores and atomics."""

from __future__ import annotations

from contextlib import AbstractContextManager

from cktile_jit.sim import ir
from cktile_jit.sim.ir import bits_of, members, register_bytes, scalars, split
from cktile_jit.sim.models.memory import LDS_POINTER, through_pointer
from cktile_jit.sim.program import Register
from cktile_jit.sim.routines import control, memory
from cktile_jit.sim.routines.arithmetic import compute, resize
from cktile_jit.sim.routines.memory import Access, Mode
from cktile_jit.sim.translate.fences import ORDERING, in_order
from cktile_jit.sim.translate.reader import Reader, opcode


@opcode("alloca")
def _alloca(reader: Reader, text: str) -> list[Register]:
    program, (type_, *rest) = reader.program, split(text)
    count = next((reader.typed(part).register.constant for part in rest if part[0] == "i"), 1)
    if count is None:
        raise reader.unsupported("an `alloca` whose size is a run-time value")
    size = ir.memory_layout(type_).size * count
    size += -size % 64
    start = program.stack_bytes
    program.stack_bytes += size * program.threads
    thread = resize(program, program.thread_id, "i32", "i64", "zext")
    (stack,) = program.compute(control.read_machine, (8,), field="stack")
    offset = compute(program, "add", "i64", compute(program, "mul", "i64", thread, size), start)
    return [compute(program, "add", "i64", stack, offset)]


@opcode("getelementptr")
def _getelementptr(reader: Reader, text: str) -> list[Register]:
    program, (element, *rest) = reader.program, split(text)
    (type_, (address, *others)), *indices = map(reader.typed, rest)
    if others or any(len(index.registers) > 1 for index in indices):
        raise reader.unsupported("a vector of addresses")
    word, element = scalars(type_)[0], f"[1 x {element}]"
    for index_type, (index,) in indices:
        offset: Register | int
        if element.startswith(("{", "<{")):
            offset = ir.memory_layout(element).member_offsets[index.constant or 0]
            element = (members(element) or ())[index.constant or 0]
        else:
            element = element[1:-1].partition(" x ")[2]
            offset = resize(program, index, index_type, word, "sext")
            if (size := ir.memory_layout(element).size) != 1:
                offset = compute(program, "mul", word, offset, size)
        address = compute(program, "add", word, address, offset)
    return [address]


def _accessing(
    reader: Reader, pointer: str, type_: str, mode: Mode, alignment: str, coherent: bool = False
) -> AbstractContextManager[Register]:
    inside, layout = scalars(type_), ir.memory_layout(type_)
    nbytes = layout.scalar_offsets[-1] + register_bytes(inside[-1])
    packed = len(inside) > 1 and type_[0] == "<" and bits_of(inside[0]) < 8
    odd = any(bits_of(scalar) not in (1, 4, 8, 16, 32, 64, 128) for scalar in inside)
    if packed or odd or nbytes > (8 if mode is Mode.ATOMIC else memory.MAX_BYTES):
        raise reader.unsupported(f"an access to memory of type {type_}")
    aligned = nbytes if mode is Mode.ATOMIC else int(alignment.removeprefix("align "))
    place = reader.typed(ORDERING.sub("", pointer))
    return through_pointer(reader.program, place, Access(mode, nbytes, aligned, coherent))


@opcode("load")
def _load(
    reader: Reader, text: str, mode: Mode = Mode.READ, coherent: bool = False
) -> list[Register]:
    type_, pointer, alignment = split(text)
    places = zip(scalars(type_), ir.memory_layout(type_).scalar_offsets, strict=True)
    with _accessing(reader, pointer, type_, mode, alignment, coherent) as addresses:
        return [memory.load_scalar(reader.program, addresses, *place) for place in places]


@opcode("store")
def _store(reader: Reader, text: str, mode: Mode = Mode.WRITE, coherent: bool = False) -> None:
    value, pointer, alignment = split(text)
    type_, registers = reader.typed(value)
    with _accessing(reader, pointer, type_, mode, alignment, coherent) as addresses:
        for pair in zip(registers, ir.memory_layout(type_).scalar_offsets, strict=True):
            memory.scatter(reader.program, addresses, *pair)


@opcode("load volatile")
def _load_volatile(reader: Reader, text: str) -> list[Register]:
    return _load(reader, text, coherent=True)


@opcode("store volatile")
def _store_volatile(reader: Reader, text: str) -> None:
    _store(reader, text, coherent=True)


@opcode("load atomic")
def _load_atomic(reader: Reader, text: str) -> list[Register]:
    with in_order(reader, text):
        return _load(reader, text, Mode.ATOMIC if LDS_POINTER in text else Mode.READ, coherent=True)


@opcode("store atomic")
def _store_atomic(reader: Reader, text: str) -> None:
    with in_order(reader, text):
        _store(reader, text, Mode.ATOMIC)


@opcode("atomicrmw")
def _atomicrmw(reader: Reader, text: str) -> list[Register]:
    kind, rest = text.split(" ", 1)
    pointer, value, alignment = split(rest)
    if kind not in memory.UPDATES:
        raise reader.unsupported(f"`atomicrmw {kind}`")
    type_, operands = reader.typed(ORDERING.sub("", value))
    with (
        in_order(reader, text),
        _accessing(reader, pointer, type_, Mode.ATOMIC, alignment) as addresses,
    ):
        in_lds = LDS_POINTER in pointer
        return memory.update(reader.program, addresses, kind, scalars(type_)[0], operands, in_lds)


@opcode("cmpxchg")
def _cmpxchg(reader: Reader, text: str) -> list[Register]:
    pointer, old, new, alignment = split(text)
    type_, (expected,) = reader.typed(old)
    operands = expected, *reader.typed(ORDERING.sub("", new)).registers
    with (
        in_order(reader, text),
        _accessing(reader, pointer, type_, Mode.ATOMIC, alignment) as addresses,
    ):
        sizes = (expected.nbytes, 1)
        return list(reader.program.produce(memory.compare_exchange, sizes, addresses, *operands))
