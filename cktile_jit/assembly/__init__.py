"""Reads a kernel's assembly, and checks AMD's for what the simulator cannot see.

reader     text to instructions, for AMDGPU and PTX
kinds      sorts instructions, and knows the work that one does
operands   the registers that an AMDGPU instruction reads and writes
flow       the control-flow graph, and facts carried round it
loops      the loops in that graph
rules      what is checked, in words, with sources
legible    what the searches would misread
counters, masks, spacing, registers
           the four searches
check      runs them, and pads what LLVM left too close
"""

from cktile_jit.assembly.check import Checked, check_assembly, pad_and_check
from cktile_jit.assembly.rules import Hazard

__all__ = ["Checked", "Hazard", "check_assembly", "pad_and_check"]
