"""A small language for native routines: running a Python function writes out its LLVM text.

Every integer is an unsigned 64-bit one, and so is every address. A `Value` may also be a vector,
which scalars broadcast to. `for` over `span` or `set_bits` and `with when(...)` emit control flow.
"""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, TypeAlias

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from cktile_jit.cache import cached
from cktile_jit.forks import Lock, delaying_forks

Operand: TypeAlias = "Value | int"


class _Module:
    """The text being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self.entry = 0
        self.numbers = itertools.count()


_module = _Module()


def do(instruction: str) -> None:
    _module.lines.append(instruction)


def emit(type_: str, instruction: str) -> Value:
    result = Value(type_, f"%v{next(_module.numbers)}")
    do(f"{result.name} = {instruction}")
    return result


def call(type_: str, intrinsic: str, *operands: Value) -> Value:
    """Call one of LLVM's intrinsics. Most are overloaded on their first operand's type alone."""
    types = [operand.type for operand in operands]
    overloads = {
        "llvm.fptosi.sat": [type_, types[0]],
        "llvm.fptoui.sat": [type_, types[0]],
        "llvm.ldexp": types,
        "llvm.frexp": type_[1:-1].split(", "),
    }.get(intrinsic, types[:1])
    suffix = re.sub(r"<(\d+) x (\w+)>", r"v\1\2", ".".join(overloads))
    name = f"{intrinsic}.{suffix.replace('float', 'f32').replace('double', 'f64')}"
    _module.declarations.add(f"declare {type_} @{name}({', '.join(types)})")
    return emit(type_, f"call {type_} @{name}({', '.join(map(str, operands))})")


def _operator(opcode: str, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = _broadcast(other, self) if swapped else _broadcast(self, other)
        return emit(a.holding("i1") if "cmp" in opcode else a.type, f"{opcode} {a}, {b.name}")

    return apply


class Value:
    """A run-time value."""

    def __init__(self, type_: str, name: str) -> None:
        self.type, self.name = type_, name
        count, _, self.scalar = type_.strip("<>").rpartition(" x ")
        #: Zero for a scalar.
        self.width = int(count) if type_[0] == "<" else 0

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def holding(self, scalar: str) -> str:
        """The type of this shape with other elements."""
        return f"<{self.width} x {scalar}>" if self.width else scalar

    def like(self, other: Operand | float) -> Value:
        """A number of this type, or a scalar in this shape."""
        if not isinstance(other, Value):
            text = (
                "0x" + struct.pack(">d", other).hex() if type(other) is float else str(int(other))
            )
            return Value(self.type, f"splat ({self.scalar} {text})" if self.width else text)
        if other.width or not self.width:
            return other
        vector = self.holding(other.type)
        first = emit(vector, f"insertelement {vector} poison, {other}, i32 0")
        indices = f"{self.holding('i32')} zeroinitializer"
        return emit(vector, f"shufflevector {first}, {vector} poison, {indices}")

    def cast(self, opcode: str, scalar: str) -> Value:
        type_ = self.holding(scalar)
        return self if scalar == self.scalar else emit(type_, f"{opcode} {self} to {type_}")

    def resized(self, bits: int) -> Value:
        return self.cast("zext" if bits > int(self.scalar[1:]) else "trunc", f"i{bits}")

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swapped=True)
    __floordiv__, __mod__, __rshift__ = _operator("udiv"), _operator("urem"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("icmp ult"), _operator("icmp ule")
    __gt__, __ge__ = _operator("icmp ugt"), _operator("icmp uge")
    __eq__, __ne__ = _operator("icmp eq"), _operator("icmp ne")  # type: ignore[assignment]
    float_add, float_multiply = _operator("fadd"), _operator("fmul")

    def __invert__(self) -> Value:
        return self ^ -1


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else Value("i64", str(int(operand)))


def _broadcast(a: Operand, b: Operand) -> tuple[Value, Value]:
    if isinstance(a, Value) and (a.width or not isinstance(b, Value)):
        return a, a.like(b)
    return as_value(b).like(a), as_value(b)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = map(condition.like, _broadcast(then, otherwise))
    return emit(a.type, f"select {condition}, {a}, {b}")


def lowest_bit(mask: Value) -> Value:
    return call("i64", "llvm.cttz", mask, Value("i1", "false"))


def pointer(address: Value) -> Value:
    return address.cast("inttoptr", "ptr")


def load(type_: str, address: Value) -> Value:
    return emit(type_, f"load {type_}, {pointer(address)}, align 1")


def store(address: Value, value: Value) -> None:
    do(f"store {value}, {pointer(address)}, align 1")


def fill(address: Value, byte: int, nbytes: Operand) -> None:
    _module.declarations.add("declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)")
    do(f"call void @llvm.memset.p0.i64({pointer(address)}, i8 {byte}, {as_value(nbytes)}, i1 0)")


def atomically(operation: str, address: Value, value: Value) -> Value:
    return emit(value.type, f"atomicrmw {operation} {pointer(address)}, {value} acq_rel")


def store_release(address: Value, value: Value) -> None:
    do(f"store atomic {value}, {pointer(address)} release, align 8")


def compare_and_swap(address: Value, expected: Value, new: Value) -> tuple[Value, Value]:
    """What was there, and whether it was replaced."""
    text = f"cmpxchg {pointer(address)}, {expected}, {new} seq_cst seq_cst"
    outcome = emit(f"{{{new.type}, i1}}", text)
    return emit(new.type, f"extractvalue {outcome}, 0"), emit("i1", f"extractvalue {outcome}, 1")


class Variable:
    """A value that loops and branches may change."""

    def __init__(self, initial: Operand) -> None:
        initial = as_value(initial)
        self._type, self._slot = initial.type, f"%v{next(_module.numbers)}"
        _module.lines[_module.entry] += f"\n{self._slot} = alloca {self._type}"
        self.value = initial

    @property
    def value(self) -> Value:
        return emit(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, value: Operand) -> None:
        do(f"store {as_value(value)}, ptr {self._slot}")


class Array:
    """Unsigned integers in memory."""

    def __init__(self, address: Value, bits: int) -> None:
        self.address, self.bits = address, bits

    def __getitem__(self, index: Operand) -> Value:
        return load(f"i{self.bits}", self.address + index * (self.bits // 8)).resized(64)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        store(self.address + index * (self.bits // 8), as_value(value).resized(self.bits))


class Field:
    """An unsigned integer in a `Record`."""

    def __init__(self, bits: int = 64) -> None:
        self.bits, self.offset = bits, 0

    def __get__(self, record: Record, _: object = None) -> Value:
        return Array(record.address + self.offset, self.bits)[0]

    def __set__(self, record: Record, value: Operand) -> None:
        Array(record.address + self.offset, self.bits)[0] = value


class Record:
    """A structure in memory. Python sees the same bytes through `dtype`."""

    dtype: ClassVar[np.dtype[Any]]

    def __init_subclass__(cls) -> None:
        fields = {name: field for name, field in vars(cls).items() if isinstance(field, Field)}
        cls.dtype = np.dtype([(name, f"u{f.bits // 8}") for name, f in fields.items()], align=True)
        for field, (_, offset, *_) in zip(
            fields.values(), (cls.dtype.fields or {}).values(), strict=True
        ):
            field.offset = offset

    @classmethod
    def make(cls, **fields: int) -> NDArray[Any]:
        """An array of one record, whose other fields are zero."""
        return np.array([tuple(fields.get(name, 0) for name in cls.dtype.names or ())], cls.dtype)

    def __init__(self, address: Value, index: Operand = 0) -> None:
        self.address = address + index * self.dtype.itemsize


def _label() -> str:
    return f"b{next(_module.numbers)}"


@contextmanager
def when(condition: Value) -> Iterator[None]:
    then, end = _label(), _label()
    do(f"br {condition}, label %{then}, label %{end}\n{then}:")
    yield
    do(f"br label %{end}\n{end}:")


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    head, body, end = _label(), _label(), _label()
    do(f"br label %{head}\n{head}:")
    do(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    do(f"br label %{head}\n{end}:")


def span(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    index = Variable(start)
    for _ in repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def set_bits(mask: Value) -> Iterator[Value]:
    left = Variable(mask)
    for _ in repeat_while(lambda: left.value != 0):
        yield lowest_bit(left.value)
        left.value &= left.value - 1


def replace_atomically(address: Value, bits: int, change: Callable[[Value], Value]) -> Value:
    """Replace an integer in memory by `change` of it, and give the one that was replaced."""
    old, done = Variable(load(f"i{bits}", address)), Variable(Value("i1", "false"))
    for _ in repeat_while(lambda: ~done.value):
        old.value, done.value = compare_and_swap(address, old.value, change(old.value))
    return old.value


def leave(result: Operand) -> None:
    do(f"ret {as_value(result)}\n{_label()}:")


#: Writes a native `i64 (i64, i64)`.
Body: TypeAlias = Callable[[Value, Value], Operand]

compiled: dict[Body, int] = {}
_engines: list[Any] = []
#: Held round every use of LLVM.
llvm_lock = Lock()


def write_module(bodies: Iterable[Body]) -> str:
    """The text of the functions `f0`, `f1` and so on."""
    global _module
    with delaying_forks(), llvm_lock:
        _module = _Module()
        for number, body in enumerate(bodies):
            _module.entry = len(_module.lines)
            do(f"define i64 @f{number}(i64 %a, i64 %b) nounwind {{")
            do(f"ret {as_value(body(Value('i64', '%a'), Value('i64', '%b')))}\n}}")
        return "\n".join([*sorted(_module.declarations), *_module.lines])


def compile_functions(bodies: Collection[Body]) -> list[int]:
    """The address of each function. Equal bodies are compiled once in the life of the process."""
    with delaying_forks(), llvm_lock:
        if new := [body for body in bodies if body not in compiled]:
            engine = _load(_object_code(write_module(new)))
            _engines.append(engine)
            compiled.update({b: engine.get_function_address(f"f{n}") for n, b in enumerate(new)})
        return [compiled[body] for body in bodies]


@cache
def _host() -> tuple[str, str, str]:
    """Its triple, its CPU, and that CPU's features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def host_machine() -> Any:
    triple, cpu, features = _host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=1, jit=True)


def run_passes(module: Any, machine: Any, *names: str) -> None:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _object_code(text: str) -> bytes:
    """Routines spell out their vectors, so they need none of the optimiser's slow passes."""

    def build() -> bytes:
        machine, module = host_machine(), llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        run_passes(module, machine, "sroa")
        return bytes(machine.emit_object(module))

    return cached(("simulator routines", str(llvm.llvm_version_info), *_host(), text), build)


def _load(object_code: bytes) -> Any:
    machine, empty = host_machine(), llvm.parse_assembly("")
    empty.triple = machine.triple
    engine = llvm.create_mcjit_compiler(empty, machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    return engine
