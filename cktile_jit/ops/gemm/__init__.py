"""`matmul`. Read from the outside in: call, schedule, plan, kernels."""

from cktile_jit.ops.gemm.call import matmul

__all__ = ["matmul"]
