"""A step of the online softmax in two halves of small pieces, to weave between products."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import cktile_jit as ck
from cktile_jit.pipelines.softmax import OnlineSoftmax, rounded_weights


@dataclass(init=False)
class SplitSoftmax:
    """Each half yields one piece for each of a lane's scores, and takes half the exponentials.

    `begin` does not wait for the maximum. It uses the old `top`, and leaves in `is_outgrown`
    whether that was too low for this lane. If it was for any, which is rare, the wave must `redo`.
    """

    #: For each pair of scores, the first's weight and the second's exponent.
    begun: ck.DistributedTensor
    is_outgrown: Any
    #: After `finish`, in the operands' type.
    weights: ck.DistributedTensor

    def __init__(self, softmax: OnlineSoftmax, scores: ck.Distribution, dtype: Any) -> None:
        self.softmax, self.distribution, self.dtype = softmax, scores, dtype
        self.begun, self.weights = ck.full(scores, 0, ck.float32), ck.full(scores, 0, dtype)
        self.is_outgrown = False

    def begin(self, scores: Any) -> Iterator[Any]:
        """The exponents, half the weights, and the maxima."""
        softmax, own, begun = self.softmax, scores.thread_buffer, []
        slopes, offsets = softmax.slope.thread_buffer, softmax.offset.thread_buffer
        peaks = list(tops := softmax.top.thread_buffer)
        for element, row in enumerate(self._places(softmax.top[:, None])):
            exponent = ck.fma(own[element], slopes[row], offsets[row])
            if element % 2 == 0:
                begun.append(ck.fast_exp2(exponent))
                yield begun[-1:]
            else:
                begun.append(exponent)
                peaks[row] = ck.fmax(ck.fmax(peaks[row], own[element - 1]), own[element])
                yield exponent, peaks[row]
        growth = reduce(ck.fmax, (peak - top for peak, top in zip(peaks, tops, strict=True)))
        self.is_outgrown = growth > softmax.most_growth
        self.begun = ck.make_static_distributed_tensor(ck.float32, self.distribution, begun)
        yield [self.begun]

    def redo(self, scores: Any, sums: Any) -> Any:
        """`begin` with a `top` that suits the scores. Gives the rescaled sums."""
        sums = self.softmax.follow(scores, sums)
        list(self.begin(scores))
        return sums

    def finish(self) -> Iterator[Any]:
        """The other weights, their total, and their rounding."""
        softmax, begun, words = self.softmax, self.begun.thread_buffer, []
        totals, places = list(softmax.total.thread_buffer), self._places(softmax.total)
        everyone = ck.Digit(self.distribution.threads, None, 0)
        pair = ck.Distribution.from_digits(1, [everyone], [ck.Digit(2, 0, 1)])
        for element in range(0, len(begun), 2):
            weights = begun[element], ck.fast_exp2(begun[element + 1])
            first, second = places[element : element + 2]
            totals[first] += weights[0]
            yield weights[1], totals[first]
            totals[second] += weights[1]
            both = ck.make_static_distributed_tensor(ck.float32, pair, weights)
            words.append(rounded_weights(both, self.dtype).view(ck.uint32).item())
            yield words[-1], totals[second]
        make = ck.make_static_distributed_tensor
        softmax.total = make(ck.float32, softmax.total.distribution, totals)
        self.weights = make(ck.uint32, self.distribution.packed(2), words).view(self.dtype)

    def _places(self, narrow: Any) -> list[int]:
        """For each of a lane's scores, its element of a tile whose columns repeat along theirs."""
        width, own = narrow.lengths[1], narrow.distribution.element_offsets.tolist()
        offsets = self.distribution.element_offsets.tolist()
        return [own.index([row, column % width]) for row, column in offsets]
