"""Finds what an assembler would take but the searches would misread, and so must not pass."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.rules import Finding
from cktile_jit.families import FAMILIES
from cktile_jit.families.schema.rules import Rules

_NUMBER = r"(0x[\da-fA-F]+|0|[1-9]\d*)"
_COUNTS = re.compile(rf"\w+ (([a-z]+cnt\({_NUMBER}\)[ ,&]*)+|(null, ?)?{_NUMBER})")
_WAITS = "|".join(name for x in FAMILIES.values() if x.rules for name in x.rules.waits)
#: A name or a sum in brackets, a list of registers, or an AGPR's other spelling.
_ODD_REGISTER = re.compile(r"\[(?:(?<=\b[sva]\[)(?!\d+(?::\d+)?\])|(?=[sva]\d))| acc[\d\[]")


def find_illegible(code: Code, rules: Rules) -> Iterator[Finding]:
    for at, detail in _reasons(code, rules):
        yield Finding("illegible", at, detail, "this checker")


def _reasons(code: Code, rules: Rules) -> Iterator[tuple[int, str]]:
    for at in code.lost_jumps:
        yield at, "jumps to a place that has no label in this text"
    for at in code.find(rf"({_WAITS}|s_nop)$"):
        if code.operations[at].name not in (*rules.waits, "s_nop"):
            yield at, "is another family's wait"
        elif not _COUNTS.fullmatch(code.instructions[at].text):
            yield at, "has a count that is not a plain number"
    for at in code.find(r"\."):
        yield at, "leaves it to the assembler to say which instructions there are"
    for at, instruction in enumerate(code.instructions):
        if _ODD_REGISTER.search(instruction.text):
            yield at, "has a register that is not written as v3 or v[2:3] are"
