"""`AttentionPipeline`: one block of queries' loop over the keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cktile_jit as ck
from cktile_jit.dtypes import DType, as_dtype
from cktile_jit.emit.values import describe, facts_of
from cktile_jit.families.schema.machine import SIMDS
from cktile_jit.families.schema.tiles import MAX_HEAD, AttentionTile
from cktile_jit.intrinsics.types import Space
from cktile_jit.layout.arguments import as_int, as_ints
from cktile_jit.pipelines.attention_schedules import SCHEDULES, Loop
from cktile_jit.pipelines.attention_tables import HEAD_STEP, TYPES, attention_tiles
from cktile_jit.pipelines.callbacks import check_steps, checked_result
from cktile_jit.pipelines.products import PlainProduct
from cktile_jit.pipelines.routes import (
    Route,
    panelled_route,
    route_by_runs,
    route_for,
    straight_route,
)
from cktile_jit.pipelines.softmax import OnlineSoftmax
from cktile_jit.pipelines.streams import Stream
from cktile_jit.targets import current_target, targeting
from cktile_jit.tile.lds import free_lds_bytes


class AttentionPipeline:
    """The softmax of Q K^T is taken a block of keys at a time, and never stored.

    `heads` are the head sizes of K and of V, in multiples of 32. `tile` defaults to the target's
    for many queries. `.q`, `.k` and `.v` are the lengths of the windows that a call takes.
    `.scores` is the distribution of a step's scores, and `.c` that of the sums. Gather windows
    on K and on V take their keys' indices in the two distributions of `.key_indices`.
    """

    def __init__(
        self,
        dtype: Any,
        heads: Sequence[int],
        tile: AttentionTile | None = None,
        *,
        target: str | ck.Target | None = None,
    ) -> None:
        gpu = current_target() if target is None else ck.get_target(target)
        if gpu is None:
            raise ck.TileError(
                "outside a kernel, `AttentionPipeline` needs `target=`, such as 'gfx942'"
            )
        self.target = gpu
        self.dtype, self.heads = checked_operands(dtype, heads)
        if tile is None:
            tile = attention_tiles(gpu, self.dtype, max(self.heads))[-1]
        _check_tile(tile)
        self.tile = tile
        with targeting(gpu):
            self.qk, self.pv = self._products()
        if tile.schedule == "ping_pong" and (
            self.qk.c_pack % 2 or not tile.transposed_c or self.dtype.itemsize > 2
        ):
            raise ck.TileError(
                "attention's ping-pong needs 16-bit operands, and an AMD matrix instruction that "
                "gives each lane runs of a row's scores; use 'lockstep'"
            )
        self.scores, self.c = self.qk.c, self.pv.c
        qk_width, v_width = map(copied_width, self.heads)
        self.q = tile.waves * tile.queries, qk_width
        self.k, self.v = (tile.keys, qk_width), (tile.keys, v_width)

    @property
    def key_indices(self) -> tuple[ck.Distribution, ck.Distribution]:
        """In which a gather window on K, and one on V, takes the indices of a step's keys."""
        with targeting(self.target):
            keys, values = self._routes()
        return keys.distribution.reduced(1), values.distribution.reduced(0)

    def _products(self) -> tuple[Any, Any]:
        """Each takes one slice of its depth, so that few operands are in registers at once."""
        tile, dtype, waves = self.tile, self.dtype, (self.tile.waves, 1)
        if tile.plain:
            plain = partial(PlainProduct, waves=waves, warp_size=ck.get_warp_size())
            qk = plain((tile.queries, tile.keys, PlainProduct.lanes_n))
            return qk, plain((tile.queries, self.heads[1], PlainProduct.lanes_n))
        if tile.schedule == "asynchronous":
            rows, gemm = tile.waves * tile.queries, partial(ck.BlockGemm, dtype, dtype, ck.float32)
            blocks = (rows, tile.keys, self.heads[0]), (rows, self.heads[1], tile.keys)
            return gemm(blocks[0], waves=tile.waves), gemm(blocks[1], waves=tile.waves)
        product = partial(
            ck.WaveWiseMma, dtype, dtype, ck.float32, waves=waves, transposed_c=tile.transposed_c
        )
        # In ping-pong K is read whole. Its first keys' registers then serve for the later scores.
        depth = self.heads[0] if tile.schedule == "ping_pong" else HEAD_STEP
        mma = product((tile.queries, tile.keys, depth))
        # Keys are dealt to lanes in the order in which the scores come out, so P needs no LDS.
        return mma, product((tile.queries, self.heads[1], max(mma.block_k, 16)), k_pack=mma.c_pack)

    def __call__(
        self,
        q: ck.TileWindow,
        windows: Callable[[Any], Sequence[ck.TileWindow]],
        steps: Any,
        rate: Any,
        *,
        prepare_q: Callable[[Any], Any] | None = None,
        adjust: Callable[[Any, Any], Any] | None = None,
        drop: Callable[[Any, Any], Any] | None = None,
    ) -> tuple[ck.DistributedTensor, OnlineSoftmax]:
        """The weighted sums of the values, and the softmax whose `normalise` makes means of them.

        A key's weight is 2 ** (rate * score), with a positive `rate`. `windows(step)` gives those
        on K and V for a step below `steps`: first for the Python number 0, and then for run-time
        steps, which may repeat. `adjust(scores, step)` may mask or change a step's scores. It must
        set those of keys outside the view to -inf. `prepare_q` changes Q, element by element.
        `drop(weights, step)` changes the weights after they have joined their row's total.
        """
        tile, asked = self.tile, steps
        check_steps(self, steps)
        if tile.plain:
            ck.note_fallback(
                f"the target has no matrix instruction for {self.dtype} x {self.dtype}, "
                "so attention uses plain multiply-adds"
            )
        if tile.registers:
            ck.set_waves_per_eu(self.target.unit.vgprs // tile.registers)
        # The others take their first step before the loop. Undoing it costs less than a branch.
        may_overrun = tile.schedule != "lockstep" and facts_of(steps).low < 1
        steps = ck.maximum(steps, 1) if may_overrun else steps

        def keys_and_values(step: Any) -> Sequence[ck.TileWindow]:
            if isinstance(step, ck.Scalar) or step:
                # The last steps fetch their own keys again, which costs less than a branch.
                step = ck.assume(ck.minimum(step, steps - 1), low=0)
            pair = windows(step)
            if not isinstance(pair, Sequence | Iterator) or len(pair := tuple(pair)) != 2:
                raise ck.TileError(
                    f"`windows` must give a window on K and one on V, not {describe(pair)}"
                )
            return self._checked("k", pair[0]), self._checked("v", pair[1]).T

        def adjusted(scores: Any, step: Any) -> Any:
            result = adjust(scores, step) if adjust else scores
            result = checked_result("adjust", scores, result, scores.lengths)
            # The softmax goes by the order of a lane's elements.
            return ck.convert_tile(result.astype(ck.float32), self.scores, at_most="lanes")

        def dropped(weights: Any, step: Any) -> Any:
            result = drop(weights, step) if drop else weights
            return checked_result("drop", weights, result, weights.lengths)

        stages = self._stages()
        streams = [
            Stream(route, self.dtype, stages, direct=tile.direct) for route in self._routes()
        ]
        loop = Loop(
            tile=tile,
            qk=self.qk,
            pv=self.pv,
            head=self.heads[0],
            load_queries=partial(self._load_queries, self._checked("q", q), prepare_q),
            keys=streams[0],
            values=streams[1],
            windows=keys_and_values,
            adjust=adjusted,
            drop=dropped,
            softmax=OnlineSoftmax(self.qk, rate, tile.lift, is_empty=steps <= 0),
            steps=steps,
        )
        sums = SCHEDULES[tile.schedule](loop)
        return loop.softmax.forget(sums, asked <= 0) if may_overrun else sums, loop.softmax

    def _stages(self) -> int:
        """Two halves of the waves can take turns at asynchronous products, given a third buffer."""
        tile = self.tile
        needed = (math.prod(self.q) + 3 * tile.keys * (self.k[1] + self.v[1])) * self.dtype.itemsize
        has_halves = tile.schedule == "asynchronous" and tile.waves % (2 * SIMDS) == 0
        return 3 if has_halves and needed <= free_lds_bytes(for_scratch=False) else 1 + tile.direct

    def _checked(self, name: str, window: Any) -> ck.TileWindow:
        lengths = getattr(self, name)
        if not isinstance(window, ck.TileWindow) or (window.lengths, window.dtype) != (
            lengths,
            self.dtype,
        ):
            raise ck.TileError(
                f"{name} must be a window of {self.dtype} with the lengths `pipeline.{name}`, "
                f"{lengths}, but it is {describe(window)}"
            )
        return window

    def _routes(self) -> tuple[Route, Route]:
        """Of K as (key, column), and of V as (column, key)."""
        tile, dtype = self.tile, self.dtype
        if isinstance(self.qk, ck.BlockGemm):
            keys = route_for(self.qk, self.k, dtype, along_k=True)
            return keys, route_for(self.pv, self.v[::-1], dtype, along_k=False)
        keys = straight_route(self.k, dtype, tile.waves, tile.pad)
        if not tile.direct:
            # These targets have no transposing read of LDS, so V is transposed as it is written:
            # once for the block, where gathering it from LDS would happen in every wave.
            return keys, route_by_runs(self.v[::-1], dtype, tile.waves, tile.key_run)
        values = straight_route(self.v, dtype, tile.waves, tile.pad)
        if not tile.pad:
            keys, values = (panelled_route(x, dtype, tile.waves) for x in (self.k, self.v))
        return keys, Route(values.distribution.permuted((1, 0)), values.layout, is_transposed=True)

    def _load_queries(
        self, window: ck.TileWindow, prepare: Callable[[Any], Any] | None
    ) -> tuple[Callable[[int], Any], list[ck.TensorView]]:
        """Bring Q to registers or LDS. Gives its columns from `k` as an operand, and that LDS."""
        operand, depth = self.qk.a, self.qk.a.lengths[1]

        def load(source: ck.TileWindow, distribution: ck.Distribution) -> Any:
            queries = ck.load_tile(source, distribution)
            result = prepare(queries) if prepare else queries
            return checked_result("prepare_q", queries, result, queries.lengths).astype(self.dtype)

        if not self.tile.q_in_lds:
            starts = range(0, self.heads[0], depth)
            return {k: load(window[:, k : k + depth], operand) for k in starts}.__getitem__, []
        reads_lds = isinstance(self.qk, ck.BlockGemm)
        if reads_lds:
            route = route_for(self.qk, self.q, self.dtype, along_k=True)
        else:
            route = straight_route(self.q, self.dtype, self.tile.waves, self.tile.pad)
        lds = ck.make_lds_view(route.layout, self.dtype, align=route.alignment)
        if reads_lds and not prepare and window.view.space is Space.GLOBAL:
            ck.async_load_tile(lds, window, route.distribution)
        else:
            ck.store_tile(lds, load(window, route.distribution))
        if reads_lds:
            return (lambda k: lds[:, k : k + depth]), [lds]
        return (lambda k: ck.load_tile(lds[:, k : k + depth], operand)), [lds]


def copied_width(head: int) -> int:
    """Tiles are copied in widths that are powers of two, and so split evenly among the lanes."""
    return 1 << (head - 1).bit_length()


def checked_operands(dtype: Any, heads: Sequence[int]) -> tuple[DType, tuple[int, ...]]:
    """The type, and the head sizes of K and of V, if attention takes them."""
    dtype, heads = as_dtype(dtype), as_ints(heads, "the head sizes", 1, 2)
    if dtype not in TYPES:
        raise ck.TileError(f"attention takes {', '.join(map(str, TYPES))}, not {dtype}")
    if any(head % HEAD_STEP or head > MAX_HEAD for head in heads):
        raise ck.TileError(
            f"the head sizes {heads} must be multiples of {HEAD_STEP}, up to {MAX_HEAD}; "
            "round them up, since a window may hang over its view"
        )
    return dtype, heads


def _check_tile(tile: Any) -> None:
    if not isinstance(tile, AttentionTile):
        raise ck.TileError(
            f"`tile` must be an AttentionTile, not {describe(tile)}; see `attention_tiles`"
        )
    if tile.schedule not in SCHEDULES:
        names = ", ".join(map(repr, SCHEDULES))
        raise ck.TileError(f"attention has no schedule {tile.schedule!r}; use one of {names}")
    if tile.schedule == "asynchronous" and (tile.plain or not tile.direct):
        raise ck.TileError("attention's schedule 'asynchronous' needs a tile with `direct=True`")
    for name in ("waves", "keys"):
        if (count := as_int(getattr(tile, name), name, 1)).bit_count() != 1:
            raise ck.TileError(f"an attention tile's `{name}` must be a power of two, not {count}")
