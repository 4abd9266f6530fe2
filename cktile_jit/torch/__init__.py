"""Drop-ins for torch and flash-attention, whose forward and backward passes are our kernels.

Read from the outside in: the signatures in functional, functional_attention and flash; then the
operators in products, norms, loss and attention; then kernels, and for attention `ops.flash`.
"""

from cktile_jit.torch.flash import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from cktile_jit.torch.functional import cross_entropy, layer_norm, linear, rms_norm
from cktile_jit.torch.functional_attention import flex_attention, scaled_dot_product_attention

__all__ = [
    "cross_entropy",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "layer_norm",
    "linear",
    "rms_norm",
    "scaled_dot_product_attention",
]
