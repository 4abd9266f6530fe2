"""What the drop-ins ask of their arguments."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
import torch

from cktile_jit.errors import TileError
from cktile_jit.ops.scalars import read_flag
from cktile_jit.torch.casting import autocast

FLOATS = torch.float16, torch.bfloat16, torch.float32
INDICES = torch.int32, torch.int64


def operands(op: str, *tensors: Any, casts: bool = True) -> tuple[Any, ...]:
    """Of one type, after autocast."""
    if all(torch.is_tensor(x) for x in tensors):
        tensors = autocast(*tensors) if casts else tensors
        if all(x.dtype == tensors[0].dtype and x.dtype in FLOATS for x in tensors):
            return tensors
    kinds = ", ".join([str(x.dtype if torch.is_tensor(x) else type(x).__name__) for x in tensors])
    raise TileError(f"{op} got {kinds}; pass tensors of one of float16, bfloat16 and float32")


def tensor(op: str, name: str, x: Any, dtypes: tuple[Any, ...], *shapes: tuple[Any, ...]) -> Any:
    """An optional argument. A string in one of its `shapes` names an axis of any length."""
    if x is None:
        return None
    if torch.is_tensor(x) and x.dtype in dtypes and any(_fits(x, shape) for shape in shapes):
        return x
    found = f"{x.dtype} of {tuple(x.shape)}" if torch.is_tensor(x) else type(x).__name__
    wanted = " or ".join(f"({', '.join(map(str, shape))})" for shape in shapes)
    raise TileError(f"`{name}` of {op} is {found}; pass a tensor of {dtypes[0]} and {wanted}")


def _fits(x: Any, shape: tuple[Any, ...]) -> bool:
    pairs = zip(x.shape, shape, strict=False)
    return x.ndim == len(shape) and all(isinstance(m, str) or n == m for n, m in pairs)


def number(op: str, name: str, value: Any) -> Any:
    """An optional real number."""
    if value is None or isinstance(value, int | float | torch.SymFloat):
        return value
    if isinstance(value, Real | np.ndarray) and getattr(value, "ndim", 0) == 0:
        return float(value)  # To the compiler, NumPy's scalars are arrays.
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        if value.requires_grad and torch.is_grad_enabled():
            raise TileError(
                f"`{name}` of {op} requires a gradient, but it is taken as a plain number; "
                "`.detach()` it, or apply it to the operands yourself"
            )
        return float(value.detach())
    raise TileError(f"`{name}` of {op} is {value!r}; pass one real number")


def flag(op: str, name: str, value: Any) -> bool:
    """The compiler's symbolic booleans pass for plain ones, but cannot be searched for."""
    return bool(value) if isinstance(value, bool | torch.SymBool) else read_flag(op, name, value)


def count(op: str, name: str, value: Any, least: int | None = 0) -> Any:
    """An integer."""
    if isinstance(value, int | torch.SymInt) or hasattr(value, "__index__"):
        value = value if isinstance(value, int | torch.SymInt) else int(value)
        if least is None or not _is_known(value < least):
            return value
    bound = "" if least is None else f" of at least {least}"
    raise TileError(f"`{name}` of {op} is {value!r}; pass an integer{bound}")


def _is_known(condition: Any) -> bool:
    """A graph cannot branch on a number that it reads from a tensor."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def dropout(op: str, probability: Any, like: Any) -> tuple[Any, Any]:
    """The probability, and a seed from the generator of the tensor's device if it is not 0."""
    probability = number(op, "dropout_p", probability)
    if probability is None or not 0 <= probability <= 1:
        raise TileError(f"`dropout_p` of {op} is {probability}; use 0 to 1")
    if probability == 0:
        return 0.0, None
    seed = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=like.device)
    return float(probability), seed
