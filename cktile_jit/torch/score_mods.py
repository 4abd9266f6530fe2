"""Records what a FlexAttention `score_mod` does, as a program of `ops.flash.programs`.

The function is called at each launch, so it always sees its captured numbers and tensors anew. Its
arguments are empty tensors that only name values, since `torch.compile` follows no other object's
operators.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cktile_jit.errors import TileError
from cktile_jit.ops.flash.programs import OPERATIONS
from cktile_jit.ops.flash.rules import TABLES

_ARGUMENTS = 5
#: By each of torch's names for an operation.
_NAMES = {
    **{name: name for name in (*OPERATIONS, "where", "masked_fill", "clamp", "getitem", "to")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    "bitwise_not": "invert",
    **dict.fromkeys(("div", "true_divide"), "truediv"),
    "floor_divide": "floordiv",
    "remainder": "mod",
    "clip": "clamp",
}
#: By the name of torch's function: the operation, and whether its operands are swapped.
_FUNCTIONS = {
    spelling.format(alias): (name, spelling == "__r{}__")
    for alias, name in _NAMES.items()
    for spelling in ("__r{}__", "__{}__", "{}")
}


def trace(score_mod: Callable[..., Any]) -> tuple[str, list[Any]]:
    """The program, and the tensors that it reads."""
    if not callable(score_mod):
        raise TileError(f"`score_mod` is {score_mod!r}; pass a function of five arguments")
    tape = _Tape()
    with tape:
        result = score_mod(*tape.values)
    tape.apply("float", result)
    return "\n".join(tape.lines), tape.tables


class _Tape(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.values = [_token() for _ in range(_ARGUMENTS)]
        self.lines: list[str] = []
        self.tables: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        operands = [x for arg in (*args, *named.values()) for x in _flat(arg)]
        if all(_place(x, self.values) < 0 for x in operands):
            return function(*args, **named)
        if function == torch.Tensor.dtype.__get__ and args[0] is self.values[0]:
            return torch.float32
        name, is_swapped = _FUNCTIONS.get(f"{function.__name__}", ("", False))
        if name == "getitem":
            return self._look_up(args[0], _flat(args[1]))
        if name == "clamp":
            return self._clamp(*args, **named)
        if name == "to" and not named and args[1:] == (torch.float32,):
            return self.apply("float", args[0])
        if name in ("", "to") or named:
            raise TileError(
                f"`score_mod` uses `{function.__name__}`{' with keywords' * bool(named)}, which "
                f"kernels lack; use `torch.where` to choose, and clamp, {', '.join(OPERATIONS)}"
            )
        if name == "masked_fill":
            return self.apply("where", args[1], args[2], args[0])
        if name == "where" and function is not torch.where:  # The method of the first choice
            return self.apply("where", args[1], args[0], args[2])
        return self.apply(name, *(args[::-1] if is_swapped else args))

    def apply(self, name: str, *operands: Any) -> Any:
        return self._write(" ".join([name, *[str(self._number(x)) for x in operands]]))

    def _write(self, line: str) -> Any:
        self.lines.append(line)
        self.values.append(_token())
        return self.values[-1]

    def _clamp(self, x: Any, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.apply("maximum", x, min)
        return x if max is None else self.apply("minimum", x, max)

    def _look_up(self, table: Any, indices: tuple[Any, ...]) -> Any:
        if len(indices) != table.ndim or _place(table, self.values) >= 0:
            raise TileError(
                f"`score_mod` gives {len(indices)} indices to a tensor of {tuple(table.shape)}; "
                "index each axis at once, as in `bias[h, i, j]`"
            )
        if _place(table, self.tables) < 0:
            if len(self.tables) == TABLES:
                raise TileError(f"`score_mod` reads more than {TABLES} tensors; stack some of them")
            self.tables.append(table)
        return self.apply(f"table {_place(table, self.tables)}", *indices)

    def _number(self, x: Any) -> int:
        if isinstance(x, bool | int):
            x = self._write(f"{'boolean' if isinstance(x, bool) else 'integer'} {int(x)}")
        elif isinstance(x, float):
            x = self._write(f"real {float(x)}")
        elif not torch.is_tensor(x):
            raise TileError(f"`score_mod` computes with {x!r}; it takes numbers, one at a time")
        elif _place(x, self.values) < 0:
            x = self._look_up(x, ())
        return _place(x, self.values)


def _token() -> Any:
    return torch.empty((), device="meta")


def _place(x: Any, tensors: list[Any]) -> int:
    """-1 if it is not among them."""
    if torch.is_tensor(x):
        for place, other in enumerate(tensors):
            if other is x:
                return place
    return -1


def _flat(arg: Any) -> tuple[Any, ...]:
    return tuple(arg) if isinstance(arg, tuple | list) else (arg,)
