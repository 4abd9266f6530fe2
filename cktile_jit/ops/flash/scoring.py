"""What attention's options make of a score. Both passes share it, so they cannot disagree."""

from __future__ import annotations

import math
from typing import Any

import cktile_jit as ck
from cktile_jit.ops.flash import dropout, programs
from cktile_jit.ops.flash.rules import Options, Rules
from cktile_jit.ops.flash.sequences import Keys, Queries
from cktile_jit.ops.scalars import is_given

#: A mask of float32's least value still means a row of equal weights, and has room to be scaled.
_LEAST_BIAS = -1e30


def rate_of(scale: Any, options: Options) -> Any:
    """A key's weight is 2 ** (rate * score), for the scores that `Scoring` gives."""
    return ck.cast(math.log2(math.e) * (1 if options.scaled else scale), ck.float32)


class Scoring:
    """In a kernel, for tiles of scores whose rows are a block's own, from the row `first` on.

    The rows are queries, of a `stack` of heads; or else, if `keys_down`, they are keys. `steps`
    leaves out the tiles that a window hides. Unless they are `ragged`, their columns divide the
    sequence.
    """

    def __init__(
        self,
        queries: Queries,
        keys: Keys,
        rules: Rules,
        options: Options,
        spread: ck.Distribution,
        first: Any,
        *,
        ragged: bool,
        stack: int = 1,
        keys_down: bool = False,
    ) -> None:
        self.queries, self.keys, self.rules, self.options = queries, keys, rules, options
        self.spread, self.first, self.ragged = spread, first, ragged
        self.stack, self.keys_down = stack, keys_down
        self.scale, self.rate = ck.cast(rules.scale, ck.float32), rate_of(rules.scale, options)
        self.diagonal = keys.count - queries.count if options.from_end else 0
        #: Query i sees key j if `low <= j - i <= high`.
        self.low, self.high = self.diagonal - rules.left, self.diagonal + rules.right

        rows = _int(first + ck.tile_indices(spread.reduced(1))[0])[:, None]
        self.own, self.members = rows // stack, rows % stack
        self.least, self.greatest = first // stack, (first + spread.lengths[0] - 1) // stack
        # Counted from a lane's first column, its others are constants, which take no registers.
        columns = spread.reduced(0)
        offsets = columns.element_offsets[:, 0].tolist()
        self.offsets = ck.make_static_distributed_tensor(ck.int32, columns, offsets)[None, :]
        self.lane_column = ck.tile_indices(columns)[0].thread_buffer[0]
        self.start, self.steps = self._reach()

    def _reach(self) -> tuple[Any, Any]:
        """The first column that any row sees, and how many steps lead to the last."""
        has_before, has_after = self.options.has_left, self.options.has_right
        before, after, end = self.low, self.high, self.keys.count
        if self.keys_down:
            has_before, has_after = has_after, has_before
            before, after, end = -self.high, -self.low, self.queries.count
        start = ck.minimum(ck.maximum(self.least + before, 0), end) if has_before else 0
        end = ck.minimum(self.greatest + after + 1, end) if has_after else end
        step = self.spread.lengths[1]
        # In a cache, what lies before the window may have been given to another sequence.
        is_cached = self.keys.is_part and not self.keys_down
        start = start if is_cached else start // step * step
        return start, ck.ceil_div(ck.maximum(end - start, 0), step)

    def column(self, step: Any) -> Any:
        return self.start + step * self.spread.lengths[1]

    def window(self, view: ck.TensorView, lengths: tuple[int, int], step: Any) -> ck.TileWindow:
        """On the rows of a streamed array that are a step's columns."""
        first = self.column(step)
        if not self.ragged:  # A step past the last is loaded, but never used.
            first = ck.assume(
                ck.minimum(first, view.lengths[0] - lengths[0]), low=0, multiple=lengths[0]
            )
        promises = not self.ragged, not self.options.narrow
        return ck.make_tile_window(view, lengths, (first, 0), in_bounds=promises)

    @ck.tile_function
    def __call__(self, scores: Any, head: Any, step: Any) -> tuple[Any, Any]:
        """The new scores, and their derivative by the scaled ones, unless that is 1."""
        rules, options, derivative = self.rules, self.options, None
        column, batch = self.column(step), self.queries.batch
        base = _int(column + self.lane_column)
        # A key lies `fixed + moving` ahead of a query.
        fixed, moving = self.offsets, base - self.own
        fixed, moving = (-fixed, -moving) if self.keys_down else (fixed, moving)

        if options.has_cap:
            cap = ck.cast(rules.cap, ck.float32)
            bent = ck.tanh(scores * (self.scale / cap))
            scores, derivative = bent * cap, ck.fma(-bent, bent, 1)
        elif options.scaled:
            scores *= self.scale
        if is_given(rules.slopes):
            slopes = ck.sweep_tile(
                self.members,
                lambda member, *_: ck.load_scalar(rules.slopes, (batch, head + member)),
            )
            distance = _real(fixed) + _real(moving - _int(self.diagonal))
            scores = ck.fma(abs(distance), -_real(slopes), scores)
        if options.program:
            heads = self.members + _int(head)
            arguments = scores, _int(batch), heads, *self._positions(step)
            scores, inner = programs.evaluate(options.program, arguments, rules.tables)
            derivative = inner if derivative is None else inner * derivative
        if is_given(rules.mask):
            scores = self._masked(scores, head, column)

        last = column + scores.lengths[1] - 1
        nearest, furthest = column - self.greatest, last - self.least
        nearest, furthest = (-furthest, -nearest) if self.keys_down else (nearest, furthest)
        if options.has_right and ck.unlikely(furthest > self.high):
            scores = ck.where(fixed > _int(self.high) - moving, -math.inf, scores)
        if options.has_left and ck.unlikely(nearest < self.low):
            scores = ck.where(fixed < _int(self.low) - moving, -math.inf, scores)
        columns = self.queries.count if self.keys_down else self.keys.count
        if self.ragged and ck.unlikely(last >= columns):
            scores = ck.where(self.offsets >= _int(columns) - base, -math.inf, scores)
        return scores, derivative

    def query_codes(self, head: Any) -> Any:
        """Dropout's, for rows that are queries."""
        head = self.members + _int(head)
        return dropout.query_codes(self.rules.seed, self.queries.batch, head, self.own)

    def is_kept(self, codes: Any, step: Any) -> Any:
        """By dropout."""
        return dropout.is_kept(codes, self._positions(step)[1], self.rules.dropout)

    def _positions(self, step: Any) -> tuple[Any, Any]:
        """The queries and the keys."""
        streamed = self.offsets + _int(self.column(step) + self.lane_column)
        return (streamed, self.own) if self.keys_down else (self.own, streamed)

    def _masked(self, scores: Any, head: Any, column: Any) -> Any:
        view = self.queries.of(self.rules.mask, head, self.stack)
        axis, origin, spread = int(self.keys_down), (self.first, column), scores.distribution
        if self.options.mask_by_key and self.stack == 1:
            window = ck.make_tile_window(view[0], (scores.lengths[1 - axis],), (origin[1 - axis],))
            mask = ck.load_tile(window, spread.reduced(axis))
            mask = mask[:, None] if self.keys_down else mask[None, :]
        else:
            window = ck.make_tile_window(view.T if self.keys_down else view, scores.lengths, origin)
            mask = ck.load_tile(window, spread)
        if mask.dtype.kind == "b":
            return ck.where(mask, scores, -math.inf)
        bias = _real(mask)
        if mask.dtype != ck.float16:
            bias = ck.where((bias < _LEAST_BIAS) & (bias > -math.inf), _LEAST_BIAS, bias)
        return scores + bias


def _int(x: Any) -> Any:
    return ck.cast(x, ck.int32)


def _real(x: Any) -> Any:
    return ck.cast(x, ck.float32)
