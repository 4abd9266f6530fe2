"""Reads AMDGPU assembly and PTX. Loops are those that LLVM names in its comments."""

from __future__ import annotations

import re
from typing import NamedTuple

from cktile_jit.assembly import kinds
from cktile_jit.module import NOTE
from cktile_jit.targets import AMDGCN, NVPTX, Target

_COMMENT = {AMDGCN: ";", NVPTX: "//"}
#: PTX may put a predicate first, and braces round inline assembly.
_INSTRUCTION = {
    AMDGCN: re.compile(r"((?:[vs]|ds|t?buffer|global|flat|scratch|image)_.*[^:])$"),
    NVPTX: re.compile(r"[{\s]*((?:@!?%?\w+ )?[a-z][\w.:]*(?: .*|;)?)(?<!:)$"),
}
_LABEL = re.compile(r"([\w.$]+):(?:\s+|$)")
_MEMBER = re.compile(r"in Loop: Header=(BB\d+_\d+)")
_BLOCK = re.compile(r"(?:\.L|\$L__)(BB\d+_\d+)")
_SITE = re.compile(r"\.loc\s+\d+\s+(\d+)")
#: PTX puts each operand of a matrix instruction on a line of its own.
_CONTINUATION = re.compile(r"\n\t+(?=\{%)")
_NOTE = NOTE.removeprefix(";")


class Instruction(NamedTuple):
    text: str
    triple: str
    #: Its line of the assembly, counted from 1.
    line: int
    #: The label of its block, if that has one, and of the innermost loop that it is in.
    label: str | None
    loop: str | None
    #: An index into the staged kernel's sites.
    site: int | None
    #: Whether it is inline assembly.
    inline: bool

    @property
    def operation(self) -> str:
        """The text without a predicate."""
        return self.text.partition(" ")[2] if self.text[0] == "@" else self.text

    @property
    def mnemonic(self) -> str:
        return self.operation.partition(" ")[0].rstrip(";")

    @property
    def kind(self) -> str:
        return kinds.kind_of(self.operation, self.triple)


class Listing(NamedTuple):
    instructions: list[Instruction]
    #: Each label, with the index of the instruction after it.
    labels: dict[str, int]


def read_assembly(assembly: str, target: Target, *, with_notes: bool = False) -> Listing:
    """`with_notes`, the module's notes count as instructions, and so keep to their own blocks."""
    triple = target.triple
    if triple == NVPTX:
        assembly = _CONTINUATION.sub(" ", assembly)
    separator, as_instruction = _COMMENT[triple], _INSTRUCTION[triple].match
    instructions, labels = listing = Listing([], {})
    label = loop = site = None
    inline = False
    for number, line in enumerate(assembly.partition(".amdgpu_metadata")[0].splitlines(), 1):
        code, _, comment = line.partition(separator)
        code = " ".join(code.split())
        if ":" in code and (found := _LABEL.match(code)):
            labels[found[1]], code = len(instructions), code[found.end() :]
            if block := _BLOCK.fullmatch(found[1]):
                label, loop = block[1], None
        if comment.startswith(" %bb."):
            label = loop = None
        if "Loop" in comment:
            if "Loop Header" in comment:
                loop = label
            elif member := _MEMBER.search(comment):
                loop = member[1]
        if found := as_instruction(code):
            instructions.append(Instruction(found[1], triple, number, label, loop, site, inline))
        elif found := _SITE.match(code):
            site = int(found[1]) - 1 if int(found[1]) else None
        elif comment.startswith(";#ASM"):
            inline = comment.startswith(";#ASMSTART")
        elif with_notes and comment.startswith(_NOTE):
            note = f";{comment.rstrip()}"
            instructions.append(Instruction(note, triple, number, label, loop, site, inline))
    return listing
