"""`ThinPipeline`: a few rows of activations by quantised weights, as fast as the weights arrive.

Each weight is used once, so it goes from memory to the matrix instruction without passing LDS.
The waves of a block share K, and meet only to add up their sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType, bit_width
from cktile_jit.families.schema.tiles import SHORTEST_GROUP
from cktile_jit.layout.arguments import as_int, as_ints
from cktile_jit.pipelines.callbacks import check_steps
from cktile_jit.pipelines.products import instructions_for
from cktile_jit.pipelines.scales import (
    HALVES,
    Format,
    ScaleLoader,
    as_float32,
    check_operand,
    scaled_sums,
    side_by_side,
)
from cktile_jit.pipelines.streams import lies_along_k
from cktile_jit.pipelines.tables import VECTOR_BYTES
from cktile_jit.pipelines.walks import Walk, count_steps, emptied

#: For each type, a power of two whose last place is 1, its bits, and the bit that counts that 1.
_OFFSETS = {"float16": (64, 0x5400, 4), "bfloat16": (128, 0x4300, 0)}


def can_stream(a: Format, b: Format) -> bool:
    """Whether `ThinPipeline` takes these formats."""
    is_weights = a.dtype in HALVES and b.dtype not in HALVES
    return is_weights and not a.varies and b.group >= SHORTEST_GROUP


@dataclass(frozen=True, init=False)
class ThinPipeline:
    """Called as `ScaledPipeline` is, for 16-bit activations and weights of 4 or 8 bits.

    Each of the `waves` takes a run of the steps, and holds a whole `block` of (m, n, k) in its
    registers. Weights are widened exactly, and their scales and zero points go into the sums.
    """

    formats: tuple[Format, Format]
    block: tuple[int, ...]
    waves: int
    target: ck.Target

    def __init__(self, a: Format, b: Format, block: Sequence[int], *, waves: Any = None) -> None:
        if not (isinstance(a, Format) and isinstance(b, Format) and can_stream(a, b)):
            raise ck.TileError(
                "`ThinPipeline` takes the `Format`s of 16-bit activations, and of narrower weights "
                f"in groups of {SHORTEST_GROUP} or more, not {a!r} and {b!r}; see `ScaledPipeline`"
            )
        m, n, k = block = as_ints(block, "the block (m, n, k)", 1, 3)
        if m % 16 or n % 16 or k % SHORTEST_GROUP:
            raise ck.TileError(
                f"the block {block} must be a multiple of (16, 16, {SHORTEST_GROUP})"
            )
        waves = 4 if waves is None else as_int(waves, "waves", 1)
        vars(self).update(formats=(a, b), block=block, waves=waves, target=ck.current_target())

    @ck.tile_function
    def __call__(
        self, a: Any, b: Any, steps: Any, *, a_scale: Any = None, b_scale: Any = None,
        b_zero: Any = None,
    ) -> ck.DistributedTensor:  # fmt: skip
        """The sums, in float32. All of a block's threads must call it alike."""
        m, n, depth = self.block
        check_steps(self, steps)
        check_operand("a", self.formats[0], (m, depth), a, a_scale)
        check_operand("b", self.formats[1], (n, depth), b, b_scale, b_zero)
        _refuse_gathers(a, b)
        total = ck.where(steps > 0, count_steps((a, b), steps), 0)
        share = ck.ceil_div(total, self.waves)
        first = ck.assume(ck.wave_id() * share, low=0, high=2**30 // depth)
        own = ck.minimum(share, total - first)
        windows = [
            ck.move_tile_window(emptied(x, unless=own > 0), (0, first * x.lengths[1]))
            for x in (a, b)
        ]
        count = ck.maximum(own, 1)

        loop = _Loop(self, windows, count, b_scale, b_zero)
        for step in range(1, count):
            loop.step(step)
        loop.step(None)
        sums = _added_up(loop.sums, self.waves)
        return sums if a_scale is None else scaled_sums(sums, a_scale, self.formats[0], a, 0)


@dataclass(init=False)
class _Loop:
    """One wave's steps. Each slice's registers are loaded again as soon as they have been used."""

    slices: list[tuple[Any, ...]]
    scales: list[Any]
    sums: Any

    def __init__(
        self, pipeline: ThinPipeline, windows: Sequence[Any], count: Any, scale: Any, zero: Any
    ) -> None:
        (m, n, self.depth), (a, self.form), weights = pipeline.block, pipeline.formats, windows[1]
        self.dtype, self.packing = a.dtype, self.form.packing(weights.dtype)
        #: The k that share their scales and a step.
        self.run = min(self.depth, self.form.group)
        self.offset = _OFFSETS[a.dtype.name][0] if self.form.dtype in (ck.int4, ck.uint4) else 0
        #: Whether fp4 is widened by tables, which give a word's nibbles out of order.
        self.is_looked_up = (
            self.form.dtype == ck.float4_e2m1fn and "cvt_scale" not in pipeline.target.features
        )

        ops = instructions_for(pipeline.target, a.dtype, a.dtype).ops
        op = max((op for op in ops if op.m == 16), key=lambda op: op.k)
        lanes_k = op.k // op.b.elements
        # A lane's loads run along k or along n, whichever adjoins, for up to 16 bytes.
        along_k = lies_along_k(weights)
        wanted = 8 * VECTOR_BYTES // bit_width(self.form.dtype) if along_k else 8
        k_pack = max(math.gcd(wanted, self.run // lanes_k), op.b.elements)
        self.slice_depth = k_pack * lanes_k

        def product(n: int, k_pack: int) -> ck.WaveWiseMma:
            lengths = m, n, k_pack * lanes_k
            return ck.WaveWiseMma(a.dtype, a.dtype, ck.float32, lengths, op=op, k_pack=k_pack)

        # Beside a group's sums so far, lanes that hold all of k cannot unpack a whole slice.
        is_crowded = lanes_k == 1 and self.run > self.slice_depth
        loaded, k_pack = product(n, k_pack), op.k if is_crowded else k_pack
        self.mma, self.row_sums = product(n, k_pack), product(op.n, k_pack)
        self.neighbours = (
            1 if along_k else math.gcd(n // op.n, VECTOR_BYTES // weights.dtype.itemsize)
        )

        stored = self._as_in_memory(ck.full(loaded.b, 0, ck.uint8))
        self.lanes = loaded.a, stored.distribution.packed(self.packing)
        self.sums = self._as_in_memory(ck.full(self.mma.c, 0, ck.float32).T).T
        columns = side_by_side(self.sums.distribution.reduced(0), self.depth // self.run)
        self.loaders = [ScaleLoader(each, self.form, weights, columns) for each in (scale, zero)]
        self.walks = [Walk(window, count) for window in windows]
        windows = [walk(0) for walk in self.walks]
        self.scales = self._load_scales(windows[1])
        self.slices = [self._load(windows, k) for k in range(0, self.depth, self.slice_depth)]

    def _as_in_memory(self, tile: Any) -> Any:
        """A tile of (n, ...) renumbered, so that a lane's `neighbours` in n are side by side."""
        (n, other), lanes = tile.lengths, self.mma.block_n
        return (
            tile.reshape(-1, self.neighbours, lanes, other).transpose(0, 2, 1, 3).reshape(n, other)
        )

    def _as_multiplied(self, tile: Any) -> Any:
        (n, other), lanes = tile.lengths, self.mma.block_n
        return (
            tile.reshape(-1, lanes, self.neighbours, other).transpose(0, 2, 1, 3).reshape(n, other)
        )

    def _cut(self, pair: Sequence[Any], k: int, depth: int) -> tuple[Any, Any]:
        weights = pair[1][:, k // self.packing : (k + depth) // self.packing]
        return pair[0][:, k : k + depth], weights

    def _load(self, windows: Sequence[Any], k: int) -> tuple[Any, ...]:
        loaded = tuple(map(ck.load_tile, self._cut(windows, k, self.slice_depth), self.lanes))
        ck.sched_barrier()  # The loop's waits count loads, so they must come in its order.
        return loaded

    def _load_scales(self, weights: ck.TileWindow) -> list[Any]:
        k, is_whole = weights.origin[1] * self.packing, weights.in_bounds[1]
        return [load(k, is_whole=is_whole) for load in self.loaders]

    def step(self, following: Any) -> None:
        """Multiply the tile that has been loaded, and load that of the `following` step, if any."""
        windows = None if following is None else [walk(following) for walk in self.walks]
        scales = self.scales
        if windows:
            self.scales = self._load_scales(windows[1])
        has_zero, depth = self.offset or scales[1] is not None, self.mma.a.lengths[1]
        for start in range(0, self.depth, self.run):
            part, totals = (ck.full(x.c, 0, ck.float32) for x in (self.mma, self.row_sums))
            for k in range(start, start + self.run, depth):
                place, within = divmod(k, self.slice_depth)
                a, b = self._unpacked(*self._cut(self.slices[place], within, depth))
                part = self.mma(a, self._as_multiplied(b), part)
                if has_zero:
                    totals = self.row_sums(a, ck.full(self.row_sums.b, 1, self.dtype), totals)
                ck.sched_barrier()
                if windows and within + depth == self.slice_depth:
                    self.slices[place] = self._load(windows, k - within)
            self._add(
                part, totals if has_zero else None, *(_group(x, start // self.run) for x in scales)
            )

    def _unpacked(self, a: Any, stored: Any) -> tuple[Any, Any]:
        """Both operands of a slice. Nibbles come out of order, so the activations follow suit."""
        if not self.offset:
            b = stored.view(self.form.dtype).astype(self.dtype)
            return (_as_nibbles(a), _as_nibbles(b)) if self.is_looked_up else (a, b)
        words = stored.view(ck.uint32)
        return _as_nibbles(a), _with_offset(
            words ^ 0x88888888 if self.form.dtype == ck.int4 else words, self.dtype
        )

    def _add(self, part: Any, totals: Any, scale: Any, zero: Any) -> None:
        """A group's sums go in. Its zero point takes off that many times the activations' total."""
        part = self._as_in_memory(part.T).T
        if totals is not None:
            offset = self.offset + 8 * (self.form.dtype == ck.int4)
            # Every column of the totals is the same, so each lane has its own rows'.
            totals = ck.concatenate([totals] * self.mma.blocks_n, axis=1)
            part = ck.fma(
                self._as_in_memory(totals.T).T, -offset - (0 if zero is None else zero), part
            )
        self.sums = self.sums + part if scale is None else ck.fma(part, scale, self.sums)
        ck.sched_pin(self.sums)


def _as_nibbles(tile: Any) -> Any:
    """With each eight of k in the order 0, 4, 1, 5, 2, 6, 3, 7."""
    return tile.reshape(tile.lengths[0], -1, 2, 4).transpose(0, 1, 3, 2).reshape(tile.lengths)


def _with_offset(words: Any, dtype: DType) -> Any:
    """Nibbles 0, 4, 1, 5, 2, 6, 3 and 7 of each word as floats, each greater by a power of two.

    A mask picks two nibbles that lie 16 bits apart, and an exponent is set above each.
    """
    _, exponent, place = _OFFSETS[dtype.name]
    shifted = [
        words >> (bit - place) if bit >= place else words << (place - bit)
        for bit in range(0, 16, 4)
    ]
    pairs = [word & (0x000F000F << place) | exponent * 0x10001 for word in shifted]
    return ck.stack(pairs, -1).reshape(words.lengths[0], -1).view(dtype)


def _group(scales: Any, group: int) -> Any:
    """One column of a tile as a row of float32, or a number as one. None stays as it is."""
    if isinstance(scales, ck.DistributedTensor):
        scales = scales[:, group : group + 1].T
    return None if scales is None else as_float32(scales)


def _added_up(sums: Any, waves: int) -> Any:
    """The total of each wave's tile, spread over the block."""
    lds = ck.make_lds_view((waves, *sums.lengths), ck.float32, pad=4)
    lanes = ck.coalesced_distribution(sums.lengths, ck.float32, waves)
    ck.store_tile(lds[ck.wave_id()], sums)
    ck.block_sync_lds()
    parts = [ck.load_tile(lds[wave], lanes) for wave in range(waves)]
    ck.release_lds(lds)
    return sum(parts[1:], parts[0])


def _refuse_gathers(*windows: ck.TileWindow) -> None:
    if any(window.gathered[0] is not None for window in windows):
        raise ck.TileError("`ThinPipeline` takes no gather windows; use `ScaledPipeline`")
