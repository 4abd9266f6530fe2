"""`matmul`. Read from the outside in: call, schedule, pipeline, plan, kernels."""

from cktile_jit.ops.gemm.call import matmul
from cktile_jit.ops.gemm.grouped import grouped_matmul
from cktile_jit.ops.gemm.quantised import Quantised

__all__ = ["Quantised", "grouped_matmul", "matmul"]
