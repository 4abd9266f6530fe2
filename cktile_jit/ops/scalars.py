"""The numbers and flags that ready kernels take beside their arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.errors import TileError


def read_real(op: str, name: str, value: Any) -> float:
    """The argument `name` of `op` as a float. It may be any library's scalar."""
    try:
        if not isinstance(value, str | bytes | np.complexfloating):
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise TileError(f"argument `{name}` of {op} is {value!r}; pass one real number")


def read_flag(op: str, name: str, value: Any) -> bool:
    """The argument `name` of `op` as a bool. A mask or a string is a mistake, however truthy."""
    if getattr(value, "ndim", 0) == 0 and value in (False, True, None):
        return bool(value)
    shown = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
    raise TileError(f"argument `{name}` of {op} is {shown}; pass True or False")


def is_given(array: Any) -> bool:
    """In a kernel. None or a number stands in for an array that a call leaves out."""
    return array is not None and not isinstance(array, ck.Scalar)
