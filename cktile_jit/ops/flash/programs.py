"""A user's function of the scores, and its derivative, from a list of its operations.

A program has a line for each value: an operation's name, and the numbers of its operands. Values 0
to 4 are the score, the batch, the head, the query and the key. So `score + table0[head]` is

    table 0 2
    add 0 5
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import cktile_jit as ck


class Operation(NamedTuple):
    compute: Callable[..., Any]
    #: From the result and the operands, the derivative by each operand. None if all are 0.
    derivatives: Callable[..., Sequence[Any]] | None = None
    #: Whether integers become floats first.
    is_real: bool = False


def _choice(is_first: Any) -> tuple[Any, Any]:
    share = ck.cast(is_first, ck.float32)
    return share, 1 - share


OPERATIONS = {
    "add": Operation(operator.add, lambda y, a, b: (1, 1)),
    "sub": Operation(operator.sub, lambda y, a, b: (1, -1)),
    "mul": Operation(operator.mul, lambda y, a, b: (b, a)),
    "truediv": Operation(operator.truediv, lambda y, a, b: (1 / b, -y / b), True),
    "pow": Operation(operator.pow, lambda y, a, b: (b * a ** (b - 1), y * ck.log(a))),
    "mod": Operation(operator.mod, lambda y, a, b: (1, -(a // b))),
    "neg": Operation(operator.neg, lambda y, a: (-1,)),
    "abs": Operation(abs, lambda y, a: (ck.cast(a > 0, ck.float32) - ck.cast(a < 0, ck.float32),)),
    "maximum": Operation(ck.maximum, lambda y, a, b: _choice(a >= b)),
    "minimum": Operation(ck.minimum, lambda y, a, b: _choice(a <= b)),
    "relu": Operation(lambda a: ck.maximum(a, 0), lambda y, a: _choice(a > 0)[:1]),
    "float": Operation(lambda a: ck.cast(a, ck.float32), lambda y, a: (1,), True),
    "exp": Operation(ck.exp, lambda y, a: (y,), True),
    "exp2": Operation(ck.exp2, lambda y, a: (y * math.log(2),), True),
    "log": Operation(ck.log, lambda y, a: (1 / a,), True),
    "log2": Operation(ck.log2, lambda y, a: (math.log2(math.e) / a,), True),
    "sqrt": Operation(ck.sqrt, lambda y, a: (0.5 / y,), True),
    "rsqrt": Operation(ck.rsqrt, lambda y, a: (-0.5 * y / a,), True),
    "tanh": Operation(ck.tanh, lambda y, a: (1 - y * y,), True),
    "sigmoid": Operation(lambda a: 1 / (1 + ck.exp(-a)), lambda y, a: (y * (1 - y),), True),
    "sin": Operation(ck.sin, lambda y, a: (ck.cos(a),), True),
    "cos": Operation(ck.cos, lambda y, a: (-ck.sin(a),), True),
    **{
        name: Operation(getattr(operator, f"__{name}__"))
        for name in ("floordiv", "and", "or", "xor", "invert", "lt", "le", "eq", "ne", "ge", "gt")
    },
    "logical_and": Operation(lambda a, b: (a != 0) & (b != 0)),
    "logical_or": Operation(lambda a, b: (a != 0) | (b != 0)),
    "logical_xor": Operation(lambda a, b: (a != 0) ^ (b != 0)),
    "logical_not": Operation(lambda a: a == 0),
}


def evaluate(program: str, arguments: Sequence[Any], tables: Sequence[Any]) -> tuple[Any, Any]:
    """The last value, and its derivative by the score. The arguments are tiles that broadcast."""
    values, slopes = list(arguments), [1.0, None, None, None, None]
    for line in program.splitlines():
        name, *words = line.split()
        value, slope = _step(name, words, values, slopes, tables)
        values.append(value)
        slopes.append(slope)
    zeros = ck.full(arguments[0].distribution, 0, ck.float32)
    return zeros + ck.cast(values[-1], ck.float32), ck.cast(_or_zero(slopes[-1]), ck.float32)


def _step(
    name: str, words: list[str], values: list[Any], slopes: list[Any], tables: Sequence[Any]
) -> tuple[Any, Any]:
    if name == "real":
        return float(words[0]), None
    if name in ("integer", "boolean"):
        return (int if name == "integer" else bool)(int(words[0])), None
    if name == "table":
        return _looked_up(tables[int(words[0])], [values[int(word)] for word in words[1:]]), None
    operands, inner = ([each[int(word)] for word in words] for each in (values, slopes))
    if name == "where":
        is_constant = inner[1] is None and inner[2] is None
        chosen = (ck.cast(_or_zero(slope), ck.float32) for slope in inner[1:])
        slope = None if is_constant else ck.where(operands[0], *chosen)
        return ck.where(operands[0], *_promoted(operands[1:], False)), slope
    compute, derivatives, is_real = OPERATIONS[name]
    operands = _promoted(operands, is_real)
    value = compute(*operands)
    if derivatives is None or all(slope is None for slope in inner):
        return value, None
    pairs = zip(derivatives(value, *operands), inner, strict=True)
    return value, reduce(operator.add, (_chained(*pair) for pair in pairs if pair[1] is not None))


def _chained(outer: Any, slope: Any) -> Any:
    """Where an operand is flat the result is too, even at a pole, as in `score.relu().sqrt()`."""
    may_be_flat = all(isinstance(x, ck.DistributedTensor) for x in (outer, slope))
    return ck.where(slope == 0, 0, outer * slope) if may_be_flat else outer * slope


def _or_zero(slope: Any) -> Any:
    return 0.0 if slope is None else slope


def _promoted(operands: list[Any], is_real: bool) -> list[Any]:
    """As in torch, an integer that meets a float becomes a float32. Only a table brings float64."""
    kinds = [ck.float32 if type(x) is float else getattr(x, "dtype", ck.int32) for x in operands]
    if ck.float64 in kinds:
        return [ck.cast(x, ck.float64) for x in operands]
    return (
        [ck.cast(x, ck.float32) for x in operands] if is_real or ck.float32 in kinds else operands
    )


def _looked_up(table: Any, indices: list[Any]) -> Any:
    def element(index: Sequence[Any]) -> Any:
        pairs = zip(index, table.shape, strict=True)
        value = ck.load_scalar(table, tuple(ck.where(i < 0, i + n, i) for i, n in pairs))
        is_kept = table.dtype.kind in "biu" or table.dtype == ck.float64
        return value if is_kept else ck.cast(value, ck.float32)

    tiles = [index for index in indices if isinstance(index, ck.DistributedTensor)]
    if not tiles:
        return element(indices)
    zeros = reduce(operator.add, (ck.full(tile.distribution, 0, ck.int32) for tile in tiles))
    spread = (
        ck.convert_tile(zeros + index, zeros.distribution, at_most="free") for index in indices
    )
    found = [*map(element, zip(*(tile.thread_buffer for tile in spread), strict=True))]
    return ck.make_static_distributed_tensor(found[0].dtype, zeros.distribution, found)
