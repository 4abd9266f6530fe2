"""Products of slices that are pairs of elements and scales."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cktile_jit as ck
from cktile_jit.pipelines.scales import side_by_side
from cktile_jit.tile.tensor import spread
from cktile_jit.timing import machine_of

#: A result is read this many matrix instructions after its own.
_LAG = 2
#: After each of those, this many turns make up the wait states that the longest result needs.
_MOST_TURNS = 5


class MxProduct(ck.WaveWiseMma):
    """A matrix instruction that takes an e8m0 scale for each 32 of k."""

    def scales(self, side: int) -> ck.Distribution:
        """Their distribution in a slice of A, side 0, or of B."""
        return (self.a_scale, self.b_scale)[side]

    def __call__(self, a: Any, b: Any, c: Any) -> Any:  # type: ignore[override]
        return self.exec(a[0], b[0], c, a_scale=a[1], b_scale=b[1])


@dataclass(frozen=True)
class Rescaling:
    """Multiplies a slice from zero, and adds it to the sums with its scales.

    It may give a function that completes the sums, for `settle` to call.
    """

    mma: Any

    def scales(self, side: int) -> ck.Distribution:
        """Their distribution in a slice of A, side 0, or of B."""
        return side_by_side(self.mma.c.reduced(1 - side), 1)

    def settle(self, sums: Any) -> Any:
        """The sums, for what a product gave."""
        return sums if isinstance(sums, ck.DistributedTensor) else sums()

    @staticmethod
    def _factors(a_scale: Any, b_scale: Any) -> Any:
        scales = a_scale, None if b_scale is None else b_scale.T
        first, *other = (each.astype(ck.float32) for each in scales if each is not None)
        return math.prod(other, start=first)


class RescaledBlockGemm(Rescaling):
    """For a `BlockGemm`. One wave's multiply-adds run beside another's product."""

    def start(self, a: Any, b: Any, c: Any) -> Any:
        sums = self.settle(c)
        partial, factors = self.mma.start(a[0], b[0]), self._factors(a[1], b[1])
        return lambda: ck.fma(self.mma.finish(partial).astype(ck.float32), factors, sums)

    def wait(self, pending: int = 0) -> None:
        self.mma.wait(pending)

    def finish(self, sums: Any) -> Any:
        return self.settle(sums)


@dataclass(frozen=True)
class RescaledProduct(Rescaling):
    """For a `WaveWiseMma`. The multiply-adds go between the matrix instructions, which hide them.

    None is left to hide the last few, so if it `defers`, those wait for `settle`.
    """

    defers: bool
    #: It orders its instructions itself, which leaves `interleave` none.
    blocks_c = blocks_k = 1

    def __call__(self, a: Any, b: Any, c: Any) -> Any:
        mma, (a, a_scale), (b, b_scale) = self.mma, a, b
        sums, size, done = list(self.settle(c).thread_buffer), mma.op.c.elements, 0

        def add(start: int, stop: int) -> None:
            # One at a time: packed float32 cannot run beside a product.
            for element in range(start, stop):
                term = ck.cast(partial.registers.scalar(element), ck.float32)
                sums[element] = ck.fma(term, factors.scalar(element), sums[element])
            ck.sched_pin(*sums[start:stop])

        def finish() -> Any:
            ck.sched_barrier()
            add(done, len(sums))
            return ck.make_static_distributed_tensor(ck.float32, mma.c, sums)

        zeros, last = ck.full(mma.c, 0, mma.c_dtype), mma.blocks_c * mma.blocks_k
        for issued, partial in enumerate(mma.in_steps(a, b, zeros), 1):  # noqa: B007
            ck.sched_barrier()
            start, taken = done, 0
            if issued == 1:
                factors = spread(self._factors(a_scale, b_scale), mma.c, ck.float32)
                ck.sched_pin(*map(factors.scalar, range(0, len(sums), size)))
                taken = mma.blocks_m
            ready = max(issued - _LAG, 0) // mma.blocks_k * size
            done = min(ready, done + ck.ceil_div(size, mma.blocks_k))
            add(start, done)
            # LLVM counts a product as one wait state, and would put all that it misses in one gap.
            if issued < last and (spare := self._turns - taken - (done - start)) > 0:
                ck.sched_idle(spare)
            ck.sched_barrier()
        return finish if self.defers else finish()

    @property
    def _turns(self) -> int:
        """That a wave may take while one matrix instruction runs."""
        if "amdgcn" not in self.mma.target.features:
            return 0
        machine = machine_of(self.mma.target)
        product = machine.product(self.mma.op.name)
        return min((product.cycles - product.blocking) // machine.slot, _MOST_TURNS)
