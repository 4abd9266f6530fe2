"""Inline assembly with no instruction in it, which ties the hands of LLVM's AMDGPU back end.

None may hold an instruction: llvmlite has no assembler, and could not make a code object of it.
"""

from __future__ import annotations

from llvmlite import ir

from cktile_jit.intrinsics import llvm


def in_vector_register(builder: ir.IRBuilder, word: ir.Value) -> ir.Value:
    """The same 32 bits, which can no longer become a scalar register or a constant."""
    text = f'call {word.type} asm "", "=v,0"(%s) nounwind willreturn memory(none)'
    return llvm.verbatim(builder, word.type, text, word)
