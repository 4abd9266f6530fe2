"""Ready kernels. They are written with the public API alone, to be read and copied from."""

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
