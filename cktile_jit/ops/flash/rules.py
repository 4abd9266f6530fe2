"""Attention's options: what a call gives, and what of that its kernels are compiled for."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from cktile_jit.ops.flash.sizes import LEAST_SCALE, padded_heads, scale_or_default
from cktile_jit.runtime.arrays import describe

#: How many of the fields of `Rules` are arrays.
ARRAYS = 11
#: How many arrays a function of the scores may look values up in.
TABLES = 4
_WIDEST_WINDOW = 2**30


class Options(NamedTuple):
    """What a kernel is compiled for, besides its tile and its arrays."""

    #: The head sizes of K and of V, rounded up, and whether either array is narrower than its tile.
    heads: tuple[int, int]
    narrow: bool
    #: How many heads of Q share one of K.
    group: int
    has_left: bool
    has_right: bool
    from_end: bool
    has_cap: bool
    #: Whether scores are scaled before the softmax. If not, its exponent takes the scale for free.
    scaled: bool
    #: Whether the mask is the same for all queries, as one for padding is.
    mask_by_key: bool
    #: 0 if the keys are in no pages.
    page_size: int
    program: str


_interned = lru_cache(maxsize=256)(Options)


class Rules(NamedTuple):
    """All but Q, K and V, which are (batch, head, row, dim). In a kernel, 0.0 stands for None."""

    #: Of (batch, head, query, key): booleans that say which keys are seen, or floats to add.
    mask: Any = None
    #: ALiBi's, of (batch, head).
    slopes: Any = None
    #: Dropout's: two int32.
    seed: Any = None
    #: Packed sequences lie along the rows of one batch, each from one bound up to the next.
    query_bounds: Any = None
    #: The same; or, where the queries are not packed, where each sequence ends in a cache.
    key_bounds: Any = None
    #: Where each sequence starts in a cache.
    key_starts: Any = None
    #: Each sequence's place along the first axis of K and V; or, as a matrix, its pages.
    entries: Any = None
    #: What `program` looks values up in.
    table0: Any = None
    table1: Any = None
    table2: Any = None
    table3: Any = None
    scale: Any = None
    #: 0 for none.
    cap: Any = 0.0
    #: How many keys a query sees on either side of the diagonal. -1 is for all.
    left: Any = -1
    right: Any = -1
    dropout: Any = 0.0
    #: How many keys of each sequence lie past its end in a cache.
    appended: Any = 0
    #: Whether the diagonal ends at the last key, and does not start at the first.
    from_end: bool = False
    #: Of any packed sequence.
    most_queries: int = 0
    most_keys: int = 0
    #: How many blocks share a query's keys. 0 leaves that to the host.
    splits: int = 0
    #: A function of the scores, as `programs` reads it.
    program: str = ""

    @property
    def tables(self) -> tuple[Any, ...]:
        return self[ARRAYS - TABLES : ARRAYS]

    @property
    def is_banded(self) -> bool:
        """Whether each score is either left alone or hidden by its distance from the diagonal."""
        changes = self.mask, self.slopes, self.seed, self.entries
        return all(x is None for x in changes) and not self.cap and not self.program

    def is_plain(self, q: Any, k: Any) -> bool:
        """Whether `ops.attention` has all of these options."""
        is_whole = self.key_bounds is None and self.key_starts is None and not self.splits
        is_causal = self.right == 0 and (not self.from_end or q.shape[2] == k.shape[2])
        return self.is_banded and is_whole and self.left < 0 and (self.right < 0 or is_causal)

    def extent(self, q: Any, k: Any) -> tuple[int, int, int]:
        """How many sequences there are, and the most queries and keys in one."""
        if self.query_bounds is not None:
            return self.query_bounds.shape[0] - 1, self.most_queries, self.most_keys
        pages = self.entries.shape[1] if self._is_paged else 1
        return q.shape[0], q.shape[2], pages * k.shape[2]

    @property
    def _is_paged(self) -> bool:
        return self.entries is not None and self.entries.ndim == 2

    def for_kernels(self, q: Any, k: Any, v: Any) -> tuple[list[Any], Options]:
        """The kernels' last arguments, and their options."""
        scale = scale_or_default(self.scale, k.shape[3])
        mask = None if self.mask is None else describe(self.mask)
        adds = self.slopes is not None or (mask is not None and mask.dtype != bool)
        options = _interned(
            *padded_heads(k.shape[3], v.shape[3]),
            q.shape[1] // k.shape[1],
            self.left >= 0,
            self.right >= 0,
            self.from_end,
            self.cap > 0,
            adds or self.cap > 0 or bool(self.program) or not LEAST_SCALE <= scale <= 1,
            mask is not None and mask.strides[2] == 0,
            max(k.shape[2], 1) if self._is_paged else 0,
            self.program,
        )
        arrays = [0.0 if x is None else x for x in self[:ARRAYS]]
        window = (min(max(reach, 0), _WIDEST_WINDOW) for reach in (self.left, self.right))
        numbers = scale, float(self.cap), *window, float(self.dropout), self.appended
        return [*arrays, *numbers], options
