"""The machine code of the probes, for CDNA3 and CDNA4.

| Operand | Holds |
|---|---|
| `$0` | The lane's result |
| `$1` | The probe's `word`, in an SGPR |
| `$2` | A descriptor of a zeroed array, past which no access can reach |
| `$3`, `$4` | The lane's offset in it, and the block's in an SGPR. Each wave has `WAVE_BYTES` |

LLVM adds no wait states inside, so all that are not in question are given in plenty.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import NamedTuple

WAVE_BYTES = 4096
CLOBBERED = (*(f"v{number}" for number in range(8, 32)), "s40", "memory")
#: More wait states than any rule asks for.
_PLENTY = 32


class Probe(NamedTuple):
    question: str
    feature: str
    yes_if_it_works: bool
    word: int
    expected: int
    #: Variants of one sequence, by their labels.
    codes: dict[str, str]
    #: Those that the question is about.
    doubtful: tuple[str, ...]
    #: One that must work and perhaps one that must not, or else the probe itself is at fault.
    allowed: str
    forbidden: str | None = None


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack(">f", number))


def _wait(states: int) -> list[str]:
    return [f"s_nop {min(8, left) - 1}" for left in range(states, 0, -8)]


def _fill(first: int, count: int, value: str) -> list[str]:
    return [f"v_mov_b32 v{number}, {value}" for number in range(first, first + count)]


def _apart(*steps: list[str]) -> str:
    """Each step has settled before the next begins, as has the code on either side."""
    return "\n".join(line for step in ([], *steps) for line in (*step, *_wait(_PLENTY)))


def _round_trip(to_fp8: str, from_fp8: str) -> str:
    return _apart(
        [*_fill(8, 1, "$1"), *_fill(9, 1, "0")],
        [f"v_cvt_pk_fp8_f32 v9, {to_fp8}, {to_fp8}"],
        ["v_readfirstlane_b32 s40, v9"],
        [f"v_cvt_pk_f32_fp8 v[10:11], {from_fp8}"],
        ["v_add_f32 $0, v10, v11"],
    )


def _overwritten_stores(states: int) -> str:
    """Four stores, after each of which another word of the data is cleared. It is read back."""
    places = [f"$3, $2, $4 offen offset:{1024 * word}" for word in range(4)]
    stores = [
        line
        for word, place in enumerate(places)
        for line in (
            f"buffer_store_dwordx4 v[{8 + 4 * word}:{11 + 4 * word}], {place}",
            *_wait(states),
            f"v_mov_b32 v{8 + 5 * word}, 0",
        )
    ]
    loads = [
        f"buffer_load_dword v{24 + word}, $3, $2, $4 offen offset:{1028 * word} sc0 sc1"
        for word in range(4)
    ]
    return _apart(
        _fill(8, 16, "$1"),
        [*stores, "s_waitcnt vmcnt(0)"],
        [*loads, "s_waitcnt vmcnt(0)"],
        ["v_and_b32 $0, v24, v25", "v_and_b32 $0, $0, v26", "v_and_b32 $0, $0, v27"],
    )


def _two_shapes(states: int) -> str:
    """A and B are all ones, so each of a lane's four elements of C becomes 32 + 16."""
    return _apart(
        [*_fill(8, 4, "$1"), *_fill(16, 4, "0")],
        [
            "v_mfma_f32_16x16x32_f16 v[16:19], v[8:11], v[8:11], v[16:19]",
            *_wait(states),
            "v_mfma_f32_16x16x16_f16 v[16:19], v[8:9], v[8:9], v[16:19]",
        ],
        ["v_add_f32 $0, v16, v17", "v_add_f32 $0, $0, v18", "v_add_f32 $0, $0, v19"],
    )


def _read_after_16_passes(states: int) -> str:
    """A and B are all ones, so C becomes 64. Its last register is the last to be written."""
    return _apart(
        [*_fill(8, 8, "$1"), *_fill(16, 16, "0")],
        [
            "v_mfma_f32_32x32x64_f8f6f4 v[16:31], v[8:15], v[8:15], v[16:31]",
            *_wait(states),
            "v_mov_b32 $0, v31",
        ],
    )


def _by_states(sequence: Callable[[int], str], *counts: int) -> dict[str, str]:
    return {f"{count} state{'s' * (count != 1)}": sequence(count) for count in counts}


PROBES = (
    # CDNA4's manual (7.3) says no. CDNA3's has no such rule, and LLVM passes SGPRs on both.
    Probe(
        "Does an fp8 conversion take an SGPR?",
        "mfma_mi300",
        yes_if_it_works=True,
        word=_bits(1.5),
        expected=_bits(3),
        codes={
            "an SGPR to fp8": _round_trip("$1", "v9"),
            "an SGPR from fp8": _round_trip("v8", "s40"),
            "VGPRs": _round_trip("v8", "v9"),
        },
        doubtful=("an SGPR to fp8", "an SGPR from fp8"),
        allowed="VGPRs",
    ),
    # The manuals (4.5) say no. A gfx950 was seen to need one (llvm#197267).
    Probe(
        "Does a wide store with an SGPR offset need a wait state?",
        "late_store_data",
        yes_if_it_works=False,
        word=0x12345678,
        expected=0x12345678,
        codes=_by_states(_overwritten_stores, 0, 1, 2, _PLENTY),
        doubtful=("0 states",),
        allowed=f"{_PLENTY} states",
    ),
    # LLVM gives them none, and llvm#218363 would give these two 5.
    Probe(
        "Do two MFMA shapes in a row on one accumulator need wait states?",
        "cdna4",
        yes_if_it_works=False,
        word=0x3C003C00,
        expected=_bits(4 * 48),
        codes=_by_states(_two_shapes, 0, 5, _PLENTY),
        doubtful=("0 states",),
        allowed=f"{_PLENTY} states",
    ),
    # The manual (7.6) asks for 20, and LLVM may leave 19 (llvm#222040).
    Probe(
        "Are 19 wait states enough after the longest MFMA?",
        "cdna4",
        yes_if_it_works=True,
        word=0x38383838,
        expected=_bits(64),
        codes=_by_states(_read_after_16_passes, 0, 18, 19, 20, _PLENTY),
        doubtful=("19 states",),
        allowed=f"{_PLENTY} states",
        forbidden="0 states",
    ),
)
