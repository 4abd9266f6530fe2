"""What the forward pass leaves of each query's softmax, in an array of (3, batch, head, query).

    0    the natural logarithm of the sum of its exponentials
    1    a `top`, near its greatest score
    2    the first, in base 2 and relative to `top`, where a huge score cannot swallow it

A query that sees no key has logarithms of +inf, as in flash-attention, so that its weights are 0.
"""

from __future__ import annotations

import math
from typing import Any

import cktile_jit as ck

STATISTICS = 3


def by_query(array: Any) -> ck.TensorView:
    """From (kind, batch, head, query) to (batch, head, query, kind)."""
    return ck.make_naive_tensor_view(array).transpose(1, 2, 3, 0)


def statistics_of(top: Any, total: Any, rate: Any) -> tuple[Any, Any, Any]:
    """From the `total` of 2 ** (rate * (score - top))."""
    top, log = ck.where(total == 0, 0, top), ck.where(total == 0, math.inf, ck.log2(total))
    return ck.fma(top, rate, log) * math.log(2), top, log


def inverse(total: Any) -> Any:
    """A query that sees no key gives zeros."""
    return ck.where(total == 0, 0, 1 / total)
