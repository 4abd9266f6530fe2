"""Faults that only some builds of LLVM have, and whose remedy would be wrong or slow on the rest.

A module that is exposed to one has the toolchain compile a single instruction, to see.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeAlias

from cktile_jit.targets import Target

#: A toolchain's way from a module's text to assembly.
Generate: TypeAlias = Callable[[str, Target], str]


class Fault(NamedTuple):
    #: What the names of the intrinsics start with, and the calls of them that go wrong.
    stem: str
    calls: re.Pattern[str]
    #: One such call on `%word`, with its type, and what its assembly must hold.
    probe: tuple[str, str]
    expected: str
    remedy: Callable[[re.Match[str]], str]


def _shifting_the_scales(call: re.Match[str]) -> str:
    start, *fields = call.groups()
    shifts, operands = "", ""
    for side, place, word in zip("ab", fields[::2], fields[1::2], strict=True):
        name = f"%scale.{side}.{call.start()}"
        shifts += f"  {name} = lshr i32 {word}, {8 * int(place)}\n"
        operands += f", i32 0, i32 {name if int(place) else word}"
    return f"{shifts}{start}{operands})"


_SCALED, _FROM_FP4 = "llvm.amdgcn.mfma.scale.f32.", "llvm.amdgcn.cvt.scalef32.pk."
_ZEROS = "<8 x i32> zeroinitializer, <8 x i32> zeroinitializer, <4 x float> zeroinitializer"

FAULTS = (
    # LLVM 20 drops a scaled MFMA's `op_sel`, so that every scale is byte 0.
    Fault(
        _SCALED,
        re.compile(
            rf"^(.* call .*{_SCALED}.*), i32 ([0-3]), i32 ([^,]+), i32 ([0-3]), i32 ([^,)]+)\)",
            re.MULTILINE,
        ),
        (
            "<4 x float>",
            f"@{_SCALED}16x16x128.f8f6f4.v8i32.v8i32"
            f"({_ZEROS}, i32 0, i32 0, i32 1, i32 %word, i32 2, i32 %word)",
        ),
        "op_sel:[1,0,0] op_sel_hi:[0,1,0]",
        _shifting_the_scales,
    ),
    # LLVM 20 takes byte 1 for byte 2, and the reverse, when it widens fp4.
    Fault(
        _FROM_FP4,
        re.compile(rf'({_FROM_FP4}\w+\.fp4"?\(.*, i32 )([12])\)'),
        ("<2 x float>", f"@{_FROM_FP4}f32.fp4(i32 %word, float 1.0, i32 1)"),
        "op_sel:[1,0,0]",
        lambda call: f"{call[1]}{3 - int(call[2])})",
    ),
)


def mended(llvm_ir: str, target: Target, generate: Generate) -> str:
    """The module as this toolchain must be given it."""
    for fault in FAULTS:
        if fault.stem in llvm_ir and fault.calls.search(llvm_ir) and _has(fault, target, generate):
            llvm_ir = fault.calls.sub(fault.remedy, llvm_ir)
    return llvm_ir


@cache
def _has(fault: Fault, target: Target, generate: Generate) -> bool:
    kind, call = fault.probe
    text = f"define {kind} @probe(i32 %word) {{\n%x = call {kind} {call}\nret {kind} %x\n}}"
    return fault.expected not in generate(text, target)
