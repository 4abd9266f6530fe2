"""Operations on JIT-time numbers alone. They give the bits and type that run-time ones would."""

from __future__ import annotations

from typing import Any

import numpy as np

from cktile_jit.dtypes import DType, bool_, float32, float64, int32, int64, integer_range, is_float
from cktile_jit.emit.promotion import PREDICATES, kind_of_number, promote
from cktile_jit.errors import TileError
from cktile_jit.intrinsics import arithmetic, casts
from cktile_jit.intrinsics.interpreter import interpret
from cktile_jit.targets import TARGETS, Target, current_target


def folded(operation: str, *operands: Any) -> Any:
    """One of `arithmetic.OPERATIONS`. Python's numbers give one of Python's."""
    if len(operands) != (arity := arithmetic.OPERATIONS[operation].arity):
        raise TileError(f"`{operation}` takes {arity} operands, not {len(operands)}")
    conditions = [np.bool_(operands[0])] if operation == "where" else []
    operands = operands[len(conditions) :]
    dtype, weak = promote(operation, tuple(map(kind_of_number, operands)))
    dtype = int64 if weak and dtype == int32 else dtype
    if weak:  # The bare instructions have no float64.
        operation = operation.removeprefix("fast_")
    result = interpret(
        arithmetic.elementwise(operation, dtype),
        _target(),
        bool_ if operation in PREDICATES else dtype,
        *conditions,
        *(converted(operand, dtype) for operand in operands),
    )
    return result.item() if weak else result


def converted(number: Any, dtype: DType) -> Any:
    """The NumPy scalar that `astype` makes. Only a Python integer refuses to wrap."""
    if isinstance(number, int) and not is_float(dtype):
        return dtype.type(fitted(number, dtype))
    source = kind_of_number(number).dtype
    if source == dtype or (type(number) is float and dtype in (float32, float64)):
        with np.errstate(over="ignore"):
            return dtype.type(number)
    return interpret(casts.cast(source, dtype), _target(), dtype, source.type(number))


def fitted(number: int, dtype: DType) -> int:
    low, high = integer_range(dtype)
    if dtype == bool_:
        return int(number != 0)
    if not low <= number <= high:
        raise TileError(f"{number} does not fit {dtype} ({low} to {high}); use a wider dtype")
    return int(number)


def _target() -> Target:
    """Outside a kernel, any will do."""
    return current_target() or next(iter(TARGETS.values()))
