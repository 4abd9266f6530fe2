"""Run-time values: what stands in for a number while the kernel's body runs as Python."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from llvmlite import ir
from numba import types
from numba.np.numpy_support import as_dtype as numpy_dtype

from cktile_jit.dtypes import (
    DType,
    as_dtype,
    bit_width,
    bool_,
    int64,
    is_float,
    is_integer,
)
from cktile_jit.emit.facts import Facts, result_facts
from cktile_jit.emit.folding import converted, fitted
from cktile_jit.emit.operators import Operand
from cktile_jit.emit.promotion import PREDICATES, Kind, is_number, kind_of_number, promote
from cktile_jit.emit.trace import Residue, current_trace
from cktile_jit.emit.uniformity import Uniform
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import arithmetic, casts
from cktile_jit.intrinsics.types import Register, llvm_type, register_type

_UNKNOWN = Facts()


class Value:
    """An LLVM value with its Numba type."""

    __slots__ = ("_ir", "type")

    def __init__(self, value: ir.Value, numba_type: Any) -> None:
        self._ir, self.type = value, numba_type

    @property
    def ir(self) -> ir.Value:
        current_trace().check_visible(self._ir)
        return self._ir

    def __repr__(self) -> str:
        return f"run-time {self.type}"


class Vector(Value):
    """Several elements in one lane's consecutive registers."""

    __slots__ = ("count", "dtype")

    def __init__(self, value: ir.Value, dtype: DType, count: int) -> None:
        super().__init__(value, register_type(dtype, count))
        self.dtype, self.count = dtype, count


class Scalar(Operand, Value):
    """A run-time number. Each lane has its own, unless it is `uniform`."""

    __slots__ = ("dtype", "facts", "uniform", "weak")
    _rank = 0
    count = 1

    def __init__(
        self,
        value: ir.Value,
        dtype: DType,
        *,
        weak: bool = False,
        facts: Facts = _UNKNOWN,
        uniform: Uniform = Uniform.NOT,
    ) -> None:
        Value.__init__(self, value, register_type(dtype))
        self.dtype, self.weak, self.uniform = dtype, weak, uniform
        self.facts = facts.in_type(dtype) if facts is _UNKNOWN and not is_float(dtype) else facts

    def but(self, **changes: Any) -> Scalar:
        """The same value, with other things known of it."""
        known: dict[str, Any] = {
            "weak": self.weak,
            "facts": self.facts,
            "uniform": self.uniform,
        } | changes
        return Scalar(self._ir, self.dtype, **known)

    def astype(self, dtype: Any, *, saturate: bool = False) -> Scalar:
        """Convert as NumPy does. With `saturate`, what is out of range is clamped."""
        return convert(self, as_dtype(dtype), saturate).but(weak=False)

    def view(self, dtype: Any) -> Scalar:
        """The same bits as another type of the same size."""
        dtype = as_dtype(dtype)
        if bit_width(dtype) != bit_width(self.dtype):
            raise TileError(f"cannot view {self.dtype} as {dtype}, of another size; use `astype`")
        bits = current_trace().builder.bitcast(self.ir, llvm_type(dtype))
        return Scalar(bits, dtype, uniform=self.uniform)

    def _as_length(self) -> Scalar:
        """As a descriptor holds it: at least as wide as an index, and signed."""
        return self if self.dtype in (current_trace().index_dtype, int64) else as_index(self)

    @classmethod
    def _apply(cls, operation: str, operands: tuple[Any, ...]) -> Scalar:
        conditions = [truth(operands[0])] if operation == "where" else []
        operands = operands[len(conditions) :]
        dtype, weak = promote(operation, tuple(map(kind_of, operands)), current_trace().index_dtype)
        if (kept := _identity_operand(operation, operands, dtype)) is not None:
            return kept if kept.weak == weak else kept.but(weak=weak)
        inputs = [convert(c, bool_) for c in conditions] + [convert(x, dtype) for x in operands]
        facts, instruction = _UNKNOWN, operation
        if is_integer(dtype) and operation not in PREDICATES:
            facts = result_facts(operation, dtype, [x.facts for x in inputs])
            if operation in _IF_NON_NEGATIVE and all(
                x.facts.in_type(dtype).low >= 0 for x in inputs
            ):
                instruction = _IF_NON_NEGATIVE[operation]
        result = call(arithmetic.elementwise(instruction, dtype, 1), *inputs)
        uniform = min([x.uniform for x in inputs])
        if operation in ("add", "remainder") and weak and type(operands[1]) is int:
            _note_residue(result, operation, *operands)
        return Scalar(result._ir, result.dtype, weak=weak, facts=facts, uniform=uniform)

    def __bool__(self) -> NoReturn:
        raise TileError(
            f"Python cannot branch on a {self!r} here. If this is a helper, mark it "
            "`@tile_function`. A comprehension's filter, `match`, a comparison of tuples and "
            "library code are never staged: use `if`, `where`, `minimum` or `maximum`"
        )

    def __repr__(self) -> str:
        return f"run-time {self.dtype}"


# Python rounds quotients down and the hardware towards zero, which costs a correction.
_IF_NON_NEGATIVE = {"floor_divide": "divide_non_negative", "remainder": "remainder_non_negative"}
_RIGHT_IDENTITIES = {"add": 0, "subtract": 0, "multiply": 1, "floor_divide": 1}


def _identity_operand(operation: str, operands: tuple[Any, ...], dtype: DType) -> Scalar | None:
    """The `x` of `x + 0` and its like. A loop then sees that `x` has not changed."""
    if operation not in _RIGHT_IDENTITIES or not is_integer(dtype):
        return None
    orders = (operands, operands[::-1]) if operation in ("add", "multiply") else (operands,)
    for kept, other in orders:
        if type(other) is int and other == _RIGHT_IDENTITIES[operation] and kept.dtype == dtype:
            return kept
    return None


def residue_of(index: Any) -> Residue:
    if not isinstance(index, Scalar):
        return Residue(None, index)
    return current_trace().residues.get(index._ir) or Residue(index._ir)


def _note_residue(result: Scalar, operation: str, index: Any, number: int) -> None:
    base, offset, modulus = residue_of(index)
    if not modulus and number:
        parts = (offset + number, 0) if operation == "add" else (offset % number, number)
        current_trace().residues[result._ir] = Residue(base, *parts)


def kind_of(operand: Any) -> Kind:
    if isinstance(operand, Scalar):
        return Kind(operand.dtype, operand.weak)
    if is_number(operand):
        return kind_of_number(operand)
    raise TileError(f"expected a number, but this is {describe(operand)}")


def describe(value: Any) -> str:
    """A value as an error message names it."""
    if isinstance(value, Value | Operand) or hasattr(type(value), "carried"):
        return f"a {value!r}"
    text = repr(value)
    return f"the {type(value).__name__} {text}" if len(text) < 60 else f"a {type(value).__name__}"


def truth(value: Any) -> Any:
    """`bool(value)`, at run time if it must be."""
    if not isinstance(value, Scalar):
        return bool(value)
    return value if value.dtype == bool_ else value != 0


def constant(number: Any, dtype: DType) -> Scalar:
    """A JIT-time number as a run-time one."""
    if not is_float(dtype):
        whole = number if type(number) is int else int(converted(number, dtype))
        return _integer_constant(whole, dtype)
    rounded, as_bits = converted(number, dtype), isinstance(llvm_type(dtype), ir.IntType)
    literal = int(np.array(rounded).view(f"u{dtype.itemsize}")) if as_bits else float(rounded)
    return Scalar(ir.Constant(llvm_type(dtype), literal), dtype, uniform=Uniform.IN_BLOCK)


@lru_cache(maxsize=4096)
def _integer_constant(number: int, dtype: DType) -> Scalar:
    value = fitted(number, dtype)
    return Scalar(
        ir.Constant(llvm_type(dtype), value), dtype, facts=Facts.of(value), uniform=Uniform.IN_BLOCK
    )


def convert(value: Any, dtype: DType, saturate: bool = False) -> Scalar:
    """A JIT-time or run-time number as a run-time one of `dtype`."""
    if not isinstance(value, Scalar):
        kind_of(value)
        return constant(value, dtype)
    if value.dtype == dtype and not saturate:
        return value
    facts = _UNKNOWN
    if is_integer(dtype) and not is_float(value.dtype) and not saturate:
        facts = value.facts.in_type(value.dtype).in_type(dtype)
    result = call(casts.cast(value.dtype, dtype, 1, saturate), value)
    return Scalar(result._ir, dtype, weak=value.weak, facts=facts, uniform=value.uniform)


def as_scalar(value: Any) -> Scalar:
    dtype, weak = kind_of(value)
    return value if isinstance(value, Scalar) else constant(value, dtype).but(weak=weak)


def as_index(value: Scalar) -> Scalar:
    """`int(value)`: weak, and of the kernel's index type unless it needs more."""
    dtype, index_dtype = value.dtype, current_trace().index_dtype
    fits = is_float(dtype) or value.facts.in_type(dtype).fits(index_dtype)
    return convert(value, index_dtype if fits else int64).but(weak=True)


def call(function: Any, *operands: Any) -> Any:
    """Call a Numba intrinsic or function on run-time values."""
    values = [x if isinstance(x, Value) else as_scalar(x) for x in operands]
    numba_type, result = current_trace().call(
        function, [x.type for x in values], [x.ir for x in values]
    )
    return _wrap(numba_type, result)


def _wrap(numba_type: Any, value: ir.Value) -> Any:
    if isinstance(numba_type, Register):
        return in_registers(value, numba_type.element, numba_type.count)
    if isinstance(numba_type, types.Number | types.Boolean):
        return Scalar(value, as_dtype(numpy_dtype(types.unliteral(numba_type))))
    if isinstance(numba_type, types.BaseTuple):
        extract = current_trace().builder.extract_value
        return tuple(_wrap(item, extract(value, i)) for i, item in enumerate(numba_type))
    return None if isinstance(numba_type, types.NoneType) else Value(value, numba_type)


def in_registers(value: ir.Value, dtype: DType, count: int) -> Scalar | Vector:
    return Scalar(value, dtype) if count == 1 else Vector(value, dtype, count)


def facts_of(value: Any) -> Facts:
    if isinstance(value, Scalar):
        return value.facts
    return Facts() if is_float(kind_of(value).dtype) else Facts.of(int(value))
