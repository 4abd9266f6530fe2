"""Element types. They are NumPy's and `ml_dtypes`' own dtypes.

Importing `ml_dtypes` takes longer than compiling a GEMM, so its types are made on first use. Tables
that every kernel needs therefore go by a type's name.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cktile_jit.errors import TileError
from cktile_jit.forks import delaying_forks

DType: TypeAlias = np.dtype[Any]

bool_ = np.dtype(np.bool_)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
int64 = np.dtype(np.int64)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
uint64 = np.dtype(np.uint64)
float16 = np.dtype(np.float16)
float32 = np.dtype(np.float32)
float64 = np.dtype(np.float64)

int4: DType
uint4: DType
float4_e2m1fn: DType
float8_e4m3fn: DType
float8_e4m3fnuz: DType
float8_e5m2: DType
float8_e5m2fnuz: DType
float8_e8m0fnu: DType
bfloat16: DType


class DTypes(Sequence[DType]):
    """Some types, given by name. Asking whether one is among them makes none."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and name_of(dtype) in self.names

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(_named, self.names))[index]

    def __len__(self) -> int:
        return len(self.names)


SIGNED = DTypes("int4", "int8", "int16", "int32", "int64")
UNSIGNED = DTypes("uint4", "uint8", "uint16", "uint32", "uint64")
MINIFLOATS = DTypes(
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
FLOATS = DTypes(*MINIFLOATS.names, "bfloat16", "float16", "float32", "float64")
#: Those that come from `ml_dtypes`.
EXTENDED = DTypes("int4", "uint4", *MINIFLOATS.names, "bfloat16")
_NIBBLES = DTypes("int4", "uint4", "float4_e2m1fn")
_NAMES = ("bool", *SIGNED.names, *UNSIGNED.names, *FLOATS.names)


class DTypeTable(Mapping[Any, DType]):
    """Types under any keys, given by name. Each is made when it is looked up."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        self._names = names

    def __getitem__(self, key: Any) -> DType:
        return _named(self._names[key])

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


BY_NAME = DTypeTable({name: name for name in _NAMES})


@cache
def _named(name: str) -> DType:
    if name not in EXTENDED.names:
        return np.dtype(name)
    with delaying_forks():
        import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


if not TYPE_CHECKING:  # Type checkers would take any name for an attribute.

    def __getattr__(name: str) -> DType:
        if name not in EXTENDED.names:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _named(name)


# These are cached, because naming a dtype is slow, and launches and staging ask all the time.


@cache
def name_of(dtype: DType) -> str:
    return dtype.name


def as_dtype(like: Any) -> DType:
    """The supported dtype that `like` (a dtype, a scalar type or a name) stands for."""
    if isinstance(like, str) and like in _NAMES:
        return _named(like)
    try:
        dtype = np.dtype(like) if like is not None else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or name_of(dtype) not in _NAMES:
        shown = repr(like) if dtype is None or isinstance(like, str) else str(dtype)
        raise TileError(f"{shown} is not a supported dtype; use one of {', '.join(_NAMES)}")
    if not dtype.isnative:
        raise TileError(
            f"dtype {dtype.str} has a foreign byte order; "
            "convert the array with `array.astype(array.dtype.newbyteorder('='))`"
        )
    return _named(name_of(dtype))


@cache
def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


@cache
def is_signed(dtype: DType) -> bool:
    return dtype in SIGNED


@cache
def is_integer(dtype: DType) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED


def float_limits(dtype: DType) -> Any:
    """`finfo`, for any of `FLOATS`."""
    if dtype not in EXTENDED:
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)


@cache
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
    limits = float_limits(dtype)
    return float(limits.min), float(limits.max)
