"""Whether a function of a tile works element by element, and what type it gives."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from cktile_jit.dtypes import DType
from cktile_jit.emit.registers import Registers
from cktile_jit.emit.trace import current_trace
from cktile_jit.emit.values import describe
from cktile_jit.errors import Location, TileError
from cktile_jit.layout import named_distribution
from cktile_jit.tile.tensor import DistributedTensor
from cktile_jit.tile.threads import claim, get_warp_size

#: The instructions that tell a lane where it is, or what another holds.
_BEYOND_THE_LANE = re.compile(
    r"llvm\.amdgcn\.(work(item|group)\.id|dispatch|mbcnt|ballot|read(first)?lane|permlane|\w+\.dpp"
    r"|ds\.|wave\.|mfma|smfmac|wmma|swmmac)|llvm\.nvvm\.(read\.ptx\.sreg|shfl|vote|mma)"
)


def try_out(function: Callable[[Any], Any], dtype: DType, what: str) -> DType:
    """Stage `function` on a tile of `dtype`, in a kernel that is then thrown away.

    Each lane gets one element. So a result that owes anything to another element, or to its own
    place in the tile, must come through an instruction that looks beyond the lane.
    """
    digits = [{"row": 2}, {"column": get_warp_size() // 2}]
    distribution = claim(named_distribution(digits, [["row", "column"]]))
    result = function(DistributedTensor(distribution, Registers.stand_in(dtype, ((0,),))))
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    where = [Location(code.co_filename, code.co_firstlineno)] if code else None
    if not isinstance(result, DistributedTensor) or result.lengths != distribution.lengths:
        raise TileError(
            f"{what} returned {'None' if result is None else describe(result)}; it must return a "
            "tile of the shape that it is given, as `lambda x: ck.maximum(x, 0)` does",
            where,
        )
    branches = [block.terminator for block in current_trace().function.blocks if block.terminator]
    if _looks_beyond_the_lane([*(element.ir for element in result.thread_buffer), *branches]):
        raise TileError(
            f"{what} must work element by element, but this one reads other elements or their "
            "indices. It sees one block's tile, which is not a whole row or column; reduce or "
            "mask the result afterwards, or write the kernel yourself",
            where,
        )
    return result.dtype


def _looks_beyond_the_lane(pending: list[ir.Value]) -> bool:
    """Whether these values, or any that they are made from, come of such an instruction."""
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, ir.Function):
            if _BEYOND_THE_LANE.match(value.name):
                return True
            pending += [each for block in value.blocks for each in block.instructions]
        elif isinstance(value, ir.PhiInstr):
            pending += [incoming for incoming, _ in value.incomings]
        elif isinstance(value, ir.Instruction):
            pending += value.operands
    return False
