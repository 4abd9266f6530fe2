"""`OnePassBackwardPipeline`: a block of keys' loop in a backward pass that finds each score once.

It takes five products where two passes take seven, but every block has a share of each query's
gradient. The weights and their gradients go through LDS, so each product has the grid of waves
that reads least:

    all waves      S = K Q^T and dP = V dO^T, which give P and dS
    first half     dK += dS Q
    second half    dV += P dO
    all waves      a share of dQ = dS^T K
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cktile_jit as ck
from cktile_jit.pipelines.attention import checked_operands, copied_width
from cktile_jit.pipelines.attention_backward import (
    Notes,
    check_call,
    checked_target,
    checked_weights,
)
from cktile_jit.pipelines.attention_backward_tables import BackwardTile
from cktile_jit.pipelines.softmax import rounded_weights

_DEPTH = 16
#: How many rows a wave takes of the scores and of the share, and how many of dK or of dV.
_FEW_ROWS, _MANY_ROWS = 32, 64


class OnePassBackwardPipeline:
    """As `AttentionBackwardPipeline` for K and V, with a tile from `one_pass_backward_tile`.

    `windows` must give notes too. `.share` is the distribution of a step's share of dQ.
    """

    def __init__(self, dtype: Any, heads: Sequence[int], tile: BackwardTile) -> None:
        self.dtype, heads = checked_operands(dtype, heads)
        self.target, self.head, self.tile = checked_target(tile), max(heads), tile
        self.keys = keys = tile.waves * tile.rows
        self.own = [(keys, copied_width(self.head))] * 2
        self.streamed = [(tile.step, copied_width(self.head))] * 2
        self.scoring = self._product(keys, tile.step, _FEW_ROWS)
        self.summing = self._product(2 * keys, self.head, _MANY_ROWS)
        self.sharing = self._product(tile.step, self.head, _FEW_ROWS)
        self.scores, self.share = self.scoring.c, self.sharing.c

    def _product(self, m: int, n: int, rows: int) -> ck.WaveWiseMma:
        waves = m // rows, self.tile.waves * rows // m
        types, fragment = (self.dtype, self.dtype, ck.float32), (rows, n // waves[1], _DEPTH)
        return ck.WaveWiseMma(*types, fragment, waves=waves, transposed_c=self.tile.transposed_c)

    @ck.tile_function
    def __call__(
        self,
        own: Sequence[ck.TileWindow],
        windows: Callable[[Any], Sequence[ck.TileWindow]],
        steps: Any,
        weigh: Callable[..., Sequence[Any]],
        take_share: Callable[[Any, Any], None],
    ) -> ck.DistributedTensor:
        """The sums for K, and below them those for V. `take_share(step, share)` gets dQ's."""
        tile, dtype, keys, head = self.tile, self.dtype, self.keys, self.head
        held = ck.make_lds_view((2, *self.own[0]), dtype, pad=tile.pad)
        buffers = ck.make_lds_view((2, 2, *self.streamed[0]), dtype, pad=tile.pad)
        weights = ck.make_lds_view((2 * keys, tile.step), dtype, pad=tile.pad)
        notes = Notes(tile)

        def copy(lds: ck.TensorView, sources: Sequence[ck.TileWindow]) -> None:
            for side in (0, 1):
                spread = ck.coalesced_distribution(sources[side].lengths, dtype, tile.waves)
                ck.async_load_tile(lds[side], sources[side], spread)

        def fetch(step: Any) -> None:
            sources = windows(step)
            notes.fetch(sources[2])
            copy(buffers[step % 2], sources)

        def score(streamed: ck.TensorView, side: int) -> Any:
            mma = self.scoring
            scores = ck.full(mma.c, 0, ck.float32)
            for k in ck.static_range(0, head, _DEPTH):
                a = ck.load_tile(held[side][:, k : k + _DEPTH], mma.a)
                scores = mma(a, ck.load_tile(streamed[side][:, k : k + _DEPTH], mma.b), scores)
            return scores

        check_call(self, own, windows(0), steps)
        copy(held, own)
        fetch(0)
        sums, half = ck.full(self.summing.c, 0, ck.float32), ck.wave_id() // (tile.waves // 2)
        for step in range(steps):
            landed, streamed = notes.deposit(step), buffers[step % 2]
            ck.async_load_wait()
            ck.block_sync_lds()
            fetch(step + 1)
            found = weigh(step, score(streamed, 0), partial(score, streamed, 1), landed)
            for side, each in enumerate(checked_weights(found, (True, True), self.scores)):
                rounded = rounded_weights(each, dtype)
                ck.store_tile(weights[side * keys : (side + 1) * keys, :], rounded)
            ck.block_sync_lds()

            # The share comes first, so that its atomics drain during the other product.
            mma, share = self.sharing, ck.full(self.share, 0, ck.float32)
            for k in ck.static_range(0, keys, _DEPTH):
                a = ck.load_tile_transpose(weights[k : k + _DEPTH, :], mma.a)
                share = mma(a, ck.load_tile_transpose(held[0][k : k + _DEPTH, :head], mma.b), share)
            take_share(step, share)
            mma = self.summing
            for k in ck.static_range(0, tile.step, _DEPTH):
                b = ck.load_tile_transpose(streamed[half][k : k + _DEPTH, :head], mma.b)
                sums = mma(ck.load_tile(weights[:, k : k + _DEPTH], mma.a), b, sums)
        ck.release_lds(held, buffers, weights, notes.lds)
        return sums

    def half(self, side: int, view: ck.TensorView, first: Any) -> ck.TileWindow:
        """A window for the sums, which puts K's (0) or V's (1) in a view from its row `first`."""
        (length, width), rows = view.lengths, self.keys
        part = ck.make_slice_transform(length, first, ck.minimum(first + rows, length))
        kept = ck.make_pass_through_transform(width)
        own = ck.transform_tensor_view(view, [part, kept], [0, 1], [0, 1])
        return ck.make_tile_window(own, self.summing.c.lengths, (-side * rows, 0))
