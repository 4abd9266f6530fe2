"""Drop-ins for `torch.nn.functional`, whose forward and backward passes are this project's kernels.

Read from the outside in: functional, then products, norms or loss, then kernels.
"""

from cktile_jit.torch.functional import cross_entropy, layer_norm, linear, rms_norm

__all__ = ["cross_entropy", "layer_norm", "linear", "rms_norm"]
