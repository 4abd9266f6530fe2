"""The registers that an AMDGPU instruction reads and writes. A set of them is an integer's bits."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

_FIRST = {"s": 0, "ttmp": 108, "v": 128, "a": 384}
VCC, M0, EXEC = 3 << 106, 1 << 124, 3 << 126
SCALARS = (1 << _FIRST["v"]) - 1
VECTORS = (1 << 512) - 1 << _FIRST["v"]
_NAMED = {"vcc": VCC, "vcc_lo": 1 << 106, "vcc_hi": 1 << 107, "m0": M0}
_NAMED |= {"exec": EXEC, "exec_lo": 1 << 126, "exec_hi": 1 << 127}
_REGISTER = re.compile(rf"\b(?:([sva]|ttmp)(?:(\d+)|\[(\d+)(?::(\d+))?\])|({'|'.join(_NAMED)})\b)")
_HALF_ACCESS = re.compile(r"\w+_(load\w*_d16(?!_format)|store\w*_b(8|16))")

#: The first pattern that matches a name gives how many operands it writes. The rest write one.
_RESULTS = (
    (r"v_(\w+_co_|div_scale|mad_[iu]64_|swap_|permlane\d+_swap)", 2),
    (r"v_nop|v_cmpx\S* alone|.* lds$", 0),
    (r"s_(cmp|bitcmp|c?branch|set|wait|store|barrier|nop|delay|clause|sendmsg$|sleep|endpgm)", 0),
    (r"[vs]_|ds_(read|load|\w+_rtn|b?permute|swizzle|append|consume)|\w+_load_|.* returns$", 1),
    (r"", 0),
)
_UNNAMED_WRITES = {r"v_cmpx|s_\w+_(save|wr)exec": EXEC}
_UNNAMED_READS = {r"v_div_fmas|v_dual_cndmask|s_cbranch_vcc": VCC, r".* lds$": M0}
#: What the operands add to a mnemonic, where they change how the hardware treats it.
_QUALIFIERS = (
    (r"buffer_load", r"\blds\b", "lds"),
    (r"buffer_store", r"\], (s\d|vcc|m0|ttmp)", "soffset"),
    (r"(global|scratch)_load_lds", r"", "lds"),
    (r"(buffer|global|flat)_atomic", r"\b(glc|sc0)\b|_RETURN", "returns"),
    (r"v_mfma\w+_f8f6f4", r"cbsz:[234].*blgp:[234]", "narrow"),
    (r"v_cmpx", r"^[^,]*,[^,]*$", "alone"),
)


class Operation(NamedTuple):
    #: The mnemonic and any qualifier, as in `buffer_load_dword lds`. Rules match this.
    name: str
    operands: list[str]
    #: Those of each operand.
    registers: list[int]
    reads: int
    writes: int


@lru_cache(maxsize=1 << 14)
def registers_in(operand: str) -> int:
    found = _REGISTER.search(operand)
    if found is None:
        return 0
    file, only, first, last, named = found.groups()
    if named:
        return _NAMED[named]
    start = int(only or first)
    return (2 << max(int(last or start) - start, 0)) - 1 << _FIRST[file] + start


def name_of(registers: int) -> str:
    """The lowest of them."""
    lowest = registers & -registers
    number = lowest.bit_length() - 1
    file = max((name for name in _FIRST if _FIRST[name] <= number), key=_FIRST.__getitem__)
    named = (name for name, bits in _NAMED.items() if bits & lowest)
    return next(named, f"{file}{number - _FIRST[file]}")


def halves_used(operation: Operation, register: int) -> set[str]:
    """Which of a vector register's 16-bit halves, "l" and "h"."""
    name, used = operation.name, set()
    data = 0 if "load" in name or name.startswith("buffer") else 1
    for place, registers in enumerate(operation.registers):
        if not registers & register:
            continue
        if stated := re.search(r"\.([lh])\b", operation.operands[place]):
            used.add(stated[1])
        elif place == data and _HALF_ACCESS.match(name):
            used.add("h" if "_hi" in name else "l")
        else:
            used.update("lh")
    return used


@lru_cache(maxsize=2048)
def _qualifier(mnemonic: str) -> tuple[re.Pattern[str], str] | None:
    rows = (row for row in _QUALIFIERS if re.match(row[0], mnemonic))
    return next(((re.compile(sign), f"{mnemonic} {word}") for _, sign, word in rows), None)


@lru_cache(maxsize=2048)
def _form(name: str) -> tuple[int, int, int]:
    results = next(count for pattern, count in _RESULTS if re.match(pattern, name))
    reads, writes = (
        sum(bits for pattern, bits in unnamed.items() if re.match(pattern, name))
        for unnamed in (_UNNAMED_READS, _UNNAMED_WRITES)
    )
    return results, reads, writes


def decode(text: str) -> Operation:
    if "::" in text:  # Two instructions that issue as one.
        x, y = (decode(half.strip()) for half in text.split("::", 1))
        operands, registers = x.operands + y.operands, x.registers + y.registers
        return Operation(x.name, operands, registers, x.reads | y.reads, x.writes | y.writes)
    name, _, rest = text.partition(" ")
    if (qualifier := _qualifier(name)) and qualifier[0].search(rest):
        name = qualifier[1]
    results, reads, writes = _form(name)
    operands = rest.split(",")
    registers = list(map(registers_in, operands))
    for each in registers[:results]:
        writes |= each
    for each in registers[results:]:
        reads |= each
    return Operation(name, operands, registers, reads, writes)
