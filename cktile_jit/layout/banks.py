"""LDS bank conflicts: a model that counts by each family's rules.

An instruction serves a wave's lanes in phases. A phase takes one extra cycle for each distinct
4-byte word, beyond the first, on its busiest bank. The rules come from published work, which each
row names; this project measured none of them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cktile_jit.errors import TileError
from cktile_jit.families.schema.banks import BankRow, Publication, runs_of
from cktile_jit.layout.arguments import as_int
from cktile_jit.targets import Target, get_target

WORD_BYTES = 4

#: `read2` and `write2` are two accesses of the given width; each follows the rule.
KINDS = ("read", "write", "read_transposed", "read2", "write2", "atomic")
WIDTHS = (8, 16, 32, 64, 96, 128)


@dataclass(frozen=True)
class BankRule:
    """How one GPU serves one kind of access."""

    bits: int
    banks: int
    #: For each lane of a wave, its phase, numbered from 0.
    phases: tuple[int, ...]
    #: Empty for a default.
    sources: tuple[Publication, ...]

    @property
    def measured(self) -> bool:
        return any(source.measured for source in self.sources)


# What a family does not list, as none of NVIDIA's does, takes runs of lanes that make up 128 bytes.
_DEFAULT_RUNS = {32: 32, 64: 16, 96: 8, 128: 8}


def bank_rule(target: str | Target, kind: str, bits: int) -> BankRule:
    """The rule for accesses of `bits` a lane.

    `kind` is "read", "write", "read_transposed", "read2", "write2" or "atomic".

    A word is 4 bytes, and word w lies in bank `w % banks`. An instruction serves its lanes in
    phases. Each phase costs one conflict cycle for every distinct word, beyond the first, on its
    busiest bank. This project measured none of the rules. Those that are `measured` rest on others'
    published measurements. The rest are only stated in a guide or a compiler, or are the default of
    32 banks and 128 bytes a phase, as all of NVIDIA's are. The tests reproduce three published sets
    of counts, such as this one from amd-shark-ai's `empirical-lds` on an MI300X.

    Example:

        from cktile_jit.layout.banks import bank_rule, conflict_cycles

        rule = bank_rule("gfx942", "read", 32)
        strides = np.array([[4], [8], [16], [32], [64], [128], [256]])
        assert conflict_cycles(rule, strides * np.arange(64)).tolist() == [0, 2, 6, 14, 30, 62, 62]
        assert rule.measured and rule.banks == 32
    """
    bits = as_int(bits, "bits")
    if kind not in KINDS or bits not in WIDTHS:
        raise TileError(
            f"there is no LDS access {kind!r} of {bits} bits; "
            f"use a kind in {KINDS} and a width in {WIDTHS}"
        )
    return _rule(get_target(target), kind, bits)


@cache
def _rule(target: Target, kind: str, bits: int) -> BankRule:
    width = max(bits, 8 * WORD_BYTES)
    row = target.tables.banks.get((kind, width), BankRow(runs_of(_DEFAULT_RUNS[width])))
    return BankRule(bits, row.banks, tuple(map(row.phase_of, range(target.wave_size))), row.sources)


def conflict_cycles(
    rule: BankRule, addresses: ArrayLike, active: ArrayLike = True
) -> NDArray[np.int64]:
    """The extra cycles of each instruction, from byte `addresses` of shape [..., lane].

    `active` masks lanes. The result has the shape of the leading dimensions.
    """
    starts, lanes = np.asarray(addresses), len(rule.phases)
    if starts.dtype.kind not in "iu" or starts.shape[-1:] != (lanes,):
        raise TileError(
            f"addresses of shape {starts.shape} and dtype {starts.dtype} do not describe waves; "
            f"give an integer byte address for each of {lanes} lanes, and mask with `active`"
        )
    mask = np.broadcast_to(np.asarray(active, bool), starts.shape).reshape(-1, lanes)
    phases = max(rule.phases) + 1
    instruction, lane = np.nonzero(mask)
    first = starts.reshape(-1, lanes)[mask].astype(np.int64)[:, None]
    # A byte of every word touched. Repeats do no harm, as each word counts once.
    size = rule.bits // 8
    words = (first + np.array([*range(0, size, WORD_BYTES), size - 1])) // WORD_BYTES
    groups = np.repeat(instruction * phases + np.array(rule.phases)[lane], words.shape[1])

    order = np.lexsort((words.ravel(), groups))
    groups, words = groups[order], words.ravel()[order]
    distinct = (np.diff(groups, prepend=-1) != 0) | (np.diff(words, prepend=0) != 0)
    slots = (groups * rule.banks + words % rule.banks)[distinct]
    load = np.bincount(slots, minlength=len(mask) * phases * rule.banks)
    busiest = load.reshape(*starts.shape[:-1], phases, rule.banks).max(axis=-1)
    return np.asarray(np.maximum(busiest - 1, 0).sum(axis=-1))
