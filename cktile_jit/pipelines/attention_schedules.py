"""Attention's loops over the keys. Each gives the weighted sums of the values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import cktile_jit as ck
from cktile_jit.families.schema.tiles import AttentionTile
from cktile_jit.pipelines.softmax import OnlineSoftmax, rounded_weights
from cktile_jit.pipelines.split_softmax import SplitSoftmax
from cktile_jit.pipelines.streams import Stream
from cktile_jit.pipelines.turns import PingPong, end_cluster, weave

_KINDS = ck.InstructionClass


@dataclass(frozen=True)
class Loop:
    """All that a schedule is given."""

    tile: AttentionTile
    #: Each multiplies one slice of its depth: the head, or a step's keys.
    qk: Any
    pv: Any
    head: int
    load_queries: Callable[[], tuple[Callable[[int], Any], list[ck.TensorView]]]
    keys: Stream
    values: Stream
    #: For a step, on K as (key, column) and on V as (column, key).
    windows: Callable[[Any], Sequence[ck.TileWindow]]
    adjust: Callable[[Any, Any], Any]
    drop: Callable[[Any, Any], Any]
    softmax: OnlineSoftmax
    steps: Any

    def read_keys(self, step: Any) -> Iterator[Any]:
        starts = range(0, self.head, self.qk.b.lengths[1])
        return (self.keys.read(step, self.qk.b, k) for k in starts)

    def read_values(self, step: Any) -> Iterator[Any]:
        starts = range(0, self.tile.keys, self.pv.b.lengths[1])
        return (self.values.read(step, self.pv.b, k) for k in starts)

    def score(self, queries: Callable[[int], Any], keys: Iterable[Any]) -> Iterator[Any]:
        """The scores so far, after each instruction."""
        parts = map(queries, range(0, self.head, self.qk.a.lengths[1]))
        return _in_steps(self.qk, parts, keys, ck.full(self.qk.c, 0, ck.float32))

    def add_up(self, sums: Any, weights: Any, values: Iterable[Any]) -> Iterator[Any]:
        """The sums so far, after each instruction."""
        depth, dtype = self.pv.a.lengths[1], self.values.dtype
        slices = (weights[:, k : k + depth] for k in range(0, self.tile.keys, depth))
        parts = (
            ck.convert_tile(rounded_weights(part, dtype), self.pv.a, at_most="lanes")
            for part in slices
        )
        return _in_steps(self.pv, parts, values, sums)


def _in_steps(product: Any, a: Iterable[Any], b: Iterable[Any], c: Any) -> Iterator[Any]:
    for b_part, a_part in zip(b, a, strict=True):
        for c in product.in_steps(a_part, b_part, c):  # noqa: B020
            yield c


def _last(results: Iterable[Any]) -> Any:
    *_, last = results
    return last


@ck.tile_function
def lockstep(loop: Loop) -> Any:
    """All waves take the products and the softmax in turn. K and V come a whole step ahead."""
    streams, tile = (loop.keys, loop.values), loop.tile

    def fetch(step: Any) -> None:
        for stream, window in zip(streams, loop.windows(step), strict=True):
            stream.fetch(step, window)

    fetch(0)
    queries, own_lds = loop.load_queries()
    sums = ck.full(loop.pv.c, 0, ck.float32)
    for step in range(loop.steps):
        if tile.direct:
            # One barrier says that this step's tiles have landed, and that the last's are free.
            ck.async_load_wait()
        ck.block_sync_lds()
        for stream in streams:
            stream.deposit(step)
        fetch(step + 1)
        if not tile.direct:
            ck.block_sync_lds()

        scores = _last(loop.score(queries, ahead(loop.read_keys(step), tile.reads_ahead)))
        weights, sums = loop.softmax.weigh(loop.adjust(scores, step), sums)
        weights = loop.drop(weights, step)
        sums = _last(loop.add_up(sums, weights, ahead(loop.read_values(step), tile.reads_ahead)))
    ck.release_lds(*own_lds, *(stream.lds for stream in streams))
    return sums


def ahead(reads: Iterator[Any], is_early: bool) -> Iterator[Any]:
    """Operands from LDS, each of which may be read while the one before it is multiplied."""
    if not is_early:
        yield from reads
        return
    operand = next(reads)
    while operand is not None:
        following = next(reads, None)
        # LLVM would sink each read to its use. The softmax may still move among the products.
        ck.sched_barrier(_KINDS.VALU | _KINDS.SALU | _KINDS.TRANSCENDENTAL)
        yield operand
        operand = following


@ck.tile_function
def ping_pong(loop: Loop) -> Any:
    """Half the waves multiply while the other half read LDS, and the softmax hides in the products.

    memory     read this step's K
    products   Q K^T of this step, beside the second half of the last step's softmax
    memory     read the last step's V
    products   P V of the last step, beside the first half of this step's softmax
    """
    keys, values, tile = loop.keys, loop.values, loop.tile
    softmax, pieces = SplitSoftmax(loop.softmax, loop.qk.c, values.dtype), loop.qk.c.elements
    turns = PingPong(tile.waves)
    qk_count = loop.qk.blocks_c * loop.head // loop.qk.block_k
    pv_count = loop.pv.blocks_c * tile.keys // loop.pv.block_k

    def fetch(stream: Stream, step: Any) -> None:
        stream.fetch(step, loop.windows(step)[stream is values])
        ck.async_load_commit()

    def refill(stream: Stream, step: Any) -> None:
        """The buffer of `step`, which has been read."""
        ck.sched_barrier()
        stream.deposit(step + 1)
        fetch(stream, step + 2)

    def wait(pending: int) -> None:
        if tile.direct:
            ck.async_load_wait(pending)

    fetch(keys, 0)
    queries, own_lds = loop.load_queries()
    keys.deposit(0)
    fetch(keys, 1)
    fetch(values, 0)
    wait(2)
    end_cluster()
    scores = loop.adjust(_last(loop.score(queries, loop.read_keys(0))), 0)
    sums = ck.full(loop.pv.c, 0, ck.float32)
    softmax.redo(scores, sums)
    wait(1)
    end_cluster()
    refill(keys, 0)
    end_cluster()

    turns.begin()
    for step in range(1, loop.steps):
        operands = list(loop.read_keys(step))
        refill(values, step - 2)
        wait(2)
        turns.to_products()
        scores = weave(loop.score(queries, operands), softmax.finish(), pieces / (qk_count - 1))
        turns.to_memory()

        scores, weights = loop.adjust(scores, step), loop.drop(softmax.weights, step - 1)
        operands = list(loop.read_values(step - 1))
        refill(keys, step)
        wait(2)
        turns.to_products()
        products = loop.add_up(sums, weights, operands)
        sums = weave(products, softmax.begin(scores), pieces / (pv_count - 1))
        turns.to_memory()

        if ck.unlikely(ck.wave_any(softmax.is_outgrown)):
            sums = softmax.redo(scores, sums)
    turns.end()

    last = ck.assume(loop.steps - 1, low=0)
    values.deposit(last)
    wait(1)
    ck.block_sync_lds()
    list(softmax.finish())
    sums = _last(loop.add_up(sums, loop.drop(softmax.weights, last), loop.read_values(last)))
    ck.release_lds(*own_lds, keys.lds, values.lds)
    return sums


@ck.tile_function
def asynchronous(loop: Loop) -> Any:
    """Each step starts its own Q K^T and the last step's P V, which runs beside its softmax.

    With three buffers, the halves of the block also take turns: one half's products start as the
    other's scores arrive. A wave that starts products stalls until they are nearly done, and one
    that starts loads stalls too, so the loads of K and of V are kept apart.
    """
    keys, values, qk, pv = loop.keys, loop.values, loop.qk, loop.pv
    turns = PingPong(loop.tile.waves, memory_priority=0) if keys.stages > 2 else None
    ahead, ones = keys.stages - 1, ck.full(qk.c.reduced(1).expanded(1), 1, ck.float32)

    def fetch(stream: Stream, step: Any) -> None:
        stream.fetch(step, loop.windows(step)[stream is values])
        ck.async_load_commit()

    def score(step: Any) -> Any:
        return qk.start(queries(0), keys.operand(step)[:, : loop.head])

    def weigh(scores: Any, step: Any) -> Any:
        """The sums may be under way, so what would rescale them is given for afterwards."""
        weights, decay = loop.softmax.weigh(loop.adjust(scores, step), ones)
        return loop.drop(weights, step), decay

    def operand(weights: Any) -> Any:
        return ck.convert_tile(rounded_weights(weights, values.dtype), pv.a, at_most="lanes")

    def add_up(step: Any, weights: Any, sums: Any) -> Any:
        return pv.start(weights, values.operand(step)[: pv.block[1], :], sums)

    queries, own_lds = loop.load_queries()
    fetch(keys, 0)
    for step in ck.static_range(ahead):
        fetch(keys, step + 1)
        fetch(values, step)
    ck.async_load_wait(2 * ahead)
    ck.block_sync_lds()
    weights = operand(weigh(qk.finish(score(0)), 0)[0])
    sums = ck.full(pv.c, 0, ck.float32)
    ck.async_load_wait(2 * ahead - 2)
    if turns:
        turns.begin()
    for step in range(1, loop.steps):
        ck.block_sync_lds()
        scores = score(step)
        if not turns:
            fetch(keys, step + 1)
        sums = add_up(step - 1, weights, sums)
        if turns:
            fetch(keys, step + 2)
        else:
            fetch(values, step)
        scores = qk.finish(scores)
        if turns:
            ck.async_load_wait(1)
            ck.block_sync_lds()
        weights, decay = weigh(scores, step)
        # The branch also keeps NVIDIA's assembler from waiting for the sums before the softmax.
        if ck.unlikely(ck.wave_any(reduce(or_, (x != 1 for x in decay.thread_buffer)))):
            sums = pv.finish(sums) * decay
        sums, weights = pv.finish(sums), operand(weights)
        if turns:
            fetch(values, step + 1)
        else:
            ck.async_load_wait()
    if turns:
        turns.end()
    ck.block_sync_lds()
    sums = pv.finish(add_up(ck.assume(loop.steps - 1, low=0), weights, sums))
    ck.release_lds(*own_lds, keys.lds, values.lds)
    return sums


SCHEDULES = {"lockstep": lockstep, "ping_pong": ping_pong, "asynchronous": asynchronous}
