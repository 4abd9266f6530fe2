"""Numba types for what registers hold, and their LLVM types."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.extending import models, register_model

from cktile_jit.dtypes import (
    EXTENDED,
    DType,
    float16,
    float32,
    float64,
    register_bits,
)


class Space(IntEnum):
    """LLVM's address spaces, which AMDGPU and NVPTX number alike."""

    GLOBAL = 1
    LDS = 3


class Register(types.Type):
    """`count` elements: a vector, or one element of a type that Numba lacks."""

    def __init__(self, dtype: DType, count: int) -> None:
        self.element, self.count = dtype, count
        super().__init__(dtype.name if count == 1 else f"{dtype.name}x{count}")

    @property
    def key(self) -> tuple[DType, int]:
        return self.element, self.count


class Pointer(types.Type):
    """The address of a byte."""

    def __init__(self, space: Space) -> None:
        self.space = space
        super().__init__(f"{space.name.lower()}_pointer")


@register_model(Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: Register) -> None:
        super().__init__(manager, register, llvm_type(register.element, register.count))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, ir.PointerType(addrspace=int(pointer.space)))


@cache
def register_type(dtype: DType, count: int = 1) -> types.Type:
    """The Numba type of `count` elements. One element is a scalar, never a vector."""
    numba_lacks = dtype == float16 or dtype in EXTENDED
    return Register(dtype, count) if count > 1 or numba_lacks else from_dtype(dtype)


@cache
def llvm_type(dtype: DType, count: int = 1) -> ir.Type:
    """Floats that LLVM cannot compute with on every back end travel as their bits, and
    4-bit elements in the low half of a byte (see `bits`)."""
    native = {float16: ir.HalfType(), float32: ir.FloatType(), float64: ir.DoubleType()}
    element = native.get(dtype, ir.IntType(register_bits(dtype)))
    return element if count == 1 else ir.VectorType(element, count)
