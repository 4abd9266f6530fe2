"""In a kernel: what the forward and the backward passes over rows both do with their lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.rows.config import RowConfig


def row_distribution(config: RowConfig, width: int, vector: int) -> ck.Distribution:
    """Of a chunk, in which a lane has runs of `vector` columns of one row."""
    columns = {"repeat": width // (config.lanes * vector), "lane": config.lanes, "vector": vector}
    return ck.named_distribution(
        hs=({"row": config.rows}, columns), ps=[("row", "lane")], ys=("repeat", "vector")
    )


def across_lanes(config: RowConfig, dtype: DType, op: Any, values: Sequence[Any]) -> Sequence[Any]:
    """Reduce each of the scalars over its row's lanes. Stacked, they share their barriers."""
    one_each = row_distribution(config, config.lanes, 1)
    stacked = ck.stack([ck.full(one_each, value, dtype) for value in values])
    return ck.block_tile_reduce(stacked, op, axis=2).thread_buffer


def exp_for(stored: DType, x: Any) -> Any:
    """The bare instruction errs by far less than the rounding of a 16-bit array."""
    return ck.fast_exp2(x * math.log2(math.e)) if stored.itemsize == 2 else ck.exp(x)


def shrinkage(dtype: DType) -> float:
    """A power of two by which any values may be scaled so that their squares' sum is finite."""
    return float(2.0 ** (np.finfo(dtype).maxexp * -5 // 8))
