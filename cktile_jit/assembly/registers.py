"""Finds operands that the hardware reads otherwise than LLVM meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cktile_jit.assembly.flow import Code
from cktile_jit.assembly.operands import VECTORS, Operation, registers_in
from cktile_jit.assembly.rules import Finding
from cktile_jit.families.schema.rules import Rules

_BLOCK_IDS = registers_in("ttmp7")


def _scales_outside_vectors(code: Code) -> Iterator[tuple[int, str]]:
    for at in code.find("v_mfma_scale"):
        scales = code.operations[at]
        for operand, registers in zip(scales.operands[4:6], scales.registers[4:6], strict=True):
            if not registers & VECTORS:
                yield at, f"would read the scale {operand.split()[0]} as a float"


def _takes_one_half(operation: Operation) -> bool:
    texts = (operand.strip() for operand in operation.operands)
    numbers = [int(text, 0) for text in texts if re.fullmatch(r"0x[\da-f]+|0|[1-9]\d*", text)]
    if re.match(r"\w+_and_b32", operation.name):
        return any(not mask >> 16 or not mask & 0xFFFF for mask in numbers)
    if re.match(r"\w+_(lsh[lr]|ashr)", operation.name):
        return any(count >= 16 for count in numbers)
    return bool(re.match(r"\w+_(bfe|pack)_", operation.name))


def _mixed_block_ids(code: Code) -> Iterator[tuple[int, str]]:
    for at, operation in enumerate(code.operations):
        if operation.reads & _BLOCK_IDS and not _takes_one_half(operation):
            yield at, "gets block y with z above it"


_SEARCHES = {"scale-register": _scales_outside_vectors, "block-id": _mixed_block_ids}


def find_misread_operands(code: Code, rules: Rules) -> Iterator[Finding]:
    for rule, source in rules.operand_rules:
        for at, detail in _SEARCHES[rule](code):
            yield Finding(rule, at, detail, source)
