"""Element types. They are NumPy's and `ml_dtypes`' own dtypes."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from cktile_jit.errors import TileError

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int4 = np.dtype(ml_dtypes.int4)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint4 = np.dtype(ml_dtypes.uint4)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float4_e2m1fn = np.dtype(ml_dtypes.float4_e2m1fn)
float8_e4m3fn = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e4m3fnuz = np.dtype(ml_dtypes.float8_e4m3fnuz)
float8_e5m2 = np.dtype(ml_dtypes.float8_e5m2)
float8_e5m2fnuz = np.dtype(ml_dtypes.float8_e5m2fnuz)
float8_e8m0fnu = np.dtype(ml_dtypes.float8_e8m0fnu)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
float16 = np.dtype(np.float16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)

SIGNED: tuple[DType, ...] = (int4, int8, int16, int32, int64)
UNSIGNED: tuple[DType, ...] = (uint4, uint8, uint16, uint32, uint64)
MINIFLOATS: tuple[DType, ...] = (
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
)
FLOATS: tuple[DType, ...] = (*MINIFLOATS, bfloat16, float16, float32, float64)
BY_NAME: dict[str, DType] = {d.name: d for d in (bool_, *SIGNED, *UNSIGNED, *FLOATS)}

# Hashed, because naming and comparing dtypes is slow, and launches and staging ask all the time.
_SIGNED, _UNSIGNED, _FLOATS = frozenset(SIGNED), frozenset(UNSIGNED), frozenset(FLOATS)
_KNOWN: dict[Any, DType] = {**BY_NAME, **{dtype: dtype for dtype in BY_NAME.values()}}
_NIBBLES = frozenset((int4, uint4, float4_e2m1fn))


def as_dtype(like: Any) -> DType:
    """The supported dtype that `like` (a dtype, a scalar type or a name) stands for."""
    if isinstance(like, np.dtype | str) and like in _KNOWN:
        return _KNOWN[like]
    try:
        dtype = np.dtype(like) if like is not None else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.name not in BY_NAME:
        shown = repr(like) if dtype is None or isinstance(like, str) else str(dtype)
        raise TileError(f"{shown} is not a supported dtype; use one of {', '.join(BY_NAME)}")
    if not dtype.isnative:
        raise TileError(
            f"dtype {dtype.str} has a foreign byte order; "
            "convert the array with `array.astype(array.dtype.newbyteorder('='))`"
        )
    return BY_NAME[dtype.name]


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_signed(dtype: DType) -> bool:
    return dtype in _SIGNED


def is_integer(dtype: DType) -> bool:
    return dtype in _SIGNED or dtype in _UNSIGNED


def bit_width(dtype: DType) -> int:
    """The bits that matter. In an array, an element narrower than a byte takes a whole one."""
    return 4 if dtype in _NIBBLES else 1 if dtype.kind == "b" else 8 * dtype.itemsize


def register_bits(dtype: DType) -> int:
    """The width of an element's LLVM type. A 4-bit one travels in the low half of a byte."""
    return 8 if dtype in _NIBBLES else bit_width(dtype)


@cache
def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer or boolean type."""
    size = 1 << bit_width(dtype)
    return (-size // 2, size // 2 - 1) if is_signed(dtype) else (0, size - 1)


@cache
def value_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value of any type."""
    if not is_float(dtype):
        return integer_range(dtype)
    limits = ml_dtypes.finfo(dtype)
    return float(limits.min), float(limits.max)
