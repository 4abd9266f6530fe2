"""Ways to keep the matrix pipe busy while other work is done: by turns, or by interleaving."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import cktile_jit as ck
from cktile_jit.layout.arguments import as_int


def end_cluster() -> None:
    """A barrier that the scheduler moves no instruction across."""
    ck.sched_barrier()
    ck.block_sync_lds()
    ck.sched_barrier()


@dataclass(frozen=True)
class PingPong:
    """Two halves of a block's `waves` take turns: one multiplies while the other moves data.

    The loop alternates clusters of memory work and of products, with a barrier after each, and the
    second half runs one barrier behind the first. With 8 waves, each SIMD has one of each half.

        waves 0-3    memory    products    memory      products
        waves 4-7              memory      products    memory      products

    What a memory cluster writes to LDS, or waits for, can be read from the next one on. What it
    reads can be overwritten from the next one on.
    """

    waves: int
    #: Of a wave in its memory cluster, whose few instructions should not queue behind products.
    memory_priority: int = 1

    def __post_init__(self) -> None:
        if as_int(self.waves, "waves", 1) % 2:
            raise ck.TileError(f"ping-pong needs two equal halves, not {self.waves} waves; use 8")

    @ck.tile_function
    def begin(self) -> None:
        """Before the loop, which starts with a memory cluster: the second half falls behind."""
        ck.sched_barrier()
        if ck.wave_id() >= self.waves // 2:
            ck.block_sync_lds()
        self._prioritise(self.memory_priority)

    def to_products(self) -> None:
        """End a memory cluster."""
        self._prioritise(0)
        end_cluster()

    def to_memory(self) -> None:
        """End a cluster of products."""
        end_cluster()
        self._prioritise(self.memory_priority)

    @ck.tile_function
    def end(self) -> None:
        """After the loop: the first half waits for the second."""
        self._prioritise(0)
        if ck.wave_id() < self.waves // 2:
            ck.block_sync_lds()

    def _prioritise(self, priority: int) -> None:
        if self.memory_priority:
            ck.sched_barrier()
            ck.set_wave_priority(priority)
            ck.sched_barrier()


def interleave(products: int, *others: Sequence[ck.InstructionClass], spare: int = 0) -> None:
    """Order the instructions since the last `sched_barrier` by their kinds, and end with another.

    Each of `others` lists instructions in the order that they should have. It is spread evenly
    between `products` matrix instructions, but for the last `spare`, during which it can finish.
    """
    gaps = max(as_int(products, "products", 1) - as_int(spare, "spare", 0), 1)
    for gap in range(gaps):
        ck.sched_group_barrier(ck.InstructionClass.MMA, 1)
        for kinds in others:
            start, end = (ck.ceil_div(edge * len(kinds), gaps) for edge in (gap, gap + 1))
            for kind, run in groupby(kinds[start:end]):
                ck.sched_group_barrier(kind, len(list(run)))
    if products > gaps:
        ck.sched_group_barrier(ck.InstructionClass.MMA, products - gaps)
    ck.sched_barrier()


def weave(products: Iterable[Any], work: Iterable[Sequence[Any]], share: float) -> Any:
    """Run two generators in turn, and hold the machine code to that order. Gives the last product.

    `products` yields after each matrix instruction, as `WaveWiseMma.in_steps` does. `work` yields
    what each of its pieces has computed, and `share` of them follow each product. For arithmetic
    this is surer than `interleave`, whose groups LLVM fills with little regard for dependences.
    """
    pieces, result = iter(work), None
    for done, result in enumerate(products):  # noqa: B007
        ck.sched_barrier()
        count = math.ceil((done + 1) * share) - math.ceil(done * share)
        ck.sched_pin(*(value for piece in islice(pieces, count) for value in piece))
        ck.sched_barrier()
    ck.sched_pin(*(value for piece in pieces for value in piece))
    return result
