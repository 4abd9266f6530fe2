"""The simulator: runs the module that a GPU's back end is given, on the CPU, and checks it.

ir, flow     read the LLVM text, and order its blocks so that lanes reconverge
translate    turns instructions into steps; `models` does so for the GPU's intrinsics
program      allocates registers, and links the steps to their `routines`
native       compiles those routines for the host
shadows      holds what the checks remember of a launch's arrays
simulator    runs blocks on `worker`s; `faults`, `printing` and `profile` say what happened
"""

from cktile_jit.sim.models import instruction_model
from cktile_jit.sim.profile import Profile
from cktile_jit.sim.simulator import Simulator

__all__ = ["Profile", "Simulator", "instruction_model"]
