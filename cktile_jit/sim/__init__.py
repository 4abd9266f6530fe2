"""The simulator: runs the module that a GPU's back end is given, on the CPU, and checks it.

ir, flow     read the LLVM text, and order its blocks so that lanes reconverge
translate    turns instructions into steps; `models` does so for the GPU's intrinsics
program      allocates registers, and links the steps to their `routines`
native       compiles those routines for the host; `state` is the machine that they work on
families     lists where an instruction differs from one family of GPUs to another
arguments    finds a launch's arrays, and `shadows` holds what the checks remember of them
simulator    runs blocks on `worker`s; `faults`, `printing` and `profile` say what happened
remedies     looks for an LDS layout without the profile's bank conflicts
"""

from cktile_jit.sim.models import instruction_model
from cktile_jit.sim.profile import Profile
from cktile_jit.sim.simulator import Simulator

__all__ = ["Profile", "Simulator", "instruction_model"]
