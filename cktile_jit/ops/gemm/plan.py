"""From a problem and a target to every JIT-time choice of the kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import product
from typing import NamedTuple

import cktile_jit as ck
from cktile_jit.dtypes import DType
from cktile_jit.ops.checks import for_target
from cktile_jit.ops.gemm.problem import VECTOR_BYTES, Problem, Source, accumulator_for, is_fp8
from cktile_jit.ops.gemm.tables import (
    PLAIN_TILES,
    TRANSPOSING_READS,
    TUNINGS,
    WIDE_COPIES,
    Tile,
    TransposingRead,
)
from cktile_jit.ops.gemm.types import longest_exact_sum

PLAIN_LANES_ALONG_N = 8
#: The shortest run of K that is worth a block of its own.
_SHORTEST_PART = 256
_MOST_WAVES = 16
#: Rough times, in multiply-adds of one compute unit: to load an element, to write and read a
#: partial sum, to launch, and to add up one part.
_LOAD, _ROUND_TRIP, _LAUNCH, _PART = 32, 512, 4e6, 1e5


class Route(Enum):
    """How an operand comes to run along k, as matrix instructions want it."""

    ALONG_K = "it does so in memory"
    TRANSPOSING_READ = "by the reads from LDS"
    TRANSPOSED_IN_REGISTERS = "on the way into LDS"


class Choices(NamedTuple):
    """What the caller has fixed. None leaves it to the tables."""

    block: tuple[int, int, int] | None
    waves: int | None
    stages: int | None
    split_k: int | None


class Plan(NamedTuple):
    block: tuple[int, int, int]
    #: Along m and along n.
    waves: tuple[int, int]
    stages: int
    #: None for plain multiply-adds.
    instruction: str | None
    #: The type that both operands are converted to on the way into LDS, if any.
    widened: DType | None
    accumulator: DType
    #: How much of K is read from LDS at a time.
    slice_k: int
    transposed_c: bool
    routes: tuple[Route, Route]
    transposing_read: TransposingRead | None
    #: Whether loads go straight to LDS.
    direct: bool
    #: Whether K is at least one step long.
    has_whole_step: bool
    is_split: bool
    chiplets: int


@lru_cache(maxsize=256)
def instructions_for(
    target: ck.Target, a: DType, b: DType
) -> tuple[tuple[ck.MmaOp, ...], DType | None]:
    """The instructions for these types, and what to widen them to first. Nothing is rounded."""
    # Every 8-bit float is a normal bfloat16. Some are subnormal in float16, which gfx90a flushes.
    for widened in (None, ck.bfloat16) if is_fp8(a) else (None,):
        types = widened or a, widened or b
        ops = tuple(
            op
            for op in ck.mma_ops(target)
            if (op.a_dtype, op.b_dtype) == (types[::-1] if _runs_along_m(op) else types)
            and op.c_dtype == accumulator_for(a)
            and not op.on_request
        )
        if ops:
            return ops, widened
    return (), None


def make_plan(problem: Problem, target: ck.Target, choices: Choices) -> tuple[Plan, int]:
    """The plan, and how many parts K is split into. Only this much runs for each new size."""
    tiles, units, itemsize, plan_for = _options(target, problem.a, problem.b, choices)
    if choices.block:
        tile, parts = tiles[0], choices.split_k or 1
    else:
        tile, parts = _choose_tile(tiles, problem, units, choices.split_k)
    depth = tile.k_bytes // itemsize
    steps = -(-problem.k // depth) or 1
    longest = longest_exact_sum(problem.a.dtype, problem.b.dtype)
    if longest and problem.k > longest:  # Each part must fit the instruction's 32 bits.
        parts = max(parts, -(-steps // (longest // depth)))
    parts = -(-steps // -(-steps // parts))
    return plan_for(tile, problem.k >= depth, parts > 1), parts


@lru_cache(maxsize=256)
def _options(
    target: ck.Target, a: Source, b: Source, choices: Choices
) -> tuple[tuple[Tile, ...], int, int, Callable[[Tile, bool, bool], Plan]]:
    """The tiles to choose among; the units to fill; an element's bytes in LDS; each tile's plan."""
    tuning, (ops, widened) = for_target(TUNINGS, target), instructions_for(target, a.dtype, b.dtype)
    itemsize = (widened or a.dtype).itemsize
    tiles = _tiles_that_fit(tuning.tiles if ops else PLAIN_TILES, a, b, widened)
    if choices.block:
        tiles = (_resized(tiles, choices.block, itemsize),)
    else:
        tiles = tuple(t for t in tiles if _suits(t, choices, target)) or tiles
    return tiles, tuning.compute_units, itemsize, cache(partial(_plan, target, a, b, choices))


def _plan(
    target: ck.Target,
    a: Source,
    b: Source,
    choices: Choices,
    tile: Tile,
    has_whole_step: bool,
    is_split: bool,
) -> Plan:
    tuning, sources = for_target(TUNINGS, target), (a, b)
    ops, widened = instructions_for(target, a.dtype, b.dtype)
    itemsize = (widened or a.dtype).itemsize
    block = tile.m, tile.n, tile.k_bytes // itemsize
    rows = tuning.instruction_m[itemsize == 1]
    counts = [choices.waves] if choices.waves else range(tile.waves, 0, -1)
    op, waves = _choose_instruction(ops, block, counts, rows, target)

    reads = (TRANSPOSING_READS.get((feature, itemsize)) for feature in sorted(target.features))
    transposing_read = next(filter(None, reads), None) if op else None
    across = Route.TRANSPOSING_READ if transposing_read else Route.TRANSPOSED_IN_REGISTERS
    a_route, b_route = (Route.ALONG_K if source.along_k else across for source in sources)
    can_copy = (
        not WIDE_COPIES.isdisjoint(target.features)
        and not widened
        and all(source.is_wide for source in sources)
        and Route.TRANSPOSED_IN_REGISTERS not in (a_route, b_route)
    )
    stages = choices.stages or max(min(tile.stages, target.lds_bytes // tile.stage_bytes), 1)
    stages = stages if can_copy else min(stages, 2)
    if stages * tile.stage_bytes > target.lds_bytes:
        raise ck.TileError(
            f"matmul's block {block} takes {tile.stage_bytes} bytes of LDS in each of {stages} "
            f"stages, and {target} has {target.lds_bytes}; use a smaller block or fewer stages"
        )
    return Plan(
        block=block,
        waves=waves,
        stages=stages,
        instruction=op.name if op else None,
        widened=widened,
        accumulator=accumulator_for(a.dtype),
        slice_k=math.gcd(block[2], _slice_depth(op, itemsize)),
        transposed_c=op is not None and _runs_along_m(op),
        routes=(a_route, b_route),
        transposing_read=transposing_read,
        direct=can_copy and stages > 1,
        has_whole_step=has_whole_step,
        is_split=is_split,
        chiplets=tuning.chiplets,
    )


def _tiles_that_fit(
    tiles: tuple[Tile, ...], a: Source, b: Source, widened: DType | None
) -> tuple[Tile, ...]:
    """Those that these operands leave the registers for."""
    itemsize = (widened or a.dtype).itemsize
    # Narrow loads take a register and an address for each element, and sums of doubles take two.
    if not (a.is_wide and b.is_wide) or itemsize == 8:
        small = (tile for tile in tiles if tile.m * tile.n <= 64 * 64)
        return tuple(tile._replace(k_bytes=min(tile.k_bytes, 32 * itemsize)) for tile in small)
    has_extra_work = widened or a.is_large or b.is_large
    is_light = not has_extra_work and a.along_k and (b.along_k or itemsize > 1)
    return tuple(tile for tile in tiles if is_light or not tile.is_tight)


def _resized(tiles: tuple[Tile, ...], block: tuple[int, int, int], itemsize: int) -> Tile:
    """The caller's block, with the waves and stages that the nearest of `tiles` suggests."""
    m, n, k = block
    nearest = min(tiles, key=lambda tile: abs(math.log(tile.m * tile.n / (m * n))))
    waves = min(nearest.waves * max(m * n // (nearest.m * nearest.n), 1), _MOST_WAVES)
    return Tile(m, n, k * itemsize, waves, nearest.stages)


def _suits(tile: Tile, choices: Choices, target: ck.Target) -> bool:
    """Whether a default tile can take the caller's waves and stages."""
    waves = choices.waves or tile.waves
    has_work = waves == tile.waves or tile.waves <= waves <= tile.m * tile.n // (16 * 16)
    is_small = waves < tile.waves and tile.m * tile.n <= 64 * 64 * waves
    return (has_work or is_small) and (choices.stages or 1) * tile.stage_bytes <= target.lds_bytes


def _choose_tile(
    tiles: tuple[Tile, ...], problem: Problem, units: int, split_k: int | None
) -> tuple[Tile, int]:
    """The tile, and the number of parts of K, that should finish soonest on `units` units."""
    batches, m, n, k, _, _ = problem
    most, least, best = k // _SHORTEST_PART or 1, math.inf, (tiles[0], 1)
    for tile in tiles:
        area, blocks = tile.m * tile.n, batches * -(-m // tile.m) * -(-n // tile.n)
        work = (area + _LOAD * (tile.m + tile.n)) * (k or 1)
        splits: tuple[int, ...] = (split_k or 1,)
        if not split_k and most > 1 and blocks <= units:  # Also those that fill two rounds, or one.
            splits = 1, min(2 * units // blocks, most), min(units // blocks, most)
        for parts in splits:
            rounds = -(-blocks * parts // units)
            time: float = rounds * work
            if parts > 1:
                time = rounds * (work / parts + _ROUND_TRIP * area) + _LAUNCH + _PART * parts
            if time < least:
                least, best = time, (tile, parts)
    return best


def _choose_instruction(
    ops: tuple[ck.MmaOp, ...],
    block: tuple[int, int, int],
    wave_counts: Sequence[int],
    preferred_m: int,
    target: ck.Target,
) -> tuple[ck.MmaOp | None, tuple[int, int]]:
    """An instruction, and the grid of waves with the squarest fragments, which read LDS least."""
    plain = target.wave_size // PLAIN_LANES_ALONG_N, PLAIN_LANES_ALONG_N, 1
    ranked = sorted(ops, key=lambda op: (op.m != preferred_m, -op.k))
    shapes: Sequence[tuple[ck.MmaOp | None, tuple[int, int, int]]]
    shapes = [(op, (op.m, op.n, op.k)) for op in ranked] or [(None, plain)]
    for waves in wave_counts:
        grids = [(rows, waves // rows) for rows in range(1, waves + 1) if waves % rows == 0]
        grids.sort(key=lambda grid: block[0] / grid[0] + block[1] / grid[1])
        for (op, (m, n, k)), grid in product(shapes, grids):
            if block[0] % (m * grid[0]) == block[1] % (n * grid[1]) == block[2] % k == 0:
                return op, grid
    listed = " or ".join(dict.fromkeys("x".join(map(str, shape)) for _, shape in shapes))
    raise ck.TileError(
        f"matmul cannot divide the block {block} among {waves} waves on {target}: each wave's "
        f"share must be a multiple of {listed}; use a larger block or fewer waves"
    )


def _slice_depth(op: ck.MmaOp | None, itemsize: int) -> int:
    """Enough of K that each lane reads 16 bytes of a row."""
    vector = VECTOR_BYTES // itemsize
    return op.k * max(vector // op.a.elements, 1) if op else vector


def _runs_along_m(op: ck.MmaOp) -> bool:
    """Whether a lane's neighbouring sums lie down a column, so that C is better transposed."""
    return op.c.element_digits[-1].dim == 0
