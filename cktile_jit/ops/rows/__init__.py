"""The kernels of softmax and the norms, which summarise each row and then scale it."""
