"""`matmul` and `grouped_matmul`. Read from the outside in:

call, grouped   the public functions; `arguments`, `quantised` and `blocks` read their arguments
schedule        a call's `launches`; `packing` first has `copies` made of awkward operands
pipeline        which pipeline multiplies; `plan` picks its tile, by `timers`
kernels         which tile a block takes; `ending` applies the bias and the epilogue
problem         sizes and layouts; `config`, `types` and `views` are what the two sides share
"""

from cktile_jit.ops.gemm.call import matmul
from cktile_jit.ops.gemm.grouped import grouped_matmul
from cktile_jit.ops.gemm.quantised import Quantised

__all__ = ["Quantised", "grouped_matmul", "matmul"]
