"""The softmax of rows whose scores arrive a block at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

import cktile_jit as ck

#: Weights may grow by 2 ** this before their row is rescaled. float16 holds up to 2 ** 15.
_HEADROOM = 8
_FLOAT32 = np.finfo(np.float32)


@dataclass(init=False)
class OnlineSoftmax:
    """Weighs each score by 2 ** (rate * (score - top)), where `top` is near its row's maximum.

    Any `top` gives the same result as long as nothing overflows. So it follows the maximum only
    once that has grown by much, and most steps neither rescale the sums nor cross between lanes.

    The scores are the C of `product`, with each row in one wave, and `rate` is a positive float32.
    """

    top: ck.DistributedTensor
    #: The exponent is `score * slope + offset`, which is one instruction.
    slope: ck.DistributedTensor
    offset: ck.DistributedTensor
    #: The sum of the weights. A row's lanes keep their own shares of it until the end.
    total: ck.DistributedTensor

    def __init__(self, product: Any, rate: Any, lift: int = 0, is_empty: Any = False) -> None:
        """A row's greatest weight is at least 2 ** `lift`. `is_empty` if no scores will come."""
        if not isinstance(rate, ck.Scalar) and not 0 < rate <= _FLOAT32.max:
            raise ck.TileError(
                f"a softmax's `rate` must be a positive float32, not {rate}; "
                "give its sign to the queries or the scores"
            )
        rows = product.c.reduced(1)
        self.rate, self.lift = ck.cast(rate, ck.float32), lift
        self.width = product.c_pack * rows.replicas
        # `top` starts finite, so that scores of -inf weigh 0 and not NaN.
        starts = _FLOAT32.min, rate, 0
        self.top, self.slope, self.offset = (ck.full(rows, x, ck.float32) for x in starts)
        # An empty sum of values is 0, so with no keys the result must be 0 / 1.
        self.total = ck.full(product.c.sliced(1, 0, self.width), is_empty, ck.float32)

    @ck.tile_function
    def weigh(self, scores: Any, sums: Any) -> tuple[Any, Any]:
        """The scores' weights, and the earlier weighted `sums` on the same scale as them."""
        if ck.unlikely(ck.wave_any(self._is_outgrown(scores))):
            sums = self.follow(scores, sums)
        weights = ck.fast_exp2(ck.fma(singly(scores), self.slope[:, None], self.offset[:, None]))
        for start in ck.static_range(0, weights.lengths[1], self.width):
            self.total = singly(self.total) + weights[:, start : start + self.width]
        return weights, sums

    def _is_outgrown(self, scores: Any) -> Any:
        """Whether any of this lane's scores needs a greater `top`."""
        tops = dict(zip(_rows(self.top), self.top.thread_buffer, strict=True))
        peaks = dict(tops)
        for row, score in zip(_rows(scores), scores.thread_buffer, strict=True):
            peaks[row] = ck.fmax(peaks[row], score)
        return reduce(ck.fmax, (peaks[row] - tops[row] for row in tops)) > self.most_growth

    def follow(self, scores: Any, sums: Any) -> Any:
        """Move `top` where it must, and give the rescaled sums. A whole wave must call it."""
        peak = ck.block_tile_reduce(scores, ck.fmax, axis=1)
        lifted = peak - self.lift / self.rate if self.lift else peak
        # The other rows keep theirs, so that no row's rounding depends on its neighbours.
        top = ck.where(peak - self.top > self.most_growth, lifted, self.top)
        self.slope = _slope(top, self.rate)
        decay = ck.fast_exp2((self.top - top) * self.slope)[:, None]
        # A row that is masked so far keeps the least `top`, which a slope of 2 would overflow.
        self.offset = ck.fmin(-top * self.slope, _FLOAT32.max)
        self.top, self.total = top, self.total * decay
        return sums * decay

    def forget(self, sums: Any, condition: Any) -> Any:
        """The sums and this softmax as if no scores had come, if a condition holds."""
        self.top = ck.where(condition, _FLOAT32.min, self.top)
        self.total = ck.where(condition, 1, self.total)
        return ck.where(condition, 0, sums)

    def row_totals(self) -> Any:
        """The sum of each row's weights."""
        return ck.block_tile_reduce(self.total, ck.add, axis=1)

    def normalise(self, sums: Any) -> Any:
        """The weighted sums, as weighted means."""
        return sums * ck.fast_reciprocal(self.row_totals())[:, None]

    @property
    def most_growth(self) -> Any:
        """How far a score may lie above `top`."""
        return (_HEADROOM + self.lift) / self.rate


def rounded_weights(weights: Any, dtype: Any) -> Any:
    """A softmax's weights in the type of a product's operands.

    Where no instruction converts to bfloat16, `astype` spends most of its time on ties and NaNs.
    Neither matters here. A NaN may be lost only if all the top bits of its payload are set, and
    arithmetic makes none such.
    """
    by_hand = dtype == ck.bfloat16 and "cvt_bf16" not in ck.current_target().features
    if weights.dtype == dtype or not by_hand:
        return weights.astype(dtype)
    return ((weights.view(ck.uint32) + 0x8000) >> 16).astype(ck.uint16).view(ck.bfloat16)


def _rows(tile: Any) -> list[int]:
    """The row of each of a lane's elements, counted from its first."""
    return tile.distribution.element_offsets[:, 0].tolist()


def singly(tile: Any) -> Any:
    """The same tile, on which arithmetic takes one element at a time.

    CDNA's packed float32 instructions cannot run beside a matrix instruction.
    """
    return ck.make_static_distributed_tensor(tile.dtype, tile.distribution, tile.thread_buffer)


def _slope(top: Any, rate: Any) -> Any:
    """The rate; or, for rows whose scores are too large for it, the power of two below it.

    The fused exponent keeps the rounding error of `top * rate`. Past 2 ** 24 that is over 1 and
    soon overflows the weights, but a power of two makes no error. At that size, float32 cannot
    tell weights apart to within a factor of two anyway.
    """
    power_of_two = (rate.view(ck.uint32) & 0x7F800000).view(ck.float32)
    return ck.where(abs(top) > 2**24 / rate, power_of_two, rate)
