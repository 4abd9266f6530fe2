"""Each AMD family's counters and wait states.

A pattern matches the start of an `Operation.name`. A source is a section of the family's ISA
manual, or a pull request of llvm/llvm-project.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Queue(NamedTuple):
    """Accesses that one counter counts alike. An instruction joins each queue that it matches."""

    counter: str
    members: str
    #: Whether they finish in order of issue. If not, only a wait for zero tells anything.
    ordered: bool = True
    #: Whether they fill registers in that order too, so that a second may take the first's.
    fills_in_order: bool = True


class Part(Enum):
    """Some of an instruction's registers."""

    WRITTEN = "writes"
    READ = "reads"
    USED = "uses"
    SCALARS = "sets"
    FACTORS = "multiplies"
    #: Nothing, where the same instruction goes on with the very same registers.
    ADDEND = "adds to"
    ANY_ADDEND = "accumulates in"
    STORED = "stores"
    MASK = "runs under"
    LDS_BASE = "finds its place in LDS by"


class Gap(NamedTuple):
    """The wait states that must lie between two instructions whose parts share a register."""

    rule: str
    first: str
    first_part: Part
    second: str
    second_part: Part
    states: int
    source: str


@dataclass(frozen=True)
class Family:
    queues: tuple[Queue, ...]
    #: For each wait, the shift and width of each counter in its number, low bits first.
    waits: Mapping[str, Mapping[str, tuple[tuple[int, int], ...]]]
    counters_source: str
    gaps: tuple[Gap, ...]
    #: The instructions that count as a wait state. A note never does.
    spacers: str = r"\w"
    #: What `block_sync` must finish besides LDS accesses.
    full_barrier_waits_for: str = "$"
    #: What may use one half of a register while a load fills the other.
    keep_halves_apart: str = "$"
    #: The rules of `registers` that apply, with their sources.
    operand_rules: tuple[tuple[str, str], ...] = ()


LDS_ACCESS = r"ds_(?!b?permute|swizzle|nop)"
LDS_STORE = r"ds_(?!b?permute|swizzle|nop|read|load)"
COPY = r".* lds$"
#: What a release to other blocks must finish besides LDS accesses.
DEVICE_ACCESS = r"(t?buffer|global|flat)_(load|store|atomic|wb)"
COOPERATIVE = (
    r"v_(s?mfma|s?wmma|permlane)|\w+_dpp|ds_(b?permute|swizzle|read\w+_tr_)|global_load_tr"
)

_MEMORY = r"(t?buffer|global|scratch|flat|image)_"
_ACCESS = r"(t?buffer|global|scratch|flat)_(load|store|atomic)"
_LOAD = rf"{_MEMORY}(load|atomic.* returns)"
_STORE = rf"{_MEMORY}(store|atomic\S*$)"
_SCALAR_LOAD = r"s_(load|buffer_load|memtime|memrealtime|sendmsg_rtn)"
_MFMA, _VALU = r"v_s?mfma", r"v_(?!s?mfma)"
_TRANSCENDENTAL = r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_"
_SETS_SCALARS = r"v_(read(first)?lane|cmp|div_scale|mad_[iu]64|\w+_co_)"
_TO_FP4 = r"v_cvt_scalef32_pk_fp4_f32"
_DOT = r"v_dot"
_DOUBLES = r"v_mfma_f64"
#: The instructions on float32 and float64 inputs, which run in the vector ALU from CDNA3 on.
_SINGLES = r"v_mfma_f32_\w+[\db]_?f32$"
_SINGLES_OR_DOUBLES = rf"{_SINGLES}|{_DOUBLES}"
_XDL = rf"(?!{_SINGLES_OR_DOUBLES}){_MFMA}"


def _after_product(
    product: str, source: str, *, addend: Mapping[str, int], use: int, memory: int | None = None
) -> Iterator[Gap]:
    """Until its result may be added to by each kind of product, used, and stored."""
    uses = [(second, Part.ADDEND, states) for second, states in addend.items()]
    uses += (_MFMA, Part.FACTORS, use), (_VALU, Part.USED, use)
    uses += [(rf"ds_|{_ACCESS}", Part.READ, memory or use)]
    for second, part, states in uses:
        # The manuals spare any exact match of registers, but only one opcode's chain is forwarded.
        cited = f"{source}, llvm#218363" if part is Part.ADDEND else source
        yield Gap("matrix-spacing", product, Part.WRITTEN, second, part, states, cited)


def _late_addend(product: str, passes: int, source: str) -> Gap:
    return Gap("matrix-spacing", product, Part.ADDEND, _VALU, Part.WRITTEN, passes - 1, source)


def _short_chain(product: str, states: int, source: str) -> Gap:
    return Gap("matrix-spacing", product, Part.WRITTEN, product, Part.ANY_ADDEND, states, source)


def _doubles(source: str, followers: str, *, addend: int, use: int) -> Iterator[Gap]:
    large, small = rf"{_DOUBLES}_16x16", rf"{_DOUBLES}_4x4"
    yield from _after_product(large, source, addend={followers: addend}, use=use, memory=18)
    yield from _after_product(small, source, addend={followers: 4}, use=6, memory=9)
    yield _short_chain(small, 4, source)


def _before_product(source: str) -> Iterator[Gap]:
    yield Gap("matrix-spacing", _VALU, Part.WRITTEN, _MFMA, Part.READ, 2, source)
    yield Gap("matrix-spacing", "v_cmpx", Part.WRITTEN, _MFMA, Part.MASK, 4, source)


def _late_data(store: str, states: int, source: str) -> Gap:
    wide = rf"(?={store}){_MEMORY}(store_dwordx[34]|store_format_xyz|atomic_cmpswap_x2)"
    return Gap("store-data", wide, Part.STORED, "v_", Part.WRITTEN, states, source)


def _vector_gaps(source: str, store_states: int) -> Iterator[Gap]:
    yield _late_data("(?!.* soffset)", store_states, source)
    yield Gap("spacing", _VALU, Part.WRITTEN, r"\w+_dpp", Part.READ, 2, source)
    yield Gap("spacing", "v_cmpx", Part.WRITTEN, r"\w+_dpp", Part.MASK, 5, source)
    yield Gap("spacing", _SETS_SCALARS, Part.SCALARS, _ACCESS, Part.READ, 5, source)
    yield Gap("matrix-spacing", _DOT, Part.WRITTEN, f"(?!{_DOT})", Part.USED, 3, source)
    yield Gap("spacing", "s_", Part.WRITTEN, COPY, Part.LDS_BASE, 1, source)


def _cdna2_gaps() -> Iterator[Gap]:
    source = "CDNA2 7.2"
    for shape, passes in {"4x4": 2, "16x16": 8, "32x32": 16}.items():
        product = rf"v_mfma_[fi]32_{shape}"
        addend = {r"v_mfma_[fi]32": passes, _DOUBLES: passes + 1}
        yield from _after_product(product, source, addend=addend, use=passes + 3)
        yield _late_addend(product, passes, source)
    yield from _doubles(source, _DOUBLES, addend=9, use=11)
    yield from _before_product(source)
    yield from _vector_gaps("CDNA2 4.5", 1)


def _mi300_gaps(source: str, *, extra: int, after_singles: str) -> Iterator[Gap]:
    """A pass is four cycles. Most products take `extra` states more than on CDNA3."""
    wide = r"\w+_f8f6f4$"  # With an 8-bit input, they take twice as long.
    shapes = {
        2: r"\w+_4x4x",
        4: rf"(?!{wide})\w+_16x16x\d+_(?!4b)",
        8: rf"\w+_16x16x\d+_4b|(?={wide})\w+_16x16x|(?!{wide})\w+_32x32x\d+_(?!2b)",
        16: rf"\w+_32x32x\d+_2b|(?={wide})\w+_32x32x",
    }
    for passes, shape in shapes.items():
        product, longer = rf"(?={shape}){_XDL}", extra if passes > 2 else 0
        addend = {_XDL: passes + 1 + extra, _SINGLES_OR_DOUBLES: passes + 1 + longer}
        yield from _after_product(product, source, addend=addend, use=passes + 3 + longer)
        yield _late_addend(product, passes, source)
    for shape, passes in {"4x4": 2, "16x16": 8, "32x32": 16}.items():
        product = rf"(?=\w+_{shape}x){_SINGLES}"
        addend = {after_singles: passes}
        yield from _after_product(product, source, addend=addend, use=passes + 2)
    yield _short_chain(r"v_mfma_[fi]32_4x4", 2, source)
    yield from _before_product(source)


def _mi300_vector_gaps(source: str) -> Iterator[Gap]:
    yield from _vector_gaps(source, 2)
    yield _late_data(".* soffset", 1, "llvm#197267")  # The manuals deny it; a gfx950 showed it.
    plain = rf"(?!{_TRANSCENDENTAL}){_VALU}"
    yield Gap("spacing", _TRANSCENDENTAL, Part.WRITTEN, plain, Part.READ, 1, source)
    yield Gap("spacing", _VALU, Part.WRITTEN, r"v_read(first)?lane", Part.READ, 1, source)


def _cdna(
    counters_source: str, *gaps: Gap, operand_rules: tuple[tuple[str, str], ...] = ()
) -> Family:
    return Family(
        queues=(
            Queue("vmcnt", rf"(?!flat){_ACCESS}|buffer_wbl2"),
            Queue("lgkmcnt", "ds_"),
            Queue("lgkmcnt", _SCALAR_LOAD, ordered=False, fills_in_order=False),
            Queue("vmcnt", "flat_", ordered=False, fills_in_order=False),
            Queue("lgkmcnt", "flat_", ordered=False, fills_in_order=False),
        ),
        waits={"s_waitcnt": {"vmcnt": ((0, 4), (14, 2)), "lgkmcnt": ((8, 4),)}},
        counters_source=counters_source,
        gaps=gaps,
        operand_rules=operand_rules,
    )


def _wmma_gap(source: str) -> Gap:
    return Gap("matrix-spacing", "v_s?wmma", Part.WRITTEN, "v_s?wmma", Part.FACTORS, 1, source)


_WHOLE, _HIGH = ((0, 8),), ((8, 8),)
#: An RDNA block spans two compute units, each with a cache of its own.
_GLOBAL_ACCESS = r"(?!scratch)" + _ACCESS

FAMILIES = {
    "cdna2": _cdna("CDNA2 4.4", *_cdna2_gaps()),
    "cdna3": _cdna(
        "CDNA3 4.4",
        *_mi300_gaps("CDNA3 7.5", extra=0, after_singles=_MFMA),
        *_doubles("CDNA3 7.5", _SINGLES_OR_DOUBLES, addend=9, use=11),
        *_mi300_vector_gaps("CDNA3 4.5"),
    ),
    "cdna4": _cdna(
        "CDNA4 4.4",
        *_mi300_gaps("CDNA4 7.6", extra=1, after_singles=_SINGLES_OR_DOUBLES),
        *_doubles("CDNA4 7.6", _SINGLES_OR_DOUBLES, addend=17, use=19),
        *_mi300_vector_gaps("CDNA4 4.5"),
        Gap("spacing", _VALU, Part.WRITTEN, "v_permlane", Part.USED, 2, "CDNA4 4.5"),
        Gap("spacing", "v_cmpx", Part.WRITTEN, "v_permlane", Part.MASK, 4, "CDNA4 4.5"),
        Gap("spacing", _TO_FP4, Part.WRITTEN, _TO_FP4, Part.WRITTEN, 1, "CDNA4 7.3"),
        operand_rules=(("scale-register", "CDNA4 7.2.1, llvm#158117"),),
    ),
    "rdna3": Family(
        # The manual promises less order: these follow LLVM's VmemWriteVgprInOrder and
        # FlatLgkmVMemCountInOrder, on which all compiled code relies.
        queues=(
            Queue("vmcnt", _LOAD),
            Queue("vscnt", _STORE),
            Queue("lgkmcnt", "ds_|flat_"),
            Queue("lgkmcnt", _SCALAR_LOAD, ordered=False, fills_in_order=False),
        ),
        waits={
            "s_waitcnt": {"vmcnt": ((10, 6),), "lgkmcnt": ((4, 6),)},
            **{f"s_waitcnt_{name}": {name: _WHOLE} for name in ("vmcnt", "vscnt", "lgkmcnt")},
        },
        counters_source="RDNA3 5.6",
        gaps=(_wmma_gap("RDNA3 7.9"),),
        spacers="v_",
        full_barrier_waits_for=_GLOBAL_ACCESS,
        keep_halves_apart="(?!v_)",  # LLVM's D16Writes32BitVgpr.
    ),
    "rdna4": Family(
        queues=(
            Queue("loadcnt", rf"{_LOAD}|global_inv", fills_in_order=False),
            Queue("storecnt", rf"{_STORE}|global_wb"),
            Queue("dscnt", "ds_|flat_"),
            Queue("kmcnt", _SCALAR_LOAD, ordered=False, fills_in_order=False),
        ),
        waits={
            **{f"s_wait_{n}": {n: _WHOLE} for n in ("loadcnt", "storecnt", "dscnt", "kmcnt")},
            **{f"s_wait_{n}_dscnt": {n: _HIGH, "dscnt": _WHOLE} for n in ("loadcnt", "storecnt")},
        },
        counters_source="RDNA4 5.7.1",
        gaps=(_wmma_gap("RDNA4 7.12.1"),),
        spacers="v_",
        full_barrier_waits_for=_GLOBAL_ACCESS,
        keep_halves_apart="",
        operand_rules=(("block-id", "RDNA4 3.5.3.4"),),
    ),
}
