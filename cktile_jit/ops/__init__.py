"""Ready kernels, written on the public tiles and pipelines, to be read and copied from.

gemm, flash                 products and attention
normalise, transposition    softmax and the norms, whose kernels are in `rows`; `transpose`
quantising, checkpoints     making quantised operands, and reading them from checkpoints
checks, scalars             what all of them ask of their arguments

On the host, a call becomes one of `runtime.jobs`, which is not public.
"""

from cktile_jit.ops.checkpoints import as_fnuz, from_awq, from_gptq, from_mxfp4, repack
from cktile_jit.ops.flash import attention
from cktile_jit.ops.gemm import Quantised, grouped_matmul, matmul
from cktile_jit.ops.normalise import layernorm, rmsnorm, softmax
from cktile_jit.ops.quantising import quantise
from cktile_jit.ops.transposition import transpose

__all__ = [
    "Quantised",
    "as_fnuz",
    "attention",
    "from_awq",
    "from_gptq",
    "from_mxfp4",
    "grouped_matmul",
    "layernorm",
    "matmul",
    "quantise",
    "repack",
    "rmsnorm",
    "softmax",
    "transpose",
]
