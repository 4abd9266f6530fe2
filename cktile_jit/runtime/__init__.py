"""From a decorated function and its arguments to a launch, on a GPU or in the simulator.

kernel, launcher                the decorator, and a launch with every check
arrays, dlpack, arguments, grid what a call passes, and what its code may assume
fingerprint, watches            whether JIT-time values have changed
placement, ambient, capture     the device, the stream and the target; `host` copies host arrays
program, compiled, hazards      machine code, and the checker's verdict on it
plans, guards                   the short cut for a repeated launch
jobs, job_plans, elementwise    a ready kernel's call, and the same short cut for that
simulation, dry, sampling       launches without a card
export*                         saved kernels
following, untraced, torch_*    living with torch.compile and autograd
"""

from cktile_jit.runtime.arrays import Array, describe, empty_like, zeros_like
from cktile_jit.runtime.compiled import CompiledKernel
from cktile_jit.runtime.dry import DryRun, dry_run
from cktile_jit.runtime.export import load_kernel
from cktile_jit.runtime.kernel import Kernel, tile_kernel
from cktile_jit.runtime.placement import device_for, stream_for, target_for
from cktile_jit.runtime.simulation import Launch, Simulation, simulate
from cktile_jit.runtime.torch_op import register_torch_op

__all__ = [
    "Array",
    "CompiledKernel",
    "DryRun",
    "Kernel",
    "Launch",
    "Simulation",
    "describe",
    "device_for",
    "dry_run",
    "empty_like",
    "load_kernel",
    "register_torch_op",
    "simulate",
    "stream_for",
    "target_for",
    "tile_kernel",
    "zeros_like",
]
